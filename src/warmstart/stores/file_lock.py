"""A lock on a local file, which ends with its process. Where other machines may not see it, a lease is added.

That is so on NFS, SMB and Lustre, which another machine may have mounted without locks. Between two machines that have
locks, the lease is never waited for.
"""

from __future__ import annotations

import contextlib
import errno
import io
import os
import struct
import sys
import time
from typing import TYPE_CHECKING

from warmstart.core.platform import tuned
from warmstart.errors import printable
from warmstart.stores import draft
from warmstart.stores.locks import LEASE_SUFFIX, Busy, Lock
from warmstart.stores.mounts import mount_of

if TYPE_CHECKING:  # start-up is quicker without it
    from warmstart.stores.lease import Lease

_POLL_S, _REMOVAL_S = 0.01, 2.0
_STRUCT_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid


class FileLock(Lock):
    def __init__(self, path: str) -> None:
        self._folder, name = os.path.split(path)
        super().__init__(os.path.join(os.path.realpath(self._folder), name), printable(self._folder))
        self._path = path
        self._file: io.FileIO | None = None
        self._lease: Lease[str] | None = None

    def _take(self, wait: bool) -> None:
        while True:
            try:
                if self._try(wait):
                    return
            except (BlockingIOError, Busy):
                if not wait:
                    self._close()
                    raise Busy(in_this_process=False) from None
                time.sleep(_POLL_S)
            self._close()

    def _try(self, wait: bool) -> bool:
        """False: the last holder removed the file or its folder meanwhile, so try again."""
        draft.make_folders(self._folder)
        if os.path.islink(self._path):  # a copy made of links must not share the original's lock
            os.unlink(self._path)
        try:
            # NFS locks only writable files. One that is already open is that of a call which this has interrupted.
            self._file = file = self._file or io.FileIO(self._path, "r+", opener=_open_or_create)
        except FileNotFoundError:
            if os.path.isdir(self._folder):
                raise
            return False
        except PermissionError as error:
            if error.errno != errno.EPERM or not os.path.exists(self._path):
                raise
            self.is_enforced = False  # a bucket's mount, which does not reopen a file for writing
            return True
        # A copy made of hard links has the same file, so each folder then locks a byte of its own.
        is_shared = os.fstat(file.fileno()).st_nlink > 1
        byte = os.stat(self._folder).st_ino % 2**62 if is_shared else None
        try:
            mount = mount_of(self._folder)
            has_lock = _lock(file.fileno(), byte) and not mount.keeps_locks_local
            has_lease = (mount.has_optional_locks or not has_lock) and self._take_lease(wait, has_lock)
            self.is_enforced = has_lock or has_lease
        except FileNotFoundError:
            if self._is_still_the_file():
                raise
            return False
        return not self.is_enforced or self._is_still_the_file()

    def _take_lease(self, wait: bool, has_lock: bool) -> bool:
        """False: the file system cannot keep one either."""
        from warmstart.stores.lease import Lease
        from warmstart.stores.lease_folder import LeaseFolder

        path = self._identity + LEASE_SUFFIX  # which a change of the working folder does not move
        self._lease = lease = self._lease or Lease(LeaseFolder(path), path, self._folder_name)
        lease.has_lock = has_lock
        lease.acquire(wait=wait)
        self.may_have_rival = lease.may_have_rival
        return lease.is_enforced

    def _is_still_the_file(self) -> bool:
        try:
            return self._file is not None and os.path.samestat(os.fstat(self._file.fileno()), os.stat(self._path))
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ESTALE):
                raise
            return False

    def check(self) -> None:
        if self.is_enforced and not self._is_still_the_file():  # someone removed it, which lets a second writer in
            try:
                self._take(wait=False)
            except Busy:
                raise self.lost() from None
        if self._lease is not None and self._lease.is_held:
            self._lease.check()

    def release(self, *, remove: bool = False) -> None:
        was_held, self.is_held = self.is_held, False
        is_left = False
        if remove and not (self._lease and self._lease.is_lost):
            try:
                if was_held and self._is_still_the_file():
                    os.unlink(self._path)
            except OSError as error:
                is_left = isinstance(error, PermissionError)
        self._close()
        if self._lease is not None:
            self._lease.release(remove=remove)
        if is_left:  # Windows and the mounts of buckets remove no file that is open
            with contextlib.suppress(OSError):
                os.unlink(self._path)

    def _close(self) -> None:
        if (file := self._file) is not None:
            _unlock(file)
        with contextlib.suppress(OSError):
            self._disown()

    def _disown(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()


def _open_or_create(path: str, flags: int) -> int:
    deadline = time.monotonic() + _REMOVAL_S
    while os.name == "nt" and time.monotonic() < deadline:
        with contextlib.suppress(PermissionError):  # which Windows says while the last holder removes the file
            return os.open(path, flags | os.O_CREAT, 0o666)
        time.sleep(_POLL_S)
    return os.open(path, flags | os.O_CREAT, 0o666)


def _lock(descriptor: int, byte: int | None) -> bool:
    """Lock, or raise BlockingIOError if another has the lock. False: the file system has no locks.

    The lock belongs to the open file. One that belongs to the process ends when it closes any descriptor of the
    file, as a backup of the folder does.
    """
    try:
        _set(descriptor, locked=True, byte=byte)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            raise BlockingIOError from None
        return False
    return True


def _unlock(file: io.FileIO) -> None:
    """Closing is not enough while a child that was just forked still has the descriptor."""
    with contextlib.suppress(OSError, ValueError):  # the second, if it has been closed
        _set(file.fileno(), locked=False)


def _set(descriptor: int, *, locked: bool, byte: int | None = None) -> None:
    if sys.platform == "win32":
        import msvcrt

        if locked:  # from the file's position, which stays there for the unlocking
            os.lseek(descriptor, (byte or 0) % 2**31, os.SEEK_SET)
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK if locked else msvcrt.LK_UNLCK, 1)
        return
    import fcntl

    if tuned():  # unlike flock, this kind can lock a single byte
        start, length = (0, 0) if byte is None else (byte, 1)  # no length is all of it
        request = _STRUCT_FLOCK.pack(fcntl.F_WRLCK if locked else fcntl.F_UNLCK, os.SEEK_SET, start, length, 0)
        try:
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, request)
            return
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if locked else fcntl.LOCK_UN)
