"""Checks a checkpoint and keeps its data, so that a restore which follows needs no second read."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from warmstart.core.bases import Extent, HeldData
from warmstart.core.dtype import UINT8
from warmstart.core.index import Index
from warmstart.core.limits import MIB, PAGE_BYTES, round_up
from warmstart.core.storage import Storage
from warmstart.core.tensor import dense
from warmstart.engine import fill
from warmstart.engine.reader import Reader
from warmstart.engine.snapshot import Buffers
from warmstart.memory import room, staging

_SPARE_BYTES = 256 * MIB


def holding_bytes(extents: list[Extent]) -> int:
    return sum(round_up(extent.nbytes, PAGE_BYTES) for extent in extents)


@contextlib.contextmanager
def checked(index: Index, extents: list[Extent], buffers: Buffers, machine_bytes: int = 0) -> Iterator[None]:
    """Raise CorruptError unless these contents of the index are sound. Within the block, they are read from memory.

    That memory is a snapshot's buffer, which the next save finds ready. Where memory is short, nothing is kept.
    `machine_bytes` is what all the processes of this machine are about to hold, if there are several.
    """
    buffer = _buffer_for(extents, buffers, machine_bytes)
    if buffer is None:
        fill.read([(dense(extent, UINT8, (extent.nbytes,)), None) for extent in extents], Reader(index))
        yield
        return
    try:
        _hold(index, extents, buffer)
        yield
    finally:
        for extent in extents:
            extent.file.held = None
        buffers.give_back(buffer)


def _buffer_for(extents: list[Extent], buffers: Buffers, machine_bytes: int) -> Storage | None:
    nbytes = holding_bytes(extents)
    if not nbytes or not all(extent.file.sums for extent in extents):
        return None
    # The restore may need as much again, for an optimizer that has no state yet or a model on the meta device.
    needed_bytes = 2 * max(nbytes, machine_bytes) + _SPARE_BYTES
    is_small = nbytes <= staging.BUFFER_BYTES  # a second read would take as much
    if not is_small and needed_bytes > room.available_bytes() + buffers.spare_bytes:
        buffers.release()
        return None
    try:
        return buffers.take(nbytes, None)
    except MemoryError:
        return None


def _hold(index: Index, extents: list[Extent], buffer: Storage) -> None:
    jobs, at_bytes = [], 0
    for extent in extents:
        shape = (extent.nbytes,)
        jobs.append((dense(extent, UINT8, shape), dense(buffer, UINT8, shape, at_bytes)))
        at_bytes += round_up(extent.nbytes, PAGE_BYTES)
    fill.read(jobs, Reader(index))
    for extent, (_, place) in zip(extents, jobs):
        extent.file.held = HeldData(buffer, extent.offset_bytes, place.offset)
