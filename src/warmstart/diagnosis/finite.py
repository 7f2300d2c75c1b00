"""Checks a checkpoint for NaN and infinity, in every rank's view of it."""

from __future__ import annotations

from dataclasses import dataclass

from warmstart.core.bases import Sharded
from warmstart.core.index import Index
from warmstart.core.tensor import Tensor
from warmstart.engine import scanning
from warmstart.engine.finite import count_values, find
from warmstart.engine.progress import Progress
from warmstart.engine.reader import Reader
from warmstart.engine.scanning import NotFinite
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


def check(
    source: Location, at: str | None, select: list[str] | None, exclude: list[str] | None, progress: Progress | None
) -> Verdict:
    """Raise CorruptError if any byte is damaged. Only what the three options leave is looked through."""
    transform = Transform(at, select, exclude)
    with Opened(source) as index:
        floats = _floats_of(index, transform)
        found = find(floats, Reader(index), progress)
    count = len(floats)
    for rank in range(1, index.details.ranks or 1) if index.details.per_rank_state else ():
        with Opened(source, rank=rank) as view:
            own = {name: each for name, each in _floats_of(view, transform).items() if _is_own(each, view)}
            counts = count_values(own, Reader(view), None)
            found.update({f"{name} of rank {rank}": each for name, each in counts.items()})
            count += len(own)
    return Verdict(index.name, index.format, index.checksummed, count, found)


def _floats_of(index: Index, transform: Transform) -> dict[str, Tensor]:
    _, tensors = transform.apply(index.tree, index.tensors, index.name)
    return scanning.floats_of(index, tensors)


def _is_own(tensor: Tensor, view: Index) -> bool:
    """Tell whether a rank's tensor may be other than rank 0's of that name."""
    is_on_some_ranks = type(tensor.base) is Sharded and tensor.base.ranks is not None
    return view.format != "warmstart" or tensor.base in view.own_bases or is_on_some_ranks
