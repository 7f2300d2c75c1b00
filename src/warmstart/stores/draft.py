"""Writes a local file so that it appears whole or not at all."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
import time

import xxhash

from warmstart.errors import printable, warn
from warmstart.model.limits import MIB, PAGE_BYTES
from warmstart.model.memory import address_of
from warmstart.model.platform import tuned
from warmstart.model.source import Sink
from warmstart.stores import descriptors

DRAFT_SUFFIX = ".warmstart-draft"
_DIRECT_FROM_BYTES = MIB
_NO_RENAME = (descriptors.NOT_SUPPORTED - {errno.EINVAL}) | {errno.EXDEV, errno.EBUSY, errno.EPERM}
_ABANDONED_AFTER_S = 3600  # where there are no locks to ask

_warned_folders: set[str] = set()


class Draft(Sink):
    """A temporary file beside the target, locked for as long as its writer lives."""

    def __init__(self, path: str, size_bytes: int, exact: bool) -> None:
        self.name, self._given = printable(path), path
        self._final = os.path.realpath(path)  # a symlink is written through
        self._descriptor = self._direct = -1
        self._path = ""
        self._keep = False
        try:
            with descriptors.naming(path):
                self._create(size_bytes, exact)
        except BaseException:
            self.abort()
            raise

    def _create(self, size_bytes: int, exact: bool) -> None:
        folder, name = os.path.split(self._final)
        try:
            self._old: os.stat_result | None = os.stat(self._final)
        except FileNotFoundError:
            self._old = None
            make_folders(folder)
        if self._old and stat.S_ISDIR(self._old.st_mode):
            raise OSError(errno.EISDIR, "Is a folder (to write one, pass shard_bytes or end it with a slash)")
        prefix = f".{xxhash.xxh3_64_hexdigest(os.fsencode(name))}."
        clear_abandoned(folder, prefix)
        mode = stat.S_IMODE(self._old.st_mode) | 0o600 if self._old else 0o666
        while self._descriptor < 0:
            self._path = os.path.join(folder, prefix + os.urandom(6).hex() + DRAFT_SUFFIX)
            self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_EXCL | descriptors.BINARY, mode)
            if descriptors.lock(self._descriptor) is False or not os.path.exists(self._path):
                self._close()  # another save took it for abandoned before we locked it
        if tuned() and size_bytes >= _DIRECT_FROM_BYTES:
            with contextlib.suppress(OSError):
                self._direct = os.open(self._path, os.O_WRONLY | os.O_DIRECT)
                self.wants_aligned = True
            if exact:
                _reserve(self._descriptor, size_bytes)

    def write_at(self, offset_bytes: int, data: memoryview) -> None:
        with descriptors.naming(self._given):
            whole = len(data) - len(data) % PAGE_BYTES
            if self.wants_aligned and whole and not (offset_bytes | address_of(data)) % PAGE_BYTES:
                try:
                    descriptors.write_at(self._direct, offset_bytes, data[:whole])
                    offset_bytes, data = offset_bytes + whole, data[whole:]
                except OSError as error:
                    if error.errno not in descriptors.NOT_SUPPORTED | {errno.EFAULT}:
                        raise
                    self.wants_aligned = False
            descriptors.write_at(self._descriptor, offset_bytes, data)

    def commit(self) -> None:
        """Make the draft visible under its final name, whole or not at all."""
        with descriptors.naming(self._given):
            self._inherit_access()
            _flush_if_able(self._descriptor)
            if os.name == "nt":
                self._close()  # Windows does not rename an open file
            try:
                os.replace(self._path, self._final)
            except OSError as error:
                if error.errno not in _NO_RENAME:
                    raise
                self._copy_into_place()
            self._path = ""
            self._close()
            flush_folder(os.path.dirname(self._final))  # or a power cut can undo the rename

    def _inherit_access(self) -> None:
        if self._old is not None:
            if hasattr(os, "fchown"):
                for owner in (-1, self._old.st_uid):  # anyone may keep the group; only root the owner
                    with contextlib.suppress(OSError):
                        os.fchown(self._descriptor, owner, self._old.st_gid)
            with contextlib.suppress(OSError):
                os.chmod(self._path, stat.S_IMODE(self._old.st_mode))

    def _copy_into_place(self) -> None:
        """Commit on a mount with no rename. The flushed draft stays until the copy is durable."""
        folder = os.path.dirname(self._final)
        if folder not in _warned_folders:
            _warned_folders.add(folder)
            warn(
                f"{printable(folder)} cannot rename files, so saves there are not atomic. If one is "
                f"interrupted, the whole checkpoint is in the hidden *{DRAFT_SUFFIX} file beside it."
            )
        with open(self._path, "rb") as draft, open(self._final, "wb") as final:
            self._keep = True
            shutil.copyfileobj(draft, final, 4 * MIB)
            final.flush()
            _flush_if_able(final.fileno())
        os.unlink(self._path)

    def abort(self) -> None:
        with contextlib.suppress(OSError):
            self._close()
        if self._path and not self._keep:
            with contextlib.suppress(OSError):
                os.unlink(self._path)

    def _close(self) -> None:
        held, self._descriptor, self._direct = (self._direct, self._descriptor), -1, -1
        for descriptor in held:
            if descriptor >= 0:
                os.close(descriptor)


def _reserve(descriptor: int, size_bytes: int) -> None:
    """Claim the space now: a full disk fails at once, and writes need not queue to extend the file."""
    import ctypes

    # Not posix_fallocate, which imitates a missing fallocate by writing to every block.
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.fallocate(descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size_bytes)):
        code = ctypes.get_errno()
        if code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OSError(code, os.strerror(code))


def _flush_if_able(descriptor: int) -> None:
    try:
        descriptors.flush(descriptor)
    except OSError as error:
        if error.errno not in descriptors.NOT_SUPPORTED:
            raise


def flush_folder(folder: str) -> None:
    """Make a folder's entries durable, where the system has a way to."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except PermissionError:  # Windows, or a folder that may be written but not listed
        return
    try:
        with descriptors.naming(folder):
            _flush_if_able(descriptor)
    finally:
        os.close(descriptor)


def make_folders(folder: str) -> None:
    """Create a folder and its parents, durably."""
    folder = os.path.realpath(folder)
    if not os.path.isdir(folder):
        make_folders(os.path.dirname(folder))
        try:
            os.mkdir(folder)
        except FileExistsError:
            if not os.path.isdir(folder):
                raise NotADirectoryError(errno.ENOTDIR, "Is a file, where a folder is needed", folder) from None
        flush_folder(os.path.dirname(folder))


def clear_abandoned(folder: str, prefix: str = ".") -> None:
    """Remove the drafts of writers that have died."""
    try:
        names = os.listdir(folder)
    except OSError:
        return
    for name in names:
        if name.startswith(prefix) and name.endswith(DRAFT_SUFFIX):
            path = os.path.join(folder, name)
            with contextlib.suppress(OSError), open(path, "rb") as draft:
                locked = descriptors.lock(draft.fileno())
                if locked:
                    os.unlink(path)
                elif locked is None and time.time() - os.path.getmtime(path) > _ABANDONED_AFTER_S:
                    draft.close()
                    os.unlink(path)
