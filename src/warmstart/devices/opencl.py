"""OpenCL buffers, and the copies to, from and between them."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from warmstart.core.device import Allocator
from warmstart.core.storage import Storage
from warmstart.devices import registry
from warmstart.devices.opencl_contexts import cl, context_of
from warmstart.memory.addresses import host_memory

_MOST_CONTEXTS_WITH_QUEUES = 8  # an idle queue keeps its context alive

_lock = threading.RLock()
_idle_queues: dict[Any, list[Any]] = {}


class _OpenClAllocator(Allocator):
    def allocate(self, nbytes: int) -> Any:
        return cl.Buffer(context_of(self.device), cl.mem_flags.READ_WRITE, max(nbytes, 1))


@contextlib.contextmanager
def _queue(context: Any) -> Iterator[Any]:
    """Lend a queue, so that the engine's threads overlap their copies."""
    with _lock:
        idle = _idle_queues.pop(context, [])
        _idle_queues[context] = idle  # it is now the last, and so the most recently used
        for stale in list(_idle_queues)[:-_MOST_CONTEXTS_WITH_QUEUES]:
            del _idle_queues[stale]
        queue = idle.pop() if idle else cl.CommandQueue(context, context.devices[0])
    try:
        yield queue
        queue.flush()
    finally:
        idle.append(queue)


def _download(src: Storage, src_offset: int, dst: Storage, dst_offset: int, nbytes: int) -> None:
    with _queue(src.buffer.context) as queue:
        memory = host_memory(dst, dst_offset, nbytes)
        cl.enqueue_copy(queue, memory, src.buffer, src_offset=src_offset, is_blocking=False).wait()


def _upload(src: Storage, src_offset: int, dst: Storage, dst_offset: int, nbytes: int) -> None:
    with _queue(dst.buffer.context) as queue:
        memory = host_memory(src, src_offset, nbytes)
        cl.enqueue_copy(queue, dst.buffer, memory, dst_offset=dst_offset, is_blocking=False).wait()


def _between_buffers(src: Storage, src_offset: int, dst: Storage, dst_offset: int, nbytes: int) -> Any:
    if src.buffer.context != dst.buffer.context:
        return registry.relay(src, src_offset, dst, dst_offset, nbytes)
    if src.buffer == dst.buffer and src_offset == dst_offset:
        return None
    with _queue(src.buffer.context) as queue:
        return cl.enqueue_copy(
            queue, dst.buffer, src.buffer, byte_count=nbytes, src_offset=src_offset, dst_offset=dst_offset
        )


def install(kind: str) -> None:
    registry.register_device(kind, _OpenClAllocator)
    registry.register_copy(kind, "cpu", _download)
    registry.register_copy("cpu", kind, _upload)
    registry.register_copy(kind, kind, _between_buffers)
