"""Makes the files of this process misbehave, and takes away its threads, so that a seed decides all that happens."""

import _thread
import contextlib
import errno
import fcntl
import os
import sys
import time
from dataclasses import dataclass, field

from warmstart import Error
from warmstart.series import memory_folder
from warmstart.stores import lease, locks

_READS = ("os.scandir", "os.listdir")
_CHANGES = ("os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.link")
_fcntl, _flock = fcntl.fcntl, fcntl.flock


class Killed(BaseException):
    """Is raised by a job's every file operation from its death on, so that it can clean nothing up."""


@dataclass
class Faults:
    root: str = "\0"
    kill_at: int = 0  # the change to a file before which the job dies
    freeze_at: int = 0  # the operation in the mirror before which it sleeps until it has lost its lease
    meanwhile: object = None
    away: tuple = ()  # the folders that cannot be reached
    full: str = "\0"  # the folder in which nothing can be made, until a shard has been removed
    has_locks: bool = True
    changes: int = 0
    has_just_checked: bool = False
    happened: set = field(default_factory=set)

    def __call__(self, event, args):
        path = args[1] if event in ("os.rename", "os.link") else args[0]
        if not isinstance(path, str) or not path.startswith(self.root):
            return
        creates = event in ("os.mkdir", "os.link") or (event == "open" and args[2] & os.O_CREAT)
        is_a_change = creates or event in _CHANGES
        self.changes += bool(is_a_change)
        if 0 < self.kill_at <= self.changes:
            self.happened.add("kill")
            raise Killed
        if path.startswith(self.away):
            self.happened.add("outage")
            raise OSError(errno.EIO, "Input/output error", path)
        if creates and path.startswith(self.full) and not os.path.lexists(path):
            self.happened.add("full disk")
            raise OSError(errno.ENOSPC, "No space left on device", path)
        if event == "os.remove" and path.startswith(self.full) and path.endswith(".safetensors"):
            self.full = "\0"
        if self.freeze_at and path.startswith(f"{self.root}/mirror/"):
            self._count_down_to_the_freeze(".lease" in path, is_a_change)

    def _count_down_to_the_freeze(self, is_the_lease, is_a_change):
        """Nothing can stop the one operation that has already passed its check, so a freeze comes only after it."""
        is_too_late = self.has_just_checked
        self.has_just_checked = is_the_lease or (is_too_late and not is_a_change)
        if not is_too_late or self.freeze_at > 1:
            self.freeze_at -= 1
        if not self.freeze_at:
            self.happened.add("freeze")
            locks._holders.clear()  # the other job is in another process
            try:
                self.meanwhile()
            except Exception as error:
                raise Broken(error) from None


class Broken(BaseException):
    """Carries a failed check through the product's handlers."""


current = Faults()


def held_locks():
    return {lock for lock in locks._all if lock.is_held}


@contextlib.contextmanager
def after_death(root, others_locks):
    """Nothing that the block does reaches a file. The locks then end, as they do with a process."""
    global current
    before, current = current, Faults(root, kill_at=1, changes=1)
    with contextlib.suppress(Killed, OSError, Error):
        yield
    for lock in held_locks() - others_locks:
        with contextlib.suppress(Killed):
            lock.release()
    current = before


def install():
    """For good, so this needs a process of its own."""

    def no_thread(*args):
        raise RuntimeError("can't start new thread")

    def locking(real):
        def call(descriptor, command, *rest):
            is_a_lock = real is _flock or command == fcntl.F_OFD_SETLK
            if is_a_lock and not current.has_locks and "/memory of" not in os.readlink(f"/proc/self/fd/{descriptor}"):
                raise OSError(errno.ENOSYS, "Function not implemented")
            return real(descriptor, command, *rest)

        return call

    events = frozenset(("open", *_READS, *_CHANGES))
    sys.addaudithook(lambda event, args: current(event, args) if event in events else None)
    sys.unraisablehook = lambda failure: failure.exc_type is Killed or sys.__unraisablehook__(failure)
    _thread.start_new_thread = no_thread
    fcntl.fcntl, fcntl.flock = locking(_fcntl), locking(_flock)
    os.fsync = os.fdatasync = lambda descriptor: None
    time.sleep = lambda seconds: None
    lease.RENEW_S = lease.EXPIRY_S = 0  # nothing renews a lease, so one that is held is a frozen job's
    memory_folder._MAKING_S = -1  # no other job is about to fill a folder that a killed one has left empty
