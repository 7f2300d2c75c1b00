"""Reads any number of local files within the process's limit of open ones."""

from __future__ import annotations

import contextlib
import errno
import pathlib
import sys
from collections.abc import Iterator, Sequence

from warmstart.core.source import Source
from warmstart.stores.local_source import LocalSource
from warmstart.stores.paths import ReadablePath

_SHARE = 8  # an open source takes up to three descriptors, and the program needs its own


def open_one_of_many(path: ReadablePath) -> Source:
    """Keep a file open while there is room, since it then survives being replaced. Past that, reopen it."""
    source = path.open()
    if isinstance(source, LocalSource) and LocalSource.count_open() > _descriptor_limit() // _SHARE:
        with contextlib.closing(source):
            return _Reopening(source)
    return source


def _descriptor_limit() -> int:
    if sys.platform == "win32":
        return 8192
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit


class _Reopening(Source):
    def __init__(self, first: LocalSource) -> None:
        self.name, self.size_bytes = first.name, first.size_bytes
        self._path, self._version = str(pathlib.Path(first.path).absolute()), first.version

    @contextlib.contextmanager
    def _opened(self) -> Iterator[LocalSource]:
        with contextlib.closing(LocalSource(self._path)) as source:
            if source.version != self._version:
                raise OSError(errno.ESTALE, "The file was replaced while it was being read; open it again", self._path)
            yield source

    def read_into(self, offset_bytes: int, buffer: memoryview) -> None:
        self.read_scattered(offset_bytes, [buffer])

    def read_scattered(self, offset_bytes: int, buffers: Sequence[memoryview]) -> None:
        with self._opened() as source:
            source.read_scattered(offset_bytes, buffers)

    def fetch(self, offset_bytes: int, nbytes: int, staging: memoryview) -> int:
        with self._opened() as source:
            return source.fetch(offset_bytes, nbytes, staging)
