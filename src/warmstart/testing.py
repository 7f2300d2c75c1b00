"""The conformance suite that every kind of device passes. It needs no test framework.

    warmstart.testing.check_device("mine")

or, with pytest, one test for each of CHECKS.
"""

from __future__ import annotations

import contextlib
import gc
import io
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from warmstart.api.copying import copy
from warmstart.api.loading import load
from warmstart.api.restoring import restore
from warmstart.api.saving import save
from warmstart.core.device import Device
from warmstart.core.storage import Storage, View
from warmstart.devices import registry
from warmstart.errors import Error, MismatchError
from warmstart.memory import staging

__all__ = ["CHECKS", "check_device"]

CHECKS: list[Callable[[str], None]] = []
"""The checks, each named for its promise. One takes a device's name, and raises AssertionError if that breaks it."""

_LARGE = 2 * staging.BLOCK_BYTES + 12345
_PATIENCE_S = 120


def check_device(device: Device | str) -> None:
    """Make sure that a device keeps every promise in CHECKS.

    `device` is a Device or its name, such as "mine:1", whose kind and copies have been registered. Some of the checks
    make every copy function fail for a moment, so nothing else in the process should save, load or copy meanwhile.

    Raises AssertionError, which names the first broken promise. An error of the device's own passes through as it is.
    """
    for check in CHECKS:
        try:
            check(str(device))
        except AssertionError as error:
            raise AssertionError(f"{device} fails {check.__name__}: {error}") from error


def _check(function: Callable[[str], None]) -> Callable[[str], None]:
    CHECKS.append(function)
    return function


def _expect(condition: object, promise: str) -> None:
    if not condition:  # not an assert statement, which -O would remove
        raise AssertionError(promise)


def _noise(nbytes: int, seed: int = 0) -> bytes:
    return np.random.default_rng(seed).bytes(nbytes)


def _holding(data: bytes, device: str) -> Storage:
    storage = Storage(len(data), device)
    copy(data, storage).result(_PATIENCE_S)
    return storage


def _bytes_of(value: Storage | View) -> bytes:
    data = bytearray(value.nbytes)
    copy(value, data).result(_PATIENCE_S)
    return bytes(data)


def _error_of(action: Callable[[], object]) -> Exception | None:
    try:
        action()
    except Exception as error:
        return error
    return None


@contextlib.contextmanager
def _stream_held(stream: str) -> Iterator[None]:
    gate = threading.Event()
    copy(b"", bytearray(), stream=stream, done=lambda _: gate.wait(_PATIENCE_S))
    try:
        yield
    finally:
        gate.set()


@contextlib.contextmanager
def _failing_after(calls: int) -> Iterator[None]:
    """Make every route fail once it has been used that often."""
    left = [calls]

    def sabotaged(route: registry.CopyFunction) -> registry.CopyFunction:
        def copy(*arguments: Any) -> Any:
            left[0] -= 1
            if left[0] < 0:
                raise RuntimeError("injected failure")
            return route(*arguments)

        return copy

    routes = registry.routes()
    try:
        for pair, route in routes.items():
            registry.register_copy(*pair, sabotaged(route), replace=True)
        yield
    finally:
        for pair, route in routes.items():
            registry.register_copy(*pair, route, replace=True)


@_check
def bytes_of_any_size_arrive(device: str) -> None:
    for nbytes in (0, 1, 4097, _LARGE):
        data, twin = _noise(nbytes), Storage(nbytes, device)
        copy(_holding(data, device), twin).result(_PATIENCE_S)
        _expect(twin.nbytes == nbytes and _bytes_of(twin) == data, f"{nbytes} bytes go there, across and back")


@_check
def a_copy_to_a_view_touches_nothing_else(device: str) -> None:
    storage, expected = _holding(bytes(100), device), np.zeros(100, np.uint8)
    expected[10:15], expected[50:80:3] = range(1, 6), 7
    copy(expected[10:15], storage.view("uint8", (5,), offset=10)).result(_PATIENCE_S)
    copy(expected[50:80:3], storage.view("uint8", (10,), (3,), 50)).result(_PATIENCE_S)
    _expect(_bytes_of(storage) == expected.tobytes(), "offsets and strides are honoured when writing")
    _expect(_bytes_of(storage.view("uint8", (3,), offset=11)) == b"\2\3\4", "offsets are honoured when reading")


@_check
def sizes_are_checked_first(device: str) -> None:
    storage = _holding(b"abc", device)
    error = _error_of(lambda: copy(b"wxyz", storage, name="too long"))
    _expect(isinstance(error, MismatchError) and "too long" in str(error), "a wrong size raises, with the name")
    _expect(_bytes_of(storage) == b"abc", "nothing is copied")


@_check
def done_runs_once_after_the_bytes_arrive(device: str) -> None:
    data, arrived, seen = _noise(_LARGE), bytearray(_LARGE), []
    future = copy(_holding(data, device), arrived, done=lambda error: seen.append((error, arrived == data)))
    future.result(_PATIENCE_S)
    _expect(seen == [(None, True)], "done sees the last byte, once")


@_check
def a_stream_keeps_order_and_does_not_hold_up_others(device: str) -> None:
    storage, order = Storage(1 << 16, device), list[int]()
    with _stream_held("held"):
        futures = [
            copy(_noise(1 << 16, at), storage, stream="held", done=lambda _, at=at: order.append(at))  # type: ignore[misc]
            for at in range(8)
        ]
        _expect(_bytes_of(_holding(b"free", device)) == b"free" and not order, "another stream goes ahead")
    futures[-1].result(_PATIENCE_S)
    _expect(order == list(range(8)) and _bytes_of(storage) == _noise(1 << 16, 7), "the last copy wins")


@_check
def both_ends_stay_alive_and_in_place_until_done(device: str) -> None:
    src, dst = _holding(b"data", device), Storage(4, device)
    watched = weakref.ref(src)
    with _stream_held("held"):
        future = copy(src, dst, stream="held")
        del src
        gc.collect()
        _expect(watched() is not None, "the source outlives the caller's reference")
        _expect(isinstance(_error_of(lambda: dst.resize(8)), Error), "the destination cannot be resized")
    future.result(_PATIENCE_S)
    gc.collect()
    _expect(_bytes_of(dst) == b"data" and watched() is None, "the source is let go afterwards")


@_check
def a_failure_midway_reaches_done_once_and_spares_the_stream(device: str) -> None:
    tree = [_holding(_noise(_LARGE, at), device) for at in range(3)]
    twins, seen = [Storage(_LARGE, device) for _ in tree], list[BaseException | None]()
    with _failing_after(2):
        error = copy(tree, twins, name="weights", done=seen.append).exception(_PATIENCE_S)
    _expect(seen == [error] and "injected" in str(error) and "weights" in str(error), "done gets the named error")
    copy(tree, twins).result(_PATIENCE_S)
    _expect(_bytes_of(twins[2]) == _noise(_LARGE, 2), "the next copy works")


@_check
def resizing_keeps_the_bytes(device: str) -> None:
    storage = _holding(b"abcdef", device)
    storage.resize(_LARGE)
    storage.resize(4)
    _expect(_bytes_of(storage) == b"abcd", "bytes survive growing and shrinking")


@_check
def a_state_is_saved_loaded_and_restored(device: str) -> None:
    def state_on(storage: Storage) -> dict[str, Any]:
        return {"whole": storage, "turned": storage.view("int16", (3, 5), (1, 3), 7)}

    data, file = _noise(_LARGE), io.BytesIO()
    save(state_on(_holding(data, device)), file)
    turned = np.frombuffer(data, np.int16, 15, 14).reshape(5, 3).T
    on_host = load(io.BytesIO(file.getvalue()), framework="numpy")
    _expect(on_host["whole"].tobytes() == data and np.array_equal(on_host["turned"], turned), "it opens on the host")
    blank = Storage(_LARGE, device)
    restore(state_on(blank), io.BytesIO(file.getvalue()))
    _expect(_bytes_of(blank) == data, "it is restored in place")
    loaded = load(io.BytesIO(file.getvalue()), device=device)
    _expect(_bytes_of(loaded["whole"]) == data and _bytes_of(loaded["turned"]) == turned.tobytes(), "it loads there")


@_check
def a_failure_midway_fails_the_save(device: str) -> None:
    storage = _holding(_noise(_LARGE), device)
    with _failing_after(1):
        error = _error_of(lambda: save({"a": storage}, io.BytesIO()))
    _expect("injected" in str(error), "the device's error comes out of save")
