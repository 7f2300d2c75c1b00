"""The lock by which a run's folder has one writer."""

from __future__ import annotations

import weakref

from warmstart.core.job import rank_in_job
from warmstart.errors import Error, warn
from warmstart.stores.locks import Busy, Lock
from warmstart.stores.paths import StorePath

LOCK_NAME = ".lock"
_TO_READ = "To read meanwhile, use Run.steps and Run.path with warmstart.restore."
_FOR_RANKS = (
    "If that is another rank of this job, pass group=torch.distributed.group.WORLD on every rank, or for JAX "
    "group='jax'. Or it is another job's."
)


class RunLock:
    """The writer's lock on a folder, which is released when this object is collected, if not before."""

    def __init__(
        self, root: StorePath, advice: str = f"Stop that job or use another folder. {_TO_READ}", writer: str = "Run"
    ) -> None:
        self._root, self._advice, self._writer = root, advice, writer
        self._lock: Lock | None = None

    def take(self) -> bool:
        """Take the lock, or raise if another writer has it. Return False if this object held it already."""
        if self._lock is not None and self._lock.is_held:
            return False
        if self._lock is None:
            self._lock = self._root.child(LOCK_NAME).as_lock()
            weakref.finalize(self, self._lock.release).atexit = False  # an atexit handler may still save
        try:
            self._lock.acquire(wait=False)
        except Busy as busy:
            raise self._refusal(busy) from None
        if not self._lock.is_enforced:
            warn(f"{self._root.name} has no locks, so nothing stops a second job from writing to it.")
        return True

    def _refusal(self, busy: Busy) -> Error:
        if busy.in_this_process:
            return Error(
                f"{self._root.name} is being written by another {self._writer} of this same process, perhaps from "
                "an earlier cell or call. Call close() on that one, or leave its `with` block."
            )
        advice = self._advice if rank_in_job() is None else f"{_FOR_RANKS} {self._advice}"
        return Error(f"{self._root.name} is being written by another {self._writer}. {advice}")

    @property
    def held(self) -> Lock:
        assert self._lock is not None
        return self._lock

    @property
    def may_have_rival(self) -> bool:
        return self._lock is not None and self._lock.may_have_rival

    def release(self) -> None:
        if self._lock is not None:
            self._lock.release()
