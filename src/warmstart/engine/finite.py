"""Finds the tensors that hold NaN or infinity. The pass that verifies a checkpoint clears all the others."""

from __future__ import annotations

import functools
from collections.abc import Mapping

from warmstart.core import workers
from warmstart.core.bases import Deferred, Extent, Sharded, extent_of
from warmstart.core.dtype import DType
from warmstart.core.index import Index
from warmstart.core.tensor import Tensor, strides_of, view_key
from warmstart.engine import scanning
from warmstart.engine.fill import threads_for
from warmstart.engine.gather import Gatherer
from warmstart.engine.progress import Progress, ProgressCounter
from warmstart.engine.reader import Reader
from warmstart.engine.scanning import NotFinite, Slot
from warmstart.memory import staging
from warmstart.memory.probes import Probe


def count_not_finite(index: Index) -> int:
    """Count the bytes of the tensors that hold NaN or infinity, tied ones once. Raise CorruptError for damage."""
    floats = scanning.without_ties(scanning.floats_of(index, index.tensors))
    return sum(floats[name].nbytes for name in find(floats, Reader(index), None))


def find(floats: Mapping[str, Tensor], reader: Reader, progress: Progress | None) -> dict[str, NotFinite]:
    """Verify the checkpoint, and count the values that are not finite in each tensor that has any."""
    suspects = _suspects(floats, reader, progress)
    return count_values(suspects, reader, progress) if suspects else {}


def _suspects(floats: Mapping[str, Tensor], reader: Reader, progress: Progress | None) -> dict[str, Tensor]:
    """Verify the checkpoint, and give the tensors that the core has not seen to be finite on the way."""
    stored = {name: _extents_of(tensor) for name, tensor in floats.items()}
    dtypes: dict[Extent, set[DType]] = {}
    for name, extents in stored.items():
        for extent in extents or ():
            dtypes.setdefault(extent, set()).add(floats[name].dtype)
    probes = {extent: Probe(*kinds) for extent, kinds in dtypes.items() if len(kinds) == 1}
    reader.verify(ProgressCounter(progress), probes)
    cleared = {extent for extent, probe in probes.items() if not probe.has_found}
    return {name: floats[name] for name, extents in stored.items() if extents is None or not cleared >= set(extents)}


def _extents_of(tensor: Tensor) -> list[Extent] | None:
    """Give the runs of a file that hold a tensor's values, if a probe can take them as they lie."""
    base = tensor.base
    if type(base) is Sharded:
        extents: list[Extent] = []
        for piece in map(base.values, range(len(base.boxes))):
            if piece.dtype != tensor.dtype or (more := _extents_of(piece)) is None:
                return None
            extents += more
        return extents
    if not isinstance(base, (Extent, Deferred)) or tensor.encoding or not Probe.takes(tensor.dtype):
        return None
    extent = extent_of(base)
    origin_bytes = extent.file.sums.start_bytes if extent.file.sums else 0
    steps = (extent.offset_bytes - origin_bytes, extent.nbytes, tensor.offset, *strides_of(tensor))
    return None if any(step % tensor.dtype.itemsize for step in steps) else [extent]  # or a block would split a value


def count_values(floats: Mapping[str, Tensor], reader: Reader, progress: Progress | None) -> dict[str, NotFinite]:
    distinct, gatherer = scanning.without_ties(floats), Gatherer(reader)
    counter = ProgressCounter(progress, sum(tensor.nbytes for tensor in distinct.values()))
    counts: list[tuple[str, NotFinite]] = []

    def work(task: list[Slot]) -> None:
        with staging.borrowed() as buffer:
            scanning.bring(task, distinct, gatherer, buffer)
            for slot in task:
                parts = scanning.wide_values(buffer, distinct[slot.name].dtype, slot.at_bytes, slot.nbytes)
                if any(count := functools.reduce(NotFinite.plus, map(scanning.count_not_finite, parts))):
                    counts.append((slot.name, count))
        counter.advance(sum(slot.nbytes for slot in task))

    counter.run(work, scanning.tasks_of(distinct), threads_for(list(distinct.values()), reader, workers.THREADS))
    reader.settle()
    by_view: dict[object, NotFinite] = {}
    for name, count in counts:
        key = view_key(distinct[name])
        by_view[key] = count.plus(by_view.get(key, NotFinite()))
    return {name: by_view[view_key(tensor)] for name, tensor in floats.items() if view_key(tensor) in by_view}
