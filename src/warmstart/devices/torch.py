"""Devices that torch drives. CUDA has pinned staging and side streams; the others take plain, blocking copies."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from warmstart.devices import registry
from warmstart.errors import UnsupportedError, require
from warmstart.model.device import Allocator, Device
from warmstart.model.limits import PAGE_BYTES
from warmstart.model.storage import Storage, borrow, host_memory

torch = require("torch", "torch")


@dataclass(slots=True)
class Buffer:
    bytes: Any  # a flat uint8 tensor
    ready: Any = None  # a CUDA event after the last kernel that may use it


def _fence(storage: Storage) -> None:
    """Mark the point in the caller's stream that our side streams must wait for."""
    storage.buffer.ready = torch.cuda.current_stream(storage.buffer.bytes.device).record_event()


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


class _TorchAllocator(Allocator):
    def allocate(self, nbytes: int) -> Buffer:
        backend = getattr(torch, self.device.kind, None)
        if backend is not None and (self.device.index or 0) >= (
            backend.device_count() if backend.is_available() else 0
        ):
            raise UnsupportedError(f"torch finds no device {self.device} here. Load onto the CPU instead.")
        buffer = Buffer(torch.empty(nbytes, dtype=torch.uint8, device=str(self.device)))
        if buffer.bytes.is_cuda:  # torch reuses memory that kernels queued on this stream may still touch
            buffer.ready = torch.cuda.current_stream(buffer.bytes.device).record_event()
        return buffer


class _PinnedAllocator(Allocator):
    def allocate(self, nbytes: int) -> Any:
        # Torch rounds pinned sizes up to a power of two, so ask for no slack unless it is needed.
        pinned = torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        if pinned.data_ptr() % PAGE_BYTES:
            pinned = torch.empty(nbytes + PAGE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
        return pinned[-pinned.data_ptr() % PAGE_BYTES :][:nbytes].numpy()


def _range(storage: Storage, offset: int, nbytes: int) -> Any:
    if storage.address is not None:
        return torch.frombuffer(host_memory(storage, offset, nbytes), dtype=torch.uint8)
    return storage.buffer.bytes[offset : offset + nbytes]


def _copy_plainly(src: Storage, src_offset: int, dst: Storage, dst_offset: int, nbytes: int) -> None:
    with torch.inference_mode():  # which also allows writing to tensors that were made in it
        _range(dst, dst_offset, nbytes).copy_(_range(src, src_offset, nbytes))


def _copy_on_side_stream(src: Storage, src_offset: int, dst: Storage, dst_offset: int, nbytes: int) -> None:
    buffers = [storage.buffer for storage in (src, dst) if storage.address is None]
    # A peer copy is ordered against the current streams of both devices, so each gets a side stream.
    streams = [torch.cuda.Stream(buffer.bytes.device) for buffer in (buffers[0], buffers[-1])]
    for buffer in buffers:
        for stream in streams if buffer.ready is not None else ():
            stream.wait_event(buffer.ready)
    with torch.cuda.stream(streams[0]), torch.cuda.stream(streams[1]), torch.inference_mode():
        _range(dst, dst_offset, nbytes).copy_(_range(src, src_offset, nbytes), non_blocking=True)
    for stream in streams:
        stream.synchronize()


def install(kind: str) -> None:
    if kind == "cuda":
        registry.register_device(kind, _TorchAllocator, staging=_PinnedAllocator(), fence=_fence)
        registry.register_copy(kind, kind, _copy_on_side_stream)
    else:
        registry.register_device(kind, _TorchAllocator)
    for route in ((kind, "cpu"), ("cpu", kind)):
        registry.register_copy(*route, _copy_on_side_stream if kind == "cuda" else _copy_plainly)
