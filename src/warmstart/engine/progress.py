"""Counts an operation's bytes for its progress callback."""

from __future__ import annotations

import threading
from collections.abc import Callable

Progress = Callable[[int, int], object]


class ProgressCounter:
    """Any thread may advance it. Only the thread that began the operation reports."""

    def __init__(self, progress: Progress | None = None, total_bytes: int = 0) -> None:
        self._progress, self.total_bytes = progress, total_bytes
        self._done_bytes = 0
        self._lock = threading.Lock()

    def advance(self, nbytes: int) -> None:
        with self._lock:
            self._done_bytes += nbytes

    def report(self) -> None:
        if self._progress is not None:
            self._progress(min(self._done_bytes, self.total_bytes), self.total_bytes)

    def finish(self) -> None:
        self._done_bytes = self.total_bytes
        self.report()
