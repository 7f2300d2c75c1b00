"""The indices of a map-style loader's batches."""

from __future__ import annotations

import math
import sys
from collections import deque
from collections.abc import Generator, Iterator
from typing import Any

from warmstart.errors import printable
from warmstart.frameworks.data.course import Epoch, Layout, Place
from warmstart.frameworks.data.memory import Memory
from warmstart.frameworks.data.parts import (
    attributes_of,
    length_of,
    own_state,
    own_streams,
    reachable,
    samplers_in,
    tell_epoch,
)
from warmstart.frameworks.data.private import Private
from warmstart.frameworks.data.reading import MANY_INDICES, Batching, Mark, Read, Reader
from warmstart.frameworks.streams import Stream, global_streams

_STOCK = ("SequentialSampler", "RandomSampler", "SubsetRandomSampler", "WeightedRandomSampler", "DistributedSampler")
_HOMES = ("torch.utils.data.", "torchdata.stateful_dataloader.")


def _stock_class(sampler: Any) -> str | None:
    """Name the class of torch's or torchdata's whose order a sampler gives."""
    iterate = getattr(type(sampler), "__iter__", None)
    is_stock = str(getattr(iterate, "__module__", "")).startswith(_HOMES)
    return str(getattr(iterate, "__qualname__", "")).partition(".")[0].removeprefix("Stateful") if is_stock else None


def _sampler_of(loader: Any) -> Any:
    """Give the sampler of single indices, or else that of whole batches."""
    outer = loader._index_sampler
    return outer.sampler if _stock_class(outer) == "BatchSampler" else outer


def has_a_stock_sampler(loader: Any) -> bool:
    return _stock_class(_sampler_of(loader)) in _STOCK


def is_distributed(loader: Any) -> bool:
    return _stock_class(_sampler_of(loader)) == "DistributedSampler"


class _Stock:
    """A stock sampler's order as torch gives it, which is quicker than torchdata's and keeps no position."""

    def __init__(self, sampler: Any, name: str) -> None:
        self._sampler, self._name = sampler, name

    def __iter__(self) -> Any:
        return getattr(sys.modules["torch.utils.data"], self._name).__iter__(self._sampler)


class Order:
    """A place is a mark in the sampler."""

    def __init__(self, loader: Any) -> None:
        self._outer, self._sampler = loader._index_sampler, _sampler_of(loader)
        is_batched = self._sampler is not self._outer
        self._size: int | None = self._outer.batch_size if is_batched else None
        self._drops_last = is_batched and self._outer.drop_last
        name = _stock_class(self._sampler)
        self._stock = _Stock(self._sampler, name) if name in _STOCK else None
        self._name = name or type(self._sampler).__name__
        if self._stock is None:
            batching, parts = Batching(self._size, self._drops_last), dict(reachable(self._sampler, but=loader.dataset))
        else:  # it minds nothing else, so many batches can be drawn at once
            batching, parts = Batching(math.ceil(MANY_INDICES / (self._size or 1)) * (self._size or 1)), {}
        memory = Memory(parts, loader.dataset, math.inf)
        source = self._sampler if self._stock is None else self._stock
        self._reader = Reader(source, f"the sampler {self._name}", memory, batching, is_a_sampler=True)
        self._dataset, self._is_used = loader.dataset, False
        self.end: Place | None = None

    def own_streams(self) -> dict[str, Stream]:
        return own_streams(self._outer)

    def layout(self) -> Layout:
        layout: Layout = {"sampler": self._name, "batch size": self._size}
        if self._stock is not None:
            return layout | {"sampler's length": length_of(self._sampler)}
        own_size = getattr(self._sampler, "batch_size", None)  # by which it may group the samples
        return layout | {"sampler's batch size": own_size if type(own_size) is int else None}

    def obstacle(self, saved: Layout, own: Layout) -> str | None:
        if saved.get("sampler") == "DistributedSampler" != self._name and own["ranks"] == 1:
            return (
                "was saved in the middle of an epoch, with a DistributedSampler. One process can keep that sampler, "
                "if you pass it num_replicas=1 and rank=0"
            )
        if self._stock is None and saved["ranks"] != own["ranks"]:
            return (
                f"was saved in the middle of an epoch on {saved['ranks']} ranks, and the order of a {self._name} "
                f"cannot be split anew over {own['ranks']}, as that of torch's own DistributedSampler can"
            )
        keys = ["sampler", "sampler's length", "sampler's batch size"]
        for key in (key for key in keys if saved.get(key) != own.get(key)):
            then = printable(str(saved.get(key)))
            return f"was saved in the middle of an epoch, when its {key} was {then} and not {own.get(key)}"
        return None

    def go_to(self, place: Place | None, saved: Layout, own: Layout) -> Place | None:
        self._reader.rewind()
        if place is not None and place["is_over"] and not place.get("holds_iterators"):
            # At once, since the program may now call set_epoch.
            with Private({**global_streams(), **self.own_streams()}, goes_on=False):
                self._reader.take_over(place)
        elif place is not None and saved["ranks"] != own["ranks"]:  # this may be a new rank, with an order of its own
            return place | {"first": None}
        return place

    def go_through(self, epoch: Epoch) -> Iterator[tuple[Any, Place]]:
        if not self._is_used and epoch.place is not None and epoch.place.get("holds_iterators"):
            for earlier in range(epoch.number):  # only going through them brings such a sampler's iterators back
                deque(self._reads(epoch._replace(number=earlier), None), maxlen=0)
        self._is_used, noted = True, None
        reads = self._reads(epoch, None if epoch.place is None or epoch.place["is_over"] else epoch.place)
        while True:
            try:
                indices, mark = next(reads)
            except StopIteration as end:
                self.end = end.value | (noted or self._note_of_iterators())
                return
            if mark is not None and self._stock is not None:
                yield from self._cut(indices, mark)
            elif mark is not None:
                noted = noted or self._note_of_iterators()
                yield indices, mark | noted

    def _reads(self, epoch: Epoch, mark: Mark | None) -> Generator[Read, None, Mark]:
        private = Private({**global_streams(), **self.own_streams()})
        private.seeds = epoch.seeds_for(private.streams)
        told = epoch.number if epoch.is_told else None
        return self._reader.read(mark, private, lambda: tell_epoch(samplers_in(self._outer), told))

    def _note_of_iterators(self) -> dict[str, bool]:
        """Tell of a sampler that holds one of Python's, such as a `cycle`, whose position cannot be read."""
        parts = () if self._stock or own_state(self._sampler) else reachable(self._sampler, but=self._dataset)
        return {"holds_iterators": any(isinstance(part, Iterator) and not attributes_of(part) for _, part in parts)}

    def _cut(self, indices: list[Any], mark: Mark) -> Iterator[tuple[Any, Mark]]:
        size, before = self._size or 1, mark["since"] - len(indices)
        for at in range(0, len(indices) - (size - 1 if self._drops_last else 0), size):
            batch = indices[at : at + size]
            yield (batch if self._size else batch[0]), mark | {"since": before + at + len(batch)}
