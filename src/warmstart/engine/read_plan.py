"""Turns "these tensors into that memory" into reads of a few MiB each. Pure: reads no data."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from warmstart.memory.staging import BLOCK_BYTES
from warmstart.model.bases import DataFile, Extent, extent_of
from warmstart.model.collector import without_collections
from warmstart.model.dtype import UINT8
from warmstart.model.limits import KIB, MIB
from warmstart.model.storage import Storage
from warmstart.model.tensor import ReadRequest, Tensor, box, is_contiguous, restrided, span, strides_of

# (offset in the file, length, destination, offset there, extent, views). Without views the bytes are
# copied as they are. With them, the first is a view of the bytes read, and the second is filled from it.
Move = tuple[int, int, Storage | None, int, Extent, tuple[Tensor, Tensor] | None]

_BOX_BYTES = MIB
_GAP_BYTES = 64 * KIB  # reading through a smaller gap is cheaper than another request


@dataclass(slots=True)
class Read:
    file: DataFile
    start_bytes: int
    stop_bytes: int
    moves: list[Move]


def is_flat(src: Tensor, dst: Tensor) -> bool:
    return src.encoding == dst.encoding and is_contiguous(src) and is_contiguous(dst)


@without_collections
def plan_reads(jobs: Iterable[ReadRequest], checked: bool) -> list[Read]:
    by_file: dict[DataFile, list[Move]] = {}
    file, origin = None, 0
    moves: list[Move] = []
    for src, dst in jobs:
        if not (nbytes := src.nbytes):
            continue
        extent = src.base if type(src.base) is Extent else extent_of(src.base)
        if extent.file is not file:
            file = extent.file
            moves, origin = by_file.setdefault(file, []), file.sums.start_bytes if file.sums else 0
        if dst is None:
            start, stop = span(src)
            start, nbytes, storage, at = extent.offset_bytes + start, stop - start, None, 0
        else:
            if src.strides or dst.strides or src.encoding != dst.encoding:
                src, dst = in_file_order(src, dst)
                if not is_flat(src, dst):
                    moves += _box_moves(extent, src, dst)
                    continue
            start, nbytes, storage, at = extent.offset_bytes + src.offset, src.nbytes, dst.storage, dst.offset
        while nbytes > (room := BLOCK_BYTES - (start - origin) % BLOCK_BYTES):
            moves.append((start, room, storage, at, extent, None))
            start, at, nbytes = start + room, at + room, nbytes - room
        moves.append((start, nbytes, storage, at, extent, None))
    return [read for file, moves in by_file.items() for read in _batch(file, moves, checked)]


def _batch(file: DataFile, moves: list[Move], checked: bool) -> list[Read]:
    """Gather the moves that start in one block, and widen each read to whole checksum blocks."""
    sums = file.sums if checked else None
    origin = file.sums.start_bytes if file.sums else 0
    unit = sums.block_bytes if sums else 1
    gap = max(0 if sums else _GAP_BYTES, file.source.request_bytes)
    moves.sort(key=operator.itemgetter(0))
    reads: list[Read] = []
    read, block_stop = Read(file, 0, 0, []), -1
    for move in moves:
        start = move[0]
        if start >= block_stop or start - (start - origin) % unit > read.stop_bytes + gap:
            read = Read(file, start - (start - origin) % unit, start, [])
            reads.append(read)
            block_stop = start + BLOCK_BYTES - (start - origin) % BLOCK_BYTES
        read.moves.append(move)
        if (stop := start + move[1]) > read.stop_bytes:
            read.stop_bytes = min(stop + (origin - stop) % unit, sums.stop_bytes) if sums else stop
    return reads


def in_file_order(src: Tensor, dst: Tensor) -> tuple[Tensor, Tensor]:
    """Reorder and flip both views alike, so that src runs forwards through the file."""
    axes, src_offset, dst_offset = [], src.offset, dst.offset
    for size, src_step, dst_step in zip(src.shape, strides_of(src), strides_of(dst)):
        if size > 1 and (src_step or dst_step):
            if src_step < 0:
                src_offset, dst_offset = (src_offset + (size - 1) * src_step, dst_offset + (size - 1) * dst_step)
                src_step, dst_step = -src_step, -dst_step
            axes.append((src_step, dst_step, size))
    axes.sort(reverse=True)
    if src.dtype.itemsize > 16:  # a record can be larger than a box
        axes.append((1, 1, src.dtype.itemsize))
        src, dst = replace(src, dtype=UINT8), replace(dst, dtype=UINT8)
    src_steps, dst_steps, shape = zip(*axes) if axes else ((), (), ())
    return restrided(src, shape, src_steps, src_offset), restrided(dst, shape, dst_steps, dst_offset)


def _box_moves(extent: Extent, src: Tensor, dst: Tensor) -> Iterator[Move]:
    start, stop = span(src)
    if stop - start <= _BOX_BYTES:
        yield extent.offset_bytes + start, stop - start, None, 0, extent, (src, dst)
        return
    strides = strides_of(src)
    axis = next(axis for axis, size in enumerate(src.shape) if size > 1 and strides[axis])
    size, inner_bytes = src.shape[axis], stop - start - (src.shape[axis] - 1) * strides[axis]
    rows = max(1, (_BOX_BYTES - inner_bytes) // strides[axis] + 1)
    starts, sizes = [0] * len(src.shape), list(src.shape)
    for row in range(0, size, rows):
        starts[axis], sizes[axis] = row, min(rows, size - row)
        yield from _box_moves(extent, box(src, starts, sizes), box(dst, starts, sizes))
