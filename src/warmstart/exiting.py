"""Knows when Python has begun to exit, and runs our hooks then. The package imports it first, to be in time."""

from __future__ import annotations

import atexit
import threading
from collections.abc import Callable

has_begun = False  # from here on nothing would wait for a background thread
has_last_word = True  # `last_hooks` have yet to run

first_hooks: list[Callable[[], None]] = []  # before other threads are joined and atexit's handlers run
last_hooks: list[Callable[[], None]] = []  # after those, or after most: atexit runs the oldest handler last


def _begin() -> None:
    global has_begun
    has_begun = True
    for hook in first_hooks:
        hook()


def _end() -> None:
    global has_begun, has_last_word
    has_begun, has_last_word = True, False
    for hook in reversed(last_hooks):
        hook()


try:
    threading._register_atexit(_begin)  # type: ignore[attr-defined]  # unlike atexit, this runs in child processes too
except RuntimeError:
    has_begun, has_last_word = True, threading.current_thread() is not threading.main_thread()
atexit.register(_end)
