"""The local file system as a store."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Iterator

from warmstart.model.platform import tuned
from warmstart.model.source import Sink, Source
from warmstart.stores import descriptors, draft
from warmstart.stores.local_source import LocalSource
from warmstart.stores.paths import Listed, StorePath
from warmstart.stores.stream import StreamSink

_FICLONE = 0x40049409
_NO_LINK = descriptors.NOT_SUPPORTED | {errno.EPERM, errno.EXDEV, errno.EMLINK, errno.EACCES, errno.ENOENT}


class LocalPath(StorePath):
    def __init__(self, path: str) -> None:
        self.path = path

    def child(self, name: str) -> LocalPath:
        return LocalPath(os.path.join(self.path, name))

    def parent(self) -> LocalPath:
        return LocalPath(os.path.dirname(self.path) or os.curdir)

    def is_folder(self) -> bool:
        return os.path.isdir(self.path)

    def is_pipe(self) -> bool:
        """Tell whether this is a named pipe or a device, which is streamed and never replaced."""
        try:
            mode = os.stat(self.path).st_mode
        except OSError:
            return False
        return not stat.S_ISREG(mode) and not stat.S_ISDIR(mode)

    def entries(self) -> dict[str, Listed]:
        found = {}
        with contextlib.suppress(FileNotFoundError), os.scandir(self.path) as listing:
            for entry in listing:
                with contextlib.suppress(FileNotFoundError):  # removed since, or a dangling link
                    found[entry.name] = Listed(entry.is_dir(), entry.stat().st_size)
        return found

    def open(self) -> Source:
        if self.is_pipe() or self.is_folder():
            raise OSError(errno.EINVAL, "Is not a regular file", self.path)
        return LocalSource(self.path)

    def create(self, size_bytes: int, *, exact: bool = True) -> Sink:
        if self.is_pipe():
            return StreamSink(open(self.path, "wb", buffering=0), owned=True)
        return draft.Draft(self.path, size_bytes, exact)

    def remove(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.path)

    def move_folder(self, target: StorePath) -> None:
        os.rename(self.path, target.path)
        draft.flush_folder(target.parent().path)

    def link_to(self, target: StorePath) -> bool:
        if self._reflink(target.path):
            return True
        try:
            os.link(os.path.realpath(self.path), target.path)
        except OSError as error:
            if error.errno not in _NO_LINK:
                raise
            return False
        return True

    def _reflink(self, target: str) -> bool:
        """Share blocks but not the file, so that an edit of one cannot reach the other."""
        if not tuned():
            return False
        import fcntl

        with open(self.path, "rb") as old, open(target, "xb") as new:
            try:
                fcntl.ioctl(new.fileno(), _FICLONE, old.fileno())
            except OSError:
                os.unlink(target)
                return False
            descriptors.flush(new.fileno())
        return True

    def make_folder(self) -> None:
        draft.make_folders(self.path)

    def flush_folder(self) -> None:
        draft.flush_folder(self.path)

    def remove_folder(self) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(self.path)

    def clear_drafts(self) -> None:
        draft.clear_abandoned(self.path)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        try:
            descriptor = os.open(self.path, os.O_RDONLY)
        except PermissionError:  # Windows does not open folders
            yield
            return
        try:
            descriptors.lock(descriptor, wait=True)
            yield
        finally:
            descriptors.unlock(descriptor)
            os.close(descriptor)
