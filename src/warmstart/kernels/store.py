"""Binaries on disk by key: checksummed, committed atomically, private to the user and capped in size."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Iterator
from typing import NamedTuple

import xxhash

from warmstart.errors import printable, warn
from warmstart.kernels.trust import others_may_write
from warmstart.stores.draft import clear_abandoned
from warmstart.stores.local import LocalPath

KEY = re.compile(r"[0-9a-f]{64}")
_LOCK_PATIENCE_S = 600
_CHECKSUM_BYTES = 16  # each file starts with its checksum


class _StoredBinary(NamedTuple):
    """These sort from the least recently used to the most."""

    used_at_ns: int
    nbytes: int
    key: str


class BinaryStore:
    """Never raises for the disk's sake: a cache that cannot be used warns once and holds nothing."""

    def __init__(self, directory: str, max_bytes: int) -> None:
        self._folder, self._max_bytes = os.path.join(directory, "binaries"), max_bytes
        self._warned, self._trusted = False, False
        with self._tolerating():
            for folder in (directory, self._folder):
                os.makedirs(folder, 0o700, exist_ok=True)
            if others_may_write(self._folder, os.lstat(self._folder)):
                raise PermissionError("it belongs to another user, or others may write to it")
            self._trusted = True

    @contextlib.contextmanager
    def _tolerating(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._warned:
                self._warned = True
                warn(
                    f"the kernel cache {printable(self._folder)} cannot be used, so kernels compile each time: {error}"
                )

    def get(self, key: str) -> bytes | None:
        if not self._trusted:
            return None
        path = os.path.join(self._folder, key)
        try:
            with open(path, "rb") as file:
                checksum, binary = file.read(_CHECKSUM_BYTES), file.read()
        except OSError:
            return None
        if checksum != _checksum(key, binary):  # a driver may crash on a damaged binary
            return None
        _note_use(path)
        return binary

    def put(self, key: str, binary: bytes) -> None:
        if self._trusted:
            with self._tolerating():
                path = os.path.join(self._folder, key)
                LocalPath(path).write(_checksum(key, binary) + binary)
                _note_use(path)
                self._evict()

    def _evict(self) -> None:
        clear_abandoned(self._folder)
        entries = []
        for name in filter(KEY.fullmatch, os.listdir(self._folder)):
            with contextlib.suppress(FileNotFoundError):
                status = os.stat(os.path.join(self._folder, name))
                entries.append(_StoredBinary(status.st_mtime_ns, status.st_size, name))
        total_bytes = 0
        for entry in sorted(entries, reverse=True):
            total_bytes += entry.nbytes
            if total_bytes > self._max_bytes:
                LocalPath(os.path.join(self._folder, entry.key)).remove()

    @contextlib.contextmanager
    def compiling(self, key: str) -> Iterator[None]:
        """Let one process compile while the others wait. The system drops the lock if its holder dies."""
        import filelock

        with contextlib.ExitStack() as held:
            if self._trusted:
                with self._tolerating(), contextlib.suppress(filelock.Timeout, NotImplementedError):
                    path = os.path.join(self._folder, f"lock-{key[:2]}")  # so that lock files do not pile up
                    held.enter_context(filelock.FileLock(path, timeout=_LOCK_PATIENCE_S))
            yield


def _note_use(path: str) -> None:
    """Set its place in the order of eviction. The kernel's own stamps are too coarse to order quick uses."""
    with contextlib.suppress(OSError):
        os.utime(path, ns=(time.time_ns(),) * 2)


def _checksum(key: str, binary: bytes) -> bytes:
    return xxhash.xxh3_128_digest(key.encode() + binary)
