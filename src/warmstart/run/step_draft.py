"""A step that is being saved, into one folder or into one on each node."""

from __future__ import annotations

import contextlib

from warmstart.errors import Error
from warmstart.formats.native.run_folder import name_of
from warmstart.run.writer import Ancestry, RunWriter
from warmstart.saving.content import SaveOptions
from warmstart.saving.draft import Claim, NewIndex, Part, Written
from warmstart.saving.folder_draft import FolderDraft
from warmstart.series.history import Summary


class StepDraft(FolderDraft):
    """The steps that do not lead up to this one are set aside, and others pruned, only once it is committed."""

    def __init__(self, writer: RunWriter, step: int, options: SaveOptions, call: int) -> None:
        """`call` counts the calls of `Run.save`. Only a leader knows the ancestry, and the others get it in a claim."""
        super().__init__(writer.steps.folder(step), options)
        self.topic = f"save of step {step}"
        self._writer, self._steps, self._step, self._name, self._call = writer, writer.steps, step, name_of(step), call
        self._previous, self._displaced = writer.ancestry(step, call) if writer.is_leader else Ancestry(None, [])
        self._keeps_a_copy = self._is_begun = False

    def begin(self, *, sweeps: bool = True) -> Claim:
        self._writer.knows_folder = False
        if not self._writer.is_latest(self._call):
            self._displaced = []
        self.series_lock = self._writer.lock
        self.series_lock.check()
        if self._step in self._displaced and not self.is_overtaken:
            self._keeps_a_copy = self._steps.is_all_ours(self._step)
            if not self._keeps_a_copy:
                self._set_aside(self._step)
        self._is_begun = True
        self._steps.begin(self._name)
        claim = super().begin()
        claim.previous = None if self._previous is None else name_of(self._previous)
        claim.displaced = self._displaced
        return claim

    def write(self, part: Part) -> Written:
        if not self._writer.is_leader:  # a leader has warned already
            self._writer.warn_of(part.claim.displaced, self._step)
        return super().write(part)

    def commit(self, index: NewIndex) -> None:
        if self._keeps_a_copy:
            self._steps.copy_aside(self._name, "superseded")
        super().commit(index)
        self._steps.end(self._name)
        self._is_begun = False

    def tidy(self) -> None:
        for step in self._displaced:
            if step != self._step:
                self._set_aside(step)
        self._writer.prune(self._step, [self._step])

    def _set_aside(self, step: int) -> None:
        if self._steps.has(step):
            self._steps.set_aside(name_of(step), "superseded", self._writer.lock)

    def finish(self) -> None:
        self._writer.note_commit(Summary.of(self._step, self.about), self._call)

    def close(self) -> None:
        """If a failed save got as far as the index, that may not be durable, so the marker stays."""
        super().close()
        if self._is_begun and not self.may_yet_commit:
            self._is_begun = False
            with contextlib.suppress(OSError, Error):
                self._writer.lock.check()
                self._steps.clear_unfinished(self._name)
