"""Pending."""

from __future__ import annotations

import concurrent.futures
import contextlib
import logging
from collections import deque
from collections.abc import Callable, Generator
from typing import Any

from warmstart.runtime.threads import Latch


class Pending(concurrent.futures.Future[None]):
    """A save under way: a Future that can also be awaited. It cannot be cancelled.

    A failure that nobody asks it for is raised by the next save, wait or exit.
    """

    # Future's own methods take a lock, which Ctrl-C can leave held and a signal handler can find held. These take
    # none. The base class is told the outcome for the sake of `wait` and `as_completed`.

    def __init__(self, when_seen: Callable[[Pending], None]) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self._when_seen = when_seen
        self._is_done = False
        self._error: BaseException | None = None
        self._resolved = Latch()
        self._callbacks: deque[Callable[[Pending], object]] = deque()

    def _resolve(self, error: BaseException | None) -> None:
        self._error, self._is_done = error, True
        self.set_result(None) if error is None else self.set_exception(error)
        self._resolved.set()
        self._run_callbacks()

    def done(self) -> bool:
        return self._is_done

    def running(self) -> bool:
        return not self._is_done

    def cancel(self) -> bool:
        return False

    def cancelled(self) -> bool:
        return False

    def _wait(self) -> None:
        """Return when the save has ended, and leave any failure to be raised later."""
        self._resolved.wait()

    def result(self, timeout: float | None = None) -> None:
        if (error := self.exception(timeout)) is not None:
            raise error

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not self._is_done and not self._resolved.wait(timeout):
            raise concurrent.futures.TimeoutError
        if self._error is not None:
            self._when_seen(self)
        return self._error

    def add_done_callback(self, fn: Callable[[Pending], object]) -> None:
        self._callbacks.append(fn)
        if self._is_done:
            self._run_callbacks()

    def _run_callbacks(self) -> None:
        while True:
            try:
                callback = self._callbacks.popleft()
            except IndexError:
                return
            try:
                callback(self)
            except Exception:
                logging.getLogger("concurrent.futures").exception("exception calling callback for %r", self)

    def __repr__(self) -> str:
        return f"<Pending: {'running' if not self._is_done else 'failed' if self._error else 'saved'}>"

    def __await__(self) -> Generator[Any, None, None]:
        import asyncio

        loop = asyncio.get_running_loop()
        woken = asyncio.Event()

        def wake(_: object) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed, and the failure is still unseen
                loop.call_soon_threadsafe(woken.set)

        self.add_done_callback(wake)
        yield from woken.wait().__await__()
        self.result()
