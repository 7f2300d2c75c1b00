"""NumPy arrays in shared memory."""

from __future__ import annotations

from typing import Any

import numpy as np

from warmstart.core.storage import BufferLease, Storage
from warmstart.core.tensor import Shape, Tensor


class SharedArray(np.ndarray[Any, np.dtype[Any]]):
    """An array that is pickled by reference for as long as it views a shared storage."""

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        if array is self:
            return self
        return array[()] if return_scalar else np.asarray(array)  # results are in ordinary memory

    def __reduce_ex__(self, protocol: Any) -> Any:
        owner: Any = self
        while isinstance(owner, np.ndarray):
            owner = owner.base
        if not isinstance(owner, BufferLease) or owner.storage.address is None or not self.size:
            return np.asarray(self).__reduce_ex__(protocol)
        return _view, (owner.storage, self.shape, self.dtype, self.ctypes.data - owner.storage.address, self.strides)


def _view(storage: Storage, shape: Shape, dtype: np.dtype[Any], offset: int, strides: Shape) -> SharedArray:
    return SharedArray(shape, dtype, storage.numpy(), offset, strides)


def shared_array(view: Tensor) -> SharedArray:
    return view.numpy().view(SharedArray)
