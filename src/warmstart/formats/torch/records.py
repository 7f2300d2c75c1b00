"""The raw records of the 2016 tar format. All integers are 8 bytes, little-endian."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

from warmstart.core.limits import MAX_DIMENSIONS
from warmstart.errors import FormatError, LimitError


class TensorMetadata(NamedTuple):
    """A tensor's view of its storage, counted in elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


def decode_count(data: bytes | bytearray) -> int:
    count: int = struct.unpack("<q", data)[0]
    if count < 0:
        raise FormatError(f"a storage record has the negative length {count}. The stream is not at a record's start.")
    return count


def decode_tensor(read: Callable[[int], bytes | bytearray]) -> TensorMetadata:
    (dimensions,) = struct.unpack("<i4x", read(8))  # the writer held this in 4 bytes; the others may be junk
    if dimensions > MAX_DIMENSIONS:
        raise LimitError(f"a tensor record has {dimensions} dimensions; the limit is {MAX_DIMENSIONS}.")
    numbers = struct.unpack(f"<{2 * dimensions + 1}q", read(16 * dimensions + 8)) if dimensions >= 0 else (-1,)
    if min(numbers) < 0:
        raise FormatError("a tensor record has a negative number. The stream is not at a record's start.")
    return TensorMetadata(numbers[:dimensions], numbers[dimensions:-1], numbers[-1])


def encode_tensor(shape: Sequence[int], strides: Sequence[int], offset: int) -> bytes:
    if len(shape) != len(strides) or len(shape) > MAX_DIMENSIONS or min(offset, *shape, *strides, 0) < 0:
        raise ValueError(f"a tensor record cannot hold shape {shape}, strides {strides} and offset {offset}")
    return struct.pack(f"<{2 * len(shape) + 2}q", len(shape), *shape, *strides, offset)
