"""Checks a checkpoint for NaN and infinity, in every rank's view of it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from warmstart.core.bases import Sharded
from warmstart.core.index import Index
from warmstart.core.tensor import Tensor, view_key
from warmstart.diagnosis.bookkeeping import rightful_infinities
from warmstart.engine import scanning
from warmstart.engine.finite import count_values, find
from warmstart.engine.gather import Gatherer
from warmstart.engine.progress import Progress
from warmstart.engine.reader import Reader
from warmstart.engine.scanning import NotFinite
from warmstart.memory import staging
from warmstart.series.opening import Opened
from warmstart.stores.locate import Location
from warmstart.transforms.stage import Transform


@dataclass(frozen=True, slots=True)
class Verdict:
    name: str
    format: str
    checksummed: bool
    floating: int  # how many tensors were looked through
    found: dict[str, NotFinite]
    rightly_infinite: int  # how many tensors of bookkeeping have been left out of those


def check(
    source: Location, at: str | None, select: list[str] | None, exclude: list[str] | None, progress: Progress | None
) -> Verdict:
    """Raise CorruptError if any byte is damaged. Only what the three options leave is looked through."""
    transform = Transform(at, select, exclude)
    with Opened(source) as index:
        floats = _floats_of(index, transform)
        counts = find(floats, Reader(index), progress)
        found = _faults_among(counts, floats, index)
    count, not_finite = len(floats), len(counts)
    for rank in range(1, index.details.ranks or 1) if index.details.per_rank_state else ():
        with Opened(source, rank=rank) as view:
            own = {name: each for name, each in _floats_of(view, transform).items() if _is_own(each, view)}
            counts = count_values(own, Reader(view), None)
            found.update({f"{name} of rank {rank}": each for name, each in _faults_among(counts, own, view).items()})
            count, not_finite = count + len(own), not_finite + len(counts)
    return Verdict(index.name, index.format, index.checksummed, count, found, not_finite - len(found))


def _faults_among(counts: dict[str, NotFinite], floats: dict[str, Tensor], index: Index) -> dict[str, NotFinite]:
    rightful = rightful_infinities(index) if counts else {}

    def is_fault(tensor: Tensor, count: NotFinite) -> bool:
        allowed = rightful.get(view_key(tensor))
        return bool(count.nan) or allowed is None or not _infinities_in(tensor, index) <= allowed

    return {name: count for name, count in counts.items() if is_fault(floats[name], count)}


def _infinities_in(tensor: Tensor, index: Index) -> set[float]:
    found: set[float] = set()
    tensors, gatherer = {tensor.name: tensor}, Gatherer(Reader(index))
    with staging.borrowed() as buffer:
        for task in scanning.tasks_of(tensors):
            scanning.bring(task, tensors, gatherer, buffer)
            for slot in task:
                for values in scanning.wide_values(buffer, tensor.dtype, slot.at_bytes, slot.nbytes):
                    found.update(np.unique(values[np.isinf(values)]).tolist())
    return found


def _floats_of(index: Index, transform: Transform) -> dict[str, Tensor]:
    _, tensors = transform.apply(index.tree, index.tensors, index.name)
    return scanning.floats_of(index, tensors)


def _is_own(tensor: Tensor, view: Index) -> bool:
    """Tell whether a rank's tensor may be other than rank 0's of that name."""
    is_on_some_ranks = type(tensor.base) is Sharded and tensor.base.ranks is not None
    return view.format != "warmstart" or tensor.base in view.own_bases or is_on_some_ranks
