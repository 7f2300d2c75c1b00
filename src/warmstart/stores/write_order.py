"""Lets threads that finish their blocks in any order hand them over in file order."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from concurrent.futures import CancelledError

from warmstart.runtime.threads import Latch


class WriteOrder:
    def __init__(self, first: int) -> None:
        self._reached: dict[int, Latch] = {}  # by offset
        self._cancelled = False
        self._latch(first).set()

    def _latch(self, offset_bytes: int) -> Latch:
        return self._reached.setdefault(offset_bytes, Latch())

    @contextlib.contextmanager
    def take(self, offset_bytes: int, nbytes: int) -> Iterator[None]:
        turn = self._latch(offset_bytes)
        if not self._cancelled:
            turn.wait()
        if self._cancelled:
            raise CancelledError
        del self._reached[offset_bytes]
        yield
        self._latch(offset_bytes + nbytes).set()

    def cancel(self) -> None:
        self._cancelled = True
        for turn in self._reached.copy().values():
            turn.set()
