"""One zstd frame as a file that is read from front to back, so that it is never whole in memory."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import zstandard

from warmstart.core.limits import MIB
from warmstart.core.source import Source
from warmstart.errors import CorruptError, printable

_LARGEST_WINDOW_BYTES = 128 * MIB


class ZstdStream(Source):
    sequential = True

    def __init__(self, name: str, size_bytes: int, open_packed: Callable[[], Any], *, has_trailer: bool) -> None:
        """With `has_trailer`, something other than zstd follows the frame."""
        self._has_trailer = has_trailer
        self.name, self.size_bytes, self._open_packed = name, size_bytes, open_packed
        self._stream: Any = None
        self._lock = threading.Lock()

    def is_warm(self, offset_bytes: int, nbytes: int) -> bool:
        return True  # unpacking straight into a tensor saves a copy

    def read_into(self, offset_bytes: int, buffer: memoryview) -> None:
        with self._lock:
            stream, self._stream = self._stream, None
            try:
                if stream is None or stream.tell() > offset_bytes:
                    decompressor = zstandard.ZstdDecompressor(max_window_size=_LARGEST_WINDOW_BYTES)
                    stream = decompressor.stream_reader(self._open_packed(), read_size=2 * MIB)
                stream.seek(offset_bytes)
                left = buffer
                while left and (count := stream.readinto(left)):
                    left = left[count:]
                is_done = stream.tell() >= self.size_bytes
                if left or (is_done and not self._has_trailer and stream.read(1)):
                    raise zstandard.ZstdError("it has another size than its array")
            except zstandard.ZstdError as error:
                raise CorruptError(f"{self.name} does not unpack ({printable(error)}). Use another copy.") from None
            self._stream = None if is_done else stream
