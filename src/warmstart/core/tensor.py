"""A typed, strided view of bytes, whether they lie in memory or in a file."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from warmstart.core.dtype import UINT8, DType, dtype_named, to_numpy
from warmstart.core.limits import MAX_DIMENSIONS
from warmstart.core.storage import BufferLease, Storage
from warmstart.errors import FormatError, LimitError

Shape = tuple[int, ...]


class Box(NamedTuple):
    """A rectangular part of a tensor."""

    starts: Shape
    sizes: Shape


# How a tensor's bytes differ from its values in little-endian order.
SWAPPED, CONJUGATED, NEGATED = 1, 2, 4


class Traits(msgspec.Struct, frozen=True, omit_defaults=True, cache_hash=True):
    """What a tensor was in the program that saved it."""

    framework: str | None = None
    device: str = "cpu"
    requires_grad: bool = False
    parameter: bool = False
    big_endian: bool = False
    weak_type: bool = False  # a JAX array that promotes as a Python number does
    packed_shape: Shape | None = None  # the shape in values, where several share a byte


NO_TRAITS = Traits()


class Placement(msgspec.Struct, frozen=True, array_like=True):
    """Where a stored tensor goes in memory, if not as it lies in the file. Equal groups share memory."""

    strides: Shape
    offset: int = 0
    group: str | None = None


class Base(Protocol):
    """The bytes that a tensor views. `core.bases` has the kinds, some of which are made of tensors."""

    @property
    def nbytes(self) -> int: ...


class Tensor(msgspec.Struct, eq=False, gc=False):
    """A view of a base: memory, a place in a file, pieces or a computation. Offset and strides count bytes."""

    base: Base
    dtype: DType
    shape: Shape
    nbytes: int
    traits: Traits = NO_TRAITS
    name: str = ""
    offset: int = 0
    strides: Shape | None = None  # None is row-major
    encoding: int = 0
    placement: Placement | None = None
    lease: object = None

    @property
    def storage(self) -> Storage:
        """The Storage that this views, for a view that is known to be of memory."""
        return self.base  # type: ignore[return-value]

    def numpy(self) -> NDArray[Any]:
        """Return an array that shares this view's host memory."""
        dtype = to_numpy(self.dtype)
        dtype = dtype.newbyteorder(">") if self.encoding & SWAPPED else dtype
        if not self.nbytes:
            return np.empty(self.shape, dtype)
        return np.ndarray(self.shape, dtype, self.storage.numpy(), self.offset, self.strides)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_view, (self.base, self.dtype, self.shape, self.strides, self.offset)

    def __repr__(self) -> str:
        return f"Tensor({self.dtype}, {self.shape}, {self.base!r})"


ReadRequest = tuple[Tensor, Tensor | None]  # a source, and the memory that it goes to; nowhere means only to check it


def storage_view(
    storage: Storage, dtype: object, shape: Sequence[int] | None, strides: Sequence[int] | None, offset: int
) -> Tensor:
    """Do what `Storage.view` promises."""
    element = dtype_named(dtype)
    if shape is None:
        shape = (storage.nbytes // element.itemsize - offset,)
    tensor = checked_view(storage, element, shape, strides, offset, ValueError)
    tensor.lease = BufferLease(storage)
    return tensor


def _unpickle_view(storage: Storage, dtype: DType, shape: Shape, strides: Shape | None, offset: int) -> Tensor:
    steps = None if strides is None else [stride // dtype.itemsize for stride in strides]
    return storage_view(storage, dtype, shape, steps, offset // dtype.itemsize)


def view_key(tensor: Tensor) -> tuple[object, ...]:
    """Give equal keys to tensors that view the same bytes in the same way. The base comes first."""
    return tensor.base, tensor.offset, tensor.dtype, tensor.shape, tensor.strides, tensor.encoding


def dense(base: Base, dtype: DType, shape: Shape, offset: int = 0) -> Tensor:
    return Tensor(base, dtype, shape, math.prod(shape) * dtype.itemsize, offset=offset)


def row_major(shape: Sequence[int], itemsize: int) -> Shape:
    strides = []
    for size in reversed(shape):
        strides.append(itemsize)
        itemsize *= size or 1
    return tuple(reversed(strides))


def strides_of(tensor: Tensor) -> Shape:
    return tensor.strides or row_major(tensor.shape, tensor.dtype.itemsize)


def normal_strides(shape: Shape, strides: Shape, itemsize: int) -> Shape | None:
    return None if 0 in shape or strides == row_major(shape, itemsize) else strides


def is_contiguous(tensor: Tensor) -> bool:
    if tensor.strides is None:
        return True
    wanted = row_major(tensor.shape, tensor.dtype.itemsize)
    return all(size == 1 or a == b for size, a, b in zip(tensor.shape, tensor.strides, wanted))


def span(tensor: Tensor) -> tuple[int, int]:
    """Return the first byte of the base that the view touches, and the one after its last."""
    if tensor.strides is None or not tensor.nbytes:
        return tensor.offset, tensor.offset + tensor.nbytes
    reaches = [(size - 1) * stride for size, stride in zip(tensor.shape, tensor.strides)]
    return (
        tensor.offset + sum(reach for reach in reaches if reach < 0),
        tensor.offset + sum(reach for reach in reaches if reach > 0) + tensor.dtype.itemsize,
    )


def is_dense(tensor: Tensor) -> bool:
    """Tell whether the view touches each byte of its span exactly once."""
    step = tensor.dtype.itemsize
    for stride, size in sorted((abs(b), a) for a, b in zip(tensor.shape, tensor.strides or ()) if a > 1):
        if stride != step:
            return False
        step *= size
    return True


def compact_strides(tensor: Tensor) -> Shape | None:
    """Return strides with the same order of dimensions and no gaps, or None for row-major."""
    if tensor.strides is None or (is_dense(tensor) and min(tensor.strides) > 0):
        return tensor.strides
    old, new, step = tensor.strides, [0] * len(tensor.shape), tensor.dtype.itemsize
    for axis in sorted(range(len(old)), key=lambda axis: (abs(old[axis]), -axis)):
        new[axis], step = step, step * tensor.shape[axis]
    compact = replace(tensor, strides=tuple(new))
    return None if is_contiguous(compact) else compact.strides


def restrided(tensor: Tensor, shape: Shape, strides: Shape, offset: int) -> Tensor:
    itemsize = tensor.dtype.itemsize
    normal = normal_strides(shape, strides, itemsize)
    return replace(tensor, shape=shape, nbytes=math.prod(shape) * itemsize, strides=normal, offset=offset)


def distinct(tensor: Tensor) -> Tensor:
    """Return the view without its expanded (stride 0) repeats."""
    if tensor.strides is None or 0 not in tensor.strides:
        return tensor
    shape = tuple(size if stride else 1 for size, stride in zip(tensor.shape, tensor.strides))
    return restrided(tensor, shape, tensor.strides, tensor.offset)


def covering(tensor: Tensor, start: int, stop: int) -> Tensor:
    """Return a flat view of a range of the tensor's base, typed where its encoding needs that."""
    dtype = tensor.dtype if tensor.encoding else UINT8
    flat = dense(tensor.base, dtype, ((stop - start) // dtype.itemsize,), start)
    flat.encoding, flat.name = tensor.encoding, tensor.name
    return flat


def run_of(tensor: Tensor, first: int, count: int) -> Tensor:
    """Return a flat view of some consecutive elements of a contiguous tensor."""
    itemsize = tensor.dtype.itemsize
    return replace(
        tensor, shape=(count,), nbytes=count * itemsize, strides=None, offset=tensor.offset + first * itemsize
    )


def box(tensor: Tensor, starts: Sequence[int], sizes: Sequence[int]) -> Tensor:
    strides = strides_of(tensor)
    return restrided(tensor, tuple(sizes), strides, tensor.offset + sum(map(operator.mul, starts, strides)))


def boxes_of_range(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """Yield the boxes that make up a range of elements in row-major order."""
    if not shape:
        yield Box((), ())
        return
    row = math.prod(shape[1:])
    while start < stop:
        index, within = divmod(start, row)
        rows = 0 if within else (stop - start) // row
        if rows:
            yield Box((index, *[0] * (len(shape) - 1)), (rows, *shape[1:]))
            start += rows * row
        else:
            count = min(row - within, stop - start)
            for starts, sizes in boxes_of_range(shape[1:], within, within + count):
                yield Box((index, *starts), (1, *sizes))
            start += count


def checked_shape(shape: Sequence[int], itemsize: int, error: type[Exception] = FormatError) -> Shape:
    if len(shape) > MAX_DIMENSIONS:
        raise LimitError(f"a tensor has {len(shape)} dimensions; the limit is {MAX_DIMENSIONS}.")
    sizes = tuple(map(operator.index, shape))
    if any(not 0 <= size < 1 << 63 for size in sizes):
        raise error("a tensor's shape has a negative or impossibly large size")
    if math.prod(size or 1 for size in sizes) * (itemsize or 1) >= 1 << 63:
        raise error(f"shape {sizes} is too large to address")
    return sizes


def checked_view(
    base: Base,
    dtype: DType,
    shape: Sequence[int],
    strides: Sequence[int] | None,
    offset: int,
    error: type[Exception] = FormatError,
    unit_bytes: int | None = None,
) -> Tensor:
    """Return a view that is known to stay inside its base. Strides and offset count elements, or units."""
    unit = dtype.itemsize if unit_bytes is None else unit_bytes
    tensor = dense(base, dtype, checked_shape(shape, dtype.itemsize, error), operator.index(offset) * unit)
    if not dtype.itemsize and 0 not in tensor.shape:
        raise error(f"a tensor has elements of {dtype}, which take no bytes")
    if strides is not None:
        if len(strides) != len(shape):
            raise error(f"shape {tensor.shape} has {len(strides)} strides")
        steps = tuple(operator.index(stride) * unit for stride in strides)
        if any(abs(step) >= 1 << 63 for step in steps):
            raise error("a tensor has an impossibly large stride")
        tensor.strides = normal_strides(tensor.shape, steps, dtype.itemsize)
    if not tensor.nbytes:
        tensor.offset = 0
    start, stop = span(tensor)
    if start < 0 or stop > base.nbytes:
        raise error(f"a view of shape {tensor.shape} reaches outside its storage of {base.nbytes} bytes")
    return tensor
