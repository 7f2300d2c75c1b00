"""Runs work in the background: in order within a stream, side by side across streams."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Hashable

from warmstart.runtime.forking import on_fork

_lock = threading.Lock()
_queues: dict[Hashable, deque[Callable[[], None]]] = {}


def submit(stream: Hashable, work: Callable[[], None]) -> None:
    """Queue work that never raises. A stream has a thread only while it has work."""
    with _lock:
        if stream in _queues:
            _queues[stream].append(work)
        else:
            threading.Thread(target=_drain, args=(stream,), name="warmstart-copy").start()
            _queues[stream] = deque([work])


def _drain(stream: Hashable) -> None:
    while True:
        with _lock:
            if not _queues.get(stream):
                _queues.pop(stream, None)
                return
        _queues[stream].popleft()()


def _forget_parent() -> None:
    global _lock
    _lock = threading.Lock()
    _queues.clear()


on_fork(after_in_child=_forget_parent)
