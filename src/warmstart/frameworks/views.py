"""Our own storages and their views, which is how a device with no array library takes part in a state."""

from __future__ import annotations

from msgspec.structs import replace

from warmstart.core.dtype import UINT8, DType
from warmstart.core.storage import BufferLease, Storage
from warmstart.core.tensor import Shape, Tensor, Traits, storage_view
from warmstart.devices import registry
from warmstart.errors import UnsupportedError
from warmstart.frameworks.arrays import Adapter, Filling, Memo


class _Views(Adapter):
    def capture(self, value: Storage | Tensor, memo: Memo) -> Tensor:
        whole = isinstance(value, Storage)
        view = storage_view(value, UINT8, None, None, 0) if isinstance(value, Storage) else value
        registry.fence(view.storage)
        return replace(view, traits=Traits("storage" if whole else "view", str(view.storage.device)))

    def describe(self, value: Storage | Tensor) -> tuple[DType, Shape]:
        return (UINT8, (value.nbytes,)) if isinstance(value, Storage) else (value.dtype, value.shape)

    def fill(self, value: Storage | Tensor, src: Tensor, memo: Memo) -> Filling:
        dst = self.capture(value, memo)
        if dst.storage.readonly:
            raise UnsupportedError(f"{dst.base!r} wraps read-only memory, so it cannot be filled.")
        return [(src, dst)], lambda: value

    def blank_like(self, value: Storage | Tensor) -> Storage | Tensor:
        if isinstance(value, Storage):
            return Storage(value.nbytes, value.device)
        return storage_view(Storage(value.nbytes, value.storage.device), value.dtype, value.shape, None, 0)

    def wrap(self, view: Tensor, memo: Memo) -> Storage | Tensor:
        if view.traits.framework == "storage" and view.nbytes == view.base.nbytes:
            return view.storage
        return replace(view, lease=BufferLease(view.storage))


ADAPTER = _Views()
