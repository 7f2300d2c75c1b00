"""Run."""

from __future__ import annotations

import math
import operator
import os
import secrets
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Generic, NamedTuple

from warmstart import keep as policies
from warmstart import log
from warmstart.core.index import Index
from warmstart.core.limits import MIB
from warmstart.core.patterns import Globs
from warmstart.core.tensor import NO_TRAITS
from warmstart.core.tree import Node
from warmstart.errors import warn
from warmstart.formats.native import codec
from warmstart.formats.native.file import NO_TREE
from warmstart.formats.native.folder_index import FolderManifest
from warmstart.formats.native.run_folder import name_of
from warmstart.keep import Mode, Policy
from warmstart.ranks.groups import Timeout, coordinator_for
from warmstart.ranks.nodes import find_leaders
from warmstart.restoring.restore import Options, restore_from, warn_of_ranks
from warmstart.run import config as configs
from warmstart.run import metrics as metric_values
from warmstart.run import reading
from warmstart.run.loop import Loop, ResumeOptions
from warmstart.run.mirror.mirror import Mirror
from warmstart.run.mirror.resuming import MirroredResumption
from warmstart.run.resuming import Resumption
from warmstart.run.schedule import Every, Schedule
from warmstart.run.step_draft import StepDraft
from warmstart.run.writer import RunWriter
from warmstart.runtime.signals import Listening, is_main_thread
from warmstart.saving.background import Saver
from warmstart.saving.content import SaveOptions
from warmstart.saving.pending import Pending
from warmstart.saving.start import Save
from warmstart.series.kinds import COMMITTED, SET_ASIDE
from warmstart.series.runs import RunFolder
from warmstart.stores import underway
from warmstart.stores.paths import StorageOptions
from warmstart.transforms.renaming import Rename

if TYPE_CHECKING:
    from typing_extensions import TypeVar, Unpack

    State = TypeVar("State", default=Any)  # so that a reader's Run(path), and a bare annotation, need no type
else:
    from typing import TypeVar  # which takes a default only from Python 3.13

    State = TypeVar("State")

_SHARD_BYTES = 1024 * MIB


class _LastSave(NamedTuple):
    step: int
    metrics: dict[str, Any]


class Run(Generic[State]):
    """A training run's checkpoints. Killed at any instant, it resumes from its last acknowledged step.

    Making one changes nothing, so readers can use one while another process writes. `with`, `loop`, `due`, `resume` and
    `save` take the writer's lock, and raise Error if another Run has it. Each Run has its own queue of saves, and its
    own failures.

    `directory` is the folder or URL that holds the steps. `state` is what is saved and restored, and a reader needs
    none. A resume fills it in place where it can, and puts the whole result in `run.state`. `config` is recorded in
    each step and never restored: `resume` warns of what differs from it.

    `every` is a number of steps or a timedelta, after which a save is due. One is also due after any of `signals`,
    which are handled from now until `close`. `keep` is a policy from `warmstart.keep` for which steps stay. By default
    all do, and the newest always does.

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
        self.state: State = state  # type: ignore[assignment]  # None only for a reader, whose State is Any
        self._config = config
        self._steps = RunFolder.at(directory, storage_options)
        self._compress, self._overlap, self._link = compress, overlap, link
        self._ranks = coordinator_for(group, timeout, own_lane=True)
        self._saver, self._writer = Saver(), RunWriter(self._steps, keep)
        self._mirror: Mirror | None = None
        if mirror is not None:
            far = RunFolder.at(mirror, storage_options)
            self._mirror = Mirror(far, mirror_keep or keep, self._writer, self._saver, group)
        self._schedule = Schedule(every, self._ranks)
        weakref.finalize(self, self._schedule.pause).atexit = False
        self._notes: dict[str, Any] = {}
        self._last_saved: _LastSave | None = None
        self._rests_at: int | None = None  # the state is known to have done exactly this many steps
        self._is_in_a_step = False
        self._is_writing = False
        self._session = ""
        self._leaders = [0] * self._ranks.size
        self._listening = Listening(signals)
        self._listening.start(self._note_signal)

    # For readers

    def steps(self) -> list[int]:
        """List the committed steps in `directory`, oldest first, once this process's own save to it has ended."""
        underway.settle(self._steps.root)
        return [entry.step for entry in self._steps.having(COMMITTED)]

    def folders(self) -> dict[str, str]:
        """Map each step folder's name to "committed", "unfinished", "no index" or "set aside"."""
        underway.settle(self._steps.root)
        found = {entry.name: status for entry, status in self._steps.statuses().items()}
        return found | {entry.name: SET_ASIDE for entry in self._steps.set_aside_entries()}

    def path(self, step: int) -> str:
        """Return a step's folder, which `load`, `restore` and `open` accept.

        `step` is its number, and need not exist. The folder is the mirror's if only that has the step.
        """
        found = None if self._mirror is None else self._homes().find(step)
        return (self._steps if found is None else found.home).folder(step).path

    def latest(self) -> int | None:
        """Return the newest committed step of either home, or None."""
        return self._homes().latest()

    def metrics(self) -> dict[int, dict[str, Any]]:
        """Map each committed step of either home to its metrics, oldest first."""
        return {step: found.summary.metrics() for step, found in self._homes().find_all().items()}

    def best(self, metric: str, mode: Mode = "min") -> int | None:
        """Return the best step of either home by a metric, or None if no step has a number for it.

        `metric` is its name. `mode` is "min" if the lowest value is the best, and "max" if the highest is. Any other
        raises ValueError.
        """
        policy = policies.best(metric, 1, mode)
        scored = {step: metrics for step, metrics in self.metrics().items() if metric in metrics}
        return min(policy.kept(scored), default=None)

    def follow(self, timeout: float | timedelta | None = None) -> Iterator[int]:
        """Yield the steps that are committed, and then each new one.

        It ends once `timeout`, in seconds or as a timedelta, has passed without a new step, and by default never. A
        step that is pruned before its turn comes is left out. Raises ValueError if `timeout` is negative.
        """
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        if seconds is not None and not seconds >= 0:
            raise ValueError(f"timeout is a number of seconds from 0 up, not {timeout!r}")
        underway.settle(self._steps.root)
        far = None if self._mirror is None else self._mirror.steps
        return reading.follow(self._steps, far, math.inf if seconds is None else seconds)

    def _homes(self) -> reading.RunCopies:
        underway.settle(self._steps.root)
        return reading.RunCopies(self._steps, None if self._mirror is None else self._mirror.steps)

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

    def due(self, step: int) -> bool:
        """Tell whether to save now that `step` steps are done: `every` has come round, or a signal has come.

        With `group`, every rank asks after each step, and all get the same answer. Raises Error if another Run writes
        to the folder, or the ranks cannot reach one another.
        """
        self._rests_at = None
        if not self._schedule.is_open:
            self._become_writer()
            self._schedule.open(self._session)
        return self._schedule.due(operator.index(step))

    def note(self, **metrics: Any) -> None:
        """Set metrics of the next save, with the values that they have now.

        Each of `metrics` is a number, a string, or an array with one element. Anything else raises TypeError.
        """
        self._notes.update(metric_values.noted(metrics))

    def loop(self, stop: int, **resume_options: Unpack[ResumeOptions]) -> Iterator[int]:
        """Resume at once, and then yield the number of each step that is left, up to but without `stop`.

        After step n, the state is saved as step n + 1 if that is due or is the last. When preempted, it saves and
        stops. An exception or a `break` saves nothing more.

        `resume_options` are the arguments of `resume`. Without any, it goes on from the state as it is if this Run has
        just resumed, or has just come to the end of another loop. The call raises what `resume` does, and the iteration
        what `save` does.
        """
        stop = operator.index(stop)
        # Not in the generator: `zip` would make a loader's iterator before the loader had been restored.
        start = self.resume(**resume_options) if self._rests_at is None or resume_options else self._rests_at
        return Loop(self._steps_from(start, stop), stop - start)

    def _steps_from(self, start: int, stop: int) -> Iterator[int]:
        done = start
        while done < stop and not self._schedule.is_stopping:
            self._rests_at, self._is_in_a_step = None, True
            yield done
            self._is_in_a_step = False
            done += 1
            if self.due(done) or done == stop:
                if self._last_saved is not None and self._last_saved.step == done:  # the step has saved by itself
                    self._notes = self._last_saved.metrics | self._notes
                self.save(done)
        self._saver.wait()
        self._schedule.conclude()
        self._rests_at = done

    # For the writer

    def _become_writer(self) -> None:
        if is_main_thread():
            self._listening.start(self._note_signal)
        if self._is_writing:
            return
        underway.settle(self._steps.root)  # a Run that was dropped holds the lock until its last save ends
        ranks = self._ranks
        with ranks.together("start of a run"):
            if self._mirror is not None:
                self._leaders = find_leaders(self._steps.root, ranks)
            self._writer.is_leader = self._leaders[ranks.rank] == ranks.rank
            self._writer.take_lock()
            self._session = ranks.broadcast(lambda: secrets.token_hex(8), str)
        if self._mirror is not None:
            self._mirror.open(self._leaders)
        self._schedule.restart_clock()
        self._writer.knows_folder, self._writer.lineage = False, None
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
        """Restore the newest step that verifies, and return its number: 0 for a new run.

        Damaged steps are passed over with a warning and set aside. `step` names the one to restore instead, and then no
        other is tried. The rest are as in `restore`: `strict=False` restores what fits, `cast` converts floating
        tensors to the live ones' dtypes, `ignore` is globs over names that need no partner, and `rename` maps the saved
        names to the state's.

        Raises MismatchError if the step does not fit the state, FileNotFoundError if `step` does not exist, and
        CorruptError if it is damaged or the run has only damaged steps. Raises OSError if there is no local step and
        the mirror cannot be read. None of these moves a step.
        """
        started = time.monotonic()
        options = Options(strict=strict, rename=rename, cast=cast, ignore=ignore, takes_at=False)
        restored: list[Index] = []

        def restore(index: Index) -> None:
            warn_of_ranks(index, self._ranks)
            self.state = restore_from(self.state, index, options, self._ranks)
            restored.append(index)

        self._saver.wait()
        self._become_writer()
        parts = (self._writer, self._ranks, self._saver.buffers, restore)
        if self._mirror is None:
            resumption = Resumption(*parts)
        else:
            self._mirror.make_still()
            resumption = MirroredResumption(*parts, self._mirror.thread.rounds)
        with self._ranks.together("resume" if step is None else f"resume from step {step}"):
            found = resumption.carry_out(step)
        self._schedule.start_from(found or 0)
        self._notes, self._last_saved = {}, None
        self._rests_at, self._is_in_a_step = found or 0, False
        if self._mirror is not None:
            self._mirror.thread.start()
        if found is None:
            log.logger.info("resume of %s: it has no step yet", self._steps.root.name)
            return 0
        self._compare_config(found, restored[-1].details.config)
        duration_s = time.monotonic() - started
        log.done("resume", f"from {restored[-1].name}", restored[-1].details.stored_bytes or 0, duration_s, duration_s)
        return found

    def _compare_config(self, step: int, then: Node) -> None:
        if self._config is None or then is None or self._ranks.rank:  # a step has rank 0's
            return
        if changes := configs.differences(then, configs.recorded(self._config)):
            warn(f"the config differs from the one that {name_of(step)} was saved with, and is not restored:{changes}")

    def save(self, step: int, metrics: Mapping[str, Any] | None = None) -> Pending:
        """Save the state in the background. Old steps are pruned only after the new one is committed.

        `step` is its number. `metrics` are numbers or strings by name, and are added to those of `note`. The `Pending`
        ends with the local commit, and not with the mirror's.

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
        metrics = metric_values.plain({**self._notes, **(metrics or {})})
        config = NO_TREE if self._config is None else codec.encode(configs.recorded(self._config), {}, NO_TRAITS)
        about = FolderManifest(step=step, metrics=codec.encode(metrics, {}, NO_TRAITS), config=config)
        self._saver.settle()
        self._become_writer()
        thread = None if self._mirror is None else self._mirror.thread
        about.time = time.time()
        if self._ranks.is_first:
            self._writer.describe(step, about)
        draft = StepDraft(self._writer, step, SaveOptions(compress=self._compress, shard_bytes=_SHARD_BYTES), call)
        draft.about, draft.links = about, self._link and self._steps.root.can_link
        draft.leaders = self._leaders if any(self._leaders) else ()
        pending = Save(draft, self._ranks, self._saver, started).later(self.state, overlap=self._overlap)
        self._notes, self._last_saved = {}, _LastSave(step, metrics)
        if step != self._rests_at:
            self._rests_at = None
        self._schedule.restart_clock()
        if thread is not None:
            thread.warn_if_behind()
        self._saver.raise_unseen(but=[pending])
        return pending

    def wait(self) -> None:
        """Return when every save is on stable storage and the mirror is up to date, or raise the failure."""
        self._saver.wait()
        self._wait_for_mirror(is_final=False)

    def _wait_for_mirror(self, *, is_final: bool) -> None:
        if self._mirror is None or not self._mirror.is_open:
            return
        self._mirror.thread.wait(is_final=is_final)
        self._saver.submit(self._writer.prune_again, self._steps.root).result()  # what was held back for the copy

    def close(self) -> None:
        """Wait for the last save and its copy, then give up the lock, the signals and the snapshot's memory.

        A failure of either that nobody has seen is raised, after all of those have been given up.
        """
        self._close(waits_for_mirror=True)

    def _close(self, *, waits_for_mirror: bool) -> None:
        try:
            try:
                self._finish(waits_for_mirror)
            finally:
                self._let_go()
        finally:
            self._let_go()  # again, in case Ctrl-C came in the first

    def _finish(self, waits_for_mirror: bool) -> None:
        self._schedule.pause()
        try:
            self._saver.close()
        except Exception:
            if waits_for_mirror:  # the steps before the failed one still belong there
                self._wait_for_mirror(is_final=True)
            raise
        if waits_for_mirror:
            self._wait_for_mirror(is_final=True)

    def _let_go(self) -> None:
        self._saver.settle()
        self._is_writing, self._rests_at, self._is_in_a_step = False, None, False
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
        has_missed_a_save = kind is None and self._is_in_a_step and self._schedule.is_signalled
        # A job that fails before it has saved or copied anything should not have its error held up by the mirror.
        owes_a_copy = kind is None or has_copied or self._last_saved is not None
        self._close(waits_for_mirror=owes_a_copy and not is_interrupted)
        if has_missed_a_save:
            warn(
                f"{self!r} was preempted, but its loop was left in the middle of a step, by `break` or by `zip`, so "
                "that step was not saved. Let the step end: the loop then saves and stops by itself."
            )

    def __repr__(self) -> str:
        return f"Run({self._steps.root.name!r})"
