"""Any other URL, read through fsspec."""

from __future__ import annotations

import contextlib
import errno
import posixpath
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, final

from warmstart.core.limits import KIB
from warmstart.core.source import Source
from warmstart.errors import UnsupportedError, printable, require
from warmstart.stores import descriptors
from warmstart.stores.paths import Listed, ReadablePath, StorageOptions

# What file systems call the facts that change when a file is written.
_VERSION_KEYS = ("size", "ETag", "etag", "generation", "mtime", "modify", "modified", "LastModified", "created")


@dataclass(frozen=True, slots=True)
class _FileSystem:
    files: Any
    lock: threading.Lock  # many have one connection, which threads cannot share

    @contextlib.contextmanager
    def asked(self, path: str) -> Iterator[Any]:
        with self.lock, _without_secrets(path):
            yield self.files


@contextlib.contextmanager
def _without_secrets(path: str) -> Iterator[None]:
    """Keep the kind of a failure and drop its text, in which any file system may quote its credentials."""
    try:
        yield
    except ImportError as error:
        raise UnsupportedError(f"{printable(path)}: fsspec lacks a package for this: {printable(error)}") from None
    except FileNotFoundError:
        raise FileNotFoundError(errno.ENOENT, "No such file", path) from None
    except Exception as error:
        number = errno.EACCES if isinstance(error, PermissionError) else errno.EIO
        message = f"fsspec failed with {type(error).__name__}. Check the URL and storage_options"
        raise OSError(number, message, path) from None


def path_at(url: str, options: StorageOptions) -> FsspecPath:
    fsspec = require("fsspec", "fsspec")
    path, scheme = re.sub(r"(?<=://)[^/]*@|\?.*", "", url), url.partition(":")[0]
    if scheme not in fsspec.available_protocols() and scheme not in fsspec.registry:
        raise UnsupportedError(f"neither warmstart nor fsspec knows {printable(scheme)}://. Download the file first.")
    with _without_secrets(path):
        files, key = fsspec.core.url_to_fs(url, **options)
    return FsspecPath(_FileSystem(files, threading.Lock()), key, path)


@final
class FsspecPath(ReadablePath):
    def __init__(self, system: _FileSystem, key: str, path: str) -> None:
        self._system, self._key, self.path = system, key, path.rstrip("/")

    @property
    def base_name(self) -> str:
        return posixpath.basename(self._key.rstrip("/"))

    def child(self, name: str) -> FsspecPath:
        return FsspecPath(self._system, posixpath.join(self._key, name), f"{self.path}/{name}")

    def parent(self) -> FsspecPath:
        return FsspecPath(self._system, posixpath.dirname(self._key.rstrip("/")), self.path.rpartition("/")[0])

    def _about(self) -> dict[str, Any]:
        """Say nothing of what does not exist."""
        with contextlib.suppress(FileNotFoundError), self._system.asked(self.path) as files:
            files.invalidate_cache()
            return dict(files.info(self._key))
        return {}

    def is_folder(self) -> bool:
        return self._about().get("type") == "directory"

    def is_file(self) -> bool:
        return self._about().get("type") not in (None, "directory")

    def entries(self) -> dict[str, Listed]:
        if not self.is_folder():
            return {}
        with self._system.asked(self.path) as files:
            found = files.ls(self._key, detail=True)
        return {
            posixpath.basename(each["name"].rstrip("/")): Listed(each["type"] == "directory", each.get("size") or 0)
            for each in found
        }

    def version(self) -> list[object]:
        return list(map(self._about().get, _VERSION_KEYS))

    def open(self) -> Source:
        version = self.version()
        with self._system.asked(self.path) as files:
            return _FsspecFile(self, self._system, files.open(self._key, "rb"), files.size(self._key), version)


class _FsspecFile(Source):
    request_bytes = 256 * KIB
    sequential = True

    def __init__(self, place: FsspecPath, system: _FileSystem, file: Any, size_bytes: int, version: object) -> None:
        self.name, self.size_bytes = place.name, int(size_bytes)
        self._place, self._system, self._file, self._version = place, system, file, version

    def read_into(self, offset_bytes: int, buffer: memoryview) -> None:
        with self._system.asked(self._place.path):
            self._file.seek(offset_bytes)
            count = descriptors.read_stream(self._file, buffer)
        if count < len(buffer):
            self.check_unchanged()
            raise self.cut_short(offset_bytes + len(buffer))

    def check_unchanged(self) -> None:
        if self._place.version() != self._version:
            raise OSError(errno.ESTALE, "The file changed while it was being read; open it again", self._place.path)

    def close(self) -> None:
        with contextlib.suppress(OSError), self._system.asked(self._place.path):
            self._file.close()
