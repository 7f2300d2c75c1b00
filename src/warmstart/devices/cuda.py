"""What CUDA adds to a torch device: pinned staging, and side streams that wait for the caller's."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Any

from warmstart.devices import registry
from warmstart.devices.torch import Buffer, TorchAllocator, copy_range, torch
from warmstart.model import memory
from warmstart.model.device import Allocator
from warmstart.model.storage import Storage

_FOR_EVERY_GPU = 1  # cudaHostRegisterPortable


class _PinnedAllocator(Allocator):
    """Pins pages of our own. Torch's are rounded up to a power of two, and never go back to the system."""

    def __init__(self) -> None:
        super().__init__()
        self.gpu: Any = None  # one that this process uses
        self._process = os.getpid()

    def allocate(self, nbytes: int) -> memory.Bytes:
        buffer = memory.allocate(nbytes, scratch=True)
        with torch.cuda.device(self.gpu):
            status = torch.cuda.cudart().cudaHostRegister(memory.address_of(buffer), nbytes, _FOR_EVERY_GPU)
        torch.cuda.check_error(int(status))
        return buffer

    def free(self, buffer: memory.Bytes) -> None:
        if os.getpid() == self._process and not sys.is_finalizing():
            with torch.cuda.device(self.gpu):
                torch.cuda.cudart().cudaHostUnregister(memory.address_of(buffer))


_pinned = _PinnedAllocator()


def _mark(buffer: Buffer) -> Buffer:
    """Note the point in the caller's stream that our side streams must wait for."""
    _pinned.gpu = buffer.bytes.device
    buffer.ready = torch.cuda.current_stream(buffer.bytes.device).record_event()
    return buffer


def _fence(storage: Storage) -> None:
    _mark(storage.buffer)


class _CudaAllocator(TorchAllocator):
    def allocate(self, nbytes: int) -> Buffer:
        return _mark(super().allocate(nbytes))  # torch reuses memory that queued kernels may still touch


def _copy_on_side_stream(src: Storage, src_offset: int, dst: Storage, dst_offset: int, nbytes: int) -> None:
    buffers = [storage.buffer for storage in (src, dst) if storage.address is None]
    # A peer copy is ordered against the current streams of both devices, so each gets a side stream.
    streams = [torch.cuda.Stream(gpu) for gpu in {buffer.bytes.device for buffer in buffers}]
    # A new thread is on GPU 0. Left there, each rank would open a context on it, of about 500 MB.
    with torch.cuda.device(streams[0].device_index), contextlib.ExitStack() as current:
        for stream in streams:
            current.enter_context(torch.cuda.stream(stream))
            for buffer in buffers:
                stream.wait_event(buffer.ready)
        copy_range(src, src_offset, dst, dst_offset, nbytes, non_blocking=True)
        for stream in streams:
            stream.synchronize()


def install(kind: str) -> None:
    registry.register_device(kind, _CudaAllocator, staging=_pinned, fence=_fence)
    for route in ((kind, "cpu"), ("cpu", kind), (kind, kind)):
        registry.register_copy(*route, _copy_on_side_stream)
