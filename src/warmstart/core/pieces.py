"""Makes one tensor of the pieces that another tool's checkpoint keeps it in."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from warmstart.core import dtype as dtypes
from warmstart.core.allowance import Allowance
from warmstart.core.bases import DataFile, Extent, Sharded, check_tiling
from warmstart.core.dtype import DType
from warmstart.core.source import BytesSource
from warmstart.core.tensor import Box, Shape, Tensor, Traits, boxes_of_range, dense, is_contiguous, run_of
from warmstart.errors import FormatError, printable

NUMPY = Traits("numpy")


class PlacedTensor(NamedTuple):
    starts: Shape
    values: Tensor


def lazily_joined(dtype: DType, shape: Shape, boxes: Sequence[Box], piece: Callable[[int], Tensor]) -> Tensor:
    """The boxes must be known to cover the shape exactly once."""
    return dense(Sharded(math.prod(shape) * dtype.itemsize, boxes, piece), dtype, shape)


def joined(name: str, shape: Shape, pieces: Sequence[PlacedTensor]) -> Tensor:
    """Join boxes of a tensor, having checked that they cover it."""
    first = pieces[0].values
    if any(piece.values.dtype != first.dtype for piece in pieces):
        raise FormatError(f"the pieces of {printable(name)!r} differ in dtype, so they are from different saves.")
    pieces = [piece for piece in pieces if piece.values.nbytes]
    boxes = [Box(piece.starts, piece.values.shape) for piece in pieces]
    check_tiling(name, shape, boxes)
    return _whole(first, shape, boxes, [piece.values for piece in pieces])


def from_runs(name: str, shape: Shape, runs: Sequence[Tensor]) -> Tensor:
    """Join flat runs of elements, which follow one another in row-major order."""
    boxes, parts, start = [], [], 0
    for run in runs:
        if run.dtype != runs[0].dtype or not is_contiguous(run):
            raise FormatError(f"the pieces of {printable(name)!r} are not runs of one dtype.")
        count, used = math.prod(run.shape), 0
        for starts, sizes in boxes_of_range(shape, start, start + count) if count and 0 not in shape else ():
            boxes.append(Box(starts, sizes))
            parts.append(replace(run_of(run, used, math.prod(sizes)), shape=sizes))
            used += math.prod(sizes)
        start += count
    if start != math.prod(shape):
        raise FormatError(f"the pieces of {printable(name)!r} have {start} values, and its shape is {shape}.")
    return _whole(runs[0], shape, boxes, parts)


def _whole(like: Tensor, shape: Shape, boxes: Sequence[Box], parts: list[Tensor]) -> Tensor:
    tensor = lazily_joined(like.dtype, shape, boxes, parts.__getitem__)
    assert type(tensor.base) is Sharded
    tensor.base.seen.update(enumerate(parts))
    tensor.traits = Traits(like.traits.framework, like.traits.device)
    return tensor


def grid(shape: Shape, cell: Shape, allowance: Allowance) -> list[Box]:
    """Cut a shape into equal cells, in row-major order. Those at its far edges may be smaller."""
    if 0 in shape:
        return []
    allowance.spend(objects=8 * math.prod(-(-size // step) for size, step in zip(shape, cell, strict=True)))
    corners = itertools.product(*(range(0, size, step) for size, step in zip(shape, cell)))
    boxes = []
    for starts in corners:
        sizes = tuple(min(step, size - at) for at, step, size in zip(starts, cell, shape))
        boxes.append(Box(starts, sizes))
    return boxes


def of_array(name: str, array: NDArray[Any]) -> Tensor:
    """Stand for values that are already in memory."""
    array = array.astype(array.dtype.newbyteorder("<"), copy=False) if dtypes.is_big_endian(array.dtype) else array
    source = BytesSource(name, array.tobytes())
    tensor = dense(Extent(DataFile(source), 0, array.nbytes), dtypes.from_numpy(array.dtype), np.shape(array))
    tensor.traits = NUMPY
    return tensor
