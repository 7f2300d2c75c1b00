"""Storages in shared memory. They have no name, so the system frees them when their last process ends."""

from __future__ import annotations

import mmap
import multiprocessing.context
import multiprocessing.reduction
import os
import tempfile
from collections.abc import Callable
from typing import Any, Protocol

from warmstart.core.allocation import address_of
from warmstart.core.device import Allocator, Device
from warmstart.core.platform import tuned
from warmstart.core.storage import Storage, borrow
from warmstart.devices import registry
from warmstart.errors import UnsupportedError


class SharedSegment:
    def __init__(self, descriptor: int, nbytes: int) -> None:
        self.descriptor = descriptor
        self.mapping = mmap.mmap(descriptor, max(nbytes, 1))

    def __del__(self, close: Callable[[int], None] = os.close) -> None:  # at exit, `os` may be gone before this runs
        close(self.descriptor)


class _SharedAllocator(Allocator):
    def allocate(self, nbytes: int) -> SharedSegment:
        if tuned() and hasattr(os, "memfd_create"):  # some builds of Python lack it
            descriptor = os.memfd_create("warmstart")
        else:
            with tempfile.TemporaryFile() as file:
                descriptor = os.dup(file.fileno())
        try:
            os.ftruncate(descriptor, max(nbytes, 1))
        except BaseException:
            os.close(descriptor)
            raise
        return SharedSegment(descriptor, nbytes)

    def address(self, buffer: SharedSegment) -> int:
        return address_of(buffer.mapping)


class _Handle(Protocol):
    """A descriptor on its way to another process."""

    def detach(self) -> int: ...


class _Reference:
    """Names a descriptor of a living process, which any process of the same user can open."""

    def __init__(self, descriptor: int) -> None:
        self._path, self._inode = f"/proc/{os.getpid()}/fd/{descriptor}", os.fstat(descriptor).st_ino

    def detach(self) -> int:
        try:
            if os.stat(self._path).st_ino == self._inode:
                descriptor = os.open(self._path, os.O_RDWR)
                if os.fstat(descriptor).st_ino == self._inode:
                    return descriptor
                os.close(descriptor)
        except FileNotFoundError:
            pass
        raise UnsupportedError("this shared storage is gone. Its sender must keep it until it has been received.")


def _reduce(storage: Storage) -> tuple[Any, ...]:
    if storage.buffer is None:
        return Storage, (0, "shared")
    descriptor = storage.buffer.descriptor
    inherited = multiprocessing.context.get_spawning_popen() is not None
    handle = multiprocessing.reduction.DupFd(descriptor) if inherited or not tuned() else _Reference(descriptor)
    return _receive, (handle, storage.nbytes)


def _receive(handle: _Handle, nbytes: int) -> Storage:
    segment = SharedSegment(handle.detach(), nbytes)
    storage = borrow(segment, address_of(segment.mapping), nbytes, Device("shared"))
    storage.received = True
    return storage


def install(kind: str) -> None:
    registry.register_device(kind, _SharedAllocator)
    registry.register_pickling(kind, _reduce)
