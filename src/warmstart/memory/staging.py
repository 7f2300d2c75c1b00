"""The reused host buffers that all bytes pass through."""

from __future__ import annotations

import abc
import contextlib
import functools
from collections.abc import Iterator

from warmstart.core import allocation
from warmstart.core.device import Allocator
from warmstart.core.limits import MIB
from warmstart.core.storage import Storage, host_storage
from warmstart.core.workers import THREADS
from warmstart.runtime.forking import on_fork

BLOCK_BYTES = 4 * MIB
BUFFER_BYTES = 8 * MIB  # a block, the checksum blocks at its edges, and alignment. Each thread has one
STREAMING_FROM_BYTES = 16 * MIB  # an operation this large would only push other things out of the processor's cache

_idle: dict[Allocator | None, list[Storage]] = {}

on_fork(after_in_child=_idle.clear)


class Pinning(Allocator):
    """Hands out host memory of our own, which it has made quick for a device to reach."""

    @abc.abstractmethod
    def pin(self, buffer: allocation.Bytes) -> None:
        """Prepare page-aligned memory for the device, until `free`."""

    def allocate(self, nbytes: int) -> allocation.Bytes:
        buffer = allocation.allocate(nbytes, scratch=True)
        self.pin(buffer)
        return buffer

    def adopt(self, scratch: Storage) -> Storage:
        """Pin memory that is there already."""
        self.pin(scratch.buffer)
        adopted = Storage.wrap(scratch.buffer, deleter=functools.partial(self.free, scratch.buffer))
        adopted.allocator = self
        return adopted


@contextlib.contextmanager
def borrowed(allocator: Allocator | None = None) -> Iterator[Storage]:
    """Lend a page-aligned host buffer of BUFFER_BYTES."""
    idle = _idle.setdefault(allocator, [])
    try:
        buffer = idle.pop()
    except IndexError:
        buffer = Storage(BUFFER_BYTES, allocator=allocator) if allocator else host_storage(BUFFER_BYTES, scratch=True)
    yield buffer
    # Not reached after an error: a device might still be writing into the buffer.
    if len(idle) < THREADS:
        idle.append(buffer)
