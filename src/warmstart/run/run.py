"""Run."""

from __future__ import annotations

import contextlib
import errno
import functools
import operator
import os
import platform
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from warmstart.api.restoring import Options, opened_together, restore_from, warn_of_ranks
from warmstart.api.saves import Save, folder_job
from warmstart.distributed.groups import Timeout, coordinator_for
from warmstart.engine import holding
from warmstart.engine.pending import Pending
from warmstart.engine.reader import contents_of
from warmstart.engine.saver import Saver
from warmstart.engine.saving import Request
from warmstart.engine.shards import Linking
from warmstart.errors import CorruptError, listing, warn
from warmstart.formats.native import codec
from warmstart.formats.native.folder_index import FolderManifest
from warmstart.formats.native.run_folder import COMMITTED, NO_INDEX, name_of
from warmstart.keep import Policy
from warmstart.model.index import Index
from warmstart.model.limits import MIB
from warmstart.model.patterns import Globs
from warmstart.model.tensor import NO_TRAITS
from warmstart.model.tree import PLAIN
from warmstart.run import config as configs
from warmstart.run.signals import listen
from warmstart.run.steps import Steps
from warmstart.run.writer import StepJob, Writer
from warmstart.stores import locate, underway
from warmstart.stores.table import StorageOptions
from warmstart.transforms.renaming import Rename

_SHARD_BYTES = 1024 * MIB


class Run:
    """A training run's checkpoints. Killed at any instant, it resumes from its last acknowledged step.

    Making one changes nothing, so readers can use `steps` and `path` while another process writes.
    `with`, `resume` and `save` take the writer's lock. With `group`, every rank makes the same calls, and
    waits up to `timeout` for the others. Each Run has its own queue of saves, and its own failures.

    `config` is recorded in each step and never restored: `resume` warns of what differs from it.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        state: Any = None,
        *,
        keep: Policy | None = None,
        compress: bool = False,
        overlap: bool = False,
        link: bool = True,
        signals: Iterable[int] = (),
        group: Any = None,
        timeout: Timeout = None,
        config: Any = None,
        storage_options: StorageOptions | None = None,
    ) -> None:
        if keep is not None and not isinstance(keep, Policy):
            raise TypeError(f"keep is a policy such as warmstart.keep.last(3), not {keep!r}")
        self.state = state
        self.preempted = False
        self._config = config
        self._steps = Steps(locate.folder_of(locate.anchored(locate.with_options(directory, storage_options))))
        self._compress, self._overlap, self._link = compress, overlap, link
        self._coordinator = coordinator_for(group, timeout, own_lane=True)
        self._saver, self._writer = Saver(), Writer(self._steps, keep)
        self._is_writing = False
        self._stop_listening = [listen(number, self._note_signal) for number in signals]

    def _note_signal(self) -> None:
        self.preempted = True

    def steps(self) -> list[int]:
        """List the committed steps, oldest first, once this process's own save to the run has ended."""
        underway.settle(self._steps.root)
        return self._steps.having(COMMITTED)

    def folders(self) -> dict[str, str]:
        """Map each step folder's name to "committed", "unfinished", "no index" or "set aside"."""
        underway.settle(self._steps.root)
        return self._steps.survey()

    def path(self, step: int) -> str:
        """Return a step's folder, which `load`, `restore` and `open` accept."""
        return self._steps.folder(step).path

    def wait(self) -> None:
        """Return when every save of this Run is on stable storage, or raise its failure."""
        self._saver.wait()

    def _become_writer(self) -> None:
        if not self._is_writing:
            underway.settle(self._steps.root)  # a Run that was dropped holds the lock until its last save ends
            with self._coordinator.meeting("start of a run"):
                self._coordinator.lead(self._writer.take_lock)
            self._is_writing, self._writer.knows_folder = True, False

    def resume(
        self,
        step: int | None = None,
        *,
        strict: bool = True,
        cast: bool = False,
        ignore: Globs = (),
        rename: Rename | None = None,
    ) -> int:
        """Restore the newest step that verifies, or the given one, and return its number: 0 for a new run.

        Damaged steps are passed over with a warning and set aside. Anything else raises, and moves nothing.
        `strict`, `cast`, `ignore` and `rename` are those of `restore`.
        """
        self.wait()
        self._become_writer()
        with self._coordinator.meeting("resume" if step is None else f"resume from step {step}"):
            return self._resume(step, Options(None, strict, rename, cast, ignore, takes_at=False))

    def _resume(self, step: int | None, options: Options) -> int:
        coordinator = self._coordinator
        present: list[int] = coordinator.lead(lambda: self._steps.having(COMMITTED, NO_INDEX))
        if step is not None and step not in present:
            known = listing(present) or "none"
            raise FileNotFoundError(errno.ENOENT, f"No such step (the run has: {known})", self.path(step))
        damaged: dict[int, CorruptError] = {}
        for candidate in reversed(present) if step is None else [step]:
            with contextlib.ExitStack() as held:
                try:
                    index = self._open_checked(candidate, held)
                except CorruptError as error:
                    if step is not None:
                        raise
                    damaged[candidate] = error
                    continue
                warn_of_ranks(index, coordinator)
                self.state = restore_from(self.state, index, options, coordinator)
            self._writer.position, self._writer.knows_folder = candidate, False
            self._compare_config(candidate)
            for number, reason in damaged.items():
                name = coordinator.lead(functools.partial(self._set_aside, number))
                warn(f"passed over {name_of(number)}, which is damaged and is now {name}: {reason}")
            if later := [name_of(number) for number in present if number > candidate and number not in damaged]:
                warn(f"resumed from {name_of(candidate)}. The next save sets the later {listing(later)} aside.")
            return candidate
        if damaged:
            reasons = "".join(f"\n  {name_of(number)}: {reason}" for number, reason in damaged.items())
            raise CorruptError(
                f"{self._steps.root.name} has no sound step, and nothing was changed:{reasons}\n"
                "Bring a step back from a copy, or move these away to start afresh."
            )
        return 0

    def _compare_config(self, step: int) -> None:
        if self._config is None or self._coordinator.rank:  # a step has rank 0's
            return
        then = self._steps.config(step)
        if then is not None and (changes := configs.differences(then, configs.recorded(self._config))):
            warn(f"the config differs from the one that {name_of(step)} was saved with, and is not restored:{changes}")

    def _open_checked(self, step: int, held: contextlib.ExitStack) -> Index:
        """Open a step, and raise CorruptError unless all of it is sound. Each rank checks its share, and holds that."""
        coordinator = self._coordinator
        coordinator.agree(functools.partial(self._check_has_index, step))
        index = held.enter_context(opened_together(self._steps.index(step), coordinator))
        share = coordinator.agree(lambda: contents_of(index, coordinator.rank, coordinator.size))
        machine_bytes = coordinator.exchange(lambda: (platform.node(), holding.holding_bytes(share)), _sums_by_machine)
        coordinator.agree(lambda: held.enter_context(holding.checked(index, share, self._saver.buffers, machine_bytes)))
        return index

    def _check_has_index(self, step: int) -> None:
        if self._steps.status(step) == NO_INDEX:
            folder = self._steps.folder(step)
            if folder.is_link() or self._steps.index(step).is_link():
                raise CorruptError(f"{folder.name} links to a checkpoint that is gone.")
            raise CorruptError(f"{folder.name} has shards but no index.")

    def _set_aside(self, step: int) -> str:
        return self._steps.set_aside(step, "damaged", self._writer.lock)

    def save(self, step: int, metrics: Mapping[str, Any] | None = None) -> Pending:
        """Save the state as this step, in the background. Old steps are pruned only after it is committed.

        If an earlier save has failed unseen, that failure is raised once this save is under way.
        """
        call = next(self._writer.calls)
        step = operator.index(step)
        if step < 0:
            raise ValueError(f"a step is a number from 0 up, not {step}")
        if self.state is None:
            raise TypeError(f"{self!r} has no state to save. Pass one to Run, or assign run.state.")
        about = FolderManifest(step=step, metrics=codec.encode(_plain_metrics(metrics or {}), {}, NO_TRAITS))
        if self._config is not None:
            about.config = codec.encode(configs.recorded(self._config), {}, NO_TRAITS)
        self._saver.settle()
        self._become_writer()
        about.time = time.time()
        request = Request(self._steps.folder(step), {}, self._compress, _SHARD_BYTES, about=about)
        if self._link and self._steps.root.can_link:
            request.linking = Linking(None, self._coordinator.rank)
        ancestry = None if self._coordinator.rank else self._writer.ancestry(step, call)
        job = StepJob(folder_job(request, self._coordinator), self._writer, step, ancestry)
        pending = Save(job, self._coordinator, self._saver).later(self.state, overlap=self._overlap)
        self._saver.raise_unseen(but=[pending])
        return pending

    def close(self) -> None:
        """Wait for the last save, then give up the lock, the signals and the snapshot's memory."""
        try:
            try:
                self._saver.close()
            finally:
                self._let_go()
        finally:
            self._let_go()  # again, in case Ctrl-C came in the first

    def _let_go(self) -> None:
        self._saver.settle()
        self._is_writing = False
        self._writer.release()
        while self._stop_listening:
            self._stop_listening[-1]()
            self._stop_listening.pop()

    def __enter__(self) -> Run:
        try:
            self._become_writer()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Run({self._steps.root.name!r})"


def _sums_by_machine(reports: list[tuple[str, int]]) -> list[int]:
    sums: Counter[str] = Counter()
    for machine, nbytes in reports:
        sums[machine] += nbytes
    return [sums[machine] for machine, _ in reports]


def _plain_metrics(metrics: Mapping[str, Any]) -> dict[str, Any]:
    plain = {}
    for name, value in metrics.items():
        try:
            plain[name] = value.item() if hasattr(value, "item") else value
        except (ValueError, RuntimeError):
            plain[name] = value
        if not isinstance(name, str) or type(plain[name]) not in PLAIN - {bytes, complex}:
            raise TypeError(
                f"metric {name!r} must be one number or a string, under a string name. Put it in the state."
            )
    return plain
