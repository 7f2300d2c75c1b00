"""The contracts between the engine and whatever holds a file's bytes."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from warmstart.core.allocation import Bytes
from warmstart.core.allowance import Allowance
from warmstart.core.storage import Storage
from warmstart.errors import CorruptError


class FilePlace(NamedTuple):
    descriptor: int
    offset_bytes: int


class Source(abc.ABC):
    """Bytes that several threads can read at any offset."""

    name: str  # safe to print
    size_bytes: int
    sequential = False  # going backwards is slow, so one thread should read it in order
    embedded = False  # other data may follow the checkpoint
    request_bytes = 0  # reads below this size cost as much as one of this size
    connections: Callable[[], int] | None = None  # tells how many reads a server should have under way just now
    frames: range | None = None  # where each frame starts, if it has `fetch_planes`
    wrappings = 0  # how many archives and compressed files it lies in

    @functools.cached_property
    def allowance(self) -> Allowance:
        return Allowance(self.size_bytes)

    @property
    def origin(self) -> str:
        """The exact path of a local file, or else the name."""
        return str(getattr(self, "path", self.name))

    def packed_in(self, outer: Source) -> Source:
        """Note that these bytes come out of another file, whose size sets their limits."""
        self.allowance, self.wrappings = outer.allowance, outer.wrappings + 1
        return self

    @abc.abstractmethod
    def read_into(self, offset_bytes: int, buffer: memoryview) -> None:
        """Fill all of buffer, or raise."""

    def read(self, offset_bytes: int, nbytes: int) -> bytearray:
        """Return a few bytes of an index, having checked that the file holds them."""
        if offset_bytes < 0 or nbytes < 0 or offset_bytes + nbytes > self.size_bytes:
            raise self.cut_short(offset_bytes + nbytes)
        buffer = bytearray(nbytes)
        if nbytes:
            self.read_into(offset_bytes, memoryview(buffer))
        return buffer

    def fetch(self, offset_bytes: int, nbytes: int, staging: memoryview) -> int:
        """Read a block into aligned staging, two pages larger than it, and say where there it starts."""
        self.read_into(offset_bytes, staging[:nbytes])
        return 0

    def fetch_planes(self, offset_bytes: int, nbytes: int, staging: memoryview, spare: Bytes) -> list[list[Bytes]]:
        """Read whole frames, and give each as its planes of bytes, unjoined. They lie in staging or in spare."""
        raise NotImplementedError

    def is_warm(self, offset_bytes: int, nbytes: int) -> bool:
        """Tell whether small reads straight into their destinations beat a staged block."""
        return False

    def read_scattered(self, offset_bytes: int, buffers: Sequence[memoryview]) -> None:
        for buffer in buffers:
            self.read_into(offset_bytes, buffer)
            offset_bytes += len(buffer)

    def read_direct(self, offset_bytes: int, nbytes: int, pages: Sequence[memoryview]) -> bool:
        """Read past the page cache into whole, aligned pages, which may reach past the end. False: it was not done."""
        return False

    def mappable(self, offset_bytes: int) -> FilePlace | None:
        """Give a descriptor and the offset there, if the kernel will tell which of the file's pages are cached."""
        return None

    def in_memory(self, offset_bytes: int, nbytes: int) -> tuple[Storage, int] | None:
        """Give the host memory and the offset there, if these bytes lie in one run of it."""
        return None

    def check_unchanged(self) -> None:  # noqa: B027
        """Raise CorruptError if the file is known to have been written since it was opened."""

    def mapped(self) -> Storage | None:
        """Return the whole file as copy-on-write memory, where that is possible."""
        return None

    def ends_at(self, offset_bytes: int) -> None:  # noqa: B027
        """Learn where an embedded checkpoint ends."""

    def close(self) -> None:  # noqa: B027
        """Release what the source holds."""

    def cut_short(self, needed_bytes: int) -> CorruptError:
        return CorruptError(
            f"{self.name} is cut short: it has {self.size_bytes} bytes and needs at least {needed_bytes}. "
            "A download, copy or save did not finish; fetch it again or use an earlier checkpoint."
        )


class BytesSource(Source):
    def __init__(self, name: str, data: bytes | bytearray) -> None:
        self.name, self.size_bytes, self._data = name, len(data), memoryview(data)

    def read_into(self, offset_bytes: int, buffer: memoryview) -> None:
        buffer[:] = self._data[offset_bytes : offset_bytes + len(buffer)]


class Sink(abc.ABC):
    """A file being written, which becomes visible only when it is committed."""

    name: str
    ordered = False  # takes its bytes from first to last, one write at a time
    refused_order = False  # a write failed in the way that it does where only an ordered sink can work
    wants_aligned = False  # is faster when offset, length and memory are whole pages

    @abc.abstractmethod
    def write_at(self, offset_bytes: int, data: memoryview) -> None:
        """Take all of data, or raise. The memory is the caller's again on return."""

    def flush(self) -> None:  # noqa: B027
        """Do the slow part of a commit ahead of it, so that the caller can decide at the last moment."""

    @abc.abstractmethod
    def commit(self) -> None:
        """Make what was written durable and visible."""

    def cancel(self) -> None:  # noqa: B027
        """Wake the threads that wait in write_at, because another has failed."""

    def abort(self) -> None:  # noqa: B027
        """Leave things as they were, unless it has been committed. Never raises."""

    def __enter__(self) -> Sink:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if kind is not None:
            self.abort()
            return
        try:
            self.commit()
        except BaseException:
            self.abort()
            raise
