"""The order of a DistributedSampler, in which a place is the number of samples that all ranks together have had.

So the rest of an epoch can be split anew over any number of ranks, and into batches of any size.
"""

from __future__ import annotations

import copy
import itertools
import sys
from collections.abc import Iterator
from typing import Any

from warmstart.frameworks.data.course import Epoch, Layout, Place
from warmstart.frameworks.data.order import Order
from warmstart.frameworks.data.parts import tell_epoch

_DECIDING = ("seed", "epoch", "shuffle")  # the sampler's attributes that decide an epoch's order


class Shares(Order):
    def layout(self) -> Layout:
        return {"sampler": self._name, "batch size": self._size, "replicas": self._sampler.num_replicas}

    def go_to(self, place: Place | None, saved: Layout, own: Layout) -> Place | None:
        return place

    def go_through(self, epoch: Epoch) -> Iterator[tuple[Any, Place]]:
        tell_epoch([self._sampler], epoch.number if epoch.is_told else None)
        place = epoch.place or {"done": 0, **{name: getattr(self._sampler, name) for name in _DECIDING}}
        for indices, done in self._batches(self._whole_order(place), place["done"]):
            yield (indices if self._size else indices[0]), place | {"done": done}

    def _whole_order(self, place: Place) -> list[int]:
        alone, count = copy.copy(self._sampler), len(self._sampler.dataset)
        vars(alone).update({name: place[name] for name in _DECIDING})
        vars(alone).update(num_replicas=1, rank=0, num_samples=count, total_size=count)
        return list(sys.modules["torch.utils.data"].DistributedSampler.__iter__(alone))

    def _batches(self, order: list[int], done: int) -> Iterator[tuple[list[int], int]]:
        """Give this rank's indices for each step, with the number of samples that are done after it."""
        rank, replicas, size = self._sampler.rank, self._sampler.num_replicas, self._size or 1
        if self._sampler.drop_last:
            del order[len(order) - (len(order) - done) % replicas :]
        elif done % replicas == 0:  # the sampler's own split, with its own padding
            order += _padding(order, len(order), replicas)
        plain_end = done + max((len(order) - done) // (size * replicas) - 1, 0) * size * replicas
        own, tail, first = order[done + rank : plain_end : replicas], order[plain_end:], order[:replicas]
        del order
        for at in range(0, len(own), size):
            done += size * replicas
            yield own[at : at + size], done
        while len(tail) >= (size * replicas if self._drops_last else 1):
            count = min(size * replicas, len(tail))
            if 0 < len(tail) - count < replicas <= len(tail) - replicas and not self._drops_last:
                count = len(tail) - replicas  # so that each rank has a sample in the last step, and none is repeated
            chunk, tail, done = tail[:count], tail[count:], done + count
            yield (chunk if count >= replicas else chunk + _padding(first, count, replicas))[rank::replicas], done


def _padding(order: list[int], count: int, replicas: int) -> list[int]:
    return list(itertools.islice(itertools.cycle(order), -count % replicas))
