"""The methods of a Run that a training loop calls at each step: they count the steps, and decide when to save."""

from __future__ import annotations

import abc
import functools
import operator
import sys
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, overload

from warmstart.errors import Error
from warmstart.frameworks.data.batches import Batch
from warmstart.frameworks.data.epochs import Epochs
from warmstart.frameworks.glimpse import Glimpse, glimpse_of
from warmstart.frameworks.pulse import Pulse
from warmstart.ranks.coordinator import SOLO, Coordinator
from warmstart.run import preemption
from warmstart.run.holder import Holder
from warmstart.run.job_state import JobState
from warmstart.run.loop import Loop, Position, ResumeOptions
from warmstart.run.notes import Notes, Score
from warmstart.run.partial import partial_step
from warmstart.run.reader import RunReader
from warmstart.run.schedule import Schedule
from warmstart.run.timekeeper import Timekeeper
from warmstart.run.watch import Watch
from warmstart.run.writer import RunWriter
from warmstart.runtime import cuda, exiting, steps
from warmstart.runtime.forking import on_fork
from warmstart.saving.background import Saver
from warmstart.saving.content import Content
from warmstart.saving.pending import Pending
from warmstart.series.history import Summary
from warmstart.series.outcome import Outcome
from warmstart.series.runs import RunFolder

if TYPE_CHECKING:
    from typing_extensions import Unpack

USE_ROLLBACK = "To go back within a loop, call rollback(step), after which the loop yields that step."
_COUNT_ON = (
    "Its argument counts the steps from the start of the run. Use one loop for all the epochs, or give each the step "
    "at which it ends, as in loop((epoch + 1) * steps_per_epoch)."
)
_ONE_LOOP = f"Let one loop end or leave it before the next begins, and call resume only outside it. {USE_ROLLBACK}"
_IS_SPLIT = "is_split"  # the script's loops go on from one another, so some may be left over at the end
_USE_CONTINUE = (
    "That training would be in no step's number. The rollback stands. Put `continue` after it, and make any change to "
    "the weights in the step that follows."
)


class LastSave(NamedTuple):
    step: int
    is_final: bool


class RunTraining(RunReader, abc.ABC):
    _ending_ranks: Coordinator  # which agree on the data's end, and do not wait for a save

    def __init__(
        self, writer: RunWriter, mirror: RunFolder | None, ranks: Coordinator, schedule: Schedule, holder: Holder
    ) -> None:
        super().__init__(writer.steps, mirror)
        self._writer, self._ranks, self._saver = writer, ranks, Saver()
        self._schedule, self._clock = schedule, Timekeeper(writer, self._saver)
        weakref.finalize(self, self._schedule.pause).atexit = False
        self._holder, self._job = holder, JobState(holder, ranks)
        self._watch = Watch(holder, ranks, repr(self), self._job.data)
        self._listener = object()  # for which torch's steps are heard
        weakref.finalize(self, steps.stop, self._listener).atexit = False
        self._listen()
        self._notes = Notes()
        self._score: Score | None = None  # that the ranks have yet to compare
        self._last_saved: LastSave | None = None
        self._last_heard: int | None = None  # the step that was last resumed, asked about or saved
        self._rests_at: int | None = None  # the state is known to have done exactly this many steps
        self._only_in_memory: Summary | None = None  # the snapshot that was resumed, until a step is saved
        self._position: Position | None = None  # of the last loop
        self._weights_at_finish: Glimpse | None = None
        self._resumed_with = ResumeOptions()
        self._has_skipped_a_loop = False  # one that ends before the resumed step
        self._is_writing = False
        self._session = ""
        self._knows_of_preemption = False  # the program does

    def _listen(self) -> None:
        if self._holder.state is not None:
            steps.listen(self._listener)

    @abc.abstractmethod
    def _become_writer(self) -> None: ...

    @abc.abstractmethod
    def _resume(self, options: ResumeOptions, *, has_a_loop: bool) -> int: ...

    @abc.abstractmethod
    def save(self, step: int, metrics: Mapping[str, Any] | None = None) -> Pending: ...

    @abc.abstractmethod
    def _save_as_resumed(self, restored: Summary) -> Pending: ...

    @abc.abstractmethod
    def _expect(self, content: Content) -> None: ...

    @abc.abstractmethod
    def _after_due(self, step: int, *, is_due: bool, is_own_loop: bool) -> None: ...

    @property
    def preempted(self) -> bool:
        """Whether one of `signals` has come. While ranks use `due` or `loop`, it turns true on all at one step.

        If a signal cuts `loop` short and the program never finds this true, it exits with status 75.
        """
        schedule = self._schedule
        is_preempted = schedule.is_stopping or (schedule.is_signalled and not schedule.is_shared)
        if is_preempted:
            self._knows_of_preemption = True
            preemption.unnoticed.pop(self._steps.root.name, None)
        return is_preempted

    @preempted.setter
    def preempted(self, value: bool) -> None:
        self._schedule.is_signalled = self._knows_of_preemption = value
        preemption.unnoticed.pop(self._steps.root.name, None)
        self._schedule.is_stopping &= bool(value)

    def _note_signal(self) -> bool:
        knew_already, self._schedule.is_signalled = self._schedule.is_signalled, True
        return knew_already

    @property
    def finished(self) -> bool:
        """Whether `finish` has ended the run, in this job or in the one whose last step it has resumed."""
        schedule = self._schedule
        return schedule.has_finished or (schedule.is_finishing and not schedule.is_shared)

    def finish(self) -> None:
        """End the run: `loop` saves after this training step and stops, and so does a restarted job's, before any step.

        In a loop of your own, `due` turns true, and the next save is the last. If none is made, a `break` or
        `close` makes it. `rollback` undoes a finish. With `group`, it is enough that one rank calls this within `loop`.

        After a loop has come to its end this saves at once, and raises what `save` does. If that loop was preempted,
        the run has not reached this call, which then does nothing.
        """
        is_after_a_loop = self._position is not None and self._position.has_ended and self._rests_at is not None
        if is_after_a_loop and (self._schedule.is_stopping or self._schedule.has_finished):
            return
        self._schedule.is_finishing, self._weights_at_finish = True, glimpse_of(self._holder.state)
        finishing.add(self)
        if is_after_a_loop:
            self._save_the_end()

    def _note_loop_left(self, position: Position) -> None:
        """What follows a `break` may change the state, so this is the time to look at it."""
        if position is not self._position:
            return
        position.was_trained = position.pulse.has_beaten(self._holder.state)
        at_finish = self._weights_at_finish
        if self in finishing and at_finish is not None and at_finish.is_like(glimpse_of(self._holder.state)):
            self._saver.run_here(self._save_the_end, self._steps.root)

    def _save_the_end(self) -> None:
        """Make the save that `finish` has asked for, if nothing else has."""
        finishing.discard(self)
        position, saved, step = self._position, self._last_saved, self._last_heard or 0
        if not self._schedule.is_finishing or (saved is not None and saved.is_final):
            return
        if self._last_heard is None:
            raise Error(f"{self!r} has neither resumed nor saved, so there is no step to finish at. Nothing was saved.")
        is_at_rest = step == self._rests_at or (saved is not None and step == saved.step)
        if is_at_rest and not self._notes.has_moved(self._holder.state):
            self._notes.carry_over()
        elif position is not None and position.is_in_a_step and not position.went_back:
            step = position.step + 1
        elif is_at_rest:  # that step keeps its own weights
            step += 1
        self.save(step)

    def due(self, step: int) -> bool:
        """Tell whether to save now that `step` steps are done.

        That is so when `every` has come round, after a signal, and after `finish`. Where saves go by the clock, it is
        also so for a new best of a metric that `keep` ranks by, if that is not noted in every step.

        With `memory_every`, this call itself takes the snapshots that are due, and is false for those.

        With `group`, every rank asks after each step, and all get the same answer. Raises Error if another Run writes
        to the folder, or the ranks cannot reach one another. The first call raises UnsupportedError if the state holds
        something that cannot be stored.
        """
        self._job.replicas.check()
        cuda.renew_cudnns_dropout()
        self._rests_at, self._last_heard = None, operator.index(step)
        if not self._schedule.is_open:
            self._become_writer()
            self._writer.note_training()
            self._schedule.open(self._session)
        is_new = self._last_heard != self._clock.sheet.step
        step_s = self._clock.end_step(self._last_heard, is_noted=True)
        if is_new:
            self._schedule.note_step(step_s, self._clock.sheet)
        watched = self._writer.best.metrics if self._schedule.saves.is_by_the_clock else ()
        if (score := self._notes.end_step(self._last_heard, self._holder.state, watched)) is not None:
            self._score = score
        is_due = self._schedule.due(self._last_heard, score is not None, lambda: self._is_a_new_best(step))
        self._job.is_training = True
        if is_due or self._schedule.wants_a_snapshot or (self._position is not None and step == self._position.stop):
            self._watch.loaders.before_a_due_save()
        if content := self._watch.end_step(is_saved=is_due, is_in_a_loop=self._position is not None):
            self._expect(content)
        position = self._position
        if position is None or position.has_ended or position.was_trained is not None:  # or its step may not be over
            self._after_due(self._last_heard, is_due=is_due, is_own_loop=True)
        return is_due

    def _is_a_new_best(self, step: int) -> bool:
        """The ranks may hear of a score only after its step, as when one has noted it while the others went on."""
        self._saver.settle()
        own, self._score = self._score, None
        with self._ranks.together("comparison with the best step"):
            self._writer.add_together(self._notes.take_late(), self._ranks)
            scores = list(filter(None, self._ranks.gather(own, Score | None)))
            verdict = self._ranks.broadcast(lambda: self._writer.judge(scores, step), tuple[int, bool] | None)
        if verdict is None:
            return False
        judged, is_best = verdict
        self._schedule.note_score(judged, is_in_time=judged == step)
        return is_best and judged == step

    def note(self, **metrics: Any) -> None:
        """Record metrics of the weights as they are now, for the save that has those weights.

        That is the next save, or the last one if the weights have not changed since. A number ranks no other weights.
        With `group`, it is averaged over the ranks that note it.

        Each of `metrics` is a number, a string, or an array with one element. Anything else raises TypeError.

        A number whose weights change later in that training step is shown with the step's save, but does not rank it. A
        change is told from torch's counts of writes and a sample of the values, so a write to a few elements of a large
        NumPy array can escape.
        """
        self._notes.add(metrics, self._holder.state)
        if self._ranks.size == 1 and self._is_writing and (late := self._notes.take_late()) is not None:
            self._saver.submit(functools.partial(self._writer.add_together, late, SOLO), self._steps.root)

    @overload
    def loop(self, stop: int, data: None = None, **resume_options: Unpack[ResumeOptions]) -> Iterator[int]: ...

    @overload
    def loop(
        self, stop: int, data: Iterable[Batch], **resume_options: Unpack[ResumeOptions]
    ) -> Iterator[tuple[int, Batch]]: ...

    def loop(
        self, stop: int, data: Iterable[Any] | None = None, **resume_options: Unpack[ResumeOptions]
    ) -> Iterator[Any]:
        """Resume at once, and then yield the number of each step that is left, up to but without `stop`.

        After step n, the state is saved as step n + 1 if that is due or is the last. When preempted, or after `finish`,
        it saves and stops. `stop` counts from the start of the run, so a later call needs a higher one, unless this
        loop is left early. That later call goes on from the state as it is, but after an exception it resumes.

        With `data`, it yields `(step, batch)`, and saves the position with each step. `data` is a DataLoader or any
        other iterable, which is gone through epoch after epoch, or a `Batches`, at whose end the loop saves and stops.
        A position that no longer fits is a MismatchError, unless `optional` names "data".

        `resume_options` are the arguments of `resume`. Without any, a Run that has just resumed does not do so again.
        The call raises what `resume` does, and the iteration what `save` does. It also raises Error for an optimizer or
        a scheduler that drives the state's model and is not in the state.

        A loop that is left early has done its step if that has changed the weights or their gradients. A restarted
        script passes through its earlier loops and the code between them, so the first loop that reaches the resumed
        step restores it once more. Drive a second Run with `due`, since `zip` would leave its loop before its last
        save.
        """
        stop = operator.index(stop)
        self._end_the_loop_that_was_left(resume_options)
        self._job.data.expect(data, stop, resume_options.get("optional", ()))
        # Not in the generator: `zip` would make a loader's iterator before the loader had been restored.
        start = self._start_of_a_loop(stop, resume_options)
        if start >= stop:
            self._save_what_was_resumed(start)
        stop = self._job.data.begin(start, stop)
        if self._has_skipped_a_loop and stop >= start:
            start = self._resume_again()
        self._has_skipped_a_loop |= stop < start and self._last_saved is None
        if self._job.data.has_changed:
            self._watch.self_check.stop_comparing()
        self._watch.loaders.begin_loop()
        position = self._position = Position(start, stop, Pulse(self._holder.state))
        return Loop(self._steps_from(position), position, self._note_loop_left)

    def _save_what_was_resumed(self, step: int) -> None:
        """A loop ends with its step on the disk, even if it has had nothing to do."""
        if self._only_in_memory is not None and self._only_in_memory.step == step:
            self._save_as_resumed(self._only_in_memory)

    def _start_of_a_loop(self, stop: int, options: ResumeOptions) -> int:
        earlier, schedule = self._position, self._schedule
        is_to_resume = bool(options) if earlier is None else options.get("step") is not None
        if self._rests_at is not None and not is_to_resume:
            is_repeated = earlier is not None and earlier.has_ended and stop <= min(earlier.stop, self._rests_at)
            if is_repeated and not (schedule.is_stopping or schedule.has_finished or self._job.carried.get(_IS_SPLIT)):
                raise Error(f"{self!r} is at step {self._rests_at}, so loop({stop}) trains nothing. {_COUNT_ON}")
            if earlier is not None and earlier.has_ended:
                self._watch.outsiders.start()
            return self._rests_at
        self._position = None
        return self._resume(options, has_a_loop=True)

    def _end_the_loop_that_was_left(self, options: ResumeOptions) -> None:
        """Its last step counts if that has trained. After an exception, the next loop resumes instead."""
        earlier = self._position
        if earlier is None or earlier.has_failed or not earlier.is_in_a_step:
            return
        if self._rests_at is not None or options.get("step") is not None:
            return
        if earlier.was_trained is None and earlier.pulse.has_beaten(self._holder.state):
            raise Error(f"a loop of {self!r} is in the middle of step {earlier.step}. {_ONE_LOOP}")
        self._job.carried[_IS_SPLIT], earlier.is_in_a_step = True, False
        if earlier.was_trained:
            earlier.went_back = False
            self._end_step(earlier)
        else:
            self._job.data.put_back()
        self._rests_at = earlier.step

    def _resume_again(self) -> int:
        """The script has run what lies between its earlier loops, such as a scheduler's step. The step has had that."""
        is_read, self._position = self._holder.is_read, None
        start = self._resume(self._resumed_with, has_a_loop=True)
        self._holder.is_read = is_read
        return start

    def _steps_from(self, position: Position) -> Iterator[Any]:
        schedule, job, batches = self._schedule, self._job, self._job.data.batches
        job.has_ended = False
        self._writer.note_training()
        if position.step < position.stop and not schedule.has_finished:
            self._clock.begin()
        self._watch.loaders.begin_first_step()
        self._watch.outsiders.begin_step()
        while position.step < position.stop and not schedule.is_stopping and not schedule.has_finished:
            if batches is not None and not self._take_a_batch(position, batches):
                break
            self._rests_at, position.is_in_a_step, position.went_back, job.is_training = None, True, False, True
            position.pulse.take(self._holder.state)
            yield position.step if batches is None else (position.step, job.data.batch)
            position.is_in_a_step = False
            if self._position is not position:
                raise Error(f"{self!r} has resumed or begun another loop since this one began. {_ONE_LOOP}")
            self._end_step(position)
        self._save_what_was_resumed(position.step)
        self._saver.wait()
        self._clock.end_stall()
        if schedule.is_stopping:  # before any rank can exit, after which a launcher may kill the others
            self._note_outcome()
        schedule.conclude()
        self._note_outcome()
        self._rests_at, position.has_ended, job.has_ended = position.step, True, True
        self._watch.outsiders.pause()
        preemption.unnoticed.pop(self._steps.root.name, None)
        if position.step < position.stop and not schedule.has_finished and not self._knows_of_preemption:
            preemption.unnoticed[self._steps.root.name] = position.step, position.stop

    def _note_outcome(self, *, is_failing: bool = False) -> None:
        """Call this once the last save is durable. A launcher also signals the ranks when one has failed."""
        schedule = self._schedule
        is_preempted = (schedule.is_stopping or schedule.is_signalled) and not schedule.has_finished
        if is_preempted or not is_failing:
            outcome: Outcome = "preempted" if is_preempted else "finished"
            self._writer.note_outcome(outcome)
            self._clock.note_outcome(outcome)

    def _take_a_batch(self, position: Position, batches: Epochs) -> bool:
        """At the data's end, on any rank, save and return False."""
        has_ended = not self._job.data.take(position.step)
        if self._ranks.size > 1 and batches.may_end_unevenly:
            with self._ending_ranks.together("look for the end of the data"):
                has_ended = self._ending_ranks.any(has_ended)
        if has_ended:
            self._job.data.note_end(position.step)
            position.stop = position.step
            is_saved = self._last_saved is not None and self._last_saved.step == position.step
            if not is_saved and self._rests_at != position.step:
                self.save(position.step)
        return not has_ended

    def _end_step(self, position: Position) -> None:
        if position.went_back:
            if self._notes.has_moved(self._holder.state):
                raise Error(f"the weights have changed since the rollback to step {position.step}. {_USE_CONTINUE}")
            if not self._schedule.is_finishing:
                return
            self._notes.carry_over()
        position.step += not position.went_back
        if self.due(position.step) or position.step == position.stop:
            if self._last_saved is not None and self._last_saved.step == position.step:  # it has saved by itself
                self._notes.carry_over()
            self.save(position.step)
        else:
            self._after_due(position.step, is_due=False, is_own_loop=False)

    def _step_left_unsaved(self, ranks: Coordinator) -> int | None:
        """Give a number for the weights, if they are to be saved as a partial step."""
        position, state = self._position, self._holder.state
        if position is None or not position.is_in_a_step or position.has_failed or self._rests_at is not None:
            return None
        if self._schedule.is_finishing or self._schedule.has_finished:  # its last step has been saved
            return None
        return partial_step(position, state, self._notes.has_moved(state), self._writer.position, ranks)


finishing: set[RunTraining] = set()  # those whose last save is yet to be made


def _finish_all() -> None:
    """A Run that is never closed still ends where it was told to, unless the program has failed since."""
    for run in [] if hasattr(sys, "last_value") else list(finishing):
        run._saver.run_here(run._save_the_end, run._steps.root)


exiting.first_hooks.insert(0, _finish_all)
on_fork(after_in_child=finishing.clear)
