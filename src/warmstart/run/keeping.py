"""The methods of a Run that keep its state: as a step on the disk, or as a snapshot in memory."""

from __future__ import annotations

import contextlib
import functools
import operator
import time
from collections.abc import Mapping
from typing import Any

from warmstart.core.limits import MIB
from warmstart.core.tensor import NO_TRAITS
from warmstart.errors import Error, listing, warn
from warmstart.formats.native import codec
from warmstart.formats.native.file import NO_TREE
from warmstart.formats.native.folder_index import FolderManifest
from warmstart.run import config as configs
from warmstart.run.coming_back import LATE_PART, SCHEDULER_EPOCHS, UNSAVED_NOTES, RunComingBack
from warmstart.run.notes import Metrics
from warmstart.run.room import write_making_room
from warmstart.run.step_draft import StepDraft
from warmstart.run.training import LastSave, finishing
from warmstart.saving.content import Content, SaveOptions
from warmstart.saving.own_share import total_bytes_of
from warmstart.saving.pending import Pending
from warmstart.saving.start import Save
from warmstart.series.history import Summary
from warmstart.series.outcome import Outcome

_SHARD_BYTES = 1024 * MIB
_MISSES_BEFORE_A_WARNING = 3


class RunKeeping(RunComingBack):
    _compress: bool
    _overlap: bool
    _link: bool
    _misses: int
    _is_scheduled: bool  # it has `every`

    def save(self, step: int, metrics: Mapping[str, Any] | None = None) -> Pending:
        """Save the state in the background. Old steps are pruned only after the new one is committed.

        `step` is its number. `metrics` are numbers or strings by name, and are added to those of `note`. With `group`,
        numbers are averaged over the ranks. The `Pending` ends with the local commit, and not with the mirror's.

        Raises ValueError if `step` is negative, TypeError if there is no state or a metric is of another kind, and
        UnsupportedError if the state holds something that cannot be stored. If an earlier save has failed unseen, that
        failure is raised once this save is under way.
        """
        return self._save(step, metrics)

    def _save(
        self,
        step: int,
        metrics: Mapping[str, Any] | None = None,
        *,
        is_partial: bool = False,
        as_resumed: Summary | None = None,
    ) -> Pending:
        """`as_resumed` is a snapshot that the program has not touched since it was restored."""
        started, call = time.monotonic(), next(self._writer.calls)
        step = self._savable(step)
        if as_resumed is None:
            self._job.replicas.check()
            self._watch.before_save()
        noted, weights = self._notes.for_a_save(self._holder.state, metrics or {})
        if as_resumed is not None and self._job.is_whole:
            noted = Metrics.of(as_resumed.metrics(), as_resumed.unranked)
        self._clock.end_step(step, is_noted=False)
        about = self._about(step)
        about.partial = is_partial
        self._saver.settle()
        self._become_writer()
        thread = None if self._mirror is None else self._mirror.thread
        parent, about.time = self._writer.last_step, time.time()
        if self._ranks.is_first:
            self._writer.describe(step, about)
        draft = StepDraft(self._writer, step, SaveOptions(compress=self._compress, shard_bytes=_SHARD_BYTES), call)
        draft.about, draft.links = about, self._link and self._steps.root.can_link
        draft.leaders = self._leaders if any(self._leaders) else ()
        draft.metrics, draft.late_notes = noted, self._notes.take_late()
        self._warn_of_notes_that_never_rank()
        write = functools.partial(write_making_room, self._writer, thread)
        save = Save(draft, self._ranks, self._saver, started, write=write, job_state=self._job.for_a_save)
        if self._memory.is_taking:
            self._own_loop.note_save(step, self._holder.state)
            self._job.carried[LATE_PART] = self._own_loop.late_part
            in_memory = self._memory.draft(about, _SHARD_BYTES)
            in_memory.metrics, in_memory.parent, in_memory.is_for_disk = noted, parent, True
            save.first = self._memory.save_of(in_memory, started)
        snapshots_failure = self._memory.settle()
        position = None if as_resumed else self._position
        is_early = position is not None and position.is_in_a_step and step <= position.step
        with self._job.data.before_the_batch() if is_early else contextlib.nullcontext():
            pending = save.later(self._holder.state, overlap=self._overlap)
        self._memory.note_save(pending)
        self._record_the_next_step(call)
        self._record_for_the_snapshot(step)
        self._notes.note_save(step, call, noted, weights)
        self._last_saved, self._last_heard, self._only_in_memory = LastSave(step, about.finished), step, None
        if about.finished:
            finishing.discard(self)
        if step != self._rests_at:
            self._rests_at = None
        self._schedule.restart_clock()
        self._schedule.saves.note_cost(self._clock.end_stall(), pending)
        if thread is not None:
            thread.warn_if_behind()
        self._saver.raise_unseen(but=[pending])
        if snapshots_failure is not None:
            raise snapshots_failure
        return pending

    def _save_as_resumed(self, restored: Summary) -> Pending:
        last_saved, pending = self._last_saved, self._save(restored.step, as_resumed=restored)
        self._last_saved = last_saved  # the program has saved nothing
        return pending

    def _savable(self, step: int) -> int:
        step = operator.index(step)
        if step < 0:
            raise ValueError(f"a step is a number from 0 up, not {step}")
        if self._holder.state is None:
            raise TypeError(f"{self!r} has no state to save. Pass one to Run, or assign run.state.")
        if not self._has_begun:
            raise Error(f"{self!r} has not been given its start_from yet. Call resume or loop before you save.")
        return step

    def _about(self, step: int) -> FolderManifest:
        config = NO_TREE if self._config is None else codec.encode(configs.recorded(self._config), {}, NO_TRAITS)
        about = FolderManifest(step=step, config=config, finished=self._schedule.is_finishing or self.finished)
        is_last = about.finished or (self._position is not None and step == self._position.stop)
        outcome: Outcome = "finished" if is_last else "preempted" if self._schedule.is_stopping else "unfinished"
        about.timesheet = self._clock.for_a_step(outcome)
        self._job.carried[SCHEDULER_EPOCHS] = self._watch.outsiders.epochs()
        self._job.carried.pop(UNSAVED_NOTES, None)
        return about

    def _expect(self, content: Content) -> None:
        self._schedule.note_size(total_bytes_of(content))
        if self._memory.is_wanted:
            self._memory.reserve(content)
            self._clock.end_stall()
        elif self._is_scheduled:
            self._saver.expect(content, self._ranks.size)

    def _after_due(self, step: int, *, is_due: bool, is_own_loop: bool) -> None:
        if not self._memory.is_taking:
            return
        if is_due:
            self._own_loop.note_due_save(step, self._holder.state)
        elif self._schedule.wants_a_snapshot:
            self._schedule.wants_a_snapshot = False
            self._take_snapshot(step, self._own_loop.doubt(step, self._holder.state) if is_own_loop else None)

    def _take_snapshot(self, step: int, doubt: str | None) -> None:
        """`doubt` is None within `loop`, where the state is known to be this step's."""
        started, about = time.monotonic(), self._about(self._savable(step))
        if doubt is None:
            self._watch.letting_go.check(is_saving=True)
        self._job.carried[UNSAVED_NOTES] = self._notes.unsaved()
        if (failure := self._memory.settle()) is not None:
            raise failure
        about.time, about.finished = time.time(), False
        if self._ranks.is_first:
            self._writer.describe_snapshot(step, about)
        draft = self._memory.draft(about, _SHARD_BYTES)
        draft.metrics, draft.parent = self._notes.for_a_save(self._holder.state, {})[0], self._writer.last_step
        draft.has_diverged = self._memory.has_diverged_at_once(self._holder.state)
        save = self._memory.save_of(draft, started, doubt)
        save.job_state = self._job.for_a_save
        pending = save.later(self._holder.state, overlap=self._overlap)
        self._record_for_the_snapshot(step)
        self._schedule.snapshots.note_cost(self._clock.end_stall(), pending)

    def _record_for_the_snapshot(self, step: int) -> None:
        if self._ranks.is_first and self._memory.is_taking:
            self._watch.self_check.record_too(functools.partial(self._memory.add_sketch, step))

    def _record_the_next_step(self, call: int) -> None:
        add = functools.partial(self._writer.add_sketch, call, is_alone=self._ranks.size == 1)
        saver, root = self._saver, self._steps.root
        if self._ranks.is_first:
            self._watch.self_check.record(lambda sketch: saver.submit(functools.partial(add, sketch), root))

    def _warn_of_notes_that_never_rank(self) -> None:
        if self._ranks.is_first and (missed := self._notes.dropped & self._writer.best.unscored):
            self._misses += 1
            if self._misses == _MISSES_BEFORE_A_WARNING:
                warn(
                    f"{listing(sorted(missed))} has been noted only of weights that were not saved, so keep.best can "
                    "rank no step, and keeps them all. Note it in a step that is saved, when `run.state` has just "
                    "the weights that will be: after the update, and after any swap has been undone."
                )
