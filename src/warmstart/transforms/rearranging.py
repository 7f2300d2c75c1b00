"""Slices, transposes and joins tensors without reading them, whether they are stored whole or in pieces."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from warmstart.core import pieces
from warmstart.core.bases import Computed, Sharded, is_addressable, part_of, pieces_in
from warmstart.core.pieces import PlacedTensor
from warmstart.core.tensor import Box, Shape, Tensor, restrided, row_major, strides_of


def can_be_a_piece(tensor: Tensor) -> bool:
    return type(tensor.base) is not Computed or all(map(is_addressable, tensor.base.inputs))


def strided_view(whole: Tensor, shape: Shape, steps: Shape, first: int) -> Tensor | None:
    """View a tensor as if it lay row-major, with steps that count elements. None: only a copy could give that."""
    width = whole.dtype.itemsize
    if (shape, steps, first) == (whole.shape, row_major(whole.shape, 1), 0):
        return replace(whole, placement=None)
    if is_addressable(whole):
        strides = tuple(step * width for step in steps)
        return replace(restrided(whole, shape, strides, whole.offset + first * width), placement=None)
    if 0 in shape or not can_be_a_piece(whole):
        return None
    axes_by_step = {step: axis for axis, step in enumerate(row_major(whole.shape, 1)) if whole.shape[axis] > 1}
    axes = [axes_by_step.get(step) if size > 1 else None for size, step in zip(shape, steps)]
    sizes = dict(zip(axes, shape))
    starts = [first // step % size for size, step in zip(whole.shape, row_major(whole.shape, 1))]
    taken = [sizes.get(axis, 1) for axis in range(len(whole.shape))]
    if math.prod(taken) != math.prod(shape) or any(map(operator.gt, map(operator.add, starts, taken), whole.shape)):
        return None
    return _joined(whole, shape, [_with_axes(piece, axes) for piece in _pieces_of(part_of(whole, starts, taken))])


def concatenated(parts: Sequence[Tensor], axis: int) -> Tensor:
    """The parts have one dtype, and one shape but for that axis."""
    placed, reach = [], 0
    for part in parts:
        for starts, values in _pieces_of(part):
            placed.append(PlacedTensor((*starts[:axis], starts[axis] + reach, *starts[axis + 1 :]), values))
        reach += part.shape[axis]
    return _joined(parts[0], (*parts[0].shape[:axis], reach, *parts[0].shape[axis + 1 :]), placed)


def _joined(like: Tensor, shape: Shape, placed: list[PlacedTensor]) -> Tensor:
    if len(placed) == 1:
        return replace(placed[0].values, traits=like.traits, name=like.name, placement=None)
    boxes = [Box(starts, values.shape) for starts, values in placed]
    joined = pieces.lazily_joined(like.dtype, shape, boxes, [values for _, values in placed].__getitem__)
    return replace(joined, traits=like.traits, name=like.name)


def _pieces_of(tensor: Tensor) -> Iterable[PlacedTensor]:
    if type(tensor.base) is Sharded:
        return itertools.starmap(PlacedTensor, pieces_in(tensor, tensor.base))
    return [PlacedTensor((0,) * len(tensor.shape), tensor)]


def _with_axes(piece: PlacedTensor, axes: Sequence[int | None]) -> PlacedTensor:
    """Put a piece's axes in this order. None is a new one of size 1, and those that are left out have size 1."""
    starts, values = piece
    shape = tuple(1 if axis is None else values.shape[axis] for axis in axes)
    strides = tuple(values.dtype.itemsize if axis is None else strides_of(values)[axis] for axis in axes)
    return PlacedTensor(
        tuple(0 if axis is None else starts[axis] for axis in axes), restrided(values, shape, strides, values.offset)
    )
