"""A map-style DataLoader. Each batch has seeds of its own, so it is the same whichever process makes it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from warmstart.core.job import ranks_in_job
from warmstart.frameworks.data.course import Course, Epoch, Layout, Place
from warmstart.frameworks.data.fetching import Fetcher, worker_number
from warmstart.frameworks.data.order import Order, is_distributed
from warmstart.frameworks.data.parts import epoch_told_to, length_of, own_state, tell_epoch
from warmstart.frameworks.data.private import SeededCalls
from warmstart.frameworks.data.shares import Shares
from warmstart.frameworks.streams import seed_from


class _Task(NamedTuple):
    number: int
    indices: Any
    seed: int
    run_seed: int
    told: int | None  # the dataset's epoch, of which a persistent worker would not hear


class _Worker:
    def __init__(self, loader: Any) -> None:
        self.dataset, self._collate, self._is_batched = loader.dataset, loader.collate_fn, loader._auto_collation
        self.told: int | None = None
        self.calls: SeededCalls | None = None  # made in the worker, whose `worker_init_fn` may add a generator

    def __getitem__(self, task: _Task) -> tuple[Any, int]:
        if task.told != self.told:
            self.told = task.told
            _tell(self.dataset, task.told, task.run_seed)
        if self.calls is None:
            self.calls = SeededCalls([self.dataset, self._collate], shields=worker_number() is None)
        return self.calls.call(task.seed, lambda: self._collate(self._samples(task.indices))), task.number

    def _samples(self, indices: Any) -> Any:
        if not self._is_batched:
            return self.dataset[indices]
        if getattr(self.dataset, "__getitems__", None):
            return self.dataset.__getitems__(indices)
        return [self.dataset[index] for index in indices]


class Indexed(Course):
    is_quick_to_resume = True

    def __init__(self, loader: Any) -> None:
        self.is_even, self.has_workers = is_distributed(loader), bool(loader.num_workers)
        self._loader, self._worker = loader, _Worker(loader)
        self._order = Shares(loader) if self.is_even else Order(loader)
        self._fetcher, self._dataset_state = Fetcher(loader, self._worker), own_state(loader.dataset)

    @property
    def end(self) -> Place | None:  # type: ignore[override]
        return self._order.end

    def layout(self) -> Layout:
        return {"length": length_of(self._loader.dataset), "ranks": ranks_in_job(), **self._order.layout()}

    def obstacle(self, saved: Layout) -> str | None:
        return self._order.obstacle(saved, self.layout())

    def draw_own_seeds(self) -> dict[str, int]:
        return {name: stream.draw_seed() for name, stream in self._order.own_streams().items()}

    def go_to(self, place: Place | None, saved: Layout) -> Place | None:
        self.close()
        return self._order.go_to(place, saved, self.layout())

    def go_through(self, epoch: Epoch) -> Iterator[tuple[Any, Place]]:
        """It is no generator, so that it goes on after a batch that has raised, as torch's iterator does."""
        dataset, places = self._loader.dataset, dict[int, Place]()
        told = self._worker.told = epoch.number if epoch.is_told else epoch_told_to(dataset)
        self._worker.calls = None
        if epoch.is_told:
            _tell(dataset, epoch.number, epoch.seeds["torch"])
        tasks = _tasks(self._order.go_through(epoch), epoch, told, places)
        results = self._fetcher.run(tasks, seed_from(epoch.seeds["torch"], epoch.number))
        return map(lambda result: (result[0], places.pop(result[1])), results)  # noqa: C417

    def dataset_state(self) -> Any:
        return None if self._dataset_state is None else self._dataset_state.get()

    def set_dataset_state(self, state: Any) -> None:
        if self._dataset_state is not None and state is not None:
            self._dataset_state.set(state)

    def close(self) -> None:
        self._fetcher.close()


def _tell(dataset: Any, epoch: int | None, seed: int) -> None:
    """A dataset that draws as it is told its epoch must draw the same in each process."""
    if hasattr(dataset, "set_epoch"):
        SeededCalls([dataset], shields=True).call(seed_from(seed, epoch, "told"), lambda: tell_epoch([dataset], epoch))


def _tasks(
    order: Iterator[tuple[Any, Place]], epoch: Epoch, told: int | None, places: dict[int, Place]
) -> Iterator[_Task]:
    """The first index is in the seed, so that ranks that were seeded alike do not augment their own samples alike."""
    for number, (indices, place) in enumerate(order, epoch.taken):
        first = indices[0] if type(indices) is list and indices else indices
        places[number] = place
        seed = seed_from(epoch.seeds["torch"], epoch.number, number, first if type(first) is int else None)
        yield _Task(number, indices, seed, epoch.seeds["torch"], told)
