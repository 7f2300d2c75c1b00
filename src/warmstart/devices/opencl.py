"""OpenCL buffers. `opencl:N` is the Nth device of all platforms; contexts of the user's get the next numbers."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

from warmstart.devices import registry
from warmstart.errors import UnsupportedError, require
from warmstart.memory.addresses import host_memory
from warmstart.model.device import Allocator, Device
from warmstart.model.storage import Storage

cl = require("pyopencl", "opencl")

_lock = threading.RLock()
_contexts: dict[int, Any] = {}
_idle_queues: dict[Any, list[Any]] = {}
_array_queues: dict[Any, Any] = {}


@functools.cache
def _devices() -> list[Any]:
    try:
        return [device for platform in cl.get_platforms() for device in platform.get_devices()]
    except cl.Error:
        return []


def context_of(device: Device) -> Any:
    index = device.index or 0
    with _lock:
        if index not in _contexts:
            if index >= len(_devices()):
                raise UnsupportedError(
                    f"there is no device {device}: OpenCL has {len(_devices())} here. Install a driver, such as PoCL."
                )
            _contexts[index] = cl.Context([_devices()[index]])
        return _contexts[index]


def device_for(owner: Any) -> Device:
    """Name the context of a queue, so that arrays loaded onto it can be used with that queue."""
    context = getattr(owner, "context", owner)
    with _lock:
        if isinstance(owner, cl.CommandQueue):
            _array_queues[context] = owner
        index = next((index for index, known in _contexts.items() if known == context), None)
        if index is None:
            index = max([len(_devices()) - 1, *_contexts]) + 1
            _contexts[index] = context
    return Device("opencl", index)


def array_queue(context: Any) -> Any:
    with _lock:
        if context not in _array_queues:
            _array_queues[context] = cl.CommandQueue(context, context.devices[0])
        return _array_queues[context]


class _OpenClAllocator(Allocator):
    def allocate(self, nbytes: int) -> Any:
        return cl.Buffer(context_of(self.device), cl.mem_flags.READ_WRITE, max(nbytes, 1))


@contextlib.contextmanager
def _queue(context: Any) -> Iterator[Any]:
    """Lend a queue, so that the engine's threads overlap their copies."""
    with _lock:
        idle = _idle_queues.pop(context, [])
        _idle_queues[context] = idle
        for stale in list(_idle_queues)[:-8]:  # a queue keeps its context alive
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
