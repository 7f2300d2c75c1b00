"""A step that is being saved, into one folder or into one on each node."""

from __future__ import annotations

import contextlib

import msgspec
from msgspec.structs import replace

from warmstart.errors import Error
from warmstart.formats.native.run_folder import name_of
from warmstart.ranks.coordinator import Coordinator
from warmstart.run.notes import LateNotes, Metrics
from warmstart.run.writer import Ancestry, RunWriter
from warmstart.saving.content import SaveOptions
from warmstart.saving.draft import Claim, NewIndex, Part, Written
from warmstart.saving.folder_draft import FolderDraft
from warmstart.series.history import Summary


class StepDraft(FolderDraft):
    """The steps that do not lead up to this one are set aside, and others pruned, only once it is committed."""

    checks_finite = prunes = True

    def __init__(self, writer: RunWriter, step: int, options: SaveOptions, call: int) -> None:
        """`call` counts the calls of `Run.save`. Only a leader knows the ancestry, and the others get it in a claim."""
        super().__init__(writer.steps.folder(step), options)
        self.topic = f"save of step {step}"
        self._writer, self._steps, self._step, self._name, self._call = writer, writer.steps, step, name_of(step), call
        self._previous, self._displaced = writer.ancestry(step, call) if writer.is_leader else Ancestry(None, [])
        self._keeps_a_copy = self._is_begun = False
        self.metrics = Metrics.of({})  # this rank's
        self.late_notes: LateNotes | None = None  # of the step before
        self._saved: Summary | None = None

    def confer(self, ranks: Coordinator) -> None:
        late, self.late_notes = self.late_notes, None
        views = ranks.gather((self.metrics, self.about.finished, late is not None), tuple[Metrics, bool, bool])
        if ranks.is_first:
            mean = Metrics.mean([metrics for metrics, _, _ in views])
            self.about.metrics, self.about.unranked = msgspec.Raw(mean.encoded), mean.unranked
            self.about.finished = any(is_last for _, is_last, _ in views)
            if not self._writer.is_latest(self._call) and (head := self._writer.lineage.head) is not None:
                # A signal handler has saved meanwhile. This step comes before that one, and is no going back.
                self.about.forks, self.about.began, self.about.legs = head.forks, head.began, head.legs
        if ranks.broadcast(lambda: any(has_late for _, _, has_late in views), bool):
            self._writer.add_together(late, ranks)

    def begin(self, *, sweeps: bool = True) -> Claim:
        self._writer.knows_folder = False
        if not self._writer.is_latest(self._call):
            self._displaced = []
        self.series_lock = self._writer.lock
        self.series_lock.check()
        if self._step in self._displaced and not self.is_overtaken:
            self._keeps_a_copy = self._is_all_ours()
            if not self._keeps_a_copy and self._steps.has(self._step):
                self._steps.set_aside(self._name, "superseded")
        self._is_begun = True
        self._steps.begin(self._name)
        claim = super().begin()
        claim.previous = None if self._previous is None else name_of(self._previous)
        claim.displaced = self._displaced
        return claim

    def _is_all_ours(self) -> bool:
        with contextlib.suppress(OSError):
            return self._steps.is_all_ours(self._step)
        return False

    def write(self, part: Part) -> Written:
        if not self._writer.is_leader:  # a leader has warned already
            self._writer.warn_of(part.claim.displaced, self._step)
        written = super().write(part)
        # Another node may commit while this one fails, and a resume then finishes the commit here.
        self.may_yet_commit = bool(self.leaders) and self._steps.has(self._step)
        return written

    def commit(self, index: NewIndex) -> None:
        if self._displaced and not self.is_overtaken:
            mark = Summary.of(self._step, index.manifest)
            self._steps.announce(mark, mark)
        if self._keeps_a_copy:
            self._steps.copy_aside(self._name, "superseded")
        super().commit(index)
        self._saved = Summary.of(self._step, replace(index.manifest, shards=index.shards()))
        self._steps.end(self._name)
        self._is_begun = False

    def tidy(self) -> None:
        if self._saved is not None:
            self._writer.tidy(self._saved, self._call, self._displaced, prunes=self.prunes)

    def finish(self) -> None:
        self._writer.note_commit(self._saved or Summary.of(self._step, self.about), self._call)

    def close(self) -> None:
        """If a failed save got as far as the index, that may not be durable, so the marker stays."""
        super().close()
        if self._is_begun and not self.may_yet_commit:
            self._is_begun = False
            with contextlib.suppress(OSError, Error):
                self._steps.clear_unfinished(self._name)
            if not self._displaced:  # or the shards may be all that is left of an older save
                self._steps.disclaim(self._step)
