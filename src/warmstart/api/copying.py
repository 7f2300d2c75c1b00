"""copy."""

from __future__ import annotations

import logging
import traceback
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any

import numpy as np

from warmstart.core.storage import Storage
from warmstart.core.tensor import Tensor, distinct
from warmstart.devices import streams
from warmstart.engine.fill import fill
from warmstart.errors import MismatchError, UnsupportedError, listing, printable
from warmstart.frameworks.contracts import Captured
from warmstart.frameworks.torch.kinds import torch_tensors
from warmstart.saving.capture import capture

_log = logging.getLogger("warmstart.copy")


def copy(
    src: Any,
    dst: Any,
    *,
    stream: Hashable = 0,
    name: str = "",
    done: Callable[[BaseException | None], object] | None = None,
) -> Future[None]:
    """Copy a Storage, a tensor or a tree of them into another, on any devices, in the background.

    `src` and `dst` have the same names, shapes and dtypes. Copies on one `stream`, which is any hashable value, finish
    in order. `name` is for errors and the log. `done(error)` runs exactly once, with None on success, before the
    future resolves. Sizes that differ raise here: then no copy begins and `done` is not called.
    """
    label = f"copy {printable(name)!r}" if name else "copy"
    sides = [capture(Storage.wrap(side) if _is_buffer(side) else side) for side in (src, dst)]
    pairs = _pair_up(sides.pop(0), sides.pop(), label)
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        error, nbytes = None, sum(pair[0].nbytes for pair in pairs)
        try:
            fill(pairs)
            _log.debug("%s: %d bytes have landed", label, nbytes)
        except BaseException as failure:
            error = _labelled(failure, label)
            _log.debug("%s", error)
        pairs.clear()  # the storages may be resized or freed from here on
        try:
            if done is not None:
                done(error)
        except BaseException:
            _log.exception("%s: its done callback raised", label)
        future.set_result(None) if error is None else future.set_exception(error)

    streams.submit(stream, run)
    return future


def _is_buffer(value: object) -> bool:
    return isinstance(value, (bytes, bytearray, memoryview))


def _labelled(error: BaseException, label: str) -> BaseException:
    traceback.clear_frames(error.__traceback__)
    if isinstance(error, OSError) and error.strerror:
        error.strerror = f"{label} failed: {error.strerror}"
    elif len(error.args) == 1 and isinstance(error.args[0], str):
        error.args = (f"{label} failed: {error.args[0]}",)
    elif hasattr(error, "add_note"):
        error.add_note(f"{label} failed")
    return error


def _pair_up(src: Captured, dst: Captured, label: str) -> list[tuple[Tensor, Tensor]]:
    problems = [f"{name} is on one side only" for name in sorted(src.tensors.keys() ^ dst.tensors.keys())]
    pairs = []
    for name, a in src.tensors.items():
        if (b := dst.tensors.get(name)) is None:
            continue
        if "storage" in (a.traits.framework, b.traits.framework):  # untyped, so it takes the other side's type
            if a.nbytes != b.nbytes:
                problems.append(f"{name} has {a.nbytes} bytes in the source and {b.nbytes} in the destination")
            untyped, typed = (a, b) if a.traits.framework == "storage" else (b, a)
            untyped.dtype, untyped.shape = typed.dtype, typed.shape
        elif (a.dtype, a.shape) != (b.dtype, b.shape):
            problems.append(f"{name} is {a.dtype} {a.shape} in the source and {b.dtype} {b.shape} in the destination")
        pairs.append((a, b))
    if problems:
        raise MismatchError(f"{label}: nothing was copied, because {listing(problems, 20)}.")
    for value, b in dst.live:
        storage = getattr(value, "storage", value) if type(value) is Tensor else value
        fixed = not value.flags.writeable if isinstance(value, np.ndarray) else getattr(storage, "readonly", False)
        if fixed or b.traits.framework == "jax" or type(b.base) is not Storage or distinct(b).nbytes < b.nbytes:
            raise UnsupportedError(
                f"{label}: the destination's {printable(b.name)} cannot be written. Pass a copy of it."
            )
    for value, _ in torch_tensors(dst):
        from warmstart.frameworks.torch.arrays import note_write

        note_write(value)
    return pairs
