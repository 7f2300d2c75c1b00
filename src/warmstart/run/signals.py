"""Shares a signal among the Runs that listen for it, and gives it back when the last of them is closed."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

Listener = Callable[[], None]


@dataclass(slots=True, eq=False)
class _Handler:
    before: Any
    listeners: list[Listener] = field(default_factory=list)

    def __call__(self, number: int, frame: object) -> None:
        if not self.listeners:  # the last Run was closed by a thread, which may not change handlers
            signal.signal(number, self.before)
            signal.raise_signal(number)
        for listener in list(self.listeners):
            listener()


def listen(number: int, listener: Listener) -> Callable[[], None]:
    """Return the function that ends the listening."""
    current = signal.getsignal(number)
    if isinstance(current, _Handler):
        handler = current
    else:
        handler = _Handler(signal.SIG_DFL if current is None else current)
        signal.signal(number, handler)
    handler.listeners.append(listener)

    def stop() -> None:
        with contextlib.suppress(ValueError):
            handler.listeners.remove(listener)
        is_ours: bool = signal.getsignal(number) is handler  # or the program has set another since
        if is_ours and not handler.listeners and threading.current_thread() is threading.main_thread():
            signal.signal(number, handler.before)

    return stop
