"""Where a run keeps its snapshots on one machine: a folder in shared memory that only its owner can enter.

It has *slots*, each a file of data with a record of the shards that lie in it. A snapshot is a step like any other,
whose index is a record here too, and whose shards are found by their checksums. A token in the run's own folder is part
of this one's name, so that a new run at the same path finds nothing.
"""

from __future__ import annotations

import contextlib
import os
import re
import secrets
import shutil
import stat
import time
from collections.abc import Iterator
from typing import TypeVar

import msgspec
import xxhash

from warmstart.errors import Error, printable
from warmstart.series.history import Summary
from warmstart.series.recorded import small_file
from warmstart.stores.file_lock import FileLock
from warmstart.stores.local import LocalPath
from warmstart.stores.locks import Busy
from warmstart.stores.paths import ReadablePath, StorePath

T = TypeVar("T")

ROOT = "/dev/shm"
TOKEN_NAME = "warmstart-memory.id"  # not hidden, so that `rm -r run/*` ends the snapshots too
DATA, SHARDS, INDEX = ".data", ".shards", ".index"  # after a slot's name
_OWNER = "run"
_VERSION = b"warmstart 1\n"
_CHECKSUM_BYTES = 8
_MAKING_S = 60.0  # for which a folder may be without its owner's name


class SlotShard(msgspec.Struct, array_like=True):
    """A shard is its header, followed by these runs of a slot's data."""

    checksum: str
    header: bytes
    runs: list[tuple[int, int]]  # offset and length

    @property
    def nbytes(self) -> int:
        return len(self.header) + sum(nbytes for _, nbytes in self.runs)


class SlotRecord(msgspec.Struct, array_like=True):
    save: tuple[int, float]
    shards: list[SlotShard]


class Heading(msgspec.Struct, array_like=True):
    """A snapshot's place in the history."""

    summary: Summary
    parent: Summary | None  # the last step before it that went to the disk, or was on its way there
    is_for_disk: bool  # it is itself such a step
    has_diverged: bool = False  # it is not, and its tensors have turned to NaN or infinity since the last


class IndexRecord(msgspec.Struct, array_like=True):
    heading: Heading
    text: bytes


class _Owner(msgspec.Struct, array_like=True):
    run: bytes  # the identity of its folder
    is_local: bool
    token: bytes


class MemoryFolder:
    def __init__(self, path: str, owner: _Owner | None = None) -> None:
        self.path, self._owner = path, owner

    @classmethod
    def of(cls, run: ReadablePath, token: bytes) -> MemoryFolder:
        owner = _Owner(os.fsencode(run.identity()), isinstance(run, LocalPath), token)
        name = f"warmstart-{os.geteuid()}-{xxhash.xxh3_128_hexdigest(owner.run + token)}"
        return cls(os.path.join(ROOT, name), owner)

    def make(self) -> None:
        with contextlib.suppress(FileExistsError):
            os.mkdir(self.path, 0o700)
        if not _is_ours(self.path):
            raise Error(
                f"{self.path} is not a folder of this user's alone, so no snapshot is kept in it. Have it removed, or "
                f"remove {TOKEN_NAME} from the run's folder, which gives it another name."
            )
        if self.read(_OWNER, _Owner) is None:
            self.write(_OWNER, self._owner)

    def path_of(self, name: str) -> str:
        return os.path.join(self.path, name)

    def names(self, suffix: str = "") -> list[str]:
        """List the slots that have a file with this suffix, or else all files."""
        with contextlib.suppress(FileNotFoundError):
            return sorted(name.removesuffix(suffix) for name in os.listdir(self.path) if name.endswith(suffix))
        return []

    def write(self, name: str, record: object) -> None:
        body, draft = msgspec.msgpack.encode(record), self.path_of(f"{name}.{secrets.token_hex(4)}")
        try:
            with open(draft, "xb", opener=open_privately) as file:
                file.write(_VERSION + xxhash.xxh3_64_digest(body) + body)
            os.replace(draft, self.path_of(name))
        except OSError:
            self.remove(os.path.basename(draft))
            raise

    def read(self, name: str, kind: type[T]) -> T | None:
        """None: it is missing, damaged, or another release's."""
        with contextlib.suppress(OSError, msgspec.DecodeError), open(self.path_of(name), "rb") as file:
            version, checksum, body = file.read(len(_VERSION)), file.read(_CHECKSUM_BYTES), file.read()
            if (version, checksum) == (_VERSION, xxhash.xxh3_64_digest(body)):
                return msgspec.msgpack.decode(body, type=kind)
        return None

    def remove(self, *names: str) -> None:
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self.path_of(name))

    def indexes(self) -> list[IndexRecord]:
        """Oldest first."""
        records = filter(None, (self.read(slot + INDEX, IndexRecord) for slot in self.names(INDEX)))
        return sorted(records, key=lambda record: record.heading.summary.save)

    def nbytes(self) -> int:
        total_bytes = 0
        for name in self.names():
            with contextlib.suppress(FileNotFoundError):
                total_bytes += 512 * os.stat(self.path_of(name)).st_blocks
        return total_bytes

    def free_slot(self, slot: str) -> None:
        """Leave it if a living process has it."""
        lock = FileLock(self.path_of(slot + DATA))
        with contextlib.suppress(Busy, FileNotFoundError):
            try:
                lock.acquire(wait=False)
                self.remove(slot + INDEX, slot + SHARDS)
            finally:
                lock.release(remove=True)

    def free(self) -> None:
        for slot in self.names(DATA):
            self.free_slot(slot)
        self.remove_if_empty()

    def remove_if_empty(self) -> None:
        if not self.names(DATA):
            shutil.rmtree(self.path, ignore_errors=True)


def open_privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def token_of(run: ReadablePath) -> bytes | None:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return small_file(run.child(TOKEN_NAME)).strip()
    return None


def new_token(run: StorePath) -> bytes:
    token = secrets.token_hex(16).encode()
    run.child(TOKEN_NAME).write(token + b"\n")
    return token


def folder_for(run: ReadablePath) -> MemoryFolder | None:
    """Find this user's snapshots of a run, on this machine."""
    if (folders := folders_at(run)) and (token := token_of(run)) is not None:
        own = MemoryFolder.of(run, token)
        return own if any(folder.path == own.path for folder in folders) else None
    return None


def folders_at(run: ReadablePath) -> list[MemoryFolder]:
    """Also give those of earlier runs at this path."""
    owned = [(folder, owner) for folder, owner in _all_folders() if owner is not None]
    return [folder for folder, owner in owned if owner.run == os.fsencode(run.identity())]


def other_runs(own: MemoryFolder) -> list[str]:
    owners = [owner for folder, owner in _all_folders() if owner is not None and folder.path != own.path]
    return [printable(os.fsdecode(owner.run)) for owner in owners]


def clear_orphans(run: ReadablePath) -> None:
    """Free this user's snapshots whose run is gone. No bucket is asked but this run's."""
    for folder, owner in _all_folders():
        with contextlib.suppress(OSError):  # then nothing is known of that run
            if _is_orphan(folder, owner, run):
                folder.free()


def _is_orphan(folder: MemoryFolder, owner: _Owner | None, run: ReadablePath) -> bool:
    if owner is None:
        return time.time() - os.stat(folder.path).st_mtime > _MAKING_S
    if owner.is_local:
        return token_of(LocalPath(os.fsdecode(owner.run))) != owner.token
    return owner.run == os.fsencode(run.identity()) and token_of(run) != owner.token


def _all_folders() -> Iterator[tuple[MemoryFolder, _Owner | None]]:
    names = []
    with contextlib.suppress(OSError):
        names = os.listdir(ROOT) if hasattr(os, "geteuid") else []
    for name in names:
        folder = MemoryFolder(os.path.join(ROOT, name))
        if re.fullmatch(rf"warmstart-{os.geteuid()}-[0-9a-f]{{32}}", name) and _is_ours(folder.path):
            yield folder, folder.read(_OWNER, _Owner)


def _is_ours(path: str) -> bool:
    with contextlib.suppress(FileNotFoundError):
        status = os.lstat(path)
        return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o077
    return False
