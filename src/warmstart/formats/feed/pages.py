"""Keeps the pages of deltas that have been checked, so that they are fetched once and cannot change afterwards."""

from __future__ import annotations

import io
import tempfile
import threading

from warmstart.core.limits import MIB
from warmstart.core.source import Source

_IN_MEMORY_BYTES = 64 * MIB  # more go to a temporary file


class HeldPages(Source):
    """All the deltas of a route share one, so their memory does not grow with their number."""

    def __init__(self) -> None:
        self.name, self.size_bytes = "<checked deltas>", 0
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        self._lock = threading.Lock()

    def put(self, data: bytes | bytearray) -> int:
        """Give the offset at which it can be read."""
        with self._lock:
            start = self._file.seek(0, io.SEEK_END)
            self.size_bytes = start + self._file.write(data)
            return start

    def get(self, offset_bytes: int, nbytes: int) -> bytes:
        with self._lock:
            self._file.seek(offset_bytes)
            return self._file.read(nbytes)

    def read_into(self, offset_bytes: int, buffer: memoryview) -> None:
        buffer[:] = self.get(offset_bytes, len(buffer))

    def close(self) -> None:
        self._file.close()
