"""Threads and waits that neither Ctrl-C nor a signal handler can leave stuck.

`threading.Event` and `Thread.start` hold a lock across Python instructions. An exception there leaves it held for
good, and a handler that runs there waits for its own thread. Nothing here shares a lock.
"""

from __future__ import annotations

import _thread
import contextlib
import math
import threading
import time
from collections.abc import Callable

_NAP_S = 0.5  # in case `set` is interrupted before it has woken everyone


class Latch:
    """A flag that is set once, and can be waited for."""

    def __init__(self) -> None:
        self.is_set = False
        self._sleepers: list[_thread.LockType] = []

    def set(self) -> None:
        self.is_set = True
        for sleeper in list(self._sleepers):
            with contextlib.suppress(RuntimeError):  # woken already
                sleeper.release()

    def wait(self, timeout_s: float | None = None) -> bool:
        if self.is_set:
            return True
        deadline = math.inf if timeout_s is None else time.monotonic() + timeout_s
        sleeper = _thread.allocate_lock()
        sleeper.acquire()
        self._sleepers.append(sleeper)
        while not self.is_set and (left_s := deadline - time.monotonic()) > 0:
            sleeper.acquire(timeout=min(left_s, _NAP_S))
        self._sleepers.remove(sleeper)
        return self.is_set


def start_thread(work: Callable[[], object]) -> bool:
    """Start a thread in one step. Exit does not wait for it. False: the interpreter starts no more."""
    try:
        _thread.start_new_thread(work, ())
    except RuntimeError:
        return False
    return True


def others_may_be_at_work() -> bool:
    """Tell whether the program has another thread that could be using its state. Daemons only log and watch."""
    me = threading.get_ident()
    return any(thread.ident != me and not thread.daemon for thread in threading.enumerate())
