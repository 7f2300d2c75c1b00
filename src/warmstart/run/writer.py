"""The writing side of a run: its lock, its place in the history, and the save of one step."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from warmstart.engine.jobs import FolderJob, SaveJob
from warmstart.engine.saving import Content
from warmstart.engine.shards import Linking
from warmstart.errors import Error, listing, warn
from warmstart.formats.native.run_folder import COMMITTED, NO_INDEX, name_of
from warmstart.keep import Policy
from warmstart.run.pruning import Pruner
from warmstart.run.steps import Steps
from warmstart.stores.locks import Busy, Lock

_TO_READ = "To read meanwhile, use Run.steps and Run.path with warmstart.restore."


class Ancestry(NamedTuple):
    previous: int | None  # the step to link from
    displaced: list[int]  # the steps that do not lead up to the new one
    call: int  # counts the calls of `save`


class Writer:
    """Every rank has one, and only rank 0's touches the folder. The lock lasts as long as this, or a save of its."""

    def __init__(self, steps: Steps, keep: Policy | None) -> None:
        self.steps = steps
        self.pruner = None if keep is None else Pruner(steps, keep)
        self.position: int | None = None  # the step that the state last came from or went to
        self.knows_folder = False  # nothing in it lies beyond the position
        self.calls = itertools.count(1)
        self.last_committed_call = 0
        self._lock: Lock | None = None

    def take_lock(self) -> None:
        if self._lock is not None and self._lock.is_held:
            return
        root = self.steps.root
        if self._lock is None:
            self._lock = root.child(".lock").as_lock()
            weakref.finalize(self, self._lock.release).atexit = False  # an atexit handler may still save
        try:
            self._lock.acquire(wait=False)
        except Busy as busy:
            if busy.in_this_process:
                raise Error(
                    f"{root.name} is being written by another Run of this same process, perhaps from an earlier cell "
                    f"or call. Call close() on that one, or leave its `with` block. {_TO_READ}"
                ) from None
            raise Error(
                f"{root.name} is being written by another Run. Stop that job or use another folder. {_TO_READ}"
            ) from None
        if not self._lock.is_enforced:
            warn(f"{root.name} has no locks, so nothing stops a second job from writing to it.")
        self.steps.clear_unfinished()

    @property
    def lock(self) -> Lock:
        self.take_lock()  # again, if this is a forked child or exit has already let go of it
        assert self._lock is not None
        return self._lock

    def release(self) -> None:
        if self._lock is not None:
            self._lock.release()

    def ancestry(self, step: int, call: int) -> Ancestry:
        if self.knows_folder and self.position is not None and step >= self.position:
            return Ancestry(self.position, [], call)
        if self.pruner is not None:
            self.pruner.forget()
        present = self.steps.having(COMMITTED, NO_INDEX)
        last_own = step - 1 if self.position is None else self.position
        displaced = [number for number in present if number > last_own or (step < last_own and number >= step)]
        if call < self.last_committed_call:  # a signal handler has saved since this call began
            displaced = []
        self.warn_of(displaced, step)
        return Ancestry(max(set(present) - set(displaced), default=None), displaced, call)

    def warn_of(self, displaced: list[int], step: int) -> None:
        if displaced:
            warn(
                f"{listing(map(name_of, displaced))} in {self.steps.root.name} came from another history than "
                f"step {step}, and will be set aside as *.superseded."
            )


class StepJob(SaveJob):
    """A folder's save, with what a run does before and after it."""

    def __init__(self, inner: FolderJob, writer: Writer, step: int, ancestry: Ancestry | None) -> None:
        """Only rank 0 knows the ancestry, and tells the others with their shares."""
        super().__init__(inner.request)
        self.topic = f"save of step {step}"
        self._inner, self._writer, self._steps = inner, writer, writer.steps
        self._step, self._ancestry = step, ancestry
        self._displaced = ancestry.displaced if ancestry else []
        self._keeps_a_copy = False
        self._is_begun = False

    def prepare(self, content: Content) -> Any:
        return self._inner.prepare(content)

    def plan(self, reports: Sequence[Any]) -> Sequence[Any]:
        self._writer.knows_folder = False
        if not self._is_latest_call():
            self._displaced = []
        lock = self.request.lock = self._writer.lock
        lock.check()
        if self._step in self._displaced and not self.is_overtaken:
            self._keeps_a_copy = self._steps.is_all_ours(self._step)
            if not self._keeps_a_copy:
                self._set_aside(self._step)
        self._is_begun = True
        self._steps.begin(self._step)
        return [(self._ancestry, share) for share in self._inner.plan(reports)]

    def write(self, share: Any) -> Any:
        (previous, displaced, _), inner_share = share
        if self._ancestry is None:
            self._writer.warn_of(displaced, self._step)
        if self.request.linking is not None and previous is not None:
            self.request.linking = Linking(self._steps.folder(previous), self.request.linking.rank)
        return self._inner.write(inner_share)

    def commit(self, outcomes: Sequence[Any]) -> None:
        if self._keeps_a_copy:
            self._steps.copy_aside(self._step, "superseded")
        self._inner.is_overtaken = self.is_overtaken
        self._inner.commit(outcomes)
        self._steps.end(self._step)
        self._is_begun = False
        for number in self._displaced:
            if number != self._step:
                self._set_aside(number)
        if self._writer.pruner is not None:
            try:
                self._writer.pruner.prune(self._step, self._writer.lock)
            except OSError as error:
                warn(f"{name_of(self._step)} is saved, but older steps could not be pruned: {error}")

    def _set_aside(self, step: int) -> None:
        if self._steps.status(step) in (COMMITTED, NO_INDEX):
            self._steps.set_aside(step, "superseded", self._writer.lock)

    def finish(self) -> None:
        if self._ancestry is not None and self._is_latest_call():
            self._writer.position, self._writer.knows_folder = self._step, True
            self._writer.last_committed_call = self._ancestry.call

    def _is_latest_call(self) -> bool:
        """False if a signal handler has saved in the middle of this call. The run then goes on from that step."""
        return self._ancestry is None or self._ancestry.call > self._writer.last_committed_call

    def close(self) -> None:
        """If a failed save got as far as the index, that may not be durable, so the marker stays."""
        self._inner.close()
        if self._is_begun and not self._inner.may_yet_commit:
            self._is_begun = False
            with contextlib.suppress(OSError, Error):
                self._writer.lock.check()
                self._steps.clear_unfinished([self._step])
