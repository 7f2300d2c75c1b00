"""Finds the tensors that hold NaN or infinity, in the same pass that verifies their checkpoint."""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from warmstart.diagnosis import scanning
from warmstart.diagnosis.scanning import NotFinite, Slot
from warmstart.engine.fill import threads_for
from warmstart.engine.gather import Gatherer
from warmstart.engine.progress import Progress, ProgressCounter
from warmstart.engine.reader import Reader, contents_of
from warmstart.formats.opening import Opened
from warmstart.memory import staging
from warmstart.memory.numbers import Sample, surely_finite
from warmstart.model import workers
from warmstart.model.bases import DataFile, Deferred, Extent, Sharded, extent_of
from warmstart.model.dtype import UINT8
from warmstart.model.index import Index
from warmstart.model.tensor import ReadRequest, Tensor, dense, is_contiguous, view_key
from warmstart.stores.locate import Location
from warmstart.transforms.stage import Transform


@dataclass(frozen=True, slots=True)
class Verdict:
    format: str
    checksummed: bool
    floating: int  # how many tensors were looked through
    found: dict[str, NotFinite]


def check(
    source: Location, at: str | None, select: list[str] | None, exclude: list[str] | None, progress: Progress | None
) -> Verdict:
    """Raise CorruptError if any byte is damaged. Only what the three options leave is looked through."""
    transform = Transform(at, select, exclude)
    with Opened(source) as index:
        floats, reader = _floats_of(index, transform), _ThriftyReader(index)
        found = _scan(floats, reader, progress)
        reader.verify_the_rest()
    count = len(floats)
    for rank in range(1, index.details.ranks or 1) if index.details.per_rank_state else ():
        with Opened(source, rank=rank) as view:
            own = {name: each for name, each in _floats_of(view, transform).items() if _is_own(each, view)}
            found.update({f"{name} of rank {rank}": each for name, each in _scan(own, Reader(view), None).items()})
            count += len(own)
    return Verdict(index.format, index.checksummed, count, found)


def _floats_of(index: Index, transform: Transform) -> dict[str, Tensor]:
    _, tensors = transform.apply(index.tree, index.tensors, index.name)
    return scanning.floats_of(index, tensors)


def _is_own(tensor: Tensor, view: Index) -> bool:
    """Tell whether a rank's tensor may be other than rank 0's of that name."""
    is_on_some_ranks = type(tensor.base) is Sharded and tensor.base.ranks is not None
    return view.format != "warmstart" or tensor.base in view.own_bases or is_on_some_ranks


def _scan(floats: Mapping[str, Tensor], reader: Reader, progress: Progress | None) -> dict[str, NotFinite]:
    distinct, gatherer = scanning.without_ties(floats), Gatherer(reader)
    counter = ProgressCounter(progress, sum(tensor.nbytes for tensor in distinct.values()))
    counts: list[tuple[str, NotFinite]] = []

    def work(task: list[Slot]) -> None:
        samples = [Sample(distinct[slot.name].dtype, slot.at_bytes, slot.nbytes) for slot in task]
        with staging.borrowed() as buffer:
            scanning.bring(task, distinct, gatherer, buffer)
            for slot, sample, is_finite in zip(task, samples, surely_finite(buffer, samples)):
                if is_finite:
                    continue
                for values in scanning.wide_values(buffer, sample.dtype, sample.at_bytes, sample.nbytes):
                    if any(count := scanning.count_not_finite(values)):
                        counts.append((slot.name, count))
        counter.advance(sum(slot.nbytes for slot in task))

    counter.run(work, scanning.tasks_of(distinct), threads_for(list(distinct.values()), reader, workers.THREADS))
    reader.settle()
    counter.finish()
    by_view: dict[object, NotFinite] = {}
    for name, count in counts:
        key = view_key(distinct[name])
        by_view[key] = count.plus(by_view.get(key, NotFinite()))
    return {name: by_view[view_key(tensor)] for name, tensor in floats.items() if view_key(tensor) in by_view}


class _ThriftyReader(Reader):
    """Remembers what it has read, and so has checked."""

    def __init__(self, index: Index) -> None:
        self._whole_members: set[Extent] = set()
        super().__init__(index, sound=self._whole_members)
        self._ranges: dict[DataFile, list[tuple[int, int]]] = {}

    def fetch(self, jobs: Sequence[ReadRequest], counter: ProgressCounter | None = None, threads: int = 1) -> None:
        super().fetch(jobs, counter, threads)
        for source, _ in jobs:
            if isinstance(source.base, (Extent, Deferred)) and is_contiguous(source):
                extent = extent_of(source.base)
                start = extent.offset_bytes + source.offset
                self._ranges.setdefault(extent.file, []).append((start, start + source.nbytes))

    def verify_the_rest(self) -> None:
        for ranges in self._ranges.values():
            ranges.sort()
        unread = [gap for extent in contents_of(self._index) for gap in self._gaps_in(extent)]
        self.fetch([(gap, None) for gap in unread], None, workers.THREADS)
        self.settle()

    def _gaps_in(self, extent: Extent) -> Iterator[Tensor]:
        if extent in self._whole_members:
            return
        reach, end = extent.offset_bytes, extent.offset_bytes + extent.nbytes
        ranges = self._ranges.get(extent.file, []) if extent.crc32 is None else []
        at = max(bisect.bisect_left(ranges, (reach, 0)) - 1, 0)
        while reach < end:
            start, stop = ranges[at] if at < len(ranges) else (end, end)
            if start > reach:
                yield dense(extent, UINT8, (min(start, end) - reach,), reach - extent.offset_bytes)
            reach, at = max(reach, stop), at + 1
