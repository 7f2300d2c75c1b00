"""Devices that torch drives, with plain, blocking copies."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from warmstart.devices import registry
from warmstart.errors import UnsupportedError, require
from warmstart.model.device import Allocator, Device
from warmstart.model.storage import Storage, borrow, host_memory

torch = require("torch", "torch")


@dataclass(slots=True)
class Buffer:
    bytes: Any  # a flat uint8 tensor
    ready: Any = None  # a CUDA event after the last kernel that may use it


def storage_of(tensor: Any, memo: dict[Any, Any]) -> Storage:
    untyped, kind = tensor.untyped_storage(), tensor.device.type
    if (key := (kind, untyped._cdata)) not in memo:
        if not registry.is_known(kind):
            install(kind)
        flat = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(untyped)
        memo[key] = borrow(Buffer(flat), None, untyped.nbytes(), Device(tensor.device))
        registry.fence(memo[key])
    storage: Storage = memo[key]
    return storage


class TorchAllocator(Allocator):
    def allocate(self, nbytes: int) -> Buffer:
        backend = getattr(torch, self.device.kind, None)
        if backend is not None and not (backend.is_available() and (self.device.index or 0) < backend.device_count()):
            raise UnsupportedError(f"torch finds no device {self.device} here. Load onto the CPU instead.")
        return Buffer(torch.empty(nbytes, dtype=torch.uint8, device=str(self.device)))


def _range(storage: Storage, offset: int, nbytes: int) -> Any:
    if storage.address is not None:
        return torch.frombuffer(host_memory(storage, offset, nbytes), dtype=torch.uint8)
    return storage.buffer.bytes[offset : offset + nbytes]


def copy_range(
    src: Storage, src_offset: int, dst: Storage, dst_offset: int, nbytes: int, *, non_blocking: bool = False
) -> None:
    with torch.inference_mode():  # which also allows writing to tensors that were made in it
        _range(dst, dst_offset, nbytes).copy_(_range(src, src_offset, nbytes), non_blocking=non_blocking)


def install(kind: str) -> None:
    registry.register_device(kind, TorchAllocator)
    for route in ((kind, "cpu"), ("cpu", kind)):
        registry.register_copy(*route, copy_range)
