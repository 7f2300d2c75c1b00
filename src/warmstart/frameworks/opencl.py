"""pyopencl's arrays."""

from __future__ import annotations

from typing import Any

import pyopencl
import pyopencl.array

from warmstart.core import dtype as dtypes
from warmstart.core.device import Device
from warmstart.core.dtype import DType
from warmstart.core.storage import borrow, host_storage
from warmstart.core.tensor import Shape, Tensor, Traits, dense, normal_strides, strides_of
from warmstart.devices.opencl_contexts import array_queue
from warmstart.errors import UnsupportedError
from warmstart.frameworks.arrays import Adapter, Filling, Memo

_TRAITS = Traits("opencl", "opencl")


class _OpenCl(Adapter):
    def capture(self, value: Any, memo: Memo) -> Tensor:
        tensor = dense(host_storage(0), *self.describe(value))
        tensor.traits = _TRAITS
        if not tensor.nbytes:
            return tensor
        buffer = value.base_data
        if not isinstance(buffer, pyopencl.MemoryObjectHolder):
            raise UnsupportedError("is in shared virtual memory. Use an array with an ordinary buffer")
        # Our copies run on queues of their own, so whatever was enqueued for this array must finish first.
        value.finish()
        if value.queue is not None:
            value.queue.finish()
        key = ("opencl", buffer.int_ptr)
        tensor.base = memo.setdefault(key, borrow(buffer, None, buffer.size, Device("opencl")))
        tensor.offset = int(value.offset)
        tensor.strides = normal_strides(tensor.shape, tuple(map(int, value.strides)), tensor.dtype.itemsize)
        return tensor

    def describe(self, value: Any) -> tuple[DType, Shape]:
        return dtypes.from_numpy(value.dtype), tuple(map(int, value.shape))

    def fill(self, value: Any, src: Tensor, memo: Memo) -> Filling:
        return [(src, self.capture(value, memo))], lambda: value

    def blank_like(self, value: Any) -> Any:
        return pyopencl.array.empty(value.queue or array_queue(value.context), value.shape, value.dtype)

    def duplicate(self, value: Any) -> Any:
        return value.copy()

    def wrap(self, view: Tensor, memo: Memo) -> Any:
        buffer, dtype = view.storage.buffer, dtypes.to_numpy(view.dtype)
        queue = array_queue(buffer.context)
        return pyopencl.array.Array(queue, view.shape, dtype, data=buffer, offset=view.offset, strides=strides_of(view))


ADAPTER = _OpenCl()
