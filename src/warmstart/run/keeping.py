"""The methods of a Run that keep its state."""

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
from warmstart.run.coming_back import SCHEDULER_EPOCHS, RunComingBack
from warmstart.run.room import write_making_room
from warmstart.run.step_draft import StepDraft
from warmstart.run.training import LastSave, finishing
from warmstart.saving.content import SaveOptions
from warmstart.saving.pending import Pending
from warmstart.saving.start import Save

_SHARD_BYTES = 1024 * MIB
_MISSES_BEFORE_A_WARNING = 3


class RunKeeping(RunComingBack):
    _compress: bool
    _overlap: bool
    _link: bool
    _misses: int

    def save(self, step: int, metrics: Mapping[str, Any] | None = None) -> Pending:
        """Save the state in the background. Old steps are pruned only after the new one is committed.

        `step` is its number. `metrics` are numbers or strings by name, and are added to those of `note`. With `group`,
        numbers are averaged over the ranks. The `Pending` ends with the local commit, and not with the mirror's.

        Raises ValueError if `step` is negative, TypeError if there is no state or a metric is of another kind, and
        UnsupportedError if the state holds something that cannot be stored. If an earlier save has failed unseen, that
        failure is raised once this save is under way.
        """
        return self._save(step, metrics)

    def _save(self, step: int, metrics: Mapping[str, Any] | None = None, *, is_partial: bool = False) -> Pending:
        started, call = time.monotonic(), next(self._writer.calls)
        step = operator.index(step)
        if step < 0:
            raise ValueError(f"a step is a number from 0 up, not {step}")
        if self._holder.state is None:
            raise TypeError(f"{self!r} has no state to save. Pass one to Run, or assign run.state.")
        if not self._has_begun:
            raise Error(f"{self!r} has not been given its start_from yet. Call resume or loop before you save.")
        self._job.replicas.check()
        self._watch.before_save()
        noted, weights = self._notes.for_a_save(self._holder.state, metrics or {})
        config = NO_TREE if self._config is None else codec.encode(configs.recorded(self._config), {}, NO_TRAITS)
        about = FolderManifest(step=step, config=config, finished=self._schedule.is_finishing or self.finished)
        about.partial = is_partial
        self._job.carried[SCHEDULER_EPOCHS] = self._watch.outsiders.epochs()
        self._saver.settle()
        self._become_writer()
        thread = None if self._mirror is None else self._mirror.thread
        about.time = time.time()
        if self._ranks.is_first:
            self._writer.describe(step, about)
        draft = StepDraft(self._writer, step, SaveOptions(compress=self._compress, shard_bytes=_SHARD_BYTES), call)
        draft.about, draft.links = about, self._link and self._steps.root.can_link
        draft.leaders = self._leaders if any(self._leaders) else ()
        draft.metrics, draft.late_notes = noted, self._notes.take_late()
        self._warn_of_notes_that_never_rank()
        write = functools.partial(write_making_room, self._writer, thread)
        save = Save(draft, self._ranks, self._saver, started, write=write, job_state=self._job.for_a_save)
        is_early = self._position is not None and self._position.is_in_a_step and step <= self._position.step
        with self._job.data.before_the_batch() if is_early else contextlib.nullcontext():
            pending = save.later(self._holder.state, overlap=self._overlap)
        self._record_the_next_step(call)
        self._notes.note_save(step, call, noted, weights)
        self._last_saved, self._last_heard = LastSave(step, about.finished), step
        if about.finished:
            finishing.discard(self)
        if step != self._rests_at:
            self._rests_at = None
        self._schedule.restart_clock()
        if thread is not None:
            thread.warn_if_behind()
        self._saver.raise_unseen(but=[pending])
        return pending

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
