"""A Run's mirror, as the Run sees it."""

from __future__ import annotations

import contextlib
import os
import re
import weakref
from typing import Any

from warmstart.engine.saver import Saver
from warmstart.errors import Error
from warmstart.keep import Policy
from warmstart.ranks.groups import coordinator_for
from warmstart.ranks.network import DEFAULT_TIMEOUT_S
from warmstart.run.mirror.copier import Copier
from warmstart.run.mirror.courier import Courier
from warmstart.run.mirror.rounds import Rounds
from warmstart.run.steps import Steps
from warmstart.run.writer import Writer


def checked_location(location: str | os.PathLike[str]) -> str | os.PathLike[str]:
    """A mirror that has become a local folder by accident would be lost with the machine."""
    text = os.fspath(location)
    if not text or re.match(r"(s3a?|gs|az|abfss?):/(?!/)", text):
        raise ValueError(f"mirror is a folder or a URL such as 's3://bucket/key', as a string, and not {text!r}")
    return location


class Mirror:
    """Has a courier for as long as the Run writes."""

    def __init__(self, steps: Steps, policy: Policy | None, writer: Writer, saver: Saver, group: Any) -> None:
        if steps.root.identity() == writer.steps.root.identity():
            raise ValueError(
                f"the mirror is the run's own folder, {steps.root.name}. Give it another, or leave it out."
            )
        self.steps, self._policy, self._writer, self._saver = steps, policy, writer, saver
        # One rank may be a long upload or a long pause behind another, so the Run's own timeout would not do.
        self._coordinator = coordinator_for(group, DEFAULT_TIMEOUT_S, own_lane=True)
        self._has_lane = False
        self._leaders = [0]
        self._courier: Courier | None = None

    def open(self, leaders: list[int]) -> None:
        """Get ready to copy. Nothing is sent before a resume, a commit or a wait."""
        if not self._has_lane:  # lanes are numbered as they are taken, so no background thread may take one
            with self._coordinator.meeting("start of a mirror"):
                self._has_lane = True
        self._leaders = leaders
        rounds = Rounds(Copier(self._writer.steps, self.steps, leaders), self._coordinator, self._policy)
        courier = self._courier = Courier(rounds, self._coordinator, self._saver)
        self._writer.held_back, self._writer.after_commit = rounds.held_back, courier.note_commit
        weakref.finalize(self._writer, courier.retire).atexit = False

    @property
    def courier(self) -> Courier:
        """Only while it is open."""
        assert self._courier is not None
        if self._courier.is_inherited:  # by a fork, which took no thread along
            self.open(self._leaders)
        return self._courier

    @property
    def is_open(self) -> bool:
        return self._courier is not None and not self._courier.is_inherited

    def make_still(self) -> None:
        """End the copying, so that neither home changes under a resume. What has failed is tried again afterwards."""
        if self.courier.is_started:
            with contextlib.suppress(OSError, Error):
                self.courier.wait(is_final=True)
            self.close()
            self.open(self._leaders)

    def close(self) -> None:
        if self._courier is not None:
            self._courier.stop()
            self._courier = None
