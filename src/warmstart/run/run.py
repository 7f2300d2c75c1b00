"""Run."""

from __future__ import annotations

import contextlib
import os
import secrets
import sys
import weakref
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Any, Generic

from warmstart.errors import Error, warn
from warmstart.keep import Policy
from warmstart.ranks.coordinator import SOLO
from warmstart.ranks.groups import Timeout, coordinator_for
from warmstart.ranks.nodes import find_leaders
from warmstart.run.holder import Holder
from warmstart.run.keeping import RunKeeping
from warmstart.run.memory.own_loop import OwnLoop
from warmstart.run.memory.tier import MemoryTier
from warmstart.run.mirror.mirror import Mirror
from warmstart.run.resuming import check_is_no_step
from warmstart.run.schedule import Every, Schedule
from warmstart.run.scores import BestScores
from warmstart.run.training import finishing
from warmstart.run.writer import RunWriter
from warmstart.runtime import steps
from warmstart.runtime.signals import Listening, is_main_thread
from warmstart.series.outcome import OutcomeWriter
from warmstart.series.runs import RunFolder
from warmstart.stores import locate, underway
from warmstart.stores.paths import StorageOptions

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    State = TypeVar("State", default=Any)  # so that a reader's Run(path), and a bare annotation, need no type
else:
    from typing import TypeVar  # which takes a default only from Python 3.13

    State = TypeVar("State")

_PARTING_S = 10.0  # that a rank waits for the others' notes of the last step


class Run(RunKeeping, Generic[State]):
    """A training run's checkpoints. Killed at any instant, it resumes from its last acknowledged step.

    Making one changes nothing, so readers can use one while another process writes. `with`, `loop`, `due`, `resume` and
    `save` take the writer's lock, and raise Error if another Run has it. Each Run has its own queue of saves, and its
    own failures.

    `directory` is the folder or URL that holds the steps. `state` is what is saved and restored, and a reader needs
    none. A resume fills it in place where it can, and puts the whole result in `run.state`. `config` is recorded in
    each step and never restored: `resume` warns of what differs from it.

    A Run also saves the global generators, pending gradients, and changes to `requires_grad` and `train()`. It refuses
    an optimizer or a scheduler that drives the state's model and is not in the state. `leave_out` lists the live
    objects that are left out on purpose, or their classes. `RandomState` among them leaves the generators out.

    `start_from` is a checkpoint to begin from while this run has no step. The first resume restores it, and saves it as
    this run's own step, under the number that it has or else 0. The options of `resume` are then for that checkpoint
    alone, except `optional`.

    `every` is a number of steps or a timedelta, after which a save is due. With "auto", the interval follows from what
    a save costs and how often the run has failed. A save is also due after any of `signals`, which are handled from
    now until `close`. `keep` is a policy from `warmstart.keep` for which steps stay. By default all do. The newest
    always does, as does the newest whose weights are finite, and any that is not of this Run's own history.

    `memory_every` says in the same way when a snapshot is kept in shared memory, which outlives the process. On several
    nodes, another node has a copy of each one's part. A resume takes the snapshot if it is newer than the run's last
    step, unless it has turned to NaN or the run's folder has moved. It needs room for two copies of the state on
    Linux's /dev/shm, which a clean end frees. A job that ends in any way but a kill first writes its last snapshot to
    the disk, if one machine has all of it.

    `mirror` is a second, slower home for the steps, to which they are copied behind training. `mirror_keep` says which
    stay there, by default as `keep` does. With a mirror, `directory` may be local to each node. `storage_options` are
    for the store of either URL.

    `compress` packs the shards without loss. With `overlap`, what the state's optimizers own is copied after `save` has
    returned, and their next step waits for that. With `link`, a step shares the shards that have not changed with the
    step before, where the store has hard links.

    `group` is a torch process group, or "jax". Every rank of it makes the same calls, and waits up to `timeout`, in
    seconds or as a timedelta, for the others.

    The global generators belong to the first open Run that has resumed and trains. An optimizer's step within
    `torch.compile` is not seen, and so not refused. With SIGINT among the signals, the first Ctrl-C saves and stops,
    and the second raises KeyboardInterrupt. Each log record has the attributes `event`, `nbytes`, `stall_s` and
    `duration_s`.

    Raises TypeError or ValueError for an option of the wrong kind or out of range, and ValueError for a `mirror_keep`
    without a mirror, or a mirror that is `directory` itself.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        state: State | None = None,
        *,
        start_from: str | os.PathLike[str] | None = None,
        leave_out: Collection[object] = (),
        keep: Policy | None = None,
        every: Every = None,
        memory_every: Every = None,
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
        left_out = tuple(leave_out) if isinstance(leave_out, (list, tuple, set, frozenset)) else (leave_out,)
        if any(isinstance(each, str) for each in left_out):
            raise TypeError(f"leave_out lists live objects or their classes, and not names: {leave_out!r}")
        far = None if mirror is None else RunFolder.at(mirror, storage_options)
        folder, ranks = RunFolder.at(directory, storage_options), coordinator_for(group, timeout, own_lane=True)
        writer = RunWriter(folder, keep, BestScores([keep, mirror_keep]))
        super().__init__(writer, far, ranks, Schedule(every, memory_every, ranks), Holder(state, left_out))
        own_lane = coordinator_for(group, timeout, own_lane=True)
        self._memory = MemoryTier(writer, self._saver, own_lane, is_wanted=memory_every is not None)
        weakref.finalize(self, self._memory.note_dropped).atexit = False
        self._own_loop, self._is_scheduled = OwnLoop(), every is not None
        self._config = config
        self._origin = None if start_from is None else locate.anchored(locate.with_options(start_from, storage_options))
        self._compress, self._overlap, self._link = compress, overlap, link
        self._parting_ranks = coordinator_for(group, _PARTING_S, own_lane=True)
        self._ending_ranks = coordinator_for(group, timeout, own_lane=True)
        self._mirror = None if far is None else Mirror(far, mirror_keep or keep, self._writer, self._saver, group)
        self._has_begun = start_from is None
        self._misses = 0  # the saves that a note has failed to rank
        self._leaders = [0] * self._ranks.size
        self._older_error: BaseException | None = None  # of the `except` block in which this job is a second try
        self._listening = Listening(signals := tuple(signals))
        writer.outcome = OutcomeWriter(folder.root) if signals else None
        self._listening.start(self._note_signal)

    @property
    def state(self) -> State:
        """What is saved. A resume puts its whole result here, and a JAX program assigns each new tree."""
        self._holder.is_used = self._holder.is_read = True
        state: State = self._holder.state
        return state

    @state.setter
    def state(self, state: State) -> None:
        self._holder.state, self._holder.is_used = state, True

    def _become_writer(self) -> None:
        self._listen()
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
            self._writer.note_outcome("unfinished")
            self._session = ranks.broadcast(lambda: secrets.token_hex(8), str)
            self._memory.open(ranks, self._leaders)
        self._memory.connect()
        if self._mirror is not None:
            self._mirror.open(self._leaders)
        self._schedule.restart_clock()
        self._writer.forget_folder()
        self._older_error = sys.exc_info()[1]
        self._is_writing = True

    def wait(self) -> None:
        """Return when every save is on stable storage and the mirror is up to date, or raise the failure."""
        self._saver.wait()
        self._memory.saver.wait()
        self._wait_for_mirror(is_final=False)

    def _wait_for_mirror(self, *, is_final: bool) -> None:
        if self._mirror is not None and self._mirror.is_open:
            self._mirror.wait(is_final=is_final)
            self._saver.submit(self._writer.prune_again, self._steps.root).result()  # what was held back for the copy

    def close(self) -> None:
        """Wait for the last save and its copy, then give up the lock, the signals and the snapshot's memory.

        If a loop was left early without an error, and the weights are finite, they are first saved as a step that is
        marked partial. `load` gives that step, and `resume` passes over it.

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
                self._saver.settle()
                if (step := self._step_left_unsaved(self._parting_ranks)) is not None:
                    self._save(step, is_partial=True)
            self._add_the_last_notes(is_in_order)
            self._saver.settle()
            is_clean = is_in_order and (self._memory.is_on_disk() or not self._is_failing())
            self._memory.rescue(tells_mirror=self._ranks.size == 1, is_in_order=is_clean)
            self._saver.close()
            if is_in_order and not self._job.replicas.is_seen:
                self._job.replicas.check()
            if is_in_order and self._is_writing:
                self._note_outcome(is_failing=self._is_failing())
            self._memory.close(is_in_order=is_clean)
        except Exception:
            if waits_for_mirror:  # the steps before the failed one still belong there
                self._wait_for_mirror(is_final=True)
            raise
        if waits_for_mirror:
            self._wait_for_mirror(is_final=True)

    def _is_failing(self) -> bool:
        """`close` may be called by a `finally`, or after an exception that has left a loop was caught."""
        error = sys.exc_info()[1]
        is_raising = error is not None and error is not self._older_error
        return is_raising or (self._position is not None and self._position.has_failed)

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
        self._memory.close(is_in_order=False)
        self._clock.close()
        self._is_writing, self._rests_at, self._position = False, None, None
        self._older_error = None
        self._job.close()
        self._watch.close()
        steps.stop(self._listener)
        finishing.discard(self)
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
        if kind is not None and issubclass(kind, Exception) and self._is_writing:
            self._writer.note_failure()
        is_in_a_step = self._position is not None and self._position.is_in_a_step and not self._schedule.is_finishing
        has_missed_a_save = kind is None and is_in_a_step and self._schedule.is_signalled
        # A job that fails before it has saved or copied anything should not have its error held up by the mirror.
        owes_a_copy = kind is None or has_copied or self._last_saved is not None
        self._close(waits_for_mirror=owes_a_copy and not is_interrupted, is_in_order=kind is None)
        if has_missed_a_save:
            warn(
                f"{self!r} was preempted, but its loop was left in the middle of a step, by `break` or by `zip`, so "
                "a resume will not go on from that step. Let the step end: the loop then saves and stops by itself."
            )

    def __repr__(self) -> str:
        return f"Run({self._steps.root.name!r})"
