"""The contract of a lock that keeps a second writer out of a folder."""

from __future__ import annotations

import abc
import weakref

from warmstart.errors import Error
from warmstart.runtime import exiting
from warmstart.runtime.forking import on_fork

LEASE_SUFFIX = ".lease"  # after the name of a lock file, for what stands in where that cannot be locked


class Busy(Error):
    def __init__(self, in_this_process: bool) -> None:
        super().__init__("another writer holds the lock")
        self.in_this_process = in_this_process


class Lock(abc.ABC):
    """Each method may be called again after Ctrl-C has cut it short. A forked child holds none of its parent's."""

    is_held = False
    is_enforced = True  # false where the store turned out to have no locks, and no way to keep a lease
    may_have_rival = False  # an earlier holder never let go, and its writes may yet arrive

    def __init__(self, identity: str, folder_name: str) -> None:
        self._identity, self._folder_name = identity, folder_name

    def acquire(self, *, wait: bool) -> None:
        """Take the lock. If a live writer has it, wait for that or raise Busy."""
        if self.is_held:
            return
        holder = _holders.get(self._identity)
        if holder is not None and holder is not self and holder.is_held and not wait:
            raise Busy(in_this_process=True)
        _all.add(self)
        self._take(wait)
        _holders[self._identity] = self
        self.is_held = True

    @abc.abstractmethod
    def _take(self, wait: bool) -> None: ...

    @abc.abstractmethod
    def check(self) -> None:
        """Raise unless the lock is still ours. Call this just before a commit or a removal."""

    @abc.abstractmethod
    def release(self, *, remove: bool = False) -> None:
        """Let go, if it is held. With `remove`, leave no file behind. Never raises OSError."""

    @abc.abstractmethod
    def _disown(self) -> None:
        """Leave the lock to the parent, in a forked child."""

    def lost(self) -> Error:
        return Error(
            f"{self._folder_name} has been taken over by another writer, so this one commits and removes nothing "
            "more there. Stop one of the two jobs, or save to another folder."
        )


_holders: weakref.WeakValueDictionary[str, Lock] = weakref.WeakValueDictionary()
_all: weakref.WeakSet[Lock] = weakref.WeakSet()


def _release_all() -> None:
    """A lease would otherwise keep the next job waiting until it expired."""
    for lock in list(_all):
        lock.release()


def _disown_all() -> None:
    for lock in list(_all):
        lock.is_held = False
        lock._disown()


exiting.last_hooks.append(_release_all)
on_fork(after_in_child=_disown_all)  # or a data-loader worker would hold it after its parent's death
