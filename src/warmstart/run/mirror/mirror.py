"""A Run's mirror, as the Run sees it."""

from __future__ import annotations

import contextlib
import weakref
from typing import Any

from warmstart.errors import Error
from warmstart.keep import Policy
from warmstart.ranks.groups import coordinator_for
from warmstart.ranks.network import DEFAULT_TIMEOUT_S
from warmstart.run.mirror.copier import Copier
from warmstart.run.mirror.rounds import Rounds
from warmstart.run.mirror.thread import MirrorThread
from warmstart.run.writer import RunWriter
from warmstart.saving.background import Saver
from warmstart.series.runs import RunFolder


class Mirror:
    """Has a thread for as long as the Run writes."""

    def __init__(self, steps: RunFolder, policy: Policy | None, writer: RunWriter, saver: Saver, group: Any) -> None:
        if steps.root.identity() == writer.steps.root.identity():
            raise ValueError(
                f"the mirror is the run's own folder, {steps.root.name}. Give it another, or leave it out."
            )
        self.steps, self._policy, self._writer, self._saver = steps, policy, writer, saver
        # One rank may be a long upload or a long pause behind another, so the Run's own timeout would not do.
        self._ranks = coordinator_for(group, DEFAULT_TIMEOUT_S, own_lane=True, is_quiet=True)
        self._has_lane = False
        self._leaders = [0]
        self._thread: MirrorThread | None = None

    def open(self, leaders: list[int]) -> None:
        """Get ready to copy. Nothing is sent before a resume, a commit or a wait."""
        if not self._has_lane:  # lanes are numbered as they are taken, so no background thread may take one
            with self._ranks.together("start of a mirror"):
                self._has_lane = True
        self._leaders = leaders
        copier = Copier(self._writer.steps, self.steps, leaders, self._policy)
        rounds = Rounds(copier, self._ranks, self._policy, is_like_keep=self._policy is self._writer.keep)
        thread = self._thread = MirrorThread(rounds, self._ranks, self._saver)
        self._writer.listener = thread
        weakref.finalize(self._writer, thread.retire).atexit = False

    @property
    def thread(self) -> MirrorThread:
        """Only while it is open."""
        assert self._thread is not None
        if self._thread.is_inherited:  # by a fork, which took no thread along
            self.open(self._leaders)
        return self._thread

    @property
    def is_open(self) -> bool:
        return self._thread is not None and not self._thread.is_inherited

    def make_still(self, wanted: int | None) -> None:
        """End the copying, so that neither home changes under a resume. What has failed is tried again afterwards."""
        if self.thread.is_started:
            self.thread.rounds.copier.replica.spared = () if wanted is None else [wanted]
            with contextlib.suppress(OSError, Error):
                self.thread.wait(is_final=True)
            self.close()
            self.open(self._leaders)

    def wait(self, *, is_final: bool) -> None:
        """Return when the mirror is up to date. As a lone job ends, see that the newest copies are still whole."""
        if self.is_open:
            self.thread.wait(is_final=is_final)
            if is_final and self._ranks.size == 1:  # one of several cannot know that the others will come
                self.thread.look_again()
                with contextlib.suppress(OSError):  # it had all that was saved
                    self.thread.wait(is_final=True)

    def close(self) -> None:
        if self._thread is not None:
            self._thread.stop()
            self._thread = None
