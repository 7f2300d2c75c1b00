"""A DataLoader over a stream, or any other iterable. Each worker reads on from a mark of its own."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

from warmstart.core.job import ranks_in_job
from warmstart.errors import printable
from warmstart.frameworks.data.course import Course, Epoch, Held, Layout, Place
from warmstart.frameworks.data.memory import StreamMemory
from warmstart.frameworks.data.parts import (
    attributes_of,
    epoch_told_to,
    length_of,
    loaders_in,
    reachable,
    samplers_in,
    tell_epoch,
)
from warmstart.frameworks.data.private import Private, SeededCalls
from warmstart.frameworks.data.reading import Batching, Mark, Read, Reader
from warmstart.frameworks.data.replay_bar import ReplayBar
from warmstart.frameworks.data.snapshots import Snapshot, thawed
from warmstart.frameworks.streams import global_streams, seed_from, set_states


class _Beginning(NamedTuple):
    mark: Mark | None
    told: int | None
    seeds: dict[str, int] | None  # None in a worker that goes on from torch's
    collating_seed: int
    epoch: int
    lasting_seed: int  # the same in each epoch


class _Reply(NamedTuple):
    batch: Any
    mark: Mark | None  # None during a replay. Its `start` is None if that is the same as before
    skipped: int = 0


class _Worker:
    def __init__(
        self, source: Any, name: str, batching: Batching, collate: Callable[[Any], Any] | None, held: dict[str, Held]
    ) -> None:
        self.dataset, self._name, self._batching, self._collate, self._held = source, name, batching, collate, held
        self._calls, self._collating_seed = SeededCalls([collate], shields=True), 0
        self._reader: Reader | None = None
        self._reads: Generator[Read, None, Mark] | None = None
        self._last_mark: Mark | None = None

    def rewind(self) -> None:
        self._reads = self._last_mark = None
        if self._reader is not None:
            self._reader.rewind()

    def close(self) -> None:
        """A loader's iterator ends its workers as it is let go of. Left to the cycle collector, that takes seconds."""
        self._reads = None
        for held in self._held.values():
            held.close()

    def _parts(self) -> dict[str, Any]:
        """A wrapper may pass neither its epoch nor its state on to the loaders or the dataset that it holds."""
        apart = [name for name, held in self._held.items() if held.has_own_epochs]
        holders = [each for name, each in {"": self.dataset, **loaders_in(self.dataset)}.items() if name not in apart]
        datasets = [attributes_of(each).get("dataset") for each in holders]
        parts = [self.dataset, *datasets, *(part for each in holders for part in samplers_in(each))]
        return {name: each for name, each in reachable(self.dataset) if any(each is part for part in parts)}

    def _begin(self, beginning: _Beginning) -> None:
        mark, seeds, self._collating_seed = beginning.mark, beginning.seeds, beginning.collating_seed
        if self._reader is None:  # which is made only now, after `worker_init_fn`
            memory = StreamMemory(self.dataset, self._parts())
            self._reader = Reader(self.dataset, self._name, memory, self._batching, is_a_sampler=False, held=self._held)
        private = Private(global_streams(), shields=seeds is not None)
        if mark is not None and mark["is_over"]:
            if self._last_mark is None:
                with private:
                    self._reader.take_over(mark)
                    set_states(private.streams, thawed(mark["start"])["streams"])
            mark = None
        private.seeds, self._last_mark = seeds or {}, None
        for name, held in self._held.items():
            held.begin(beginning.epoch, seed_from(beginning.lasting_seed, name))
        parts = [self.dataset] if hasattr(self.dataset, "set_epoch") else list(self._parts().values())
        self._reads = self._reader.read(mark, private, lambda: tell_epoch(parts, beginning.told))

    def __getitem__(self, beginning: _Beginning | None) -> _Reply:
        if beginning is not None:
            self._begin(beginning)
        if self._reads is None:
            return _Reply(None, None)
        try:
            batch, mark = next(self._reads)
        except StopIteration as end:
            batch, mark, self._reads = None, end.value, None
        if mark is None:
            return _Reply(None, None, batch or 0)
        is_known = self._last_mark is not None and self._last_mark["start"] is mark["start"]
        self._last_mark = mark
        batch = batch if mark["is_over"] else self._collated(batch, mark["batches"])
        return _Reply(batch, mark | {"start": None} if is_known else mark)

    def _collated(self, samples: Any, number: int) -> Any:
        """A collator has seeds for each batch, so a replay can do without it. Torch's own draws nothing."""
        collate = self._collate
        if collate is None or str(getattr(collate, "__module__", "")).startswith("torch.utils.data"):
            return samples if collate is None else collate(samples)
        return self._calls.call(seed_from(self._collating_seed, number), lambda: collate(samples))


class Streamed(Course):
    """A place has each worker's mark, and whose `turn` is next."""

    def __init__(self, source: Any, name: str, loader: Any = None, held: dict[str, Held] | None = None) -> None:
        """`loader` is the DataLoader that makes batches of the source, if the source does not give them itself."""
        self._source, self._name, self._loader = source, name, loader
        batching = Batching() if loader is None else Batching(loader.batch_size, loader.drop_last)
        self._worker = _Worker(source, name, batching, getattr(loader, "collate_fn", None), held or {})
        self._size = batching.size
        self._fetcher, self.has_workers = None, bool(self._workers) or _starts_workers(source)
        self.close_inner: Callable[[], None] = lambda: None  # ends the workers that the source itself has
        if loader is not None:
            from warmstart.frameworks.data.fetching import Fetcher

            self._fetcher = Fetcher(loader, self._worker)

    @property
    def _workers(self) -> int:
        return 0 if self._loader is None else int(self._loader.num_workers)

    def layout(self) -> Layout:
        """A loader that makes its batches itself can go on only as it was."""
        layout: Layout = {"stream": type(self._source).__name__, "ranks": ranks_in_job(), "workers": self._workers}
        if self._loader is not None:
            return layout | {"length": None, "batch size": self._size}
        dataset, size = (getattr(self._source, name, None) for name in ("dataset", "batch_size"))
        length = length_of(self._source if dataset is None else dataset)
        return layout | {"length": length, "batch size": size if type(size) is int else None}

    def obstacle(self, saved: Layout) -> str | None:
        own = self.layout()
        if "stream" not in saved:
            return "was saved in the middle of an epoch of a map-style dataset, and is a stream now"
        if saved["stream"] != own["stream"]:
            return f"was saved in the middle of an epoch of a {printable(saved['stream'])}, not of a {own['stream']}"
        for key in ("ranks", "workers"):
            if (saved[key] or 1) != (own[key] or 1):
                return (
                    f"was saved in the middle of an epoch with {saved[key]} {key}, and is a stream that cannot be "
                    f"split anew over {own[key]}"
                )
        if self._size is None and saved["batch size"] != own["batch size"]:
            return f"was saved in the middle of an epoch of batches of {saved['batch size']}, not {own['batch size']}"
        return None

    def go_to(self, place: Place | None, saved: Layout) -> Place | None:
        self.close()
        self._worker.rewind()
        return place

    def go_through(self, epoch: Epoch) -> Iterator[tuple[Any, Place]]:
        count = self._workers or 1
        marks = self._marks_to_begin_with(epoch, count)
        turn = epoch.place["turn"] if epoch.place and epoch.taken else 0
        waiting = [deque[_Reply]() for _ in marks]
        replies = zip(itertools.cycle(waiting), self._replies(epoch, marks))
        going = [*range(turn, count), *range(turn)]  # the workers that have not ended, in their order
        going = [each for each in going if not _has_ended(marks[each], epoch)]
        with ReplayBar(self._name, sum(marks[each]["since"] for each in going if _is_within(marks[each]))) as bar:
            while going:
                worker = going.pop(0)
                while not waiting[worker]:
                    queue, reply = next(replies)
                    bar.advance(reply.skipped)
                    queue += [] if reply.mark is None else [reply]
                batch, mark, _ = waiting[worker].popleft()
                assert mark is not None
                start = mark["start"] or marks[worker]["start"]
                marks = [*marks[:worker], {**mark, "start": start, "epoch": epoch.number}, *marks[worker + 1 :]]
                if not mark["is_over"]:
                    going.append(worker)
                    yield batch, {"marks": marks, "turn": (worker + 1) % count}
        self.end = {"marks": marks, "turn": 0}

    def _marks_to_begin_with(self, epoch: Epoch, count: int) -> list[Any]:
        """Workers that do not persist begin each epoch with a new copy of the stream."""
        marks = [None] * count if epoch.place is None else epoch.place["marks"]
        if self._workers and not self._loader.persistent_workers:
            marks = [mark if mark and mark["epoch"] == epoch.number else None for mark in marks]
        return [mark and mark | {"start": Snapshot(mark["start"])} for mark in marks]  # which a worker can be sent

    def _replies(self, epoch: Epoch, marks: list[Any]) -> Iterator[_Reply]:
        told = epoch.number if epoch.is_told else epoch_told_to(self._source)
        seeds = epoch.seeds_for(global_streams())
        if self._workers:
            tell_epoch([self._source], told)  # for the program and `worker_init_fn` to see
        firsts: list[_Beginning | None] = []
        for worker, mark in enumerate(marks):
            own_seeds, collating_seed = self._own_seeds(epoch, seeds, worker, mark), seed_from(seeds["python"], worker)
            beginning = _Beginning(mark, told, own_seeds, collating_seed, epoch.number, epoch.seeds.get("torch", 0))
            firsts.append(None if _has_ended(mark, epoch) else beginning)
        tasks = itertools.chain(firsts, itertools.repeat(None))
        if self._fetcher is None:
            return map(self._worker.__getitem__, tasks)
        started_in = None if self._loader.persistent_workers else epoch.number
        return self._fetcher.run(tasks, seed_from(epoch.seeds["torch"], started_in))

    def _own_seeds(self, epoch: Epoch, seeds: dict[str, int], worker: int, mark: Any) -> dict[str, int] | None:
        """A worker draws on from torch's seeds, unless it persists and no mark says what it has drawn so far."""
        if not self._workers:
            return seeds
        is_unknown = self._loader.persistent_workers and epoch.number and mark is None
        return {name: seed_from(seed, worker) for name, seed in seeds.items()} if is_unknown else None

    def close(self) -> None:
        if self._fetcher is not None:
            self._fetcher.close()
        self._worker.close()
        self.close_inner()


def _starts_workers(source: Any) -> bool:
    """An iterator is left its own, since it may be unable to begin again."""
    loaders = () if isinstance(source, Iterator) else loaders_in(source).values()
    return any(attributes_of(loader).get("num_workers") for loader in loaders)


def _has_ended(mark: Any, epoch: Epoch) -> bool:
    return bool(mark and mark["is_over"] and mark["epoch"] == epoch.number)


def _is_within(mark: Any) -> bool:
    return bool(mark and not mark["is_over"])
