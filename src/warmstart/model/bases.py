"""Where a tensor's bytes come from, when they are not simply in memory."""

from __future__ import annotations

import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from warmstart.errors import CorruptError, FormatError, printable
from warmstart.model.dtype import DType
from warmstart.model.source import Source
from warmstart.model.tensor import Shape, Tensor, box


@dataclass(frozen=True, slots=True)
class BlockSums:
    """XXH3 checksums of equal blocks, from start to stop."""

    start_bytes: int
    stop_bytes: int
    block_bytes: int
    digests: Sequence[int]


@dataclass(slots=True, eq=False)
class DataFile:
    source: Source
    sums: BlockSums | None = None


class DamagedRange(CorruptError):
    """Bytes that fail their checksum. The engine turns this into an error that names their tensors."""

    def __init__(self, source: Source, start_bytes: int, stop_bytes: int) -> None:
        super().__init__(f"{source.name}: bytes {start_bytes} to {stop_bytes} do not match their checksum")
        self.source, self.start_bytes, self.stop_bytes = source, start_bytes, stop_bytes


class Extent(msgspec.Struct, eq=False, gc=False):
    """A run of bytes in a file."""

    file: DataFile
    offset_bytes: int
    nbytes: int
    crc32: int | None = None


class Deferred:
    """An extent that takes a read to find, so it is looked for only when its bytes are needed."""

    def __init__(self, nbytes: int, find: Callable[[], Extent]) -> None:
        self.nbytes, self._find = nbytes, find
        self.found: Extent | None = None

    def extent(self) -> Extent:
        if self.found is None:
            self.found = self._find()
        return self.found


def extent_of(base: Extent | Deferred) -> Extent:
    return base if isinstance(base, Extent) else base.extent()


@dataclass(frozen=True, slots=True, eq=False)
class Sharded:
    """A tensor kept as boxes. `piece(i)` gives the values of `boxes[i]`, which is (starts, sizes)."""

    nbytes: int
    boxes: Sequence[tuple[Shape, Shape]]
    piece: Callable[[int], Tensor]
    origin: Shape | None = None  # where a tensor over this starts, if it is only a box of the whole
    seen: dict[int, Tensor] = field(default_factory=dict)

    def values(self, number: int) -> Tensor:
        if number not in self.seen:
            self.seen[number] = self.piece(number)
        return self.seen[number]


def part_of(tensor: Tensor, starts: Sequence[int], sizes: Sequence[int]) -> Tensor:
    """Return a box of a tensor in a file, whether it is stored whole or in pieces."""
    if type(tensor.base) is not Sharded:
        part = box(tensor, starts, sizes)
        part.placement = None
        return part
    origin = tuple(map(operator.add, tensor.base.origin or [0] * len(starts), starts))
    nbytes = math.prod(sizes) * tensor.dtype.itemsize
    sharded = Sharded(nbytes, tensor.base.boxes, tensor.base.piece, origin, tensor.base.seen)
    return msgspec.structs.replace(tensor, base=sharded, shape=tuple(sizes), nbytes=nbytes)


def check_tiling(name: str, shape: Shape, boxes: Sequence[tuple[Shape, Shape]]) -> None:
    """Make sure that the boxes cover the shape exactly once, so that no element is left unread."""
    # Signed corners cancel wherever boxes abut, and those of an exact tiling leave only the outer ones.
    corners: Counter[Shape] = Counter()
    whole = ((0,) * len(shape), shape)
    fits = all(len(starts) == len(sizes) == len(shape) and min((0, *sizes)) >= 0 for starts, sizes in boxes)
    split = [axis for axis, size in enumerate(shape) if fits and any((a[axis], b[axis]) != (0, size) for a, b in boxes)]
    if fits and len(split) <= 8:
        for weight, (starts, sizes) in [(-1, whole), *((1, each) for each in boxes)]:
            for far in itertools.product((0, 1), repeat=len(split)):
                corner = tuple(starts[axis] + sizes[axis] * end for axis, end in zip(split, far))
                corners[corner] += weight * (-1) ** sum(far)
        if 0 in shape or not any(corners.values()):
            return
    raise FormatError(f"the pieces of {printable(name)!r} do not cover its shape {shape} exactly once.")


@dataclass(frozen=True, slots=True, eq=False)
class Converted:
    """The row-major values of another tensor, in another dtype."""

    nbytes: int
    source: Tensor
    convert: Callable[[Any, Any], None]  # (values, out), both flat arrays
    dtype: DType
