"""The snapshot of one background save, from its first copy until its memory is given back."""

from __future__ import annotations

import time
from collections.abc import Collection
from dataclasses import dataclass

from warmstart.core.storage import NOWHERE
from warmstart.core.tree import tensors_in
from warmstart.engine.snapshot import Snapshot
from warmstart.frameworks.torch.guard import StepGuard
from warmstart.ranks.planner import Assignment
from warmstart.saving.content import Content
from warmstart.saving.own_share import OwnShare, Sharing


@dataclass(slots=True)
class Taken:
    """A snapshot. With a guard, what the optimizers own is yet to be copied, and their next step waits for that."""

    content: Content
    snapshot: Snapshot
    sharing: Sharing
    guard: StepGuard | None
    own_share: OwnShare | None = None  # if nothing has been copied yet
    is_abandoned: bool = False
    stalled_until: float = 0.0
    _has_assignment: bool = False
    _failure: BaseException | None = None

    def copy(self, only: Collection[str] | None = None) -> None:
        content = self.content
        contents = [content] if content.job is None else [content, content.job]
        self.snapshot.swap([each.layout.entries for each in contents], only)
        self.snapshot.copy(skip=self.guard.deferred if self.guard else ())
        if self.guard is None:
            self._let_go_of_the_state()
        self.stalled_until = time.monotonic()

    def _let_go_of_the_state(self) -> None:
        """The tree only names the entries from here on, and must not keep the live memory."""
        for content in (self.content, self.content.job):
            for tensor in tensors_in(content.tree) if content else ():
                tensor.base, tensor.lease = NOWHERE, None

    def note_assignment(self, assignment: Assignment | None) -> None:
        if self.own_share is not None:
            self.own_share.take(assignment)
        if not self._has_assignment:  # a second checkpoint needs no more than the first
            self._has_assignment = True
            self.sharing.learn(self.content, assignment)

    def hold_the_step(self) -> None:
        if self.guard is not None:
            self.guard.hold()
        if self.own_share is not None:
            self.own_share.start()

    def wait_for_own_share(self) -> None:
        if (own_share := self.own_share) is not None:
            own_share.wait()
            self.sharing.note_wait(has_heard=own_share.has_heard)

    def abandon(self) -> None:
        """Let training go on after Ctrl-C, whether or not the background thread has started."""
        if (own_share := self.own_share) is not None:
            own_share.give_up()
        if self.guard is not None:
            self.is_abandoned = True
            self.guard.release()

    def close(self) -> None:
        if self.own_share is not None:
            self.own_share.give_up()
            self.own_share.wait()
        self.snapshot.give_back()
        self.content.wait_for_copy, self.own_share = None, None  # which refer back to this

    def complete(self) -> None:
        """Each checkpoint that is written from it calls this."""
        if self._failure is not None:
            raise self._failure
        if self.guard is None:
            return
        try:
            self.snapshot.copy()
            self.guard.check()
            if self.is_abandoned:
                raise InterruptedError("the save was interrupted before its snapshot was whole")
        except BaseException as error:
            self._failure = error
            raise
        finally:
            self._let_go_of_the_state()
            self.guard.release()
