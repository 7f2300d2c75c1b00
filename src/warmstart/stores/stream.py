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

from warmstart.core.limits import MIB
from warmstart.core.source import Sink, Source
from warmstart.errors import printable
from warmstart.stores import descriptors
from warmstart.stores.local_source import LocalSource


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
