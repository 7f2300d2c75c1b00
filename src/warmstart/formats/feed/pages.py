"""Keeps bytes of a feed, such as the checked pages of deltas, so that they are read once and cannot change."""

from __future__ import annotations

import threading

from warmstart.core.limits import MIB
from warmstart.core.source import Source
from warmstart.stores.scratch import Scratch

_IN_MEMORY_BYTES = 64 * MIB  # more go to a temporary file


class HeldPages(Source):
    """All the deltas of a route share one, so their memory does not grow with their number.

    A read lies within what one `put` has added. A `put` that fails, as on a full disk, harms nothing before it.
    """

    def __init__(self) -> None:
        self.name, self.size_bytes = "<checked deltas>", 0
        self._first = bytearray()
        self._rest: Scratch | None = None
        self._lock = threading.Lock()

    def put(self, data: bytes | bytearray | memoryview) -> int:
        """Give the offset at which it can be read."""
        with self._lock:
            start_bytes = len(self._first) + (0 if self._rest is None else self._rest.size_bytes)
            if self._rest is None and start_bytes + len(data) <= _IN_MEMORY_BYTES:
                self._first += data
            else:
                self._rest = self._rest or Scratch()
                self._rest.add(self.name, [data])
            self.size_bytes = start_bytes + len(data)
            return start_bytes

    def read_into(self, offset_bytes: int, buffer: memoryview) -> None:
        with self._lock:
            if self._rest is None or offset_bytes < len(self._first):
                with memoryview(self._first) as first:
                    buffer[:] = first[offset_bytes : offset_bytes + len(buffer)]
                return
            rest, offset_bytes = self._rest, offset_bytes - len(self._first)
        rest.read_into(offset_bytes, buffer)

    def truncate(self, nbytes: int) -> None:
        with self._lock:
            self.size_bytes = nbytes
            if nbytes <= len(self._first):
                rest, self._rest, self._first = self._rest, None, self._first[:nbytes]
                if rest is not None:
                    rest.close()
            elif self._rest is not None:
                self._rest.truncate(nbytes - len(self._first))

    def close(self) -> None:
        self.truncate(0)
