"""Keeps a second writer out of a run, for exactly as long as the first one's process lives."""

from __future__ import annotations

import errno
import os
import sys
import threading
import weakref
from collections.abc import Callable

from warmstart.errors import Error, warn
from warmstart.stores.local import LocalPath
from warmstart.stores.paths import StorePath

_held: set[tuple[int, int, int]] = set()
_guard = threading.RLock()


def _take(descriptor: int) -> None:
    # Not flock: a forked data-loader worker would inherit that, and hold it after its parent was killed.
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _release(descriptor: int, key: tuple[int, int, int]) -> None:
    with _guard:
        os.close(descriptor)
        _held.discard(key)


class WriterLock:
    """Object stores have no lock that ends with a process, so there this does nothing."""

    def __init__(self, root: StorePath) -> None:
        self.release: Callable[[], object] = lambda: None
        root.make_folder()
        if not isinstance(root, LocalPath):
            return
        busy = Error(
            f"{root.name} is being written by another Run. Close that one or use another folder. "
            "To read meanwhile, use Run.steps and Run.path with warmstart.restore."
        )
        folder = os.stat(root.path)
        key = (os.getpid(), folder.st_dev, folder.st_ino)
        with _guard:
            if key in _held:  # a process's own record locks do not exclude each other
                raise busy
            descriptor = os.open(root.child(".lock").path, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                _take(descriptor)
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    os.close(descriptor)
                    raise busy from None
                warn(f"{root.name} has no file locks, so nothing stops a second job from writing to it.")
            _held.add(key)
            self.release = weakref.finalize(self, _release, descriptor, key)
