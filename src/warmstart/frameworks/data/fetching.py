"""Runs tasks of ours in the workers of a user's DataLoader, with that loader's options."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

_OPTIONS = ("num_workers", "pin_memory", "timeout", "multiprocessing_context", "prefetch_factor", "persistent_workers")


class _Tasks:
    present: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.present


class Fetcher:
    """`worker[task]` gives a task's result, and `worker.dataset` is the user's. Task n goes to worker n % workers."""

    def __init__(self, loader: Any, worker: Any) -> None:
        self._loader, self._worker, self._tasks = loader, worker, _Tasks()
        self._lasting: Any = None  # the loader whose workers persist
        # An iterator that is collected in a cycle has lost its queues, and waits seconds for each worker.
        self._running: list[Any] = []
        weakref.finalize(self, _end_workers, self._running, os.getpid()).atexit = False

    def run(self, tasks: Iterator[Any], seed: int) -> Iterator[Any]:
        """Workers that start now are seeded from `seed`, as torch does it."""
        self._tasks.present = tasks
        inner = self._lasting
        if inner is None:
            self.close()
            inner = DataLoader(
                self._worker,
                batch_size=None,
                sampler=self._tasks,
                collate_fn=_as_it_is,
                worker_init_fn=functools.partial(_start_worker, self._loader.worker_init_fn),
                generator=loaders_generator(seed),
                **self._options(),
            )
            self._lasting = inner if inner.persistent_workers else None
        results: Iterator[Any] = iter(inner)
        self._running[:] = [results]
        return results

    def _options(self) -> dict[str, Any]:
        """A program may set `num_workers` on a loader that was made with another number."""
        options = {name: getattr(self._loader, name) for name in _OPTIONS}
        return options if options["num_workers"] else {"pin_memory": options["pin_memory"]}

    def close(self) -> None:
        self._lasting = None
        _end_workers(self._running, os.getpid())


def loaders_generator(seed: int) -> Any:
    """A DataLoader draws its workers' seed on the default device."""
    return torch.Generator(torch.empty(0).device).manual_seed(seed)


def _end_workers(running: list[Any], pid: int) -> None:
    while running and os.getpid() == pid:
        if (iterator := running.pop())._num_workers:
            iterator._shutdown_workers()


def _as_it_is(result: Any) -> Any:
    return result


def _start_worker(users: Callable[[int], None] | None, number: int) -> None:
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)
    if users is not None:
        users(number)


def worker_number() -> int | None:
    info = get_worker_info()
    return None if info is None else int(info.id)
