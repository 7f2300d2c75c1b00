"""What CUDA adds to a torch device: pinned staging, and side streams that wait for the caller's."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Sequence

from warmstart.core import allocation
from warmstart.core.storage import Storage
from warmstart.devices import registry
from warmstart.devices.cuda_streams import beside_captures, side_stream
from warmstart.devices.torch import Buffer, TorchAllocator, TorchRoute, torch
from warmstart.memory.addresses import ByteCopy
from warmstart.memory.staging import Pinning
from warmstart.runtime.threads import Latch, start_thread

_FOR_EVERY_GPU = 1  # cudaHostRegisterPortable


class _PinnedAllocator(Pinning):
    """Pins pages of our own. Torch's are rounded up to a power of two, and never go back to the system."""

    def __init__(self) -> None:
        super().__init__()
        self.gpu: int | None = None  # one that this process uses
        self._process = os.getpid()
        self._addresses: set[int] = set()  # that are pinned

    def pin(self, buffer: allocation.Bytes) -> None:
        """Windows and WSL2 cap pinned memory. What is refused serves as it is, and is only slower to copy.

        A refusal stays its thread's last error, which torch would raise at the next kernel. So another thread asks.
        """
        address, done = allocation.address_of(buffer), Latch()

        def register() -> None:
            try:
                with beside_captures(), torch.cuda.device(self.gpu):
                    if not int(torch.cuda.cudart().cudaHostRegister(address, buffer.nbytes, _FOR_EVERY_GPU)):
                        self._addresses.add(address)
            finally:
                done.set()

        if start_thread(register):
            done.wait()

    def free(self, buffer: allocation.Bytes) -> None:
        address = allocation.address_of(buffer)
        if address in self._addresses and os.getpid() == self._process and not sys.is_finalizing():
            self._addresses.remove(address)
            with beside_captures(), torch.cuda.device(self.gpu):
                torch.cuda.cudart().cudaHostUnregister(address)


_pinned = _PinnedAllocator()


def _mark(buffer: Buffer) -> Buffer:
    """Note the point in the caller's stream that our side streams must wait for."""
    _pinned.gpu = gpu = buffer.bytes.get_device()
    buffer.ready = torch.cuda.current_stream(gpu).record_event()
    return buffer


def _fence(storage: Storage) -> None:
    _mark(storage.buffer)


class _CudaAllocator(TorchAllocator):
    def allocate(self, nbytes: int) -> Buffer:
        return _mark(super().allocate(nbytes))  # torch reuses memory that queued kernels may still touch


class _SideStreams(TorchRoute):
    non_blocking = True

    def copy_all(self, transfers: Sequence[ByteCopy]) -> None:
        ends = (storage for each in transfers for storage in (each.source, each.destination))
        storages = {storage for storage in ends if storage.address is None}
        gpus = {storage.buffer.bytes.get_device() for storage in storages}
        # A new thread is on GPU 0. Left there, each rank would open a context on it, of about 500 MB.
        with beside_captures(), torch.cuda.device(min(gpus)), contextlib.ExitStack() as streams:
            for gpu in gpus:  # a peer copy is ordered against the current streams of both devices
                stream = streams.enter_context(side_stream(gpu))
                for storage in storages:
                    stream.wait_event(storage.buffer.ready)
            super().copy_all(transfers)


def install(kind: str) -> None:
    registry.register_device(kind, _CudaAllocator, staging=_pinned, fence=_fence)
    for pair in ((kind, "cpu"), ("cpu", kind), (kind, kind)):
        registry.register_copy(*pair, _SideStreams(kind))
