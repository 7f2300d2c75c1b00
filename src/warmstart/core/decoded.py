"""Arrays that only their own library can read. It decodes a block at a time, and the engine takes that for a file."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmstart.core import pieces
from warmstart.core.allocation import Bytes
from warmstart.core.bases import DataFile, Extent, extent_of
from warmstart.core.dtype import DType, to_numpy
from warmstart.core.index import FindExtent
from warmstart.core.limits import MIB
from warmstart.core.source import Source
from warmstart.core.tensor import Box, Shape, Tensor, dense
from warmstart.errors import CorruptError, parsing, printable

_LEAST_BLOCK_BYTES = 4 * MIB
_KEPT_BYTES = 64 * MIB
_MOST_CHUNKS = 4096  # in one block, since a library takes a few KiB for each chunk that one read touches

Decode = Callable[[tuple[slice, ...]], NDArray[Any]]


class DecodedBlocks:
    """One checkpoint's blocks. A block is kept until all of it has been read, or other arrays need the room."""

    def __init__(self, origin: Source) -> None:
        self.origin = origin  # whose name, limits and changes are the blocks'
        self.contents: list[FindExtent] = []
        self._kept: dict[_DecodedBlock, None] = {}
        self._lock = threading.Lock()

    def tensor(self, name: str, dtype: DType, shape: Shape, chunk: Shape, decode: Decode) -> Tensor:
        """`chunk` is the shape that the library decodes at once."""
        boxes = pieces.grid(shape, _block_shape(shape, chunk, dtype.itemsize), self.origin.allowance)
        return self.joined(dtype, shape, boxes, lambda box: self.block(name, dtype, box, decode))

    def chunked(self, name: str, dtype: DType, shape: Shape, chunk: Shape, decode: Decode) -> Tensor:
        """For an array whose chunks are looked up one by one. Each costs time, even if the file has none of them."""
        self.origin.allowance.spend(steps=2 * math.prod(-(-size // step) for size, step in zip(shape, chunk)))
        block_bytes = min(_LEAST_BLOCK_BYTES, _MOST_CHUNKS * math.prod(map(min, shape, chunk)) * dtype.itemsize)
        boxes = pieces.grid(shape, _block_shape(shape, chunk, dtype.itemsize, block_bytes), self.origin.allowance)
        return self.joined(dtype, shape, boxes, lambda box: self.block(name, dtype, box, decode))

    def joined(self, dtype: DType, shape: Shape, boxes: list[Box], piece_at: Callable[[Box], Tensor]) -> Tensor:
        parts = list(map(piece_at, boxes))
        self.contents += [lambda part=part: extent_of(part.base) for part in parts]
        return pieces.lazily_joined(dtype, shape, boxes, parts.__getitem__)

    def block(self, name: str, dtype: DType, box: Box, decode: Decode) -> Tensor:
        block = _DecodedBlock(self, name, dtype, box, decode)
        return dense(Extent(DataFile(block), 0, block.size_bytes), dtype, box.sizes)

    def make_room_for(self, block: _DecodedBlock) -> None:
        with self._lock:
            self._kept = {each: None for each in self._kept if each.data is not None}
            kept_bytes = sum(each.size_bytes for each in self._kept)
            for each in list(self._kept):
                if kept_bytes > _KEPT_BYTES and each.array_name != block.array_name:
                    kept_bytes -= each.size_bytes
                    each.data = None
            self._kept[block] = None


def _block_shape(shape: Shape, chunk: Shape, itemsize: int, block_bytes: int = _LEAST_BLOCK_BYTES) -> Shape:
    """Join small chunks, along the last dimensions first."""
    block = [max(1, min(size, step)) for size, step in zip(shape, chunk, strict=True)]
    for axis in reversed(range(len(shape))):
        times = max(1, block_bytes // (math.prod(block) * itemsize))
        block[axis] = max(1, min(shape[axis], block[axis] * times))
    return tuple(block)


class _DecodedBlock(Source):
    sequential = True  # so that each thread decodes a block of its own

    def __init__(self, blocks: DecodedBlocks, name: str, dtype: DType, box: Box, decode: Decode) -> None:
        self.name, self.size_bytes = blocks.origin.name, math.prod(box.sizes) * dtype.itemsize
        self.array_name, self._blocks, self._dtype, self._box, self._decode = name, blocks, dtype, box, decode
        self.data: Bytes | None = None
        self._unread_bytes = 0
        self._lock = threading.Lock()

    def is_warm(self, offset_bytes: int, nbytes: int) -> bool:
        return True

    def read_into(self, offset_bytes: int, buffer: memoryview) -> None:
        with self._lock:
            if (data := self.data) is None:
                data = self.data = self._decoded()
                self._unread_bytes = self.size_bytes
                self._blocks.make_room_for(self)
            self._unread_bytes -= len(buffer)
            if self._unread_bytes <= 0:
                self.data = None
        np.frombuffer(buffer, np.uint8)[:] = data[offset_bytes : offset_bytes + len(buffer)]

    def _decoded(self) -> Bytes:
        with parsing(self.name, f"the data of {printable(self.array_name)!r}", CorruptError):
            slices = tuple(slice(start, start + size) for start, size in zip(self._box.starts, self._box.sizes))
            values = self._decode(slices)
            values = np.ascontiguousarray(values, to_numpy(self._dtype))
            values = values.reshape(self._box.sizes)  # this raises if the library gave too few or too many
            return values.reshape(-1).view(np.uint8)

    def check_unchanged(self) -> None:
        self._blocks.origin.check_unchanged()
