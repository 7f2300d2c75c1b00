"""Devices that torch drives, with plain, blocking copies."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from warmstart.devices import registry
from warmstart.errors import UnsupportedError, require
from warmstart.memory.addresses import host_memory
from warmstart.model.device import Allocator, Device
from warmstart.model.storage import Storage, borrow

torch = require("torch", "torch")


@dataclass(slots=True)
class Buffer:
    bytes: Any  # a flat uint8 tensor
    ready: Any = None  # a CUDA event after the last kernel that may use it


@functools.cache
def _known_device(device: Any) -> Device:
    if not registry.is_known(device.type):
        install(device.type)
    return Device(device)


def storage_of(tensor: Any, memo: dict[Any, Any]) -> Storage:
    untyped, device = tensor.untyped_storage(), tensor.device
    if (key := ("device", untyped._cdata)) not in memo:
        flat = torch.empty(0, dtype=torch.uint8, device=device).set_(untyped)
        memo[key] = borrow(Buffer(flat), None, untyped.nbytes(), _known_device(device))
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
    storage.check_in_place()
    whole = storage.buffer.bytes
    return whole if nbytes == storage.nbytes else whole[offset : offset + nbytes]


class TorchRoute(registry.BulkRoute):
    non_blocking = False

    def copy_all(self, transfers: Sequence[registry.Transfer]) -> None:
        with torch.inference_mode():  # which also allows writing to tensors that were made in it
            sources = [_range(src, offset, nbytes) for src, offset, _, _, nbytes in transfers]
            targets = [_range(dst, offset, nbytes) for _, _, dst, offset, nbytes in transfers]
            torch._foreach_copy_(targets, sources, non_blocking=self.non_blocking)


def install(kind: str) -> None:
    registry.register_device(kind, TorchAllocator)
    for pair in ((kind, "cpu"), ("cpu", kind)):
        registry.register_copy(*pair, TorchRoute())
