"""Keeps the pages of deltas that have been checked, so that they are fetched once and cannot change afterwards."""

from __future__ import annotations

import io
import tempfile
import threading
from collections.abc import Hashable

from warmstart.core.limits import MIB

_IN_MEMORY_BYTES = 64 * MIB  # more go to a temporary file


class HeldPages:
    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        self._places: dict[Hashable, range] = {}
        self._lock = threading.Lock()

    def put(self, key: Hashable, page: bytearray) -> None:
        with self._lock:
            start = self._file.seek(0, io.SEEK_END)
            self._file.write(page)
            self._places[key] = range(start, start + len(page))

    def get(self, key: Hashable) -> bytearray | None:
        with self._lock:
            if (place := self._places.get(key)) is None:
                return None
            self._file.seek(place.start)
            return bytearray(self._file.read(len(place)))

    def close(self) -> None:
        self._file.close()
