"""Numbers OpenCL's contexts. `opencl:N` is the Nth device of all platforms, and the user's contexts come next."""

from __future__ import annotations

import functools
import threading
from typing import Any

from warmstart.core.device import Device
from warmstart.errors import UnsupportedError, require

cl = require("pyopencl", "opencl")

_lock = threading.RLock()
_contexts: dict[int, Any] = {}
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
