"""Takes a file's bytes in order, a few at a time, for the parsers of binary headers."""

from __future__ import annotations

from warmstart.core.limits import KIB, MIB
from warmstart.core.source import Source

_LEAST_AHEAD_BYTES, _MOST_AHEAD_BYTES = 4 * KIB, 4 * MIB


class Cursor:
    def __init__(self, source: Source) -> None:
        self.source, self.at = source, 0
        self._window, self._window_start = b"", 0

    def take(self, nbytes: int) -> bytes:
        start = self.at - self._window_start
        if start < 0 or start + nbytes > len(self._window):
            # Read further ahead the longer the header goes on, and little after a skip over data.
            is_next = 0 <= start <= len(self._window)
            ahead_bytes = max(2 * len(self._window), _LEAST_AHEAD_BYTES) if is_next else _LEAST_AHEAD_BYTES
            ahead_bytes = min(ahead_bytes, _MOST_AHEAD_BYTES, self.source.size_bytes - self.at)
            self._window = bytes(self.source.read(self.at, max(nbytes, ahead_bytes)))
            self._window_start = self.at
            start = 0
        self.at += nbytes
        return self._window[start : start + nbytes]

    def skip(self, nbytes: int) -> None:
        self.at += nbytes
        if self.at > self.source.size_bytes:
            raise self.source.cut_short(self.at)
