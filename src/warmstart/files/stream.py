"""File objects, pipes and sockets as sources and sinks."""

from __future__ import annotations

import contextlib
import io
import os
import stat
import tempfile
import threading
from collections.abc import Callable
from typing import Any

from warmstart.errors import printable
from warmstart.files import descriptors
from warmstart.files.local_source import LocalSource
from warmstart.model.limits import MIB
from warmstart.model.source import Sink, Source


def name_of(stream: Any) -> str:
    name = getattr(stream, "name", None)
    return printable(name) if isinstance(name, str) else f"<{type(stream).__name__}>"


def check_binary(stream: Any) -> None:
    if isinstance(stream, io.TextIOBase):
        raise TypeError(f"{name_of(stream)} is open as text. Open it in binary mode, 'rb' or 'wb'.")


class SeekableSource(Source):
    """A file object, from where it stands. It is left at the end of the checkpoint, and open."""

    embedded = True

    def __init__(self, stream: Any) -> None:
        self.name, self._stream = name_of(stream), stream
        self._start = stream.tell()
        stream.seek(0, os.SEEK_END)
        self.size_bytes = max(stream.tell() - self._start, 0)
        self.sequential = not isinstance(stream, (io.BytesIO, io.FileIO, io.BufferedReader, io.BufferedRandom))
        self._lock = threading.Lock()

    def read_into(self, offset_bytes: int, buffer: memoryview) -> None:
        with self._lock:
            self._stream.seek(self._start + offset_bytes)
            if descriptors.read_stream(self._stream, buffer) < len(buffer):
                raise self.cut_short(offset_bytes + len(buffer))

    def ends_at(self, offset_bytes: int) -> None:
        self.size_bytes = offset_bytes

    def close(self) -> None:
        with contextlib.suppress(ValueError, OSError):
            self._stream.seek(self._start + self.size_bytes)


def spool(stream: Any, name: str, length_of: Callable[[Callable[[int], bytes]], int | None]) -> Source:
    """Copy a pipe to an unnamed temporary file, so that sizes are checked before anything is changed.

    `length_of(peek)` may tell from the first bytes where the checkpoint ends; the rest stays in the pipe.
    """
    with tempfile.TemporaryFile() as file:
        block = memoryview(bytearray(4 * MIB))

        def copy_until(size_bytes: int | None) -> None:
            file.seek(0, os.SEEK_END)
            while size_bytes is None or file.tell() < size_bytes:
                part = block if size_bytes is None else block[: size_bytes - file.tell()]
                count = descriptors.read_stream(stream, part)
                file.write(part[:count])
                if count < len(part):
                    break

        def peek(nbytes: int) -> bytes:
            copy_until(nbytes)
            file.seek(0)
            return file.read(nbytes)

        copy_until(length_of(peek))
        file.flush()
        return LocalSource(name, os.dup(file.fileno()))


class StreamSink(Sink):
    """A file object, written in order from where it stands. It cannot be atomic."""

    ordered = True

    def __init__(self, stream: Any, *, owned: bool = False) -> None:
        check_binary(stream)
        self.name, self._stream, self._owned = name_of(stream), stream, owned

    def write_at(self, offset_bytes: int, data: memoryview) -> None:
        with descriptors.naming(self.name):
            descriptors.write_stream(self._stream, data)

    def commit(self) -> None:
        with descriptors.naming(self.name):
            if hasattr(self._stream, "flush"):
                self._stream.flush()
            try:
                descriptor = self._stream.fileno()
            except (AttributeError, OSError):
                descriptor = None
            if descriptor is not None and stat.S_ISREG(os.fstat(descriptor).st_mode):
                descriptors.flush(descriptor)
            if self._owned:
                self._stream.close()

    def abort(self) -> None:
        if self._owned:
            with contextlib.suppress(OSError):
                self._stream.close()


class SourceFile(io.RawIOBase):
    """A range of a source as a file object, for the standard library's parsers."""

    def __init__(self, source: Source, start_bytes: int = 0, nbytes: int | None = None) -> None:
        self._source, self._start, self._position = source, start_bytes, 0
        self._size = source.size_bytes - start_bytes if nbytes is None else nbytes

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        left = max(0, self._size - self._position)  # so that a forged size allocates nothing
        return super().read(left if size is None or size < 0 else min(size, left)) or b""

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self._size - self._position))
        if count:
            self._source.read_into(self._start + self._position, memoryview(buffer)[:count])
        self._position += count
        return count


class Window(Source):
    """A range of another source, as a file of its own."""

    def __init__(self, outer: Source, start_bytes: int, nbytes: int) -> None:
        if start_bytes < 0 or nbytes < 0 or start_bytes + nbytes > outer.size_bytes:
            raise outer.cut_short(start_bytes + nbytes)
        self.name, self.size_bytes = outer.name, nbytes
        self._outer, self._start = outer, start_bytes

    def read_into(self, offset_bytes: int, buffer: memoryview) -> None:
        self._outer.read_into(self._start + offset_bytes, buffer)

    def fetch(self, offset_bytes: int, nbytes: int, staging: memoryview) -> int:
        return self._outer.fetch(self._start + offset_bytes, nbytes, staging)

    def is_warm(self, offset_bytes: int, nbytes: int) -> bool:
        return self._outer.is_warm(self._start + offset_bytes, nbytes)
