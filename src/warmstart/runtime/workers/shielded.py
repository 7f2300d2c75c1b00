"""Knows which workers ignore which signals, and sees to it that `terminate` still ends them."""

from __future__ import annotations

import functools
import signal
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from warmstart.runtime import exiting
from warmstart.runtime.workers.inside import Signals

_shielded: weakref.WeakKeyDictionary[Any, Signals] = weakref.WeakKeyDictionary()  # by worker process


def ignores(process: Any, signals: Signals) -> bool:
    return signals <= _shielded.get(process, frozenset())


def note(process: Any, signals: Signals) -> None:
    _shielded[process] = signals | _shielded.get(process, frozenset())
    if signal.SIGTERM in signals:
        process._popen.terminate = functools.partial(_kill, weakref.ref(process._popen))


def _kill(popen: Callable[[], Any]) -> None:
    """Stand in for `terminate`, after which Python's exit would otherwise wait for the worker forever."""
    is_exiting = exiting.has_begun or sys.modules["multiprocessing.util"].is_exiting()
    if is_exiting and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch's handler would report the kill as a crash
    popen().kill()
