"""Side streams on which one thread can copy while another captures a CUDA graph.

Torch has neither of the two things that this takes, so they come from NVIDIA's driver. Where that is missing, as
under ROCm, the streams are torch's, and a capture is not safe from them.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator
from typing import Any

from warmstart.devices.torch import torch

_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED

_idle: dict[int, list[Any]] = {}


@functools.cache
def _driver() -> ctypes.CDLL | None:
    if torch.version.cuda is None:
        return None
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


@contextlib.contextmanager
def beside_captures() -> Iterator[None]:
    """Let this thread wait, allocate and pin. By default CUDA answers that by failing any thread's capture."""
    driver, mode = _driver(), ctypes.c_int(_RELAXED)
    if driver is None or driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(mode)):
        yield
        return
    try:
        yield
    finally:
        driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))


@contextlib.contextmanager
def side_stream(gpu: int) -> Iterator[Any]:
    """Make a stream of ours the GPU's current one, and at the end wait for it.

    Torch hands the same 32 streams out in turn, so one of its own could be the very one that is being captured.
    """
    idle = _idle.setdefault(gpu, [])
    try:
        stream = idle.pop()
    except IndexError:
        handle = _new_stream(gpu)
        stream = torch.cuda.ExternalStream(handle, gpu) if handle else torch.cuda.Stream(gpu)
    with torch.cuda.stream(stream):
        try:
            yield stream
        finally:
            stream.synchronize()
    idle.append(stream)


def _new_stream(gpu: int) -> int | None:
    """Each of the driver's calls returns 0 if it worked."""
    driver, device, context, stream = _driver(), ctypes.c_int(), ctypes.c_void_p(), ctypes.c_void_p()
    if driver is None or driver.cuDeviceGet(ctypes.byref(device), gpu):
        return None
    # The primary context is the one that torch uses. It stays retained, because the stream is never destroyed.
    if driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device) or driver.cuCtxPushCurrent_v2(context):
        return None
    try:
        return None if driver.cuStreamCreate(ctypes.byref(stream), _NON_BLOCKING) else stream.value
    finally:
        driver.cuCtxPopCurrent_v2(ctypes.byref(context))
