"""Reads many views that interleave in one stretch of a file, as the columns of a matrix do.

Read one by one, each would go through the whole stretch. Here the stretch is read once, a window at a time.
"""

from __future__ import annotations

from dataclasses import dataclass

from msgspec.structs import replace

from warmstart.core import overlap
from warmstart.core.bases import Computed
from warmstart.core.dtype import UINT8
from warmstart.core.limits import KIB, MIB
from warmstart.core.storage import host_storage
from warmstart.core.tensor import ReadRequest, Tensor, box, dense, span, strides_of
from warmstart.engine.progress import ProgressCounter
from warmstart.engine.read_plan import in_file_order
from warmstart.engine.reader import Reader
from warmstart.memory.elements import copy_elements

_LEAST_PASSES = 16  # over the same bytes, from which on one pass is worth a second copy
_LEAST_WINDOW_BYTES = 8 * MIB
_WINDOW_BYTES_PER_VIEW = 32 * KIB  # so that each copy is worth its call, however many views there are
_LONGEST_ROW_BYTES = MIB


@dataclass(slots=True)
class _Rows:
    """A job whose source is rows at even steps through the file."""

    job: ReadRequest
    source: Tensor
    destination: Tensor
    step_bytes: int
    row_bytes: int


def read_interleaved(
    jobs: list[ReadRequest], reader: Reader, counter: ProgressCounter, threads: int
) -> list[ReadRequest]:
    """Carry out the jobs that interleave, and return the others."""
    strided = [job for job in jobs if job[0].strides and type(job[0].base) is not Computed]
    if len(strided) < _LEAST_PASSES:
        return jobs
    by_base: dict[object, list[_Rows]] = {}
    for job in strided:
        if (rows := _as_rows(job)) is not None:
            by_base.setdefault(rows.source.base, []).append(rows)
    done: set[int] = set()
    for group in by_base.values():
        start, stop = overlap.hull([rows.source for rows in group])
        spanned_bytes = sum(high - low for low, high in (span(rows.source) for rows in group))
        if spanned_bytes >= _LEAST_PASSES * (stop - start):
            _read_windows(group, start, stop, reader, counter, threads)
            done.update(id(rows.job) for rows in group)
    return [job for job in jobs if id(job) not in done]


def _as_rows(job: ReadRequest) -> _Rows | None:
    source, destination = job
    if destination is None or destination.storage.address is None or not source.nbytes:
        return None
    source, destination = in_file_order(source, destination)
    if not source.shape or not (step_bytes := strides_of(source)[0]):
        return None
    start, stop = span(source)
    row_bytes = stop - start - (source.shape[0] - 1) * step_bytes
    return _Rows(job, source, destination, step_bytes, row_bytes) if row_bytes <= _LONGEST_ROW_BYTES else None


def _read_windows(
    group: list[_Rows], start: int, stop: int, reader: Reader, counter: ProgressCounter, threads: int
) -> None:
    window_bytes = max(_LEAST_WINDOW_BYTES, _WINDOW_BYTES_PER_VIEW * len(group))
    reach_bytes = window_bytes + max(rows.row_bytes for rows in group)  # a row belongs to the window that it starts in
    scratch = host_storage(min(reach_bytes, stop - start))
    for low in range(start, stop, window_bytes):
        shape = (min(reach_bytes, stop - low),)
        reader.fetch([(dense(group[0].source.base, UINT8, shape, low), dense(scratch, UINT8, shape))], None, threads)
        for rows in group:
            source = rows.source
            first = max(0, -((source.offset - low) // rows.step_bytes))
            last = min(source.shape[0], -((source.offset - low - window_bytes) // rows.step_bytes))
            if first < last:
                starts, sizes = (first, *[0] * (len(source.shape) - 1)), (last - first, *source.shape[1:])
                part = box(source, starts, sizes)
                copy_elements(
                    replace(part, base=scratch, offset=part.offset - low), box(rows.destination, starts, sizes)
                )
                counter.advance(part.nbytes)
        counter.report()
