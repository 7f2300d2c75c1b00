"""NumPy arrays."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from msgspec.structs import replace

from warmstart.core import dtype as dtypes
from warmstart.core.allocation import address_of
from warmstart.core.dtype import DType
from warmstart.core.limits import CACHE_LINE_BYTES
from warmstart.core.overlap import can_hold
from warmstart.core.storage import NOWHERE, Storage, borrow, host_storage
from warmstart.core.tensor import SWAPPED, Shape, Tensor, Traits, dense, normal_strides, span
from warmstart.core.tree import Node, Opaque
from warmstart.core.values import OBJECT_ARRAY
from warmstart.errors import UnsupportedError
from warmstart.frameworks.arrays import HOST, Adapter, Filling, Located, Memo, is_a
from warmstart.frameworks.contracts import Scope, Walk
from warmstart.frameworks.filling import Overwrite
from warmstart.frameworks.plan.records import Step

_LITTLE, _BIG = Traits("numpy"), Traits("numpy", big_endian=True)


def view_of(array: Any, traits: Traits = _LITTLE) -> Tensor:
    """View an array's memory. The storage is exactly the bytes that the array can reach."""
    kind = array.dtype
    tensor = Tensor(NOWHERE, dtypes.from_numpy(kind), array.shape, array.nbytes, traits)
    if kind.byteorder == ">" and dtypes.is_big_endian(kind):
        tensor.traits, tensor.encoding = _BIG, SWAPPED
    flags = array.flags
    if (flags.c_contiguous and not flags.f_contiguous) or (array.ndim < 2 and flags.c_contiguous):
        tensor.base = borrow(array, address_of(array), tensor.nbytes)
        return tensor
    tensor.strides = normal_strides(array.shape, array.strides, kind.itemsize)
    start, stop = span(tensor)
    tensor.base, tensor.offset = borrow(array, array.ctypes.data + start, stop - start), -start
    return tensor


def _can_be_filled(array: Any, view: Tensor, source: Tensor) -> bool:
    return bool(array.flags.writeable) and can_hold(view, source)


class _NumPy(Adapter):
    def capture(self, value: Any, memo: Memo) -> Tensor | Opaque:
        if type(value) is not np.ndarray and is_a(type(value), "numpy.ma", "MaskedArray"):
            raise UnsupportedError("is a masked array. Save its .data and .mask")
        if value.dtype.kind in "OT":
            return Opaque(OBJECT_ARRAY, (value.shape, list(value.flat), value.dtype.kind == "T"))
        if value.size and not value.itemsize:
            raise UnsupportedError("is an array whose elements take no bytes. Save its shape")
        return view_of(value)

    def describe(self, value: Any) -> tuple[DType, Shape] | None:
        return None if value.dtype.hasobject else (dtypes.from_numpy(value.dtype), value.shape)

    def fill(self, value: Any, src: Tensor, memo: Memo) -> Filling:
        dst = view_of(value)
        if not _can_be_filled(value, dst, src):
            dst = replace(dense(host_storage(dst.nbytes), dst.dtype, dst.shape), encoding=dst.encoding)
            value = dst.numpy()
        return [(src, dst)], lambda: value

    def wrap(self, view: Tensor, memo: Memo) -> Any:
        if view.storage.device.kind == "shared":
            from warmstart.frameworks.shared import shared_array

            return shared_array(view)
        return view.numpy()

    def maker(self, like: Tensor) -> Callable[[], tuple[Any, Storage]]:
        shape, dtype, nbytes = like.shape, dtypes.to_numpy(like.dtype), like.nbytes

        def make() -> tuple[Any, Storage]:
            padded = np.empty(nbytes + CACHE_LINE_BYTES, np.uint8)
            address = address_of(padded)
            lead = -address % CACHE_LINE_BYTES
            return np.ndarray(shape, dtype, padded, lead), borrow(padded, address + lead, nbytes)

        return make

    def plain_view(self, value: Any, like: Tensor) -> Tensor | None:
        view = view_of(value)
        return view if view.strides is None and value.flags.writeable else None

    def locate(self, value: Any, src: Tensor, memo: Memo) -> Located | None:
        view = view_of(value)
        view.offset += view.storage.address or 0
        return Located(HOST, view) if _can_be_filled(value, view, src) else None

    def needs_own_memory(self, value: Any, src: Tensor) -> bool:
        return not can_hold(view_of(value), src)

    def identity(self, value: Any) -> object:
        return id(value)

    def host_framework(self, value: Any) -> str:
        return "numpy"

    def blank_like(self, value: Any) -> Any:
        return np.empty_like(value)

    def plan_composite(self, walk: Walk, value: Any, node: Node, name: str, scope: Scope) -> Step | None:
        walk.learn(list(value.flat))
        loaded = walk.load(node, name)
        return Overwrite(self, value, loaded) if loaded and scope.in_place else loaded

    def overwrite(self, value: Any, loaded: Any) -> Any:
        if isinstance(loaded, np.ndarray) and loaded.shape == value.shape and value.flags.writeable:
            value[...] = loaded
            return value
        return loaded


ADAPTER = _NumPy()
