"""An unnamed temporary file, for bytes that have to be unpacked or downloaded before they can be read at any offset."""

from __future__ import annotations

import tempfile
import threading
from collections.abc import Iterable

from warmstart.core.source import Source
from warmstart.stores import descriptors
from warmstart.stores.views import Window


class Scratch(Source):
    """Holds any number of files, on one descriptor."""

    def __init__(self) -> None:
        self.name, self.size_bytes = f"a temporary file in {tempfile.gettempdir()} (set by TMPDIR)", 0
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._position_lock, self._adding_lock = threading.Lock(), threading.RLock()

    def add(self, name: str, chunks: Iterable[bytes | bytearray | memoryview]) -> Source:
        with self._adding_lock:
            start_bytes = self.size_bytes
            for chunk in chunks:
                with self._position_lock, descriptors.naming(self.name):
                    self._file.seek(self.size_bytes)
                    descriptors.write_stream(self._file, memoryview(chunk))
                self.size_bytes += len(chunk)
            added = Window(self, start_bytes, self.size_bytes - start_bytes)
        added.name = name
        return added

    def truncate(self, nbytes: int) -> None:
        """Take back what was added after this many bytes."""
        with self._adding_lock, self._position_lock:
            self.size_bytes = self._file.truncate(nbytes)

    def read_into(self, offset_bytes: int, buffer: memoryview) -> None:
        if descriptors.read_at(self._file.fileno(), offset_bytes, [buffer], self._position_lock) < len(buffer):
            raise self.cut_short(offset_bytes + len(buffer))

    def is_warm(self, offset_bytes: int, nbytes: int) -> bool:
        return True

    def close(self) -> None:
        self._file.close()
