"""Shares a signal among the Runs that listen for it, and gives it back when the last of them is closed."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

from warmstart.runtime.forking import drop_handlers_on_fork
from warmstart.runtime.workers.starting import outlast

Listener = Callable[[], bool]  # tells whether it had been signalled before


@dataclass(slots=True, eq=False)
class _Handler:
    number: int
    before: Any
    listeners: list[Listener] = field(default_factory=list)
    has_come: bool = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if not self.listeners:  # the last Run was closed by a thread, which may not change handlers
            signal.signal(number, self.before)
            signal.raise_signal(number)
            return
        is_again, self.has_come = self.has_come, True
        knew_already = [listener() for listener in list(self.listeners)]
        if number == signal.SIGINT and is_again and all(knew_already):
            raise KeyboardInterrupt

    def give_back(self) -> None:
        is_ours: bool = signal.getsignal(self.number) is self  # or the program has set another since
        if is_ours and is_main_thread():
            signal.signal(self.number, self.before)


class _Joined(NamedTuple):
    handler: _Handler
    listener: Listener


_handlers: list[_Handler] = []  # that have listeners


def is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class Listening:
    """One Run's part in the handlers of its signals. Both methods may be called again."""

    def __init__(self, numbers: Iterable[int]) -> None:
        self._numbers = list(dict.fromkeys(numbers))
        self._joined: list[_Joined] = []

    def start(self, listener: Listener) -> None:
        if any(each.handler.listeners for each in self._joined) or not self._numbers:
            return
        self._joined.clear()
        try:
            for number in self._numbers:
                self._join(number, listener)
        except BaseException:
            self.stop()
            raise
        _shield_workers()

    def _join(self, number: int, listener: Listener) -> None:
        handler = signal.getsignal(number)
        if not isinstance(handler, _Handler):
            handler = _Handler(number, signal.SIG_DFL if handler is None else handler)
        self._joined.append(_Joined(handler, listener))
        handler.listeners.append(listener)
        if handler not in _handlers:
            _handlers.append(handler)
        if signal.getsignal(number) is not handler:
            signal.signal(number, handler)

    def stop(self) -> None:
        while self._joined:
            handler, listener = self._joined[-1]
            with contextlib.suppress(ValueError):
                handler.listeners.remove(listener)
            if not handler.listeners:
                handler.give_back()
                with contextlib.suppress(ValueError):
                    _handlers.remove(handler)
            _shield_workers()
            self._joined.pop()


def _shield_workers() -> None:
    outlast(frozenset(handler.number for handler in _handlers))


def _leave_to_parent() -> None:
    """A forked child that kept the handlers would swallow the signal with which its parent ends it."""
    while _handlers:
        handler = _handlers.pop()
        handler.listeners.clear()
        handler.give_back()
    _shield_workers()


drop_handlers_on_fork(lambda: {handler.number for handler in _handlers}, _leave_to_parent)
