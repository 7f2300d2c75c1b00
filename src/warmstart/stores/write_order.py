"""Lets threads that finish their blocks in any order hand them over in file order."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError


class WriteOrder:
    def __init__(self, first: int) -> None:
        self._next: int | None = first
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def take(self, offset_bytes: int, nbytes: int) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: self._next in (offset_bytes, None))
            if self._next is None:
                raise CancelledError
        yield
        with self._changed:
            if self._next is not None:
                self._next += nbytes
            self._changed.notify_all()

    def cancel(self) -> None:
        with self._changed:
            self._next = None
            self._changed.notify_all()
