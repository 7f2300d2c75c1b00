"""Run."""

from __future__ import annotations

import contextlib
import functools
import operator
import os
import secrets
import sys
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Generic, NamedTuple

from warmstart import log
from warmstart.api.restoring import opened_together
from warmstart.core.index import Index
from warmstart.core.limits import MIB
from warmstart.core.patterns import Globs
from warmstart.core.tensor import NO_TRAITS
from warmstart.core.tree import Node
from warmstart.errors import Error, MismatchError, listing, warn
from warmstart.formats.native import codec
from warmstart.formats.native.file import NO_TREE
from warmstart.formats.native.folder_index import FolderManifest
from warmstart.formats.native.run_folder import name_of
from warmstart.frameworks.glimpse import Glimpse, glimpse_of
from warmstart.keep import Policy
from warmstart.ranks.coordinator import SOLO
from warmstart.ranks.groups import Timeout, coordinator_for
from warmstart.ranks.nodes import find_leaders
from warmstart.restoring.restore import Options, restore_from, warn_of_ranks
from warmstart.run import config as configs
from warmstart.run.loop import Loop, Position, RestoreOptions, ResumeOptions
from warmstart.run.mirror.mirror import Mirror
from warmstart.run.mirror.resuming import MirroredResumption
from warmstart.run.notes import Notes, Score
from warmstart.run.reader import RunReader
from warmstart.run.resuming import Resumed, Resumption, check_is_no_step
from warmstart.run.room import write_making_room
from warmstart.run.schedule import Every, Schedule
from warmstart.run.scores import BestScores
from warmstart.run.step_draft import StepDraft
from warmstart.run.writer import RunWriter
from warmstart.runtime import exiting
from warmstart.runtime.forking import on_fork
from warmstart.runtime.signals import Listening, is_main_thread
from warmstart.saving.background import Saver
from warmstart.saving.content import SaveOptions
from warmstart.saving.pending import Pending
from warmstart.saving.start import Save
from warmstart.series.choosing import step_by_name
from warmstart.series.history import Summary
from warmstart.series.runs import RunFolder
from warmstart.stores import locate, underway
from warmstart.stores.paths import StorageOptions
from warmstart.transforms.renaming import Rename

if TYPE_CHECKING:
    from typing_extensions import TypeVar, Unpack

    State = TypeVar("State", default=Any)  # so that a reader's Run(path), and a bare annotation, need no type
else:
    from typing import TypeVar  # which takes a default only from Python 3.13

    State = TypeVar("State")

_SHARD_BYTES = 1024 * MIB
_PARTING_S = 10.0  # that a rank waits for the others' notes of the last step
_MISSES_BEFORE_A_WARNING = 3
_NO_CALL = -1
_PLAIN = Options(takes_at=False)
_USE_ROLLBACK = "To go back within a loop, call rollback(step), after which the loop yields that step."
_USE_CONTINUE = "That training is in no step's number. To skip the rest of the loop's body, put `continue` after it."


class _LastSave(NamedTuple):
    step: int
    is_final: bool


class Run(RunReader, Generic[State]):
    """A training run's checkpoints. Killed at any instant, it resumes from its last acknowledged step.

    Making one changes nothing, so readers can use one while another process writes. `with`, `loop`, `due`, `resume` and
    `save` take the writer's lock, and raise Error if another Run has it. Each Run has its own queue of saves, and its
    own failures.

    `directory` is the folder or URL that holds the steps. `state` is what is saved and restored, and a reader needs
    none. A resume fills it in place where it can, and puts the whole result in `run.state`. `config` is recorded in
    each step and never restored: `resume` warns of what differs from it.

    `start_from` is a checkpoint to begin from while this run has no step. The first resume restores it, and saves it as
    this run's own step, under the number that it has or else 0. The options of `resume` are then for that checkpoint,
    and for a step of the run's own only if it does not fit without them.

    `every` is a number of steps or a timedelta, after which a save is due. One is also due after any of `signals`,
    which are handled from now until `close`. `keep` is a policy from `warmstart.keep` for which steps stay. By default
    all do. The newest always does, as does the newest whose weights are finite, and any that is not of this Run's own
    history.

    `mirror` is a second, slower home for the steps, to which they are copied behind training. `mirror_keep` says which
    stay there, by default as `keep` does. With a mirror, `directory` may be local to each node. `storage_options` are
    for the store of either URL.

    `compress` packs the shards without loss. With `overlap`, what the state's optimizers own is copied after `save` has
    returned, and their next step waits for that. With `link`, a step shares the shards that have not changed with the
    step before, where the store has hard links.

    `group` is a torch process group, or "jax". Every rank of it makes the same calls, and waits up to `timeout`, in
    seconds or as a timedelta, for the others.

    Raises TypeError or ValueError for an option of the wrong kind or out of range, and ValueError for a `mirror_keep`
    without a mirror, or a mirror that is `directory` itself.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        state: State | None = None,
        *,
        start_from: str | os.PathLike[str] | None = None,
        keep: Policy | None = None,
        every: Every = None,
        mirror: str | os.PathLike[str] | None = None,
        mirror_keep: Policy | None = None,
        compress: bool = False,
        overlap: bool = False,
        link: bool = True,
        signals: Iterable[int] = (),
        group: Any = None,
        timeout: Timeout = None,
        config: Any = None,
        storage_options: StorageOptions | None = None,
    ) -> None:
        for name, policy in (("keep", keep), ("mirror_keep", mirror_keep)):
            if policy is not None and not isinstance(policy, Policy):
                raise TypeError(f"{name} is a policy such as warmstart.keep.last(3), not {policy!r}")
        if mirror == "":  # as from a variable that is not set. It would be lost with the machine
            raise ValueError("mirror is a folder or a URL such as 's3://bucket/key', and not ''")
        if mirror is None and mirror_keep is not None:
            raise ValueError("mirror_keep needs a mirror")
        if start_from == "":
            raise ValueError("start_from is the path or URL of a checkpoint, and not ''")
        far = None if mirror is None else RunFolder.at(mirror, storage_options)
        super().__init__(RunFolder.at(directory, storage_options), far)
        self.state: State = state  # type: ignore[assignment]  # None only for a reader, whose State is Any
        self._config = config
        self._origin = None if start_from is None else locate.anchored(locate.with_options(start_from, storage_options))
        self._compress, self._overlap, self._link = compress, overlap, link
        self._ranks = coordinator_for(group, timeout, own_lane=True)
        self._parting_ranks = coordinator_for(group, _PARTING_S, own_lane=True)
        self._saver, self._writer = Saver(), RunWriter(self._steps, keep, BestScores([keep, mirror_keep]))
        self._mirror = None if far is None else Mirror(far, mirror_keep or keep, self._writer, self._saver, group)
        self._schedule = Schedule(every, self._ranks)
        weakref.finalize(self, self._schedule.pause).atexit = False
        self._notes = Notes()
        self._score: Score | None = None  # that the ranks have yet to compare
        self._last_saved: _LastSave | None = None
        self._last_heard: int | None = None  # the step that was last resumed, asked about or saved
        self._rests_at: int | None = None  # the state is known to have done exactly this many steps
        self._position: Position | None = None  # of the last loop
        self._has_begun = start_from is None  # or the state has yet to come from there, or from a step
        self._weights_at_finish: Glimpse | None = None
        self._misses = 0  # the saves that a note has failed to rank
        self._is_writing = False
        self._session = ""
        self._leaders = [0] * self._ranks.size
        self._listening = Listening(signals)
        self._listening.start(self._note_signal)

    # The schedule

    @property
    def preempted(self) -> bool:
        """Whether one of `signals` has come. While ranks use `due` or `loop`, it turns true on all at one step."""
        schedule = self._schedule
        return schedule.is_stopping or (schedule.is_signalled and not schedule.is_shared)

    @preempted.setter
    def preempted(self, value: bool) -> None:
        self._schedule.is_signalled = value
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
        self._schedule.is_finishing, self._weights_at_finish = True, glimpse_of(self.state)
        _finishing.add(self)
        if is_after_a_loop:
            self._save_the_end()

    def _note_loop_left(self) -> None:
        """What follows a `break` may change the state. An exception looks the same, so the step must have been over."""
        at_finish = self._weights_at_finish
        if self in _finishing and at_finish is not None and at_finish.is_like(glimpse_of(self.state)):
            self._saver.run_here(self._save_the_end, self._steps.root)

    def _save_the_end(self) -> None:
        """Make the save that `finish` has asked for, if nothing else has."""
        _finishing.discard(self)
        position, saved, step = self._position, self._last_saved, self._last_heard or 0
        if not self._schedule.is_finishing or (saved is not None and saved.is_final):
            return
        if self._last_heard is None:
            raise Error(f"{self!r} has neither resumed nor saved, so there is no step to finish at. Nothing was saved.")
        is_at_rest = step == self._rests_at or (saved is not None and step == saved.step)
        if is_at_rest and not self._notes.has_moved(self.state):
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

        With `group`, every rank asks after each step, and all get the same answer. Raises Error if another Run writes
        to the folder, or the ranks cannot reach one another.
        """
        self._rests_at, self._last_heard = None, operator.index(step)
        if not self._schedule.is_open:
            self._become_writer()
            self._schedule.open(self._session)
        watched = self._writer.best.metrics if self._schedule.is_by_the_clock else ()
        if (score := self._notes.end_step(self._last_heard, self.state, watched)) is not None:
            self._score = score
        return self._schedule.due(self._last_heard, score is not None, lambda: self._is_a_new_best(step))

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
        """
        self._notes.add(metrics, self.state)
        if self._ranks.size == 1 and self._is_writing and (late := self._notes.take_late()) is not None:
            self._saver.submit(functools.partial(self._writer.add_together, late, SOLO), self._steps.root)

    def loop(self, stop: int, **resume_options: Unpack[ResumeOptions]) -> Iterator[int]:
        """Resume at once, and then yield the number of each step that is left, up to but without `stop`.

        After step n, the state is saved as step n + 1 if that is due or is the last. When preempted, or after `finish`,
        it saves and stops. An exception or a `break` saves nothing more.

        `resume_options` are the arguments of `resume`. Without any, it goes on from the state as it is if this Run has
        just resumed, or has just come to the end of another loop. The call raises what `resume` does, and the iteration
        what `save` does.
        """
        stop, self._position = operator.index(stop), None
        # Not in the generator: `zip` would make a loader's iterator before the loader had been restored.
        start = self.resume(**resume_options) if self._rests_at is None or resume_options else self._rests_at
        position = self._position = Position(start)
        return Loop(self._steps_from(position, stop), position, stop, self._note_loop_left)

    def _steps_from(self, position: Position, stop: int) -> Iterator[int]:
        schedule = self._schedule
        while position.step < stop and not schedule.is_stopping and not schedule.has_finished:
            self._rests_at, position.is_in_a_step, position.went_back = None, True, False
            yield position.step
            position.is_in_a_step = False
            if self._position is not position:
                raise Error(f"{self!r} has resumed since this loop began, so its numbers are wrong. {_USE_ROLLBACK}")
            if position.went_back:
                if self._notes.has_moved(self.state):
                    warn(f"the weights have changed since the rollback to step {position.step}. {_USE_CONTINUE}")
                if not schedule.is_finishing:
                    continue
                self._notes.carry_over()
            position.step += not position.went_back
            if self.due(position.step) or position.step == stop:
                if self._last_saved is not None and self._last_saved.step == position.step:  # it has saved by itself
                    self._notes.carry_over()
                self.save(position.step)
        self._saver.wait()
        schedule.conclude()
        self._rests_at, position.has_ended = position.step, True

    # For the writer

    def _become_writer(self) -> None:
        if is_main_thread():
            self._listening.start(self._note_signal)
        if self._is_writing:
            return
        underway.settle(self._steps.root)  # a Run that was dropped holds the lock until its last save ends
        ranks = self._ranks
        with ranks.together("start of a run"):
            check_is_no_step(self._steps)
            if self._mirror is not None:
                self._leaders = find_leaders(self._steps.root, ranks)
            self._writer.is_leader = self._leaders[ranks.rank] == ranks.rank
            self._writer.take_lock()
            self._session = ranks.broadcast(lambda: secrets.token_hex(8), str)
        if self._mirror is not None:
            self._mirror.open(self._leaders)
        self._schedule.restart_clock()
        self._writer.forget_folder()
        self._is_writing = True

    def resume(
        self,
        step: int | None = None,
        *,
        strict: bool = True,
        cast: bool = False,
        ignore: Globs = (),
        rename: Rename | None = None,
    ) -> int:
        """Restore the run's head, or the nearest step before it that verifies. Return its number: 0 for a new run.

        Damaged steps are passed over with a warning and set aside. `step` names the one to restore instead, and then no
        other is tried. The run goes back to it only with the next save, where `rollback` does so at once.

        The rest are as in `restore`: `strict=False` restores what fits, `cast` converts floating
        tensors to the live ones' dtypes, `ignore` is globs over names that need no partner, and `rename` maps the saved
        names to the state's.

        Raises MismatchError if the step does not fit the state, FileNotFoundError if `step` does not exist, and
        CorruptError if it is damaged or the run has only damaged steps. Raises OSError if no local step will do and
        the mirror cannot be read, and Error within a `loop`. None of these moves a step.
        """
        if self._position is not None and self._position.is_running and self._position.is_in_a_step:
            raise Error(f"resume was called within a loop, which would go on with the wrong numbers. {_USE_ROLLBACK}")
        options = Options(strict=strict, rename=rename, cast=cast, ignore=ignore, takes_at=False)
        self._save_the_end()
        resumed = self._restore(step, options)
        self._position = None
        if resumed.is_another_runs_end and not resumed.goes_back:
            self._turn()
        if resumed.later and not (resumed.history.head or Summary(0)).finished:  # or no save is to come
            later = listing(map(name_of, resumed.later))
            warn(f"resumed from {name_of(step or 0)}. The next save sets the later {later} aside.")
        if self._mirror is not None:
            self._mirror.thread.start()
        if resumed.head is not None:
            return resumed.head.step
        if self._origin is not None:
            return self._begin_from(self._origin, options)
        log.logger.info("resume of %s: it has no step yet", self._steps.root.name)
        return 0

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
        assert resumed.head is not None
        if self._position is not None and not self._position.has_ended:
            self._position.step, self._position.went_back = resumed.head.step, True
        self._turn()
        if self._mirror is not None:
            self._mirror.wait(is_final=False)

    def _turn(self) -> None:
        """Make the step that has just been restored the head."""
        self._schedule.has_finished = False
        with self._ranks.together("rollback"):
            head = self._ranks.broadcast(lambda: self._writer.lineage.turned(time.time()), Summary)
            self._writer.roll_back_to(head, None if any(self._leaders) else self._far)
        if self._mirror is not None:
            self._mirror.thread.note_rollback(head)

    def _restore(self, step: int | None, options: Options) -> Resumed:
        started, restored = time.monotonic(), list[Index]()
        is_whole = options.strict and not options.ignore  # or a note is not of that step's weights

        def restore(index: Index) -> None:
            nonlocal is_whole
            if self._origin is None or options == _PLAIN or not (is_whole := self._fits_as_it_is(index)):
                self._restore_from(index, options)
            restored.append(index)

        self._saver.wait()
        self._become_writer()
        parts = (self._writer, self._ranks, self._saver.buffers, restore)
        if self._mirror is None:
            resumption = Resumption(*parts)
        else:
            self._mirror.make_still(step)
            resumption = MirroredResumption(*parts, self._mirror.thread.rounds)
        with self._ranks.together("resume" if step is None else f"resume from step {step}"):
            self._writer.add_together(self._notes.take_late(), self._ranks, are_all_here=False)
            resumed = resumption.carry_out(step)
        call = self._writer.go_on_from(resumed.head, resumed.history, goes_back=resumed.goes_back)
        head = resumed.head or Summary(0)
        self._schedule.start_from(head.step, has_finished=head.finished and not resumed.goes_back)
        self._notes.start_from(head.step, call if is_whole else _NO_CALL, self.state, resumed.head)
        self._score = None
        self._last_saved, self._rests_at, self._last_heard = None, head.step, head.step
        if restored:
            index, duration_s = restored[-1], time.monotonic() - started
            self._compare_config(head.step, index.details.config)
            log.done("resume", f"from {index.name}", index.details.stored_bytes or 0, duration_s, duration_s)
        return resumed

    def _restore_from(self, index: Index, options: Options) -> None:
        warn_of_ranks(index, self._ranks)
        self.state = restore_from(self.state, index, options, self._ranks)
        self._has_begun = True

    def _fits_as_it_is(self, index: Index) -> bool:
        """Restore one of the run's own steps without the options, which were meant for `start_from`, if it fits."""
        with contextlib.suppress(MismatchError), self._ranks.stage():
            self._restore_from(index, _PLAIN)
            return True
        return False

    def _begin_from(self, origin: Any, options: Options) -> int:
        """The new run's first step is a save of its own, which needs nothing of the other's."""
        self._rests_at, self._last_heard = None, None
        with self._ranks.together("start from a checkpoint"), opened_together(origin, self._ranks) as index:
            self._restore_from(index, options)
            step = self._last_heard = self._ranks.broadcast(lambda: index.details.step or step_by_name(origin), int)
        self._schedule.start_from(step, has_finished=False)
        self.save(step).result()
        self._rests_at = step
        log.logger.info("%s starts from %s, at step %d", self._steps.root.name, index.name, step)
        return step

    def _compare_config(self, step: int, then: Node) -> None:
        if self._config is None or then is None or self._ranks.rank:  # a step has rank 0's
            return
        if changes := configs.differences(then, configs.recorded(self._config)):
            warn(f"the config differs from the one that {name_of(step)} was saved with, and is not restored:{changes}")

    def save(self, step: int, metrics: Mapping[str, Any] | None = None) -> Pending:
        """Save the state in the background. Old steps are pruned only after the new one is committed.

        `step` is its number. `metrics` are numbers or strings by name, and are added to those of `note`. With `group`,
        numbers are averaged over the ranks. The `Pending` ends with the local commit, and not with the mirror's.

        Raises ValueError if `step` is negative, TypeError if there is no state or a metric is of another kind, and
        UnsupportedError if the state holds something that cannot be stored. If an earlier save has failed unseen, that
        failure is raised once this save is under way.
        """
        started, call = time.monotonic(), next(self._writer.calls)
        step = operator.index(step)
        if step < 0:
            raise ValueError(f"a step is a number from 0 up, not {step}")
        if self.state is None:
            raise TypeError(f"{self!r} has no state to save. Pass one to Run, or assign run.state.")
        if not self._has_begun:
            raise Error(f"{self!r} has not been given its start_from yet. Call resume or loop before you save.")
        noted, weights = self._notes.for_a_save(self.state, metrics or {})
        config = NO_TREE if self._config is None else codec.encode(configs.recorded(self._config), {}, NO_TRAITS)
        about = FolderManifest(step=step, config=config, finished=self._schedule.is_finishing or self.finished)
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
        pending = Save(draft, self._ranks, self._saver, started, write=write).later(self.state, overlap=self._overlap)
        self._notes.note_save(step, call, noted, weights)
        self._last_saved, self._last_heard = _LastSave(step, about.finished), step
        if about.finished:
            _finishing.discard(self)
        if step != self._rests_at:
            self._rests_at = None
        self._schedule.restart_clock()
        if thread is not None:
            thread.warn_if_behind()
        self._saver.raise_unseen(but=[pending])
        return pending

    def _warn_of_notes_that_never_rank(self) -> None:
        if self._ranks.is_first and (missed := self._notes.dropped & self._writer.best.unscored):
            self._misses += 1
            if self._misses == _MISSES_BEFORE_A_WARNING:
                warn(
                    f"{listing(sorted(missed))} has been noted only of weights that were not saved, so keep.best can "
                    "rank no step, and keeps them all. Note it in a step that is saved, when `run.state` has just "
                    "the weights that will be: after the update, and after any swap has been undone."
                )

    def wait(self) -> None:
        """Return when every save is on stable storage and the mirror is up to date, or raise the failure."""
        self._saver.wait()
        self._wait_for_mirror(is_final=False)

    def _wait_for_mirror(self, *, is_final: bool) -> None:
        if self._mirror is not None and self._mirror.is_open:
            self._mirror.wait(is_final=is_final)
            self._saver.submit(self._writer.prune_again, self._steps.root).result()  # what was held back for the copy

    def close(self) -> None:
        """Wait for the last save and its copy, then give up the lock, the signals and the snapshot's memory.

        A failure of either that nobody has seen is raised, after all of those have been given up.
        """
        self._close(waits_for_mirror=True, is_in_order=True)

    def _close(self, *, waits_for_mirror: bool, is_in_order: bool = False) -> None:
        try:
            try:
                self._wind_up(waits_for_mirror, is_in_order)
            finally:
                self._let_go()
        finally:
            self._let_go()  # again, in case Ctrl-C came in the first

    def _wind_up(self, waits_for_mirror: bool, is_in_order: bool) -> None:
        self._schedule.pause()
        try:
            if is_in_order:
                self._save_the_end()
            self._add_the_last_notes(is_in_order)
            self._saver.close()
        except Exception:
            if waits_for_mirror:  # the steps before the failed one still belong there
                self._wait_for_mirror(is_final=True)
            raise
        if waits_for_mirror:
            self._wait_for_mirror(is_final=True)

    def _add_the_last_notes(self, is_in_order: bool) -> None:
        """No save will bring the ranks together again, and those that have noted nothing do not come."""
        if not self._is_writing or (late := self._notes.take_late()) is None:
            return
        self._saver.settle()
        if is_in_order:
            with contextlib.suppress(Error), self._parting_ranks.together("last notes of a run"):
                self._writer.add_together(late, self._parting_ranks)
                return
        if self._ranks.is_first:
            self._writer.add_together(late, SOLO, are_all_here=False)

    def _let_go(self) -> None:
        self._saver.settle()
        self._is_writing, self._rests_at = False, None
        _finishing.discard(self)
        self._schedule.pause()
        if self._mirror is not None:
            self._mirror.close()
        self._writer.release()
        self._listening.stop()

    def __enter__(self) -> Run[State]:
        try:
            self._become_writer()
        except BaseException:
            self._close(waits_for_mirror=False)
            raise
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        has_copied = self._mirror is not None and self._mirror.is_open and self._mirror.thread.is_started
        is_interrupted = kind is not None and issubclass(kind, KeyboardInterrupt)
        is_in_a_step = self._position is not None and self._position.is_in_a_step and not self._schedule.is_finishing
        has_missed_a_save = kind is None and is_in_a_step and self._schedule.is_signalled
        # A job that fails before it has saved or copied anything should not have its error held up by the mirror.
        owes_a_copy = kind is None or has_copied or self._last_saved is not None
        self._close(waits_for_mirror=owes_a_copy and not is_interrupted, is_in_order=kind is None)
        if has_missed_a_save:
            warn(
                f"{self!r} was preempted, but its loop was left in the middle of a step, by `break` or by `zip`, so "
                "that step was not saved. Let the step end: the loop then saves and stops by itself."
            )

    def __repr__(self) -> str:
        return f"Run({self._steps.root.name!r})"


_finishing: set[Run[Any]] = set()  # those whose last save is yet to be made


def _finish_all() -> None:
    """A Run that is never closed still ends where it was told to, unless the program has failed since."""
    for run in [] if hasattr(sys, "last_value") else list(_finishing):
        run._saver.run_here(run._save_the_end, run._steps.root)


exiting.first_hooks.insert(0, _finish_all)
on_fork(after_in_child=_finishing.clear)
