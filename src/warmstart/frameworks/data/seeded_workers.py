"""Gives each batch seeds of its own in the workers of a loader that finds its position by itself, as litdata's does.

Such a loader starts new workers in the middle of an epoch, whose generators would otherwise begin anew.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import _DatasetKind, get_worker_info

from warmstart.core.job import rank_in_job
from warmstart.frameworks.arrays import is_a
from warmstart.frameworks.data.course import Held
from warmstart.frameworks.data.fetching import loaders_generator
from warmstart.frameworks.data.parts import augmenting_streams, epoch_told_to
from warmstart.frameworks.data.private import SeededCalls
from warmstart.frameworks.streams import global_streams, seed_from
from warmstart.runtime import patches
from warmstart.runtime.frames import local_of_caller

_UNTOLD = -1


class SeededWorkers(Held):
    """Stands in for the loader's `_get_iterator`, and counts the batches that the epoch has taken from it."""

    def __init__(self, loader: Any) -> None:
        self._loader, self._seed = loader, 0
        self._epoch: int | None = None
        self._taken, self._is_within_a_pass = 0, False
        vars(loader).update(_get_iterator=self, _iterator=None)

    def begin(self, epoch: int, seed: int) -> None:
        if epoch != self._epoch:
            self._epoch, self._taken = epoch, 0
            if self._would_miss_the_epoch():
                self.close()
        self._seed = seed_from(seed, epoch, rank_in_job() or 0)

    def _would_miss_the_epoch(self) -> bool:
        """litdata's workers count an epoch only at a dataset's end, which only one of parallel datasets reaches."""
        if is_a(type(self._loader.dataset), "litdata", "ParallelStreamingDataset"):
            return True
        return self._is_within_a_pass and is_a(type(self._loader), "litdata", "StreamingDataLoader")

    def state(self) -> Any:
        return {"epoch": self._epoch, "taken": self._taken}

    def load(self, state: Any) -> None:
        self._epoch, self._taken = state["epoch"], state["taken"]
        self.close()  # workers that persist would not hear of the position that the loader is given

    def close(self) -> None:
        self._loader._iterator = None

    def __call__(self) -> Any:
        """An iterator draws a seed for its workers. A resumed job makes one more, so ours draws from elsewhere."""
        loader = self._loader
        users = {"generator": loader.generator, "worker_init_fn": loader.worker_init_fn}
        start = self._start_of_a_pass()
        if loader.num_workers:
            start.share_memory_()
        loader.generator = loaders_generator(seed_from(self._seed, self._taken))
        loader.worker_init_fn = functools.partial(_start_worker, loader.worker_init_fn, start)
        try:
            iterator = type(loader)._get_iterator(loader)
        finally:
            vars(loader).update(users)
        proxy = weakref.ref(iterator)  # it ends its workers as the last reference goes
        iterator._next_data = functools.partial(self._take, proxy)
        iterator._reset = functools.partial(self._begin_again, proxy, start)
        return iterator

    def _start_of_a_pass(self) -> torch.Tensor:
        told = epoch_told_to(self._loader.dataset)
        return torch.tensor([self._seed, self._taken, _UNTOLD if told is None else told], device="cpu")

    def _take(self, proxy: Callable[[], Any]) -> Any:
        iterator, self._is_within_a_pass = proxy(), False
        batch = type(iterator)._next_data(iterator)
        self._taken, self._is_within_a_pass = self._taken + 1, True
        return batch

    def _begin_again(self, proxy: Callable[[], Any], start: torch.Tensor, loader: Any) -> None:
        """Workers that persist go through the loader once more."""
        start.copy_(self._start_of_a_pass())
        iterator = proxy()
        type(iterator)._reset(iterator, loader)


def _start_worker(users: Callable[[int], None] | None, start: torch.Tensor, number: int) -> None:
    if users is not None:
        users(number)
    if get_worker_info() is not None:  # or it is a thread, which shares the job's generators
        patches.apply(__name__, _DatasetKind, "create_fetcher", functools.partial(_seeding, start))


def _seeding(start: torch.Tensor, stock: Callable[..., Any]) -> object:
    def create_fetcher(kind: int, dataset: Any, *args: Any) -> Any:
        seed, taken, told = start.tolist()
        if told not in (_UNTOLD, epoch_told_to(dataset)):  # a worker that persists has not heard of it
            dataset.set_epoch(told)
        fetcher = stock(kind, dataset, *args)
        fetcher.fetch = _SeededFetch(fetcher, seed, taken)
        return fetcher

    return staticmethod(create_fetcher)


class _SeededFetch:
    """Workers take turns, so each can work out which of the epoch's batches it makes."""

    def __init__(self, fetcher: Any, seed: int, taken: int) -> None:
        self._fetch, self._seed, self._taken = fetcher.fetch, seed, taken
        self._number: int | None = None
        self._streams = global_streams() | augmenting_streams(fetcher.dataset)
        self._collate, self._calls = fetcher.collate_fn, SeededCalls([fetcher.collate_fn], shields=False)
        fetcher.collate_fn = self._collated

    def __call__(self, indices: Any) -> Any:
        info: Any = get_worker_info()
        if self._number is None:  # a resumed loader may begin with any of its workers
            task = local_of_caller("torch.utils.data._utils.worker", "idx")
            self._number = self._taken + (task if type(task) is int else info.id)
        else:
            self._number += info.num_workers
        for name, stream in self._streams.items():
            stream.seed(seed_from(self._seed, self._number, name))
        return self._fetch(indices)

    def _collated(self, samples: Any) -> Any:
        return self._calls.call(seed_from(self._seed, self._number, "collating"), lambda: self._collate(samples))
