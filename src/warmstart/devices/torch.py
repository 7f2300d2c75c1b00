"""Devices that torch drives, with plain, blocking copies."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from warmstart.core.device import Allocator, Device
from warmstart.core.limits import KIB, MIB
from warmstart.core.storage import Storage, borrow
from warmstart.devices import registry
from warmstart.errors import UnsupportedError, require
from warmstart.memory.addresses import ByteCopy, host_memory

torch = require("torch", "torch")

_SMALL_BYTES = 64 * KIB  # asking for a copy of this size takes longer than the copy
_BUNDLE_BYTES = MIB  # what a thread borrows on the device
_FEWEST_BUNDLED = 8

_apples_gpu = threading.RLock()  # torch's MPS backend has one command encoder, and crashes under two threads


def _turn_at(kind: str) -> contextlib.AbstractContextManager[object]:
    return _apples_gpu if kind == "mps" else contextlib.nullcontext()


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
        with _turn_at(self.device.kind):
            return Buffer(torch.empty(nbytes, dtype=torch.uint8, device=str(self.device)))


def _range(storage: Storage, offset: int, nbytes: int) -> Any:
    if storage.address is not None:
        return torch.frombuffer(host_memory(storage, offset, nbytes), dtype=torch.uint8)
    storage.check_in_place()
    whole = storage.buffer.bytes
    return whole if nbytes == storage.nbytes else whole[offset : offset + nbytes]


def _sources(transfers: list[ByteCopy]) -> list[Any]:
    return [_range(each.source, each.source_offset, each.nbytes) for each in transfers]


def _targets(transfers: list[ByteCopy]) -> list[Any]:
    return [_range(each.destination, each.destination_offset, each.nbytes) for each in transfers]


def _bundles(transfers: Sequence[ByteCopy]) -> Iterator[list[ByteCopy]]:
    """Group small transfers whose bytes follow one another on the host, and whose other ends are on one device."""
    bundle: list[ByteCopy] = []
    bundle_bytes, next_place = 0, None
    for transfer in transfers:
        src, src_offset, dst, dst_offset, nbytes = transfer
        host, offset, far = (src, src_offset, dst) if src.address is not None else (dst, dst_offset, src)
        is_small = nbytes <= _SMALL_BYTES and host.address is not None
        joins = is_small and next_place == (host, offset, far.device) and bundle_bytes + nbytes <= _BUNDLE_BYTES
        if bundle and not joins:
            yield bundle
            bundle, bundle_bytes = [], 0
        bundle.append(transfer)
        bundle_bytes += nbytes
        next_place = (host, offset + nbytes, far.device) if is_small else None
    if bundle:
        yield bundle


class TorchRoute(registry.BulkRoute):
    non_blocking = False

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def copy_all(self, transfers: Sequence[ByteCopy]) -> None:
        with _turn_at(self._kind), torch.inference_mode():  # which also allows writing to tensors that were made in it
            single: list[ByteCopy] = []
            for bundle in _bundles(transfers):
                if len(bundle) < _FEWEST_BUNDLED or not self._copy_together(bundle):
                    single += bundle
            if single:
                torch._foreach_copy_(_targets(single), _sources(single), non_blocking=self.non_blocking)

    def _copy_together(self, bundle: list[ByteCopy]) -> bool:
        """Cross the bus once, and have the device gather or scatter. False: it has no memory to spare for that."""
        src, src_offset, dst, dst_offset, _ = bundle[0]
        sizes = [each.nbytes for each in bundle]
        try:
            if src.address is None:
                _range(dst, dst_offset, sum(sizes)).copy_(torch.cat(_sources(bundle)), non_blocking=self.non_blocking)
            else:
                scratch = dst.buffer.bytes.new_empty(sum(sizes))
                scratch.copy_(_range(src, src_offset, sum(sizes)), non_blocking=self.non_blocking)
                torch._foreach_copy_(_targets(bundle), scratch.split_with_sizes(sizes))
        except torch.OutOfMemoryError:
            return False
        return True


def install(kind: str) -> None:
    registry.register_device(kind, TorchAllocator)
    for pair in ((kind, "cpu"), ("cpu", kind)):
        registry.register_copy(*pair, TorchRoute(kind))
