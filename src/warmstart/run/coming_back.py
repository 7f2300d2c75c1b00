"""The methods of a Run that bring a step back: for a resume, a rollback, or a start from another checkpoint."""

from __future__ import annotations

import contextlib
import operator
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from warmstart import log
from warmstart.api.restoring import opened_together
from warmstart.core.index import Index
from warmstart.core.patterns import Globs
from warmstart.core.tree import Node
from warmstart.errors import Error, MismatchError, listing, warn
from warmstart.formats.native.run_folder import name_of
from warmstart.restoring.restore import Options
from warmstart.run import config as configs
from warmstart.run.loop import RestoreOptions, ResumeOptions
from warmstart.run.memory.own_loop import OwnLoop
from warmstart.run.memory.tier import MemoryTier
from warmstart.run.mirror.mirror import Mirror
from warmstart.run.mirror.resuming import MirroredResumption
from warmstart.run.resuming import Resumed, Resumption
from warmstart.run.training import USE_ROLLBACK, RunTraining
from warmstart.series import timesheet
from warmstart.series.choosing import step_by_name
from warmstart.series.history import Summary
from warmstart.series.timesheet import Timesheet
from warmstart.transforms.renaming import Rename

if TYPE_CHECKING:
    from typing_extensions import Unpack

# What a Run carries in its steps:
SCHEDULER_EPOCHS, UNSAVED_NOTES, LATE_PART = "scheduler_epochs", "unsaved_notes", "late_part"
_NO_CALL = -1
_OPTIONS_ARE_THE_ORIGINS = (
    "The options that were passed are for start_from, and this is a step of the run's own. The run no longer reads "
    "start_from. Take that and its options out of the script, and pass those that this step needs."
)


class RunComingBack(RunTraining):
    _config: Any
    _origin: Any  # the place of `start_from`, or None
    _has_begun: bool  # or the state has yet to come from there, or from a step
    _mirror: Mirror | None
    _leaders: list[int]
    _memory: MemoryTier
    _own_loop: OwnLoop

    def resume(
        self,
        step: int | None = None,
        *,
        strict: bool = True,
        cast: bool = False,
        ignore: Globs = (),
        optional: Globs = (),
        rename: Rename | None = None,
    ) -> int:
        """Restore the run's head, or the nearest step before it that verifies. Return its number: 0 for a new run.

        A snapshot in memory that has gone on from the head comes first, if it is whole and sound.

        Damaged steps are passed over with a warning and set aside. `step` names the one to restore instead, and then no
        other is tried. The run goes back to it only with the next save, where `rollback` does so at once.

        The rest are as in `restore`: `strict=False` restores what fits, `cast` converts floating tensors to the live
        ones' dtypes, `optional` is globs over names that need no partner, `ignore` over those that are left alone, and
        `rename` maps the saved names to the state's.

        Raises MismatchError if the step does not fit the state, FileNotFoundError if `step` does not exist, and
        CorruptError if it is damaged or the run has only damaged steps. Raises OSError if no local step will do and
        the mirror cannot be read, and Error within a `loop`. None of these moves a step.
        """
        if self._position is not None and self._position.is_running and self._position.is_in_a_step:
            raise Error(f"resume was called within a loop, which would go on with the wrong numbers. {USE_ROLLBACK}")
        options = ResumeOptions(step=step, strict=strict, rename=rename, cast=cast, ignore=ignore, optional=optional)
        return self._resume(options)

    def _resume(self, given: ResumeOptions, *, has_a_loop: bool = False) -> int:
        rest: dict[str, Any] = dict(given)
        step, options = rest.pop("step", None), Options(takes_at=False, **rest)
        self._save_the_end()
        own_options = options if self._origin is None else Options(optional=options.optional, takes_at=False)
        with _explaining_whose(are_withheld=own_options != options):
            resumed = self._restore(step, own_options, has_a_loop=has_a_loop)
        self._position, self._resumed_with = None, given
        if resumed.is_another_runs_end and not resumed.goes_back:
            self._turn()
        if resumed.later and not (resumed.history.head or Summary(0)).finished:  # or no save is to come
            later = listing(map(name_of, resumed.later))
            warn(f"resumed from {name_of(step or 0)}. The next save sets the later {later} aside.")
        if self._mirror is not None:
            self._mirror.thread.start()
        if resumed.partial is not None:
            log.logger.info("passed over %s, which is partial. The next save sets it aside", name_of(resumed.partial))
        if resumed.restored is not None:
            self._check_the_resume(resumed, is_named=step is not None)
            return resumed.restored.step
        if self._origin is not None:
            return self._begin_from(self._origin, options)
        log.logger.info("resume of %s: it has no step yet", self._steps.root.name)
        return 0

    def _check_the_resume(self, resumed: Resumed, *, is_named: bool) -> None:
        head, is_meant_to_differ = resumed.restored, self._job.may_differ or (is_named and resumed.goes_back)
        is_meant_to_differ |= self._job.data.has_changed or self._watch.loaders.have_changed
        if head is not None and self._ranks.is_first and not is_meant_to_differ and not head.finished:
            self._watch.self_check.compare(head.step, head.next_step)

    def rollback(self, step: int, **options: Unpack[RestoreOptions]) -> None:
        """Restore a step and make it the run's head, on stable storage and in the mirror too, before this returns.

        `step` is its number. The later steps are set aside, and no job resumes them, on any machine. Within `loop`, the
        next number to be yielded is `step`. `options` are the other arguments of `resume`.

        Raises what `resume` does, and then nothing has changed. If the mirror cannot be written it raises as `wait`
        does. The run has then gone back on this machine, and the mirror follows when it can.
        """
        if step is None:
            raise TypeError("rollback needs the number of a step, and not None. Has the run saved one yet?")
        resumed = self._restore(operator.index(step), Options(takes_at=False, **options))
        assert resumed.restored is not None
        self._saver.wait()  # for a step that was only in memory
        self._resumed_with = ResumeOptions(step=None, **options)
        if self._position is not None and not self._position.has_ended:
            self._position.step, self._position.went_back = resumed.restored.step, True
            self._position.pulse.take(self._holder.state)
        self._turn()
        if self._mirror is not None:
            self._mirror.wait(is_final=False)

    def _turn(self) -> None:
        """Make the step that has just been restored the head."""
        self._schedule.has_finished = False
        with self._ranks.together("rollback"):
            head = self._ranks.broadcast(lambda: self._writer.lineage.turned(time.time()), Summary)
            self._writer.roll_back_to(head, None if any(self._leaders) else self._far)
        self._memory.note_save(True)
        if self._mirror is not None:
            self._mirror.thread.note_rollback(head)

    def _restore(self, step: int | None, options: Options, *, has_a_loop: bool = False) -> Resumed:
        started, restored = time.monotonic(), list[Index]()

        def restore(index: Index) -> None:
            self._restore_from(index, options, is_own=True)
            restored.append(index)

        self._saver.wait()
        self._become_writer()
        self._job.begin_resume(has_a_loop=has_a_loop)
        self._watch.before_resume()
        parts = (self._writer, self._ranks, self._saver.buffers, restore)
        if self._mirror is None:
            resumption = Resumption(*parts)
        else:
            self._mirror.make_still(step)
            resumption = MirroredResumption(*parts, self._mirror.thread.rounds)
        resumption.snapshots = self._memory.search(self._ranks)
        with self._ranks.together("resume" if step is None else f"resume from step {step}"):
            self._writer.add_together(self._notes.take_late(), self._ranks, are_all_here=False)
            resumed = resumption.carry_out(step)
            sheet = self._newest_sheet(resumed)
        call = self._writer.go_on_from(resumed.head, resumed.history, goes_back=resumed.goes_back)
        self._writer.partial = resumed.partial
        head = self._go_on_from(resumed, call if self._job.is_whole else _NO_CALL, sheet)
        if restored:
            index, duration_s = restored[-1], time.monotonic() - started
            self._compare_config(head.step, index.details.config)
            log.done("resume", f"from {index.name}", index.details.stored_bytes or 0, duration_s, duration_s)
        if resumed.is_to_be_saved:
            self._save_as_resumed(head)
        if self._has_begun:
            self._watch.after_resume(has_restored=bool(restored))
        self._memory.check_room(self._holder.state)
        return resumed

    def _newest_sheet(self, resumed: Resumed) -> Timesheet | None:
        own = timesheet.sheet_in(self._steps.root) if self._writer.is_leader else None
        noted = self._ranks.gather(own, Timesheet | None)
        steps = [*resumed.history.tips, *filter(None, [resumed.restored])]
        return self._ranks.broadcast(lambda: timesheet.newest_sheet(noted, steps), Timesheet | None)

    def _go_on_from(self, resumed: Resumed, call: int, sheet: Timesheet | None) -> Summary:
        """Give what was restored. `call` is that of the step whose weights notes may be of."""
        restored, state, is_a_step = (
            resumed.restored or Summary(0),
            self._holder.state,
            resumed.restored is resumed.head,
        )
        then, at_save = (timesheet.decoded(each.timesheet) if each else None for each in (restored, resumed.head))
        unsaved_s = 0.0 if then is None else then.training_s - (at_save.training_s if at_save else 0.0)
        self._clock.note_resume(restored.step, sheet, then, is_from_memory=resumed.from_memory is not None)
        has_finished = restored.finished and (not resumed.goes_back or not is_a_step)
        self._schedule.start_from(restored.step, has_finished=has_finished, unsaved_s=unsaved_s)
        self._notes.start_from(restored.step, call, state, resumed.head if is_a_step else None)
        if (unsaved := self._job.carried.pop(UNSAVED_NOTES, None)) and not is_a_step:
            self._notes.take_back(unsaved, resumed.head, call)
        self._memory.note_resume(resumed.from_memory, restored.not_finite, state)
        if self._memory.is_wanted:
            self._own_loop.note_kept(restored.step, state)
            self._own_loop.late_part = str(self._job.carried.get(LATE_PART, ""))
        self._score, self._has_skipped_a_loop, self._only_in_memory = None, False, None if is_a_step else restored
        self._last_saved, self._rests_at, self._last_heard = None, restored.step, restored.step
        return restored

    def _restore_from(self, index: Index, options: Options, *, is_own: bool) -> None:
        self._job.restore(index, options, is_own=is_own)
        self._watch.outsiders.expect(self._job.carried.get(SCHEDULER_EPOCHS, []))
        self._has_begun = True

    def _begin_from(self, origin: Any, options: Options) -> int:
        """The new run's first step is a save of its own, which needs nothing of the other's."""
        self._rests_at, self._last_heard = None, None
        with self._ranks.together("start from a checkpoint"), opened_together(origin, self._ranks) as index:
            self._restore_from(index, options, is_own=False)
            step = self._last_heard = self._ranks.broadcast(lambda: index.details.step or step_by_name(origin), int)
        self._schedule.start_from(step, has_finished=False)
        self.save(step).result()
        self._watch.after_resume(has_restored=True)
        self._rests_at = step
        log.logger.info("%s starts from %s, at step %d", self._steps.root.name, index.name, step)
        return step

    def _compare_config(self, step: int, then: Node) -> None:
        if self._config is None or then is None or self._ranks.rank:  # a step has rank 0's
            return
        if warning := configs.warning_of(then, configs.recorded(self._config), name_of(step), self._job.edits.changes):
            self._job.may_differ = True
            warn(warning)


@contextlib.contextmanager
def _explaining_whose(*, are_withheld: bool) -> Iterator[None]:
    try:
        yield
    except MismatchError as error:
        if are_withheld:
            error.args = (f"{error}\n{_OPTIONS_ARE_THE_ORIGINS}",)
        raise
