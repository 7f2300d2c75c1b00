"""Run."""

from __future__ import annotations

import operator
import os
import signal
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from warmstart.api.restoring import Options, restore_with
from warmstart.api.saving import storing, team_of
from warmstart.api.snapshotting import start_save
from warmstart.engine import background, snapshot
from warmstart.engine.background import Pending
from warmstart.engine.progress import ProgressCounter
from warmstart.engine.reader import Reader
from warmstart.engine.saving import Content, Request
from warmstart.engine.shards import Linking
from warmstart.errors import CorruptError, listing, warn
from warmstart.formats.native import codec
from warmstart.formats.native.folder_index import INDEX_NAME, FolderManifest
from warmstart.formats.opening import Opened
from warmstart.keep import Policy
from warmstart.model.limits import MIB
from warmstart.model.patterns import Globs
from warmstart.model.tensor import NO_TRAITS
from warmstart.model.tree import PLAIN
from warmstart.run import config as configs
from warmstart.run.lock import WriterLock
from warmstart.run.steps import COMMITTED, NO_INDEX, Steps, name_of
from warmstart.stores import locate
from warmstart.transforms.renaming import Rename

T = TypeVar("T")
_SHARD_BYTES = 1024 * MIB


class Run:
    """A training run's checkpoints. Killed at any instant, it resumes from its last acknowledged step.

    Making one changes nothing, so readers can use `steps` and `path` while another process writes.
    `with`, `resume` and `save` take the writer's lock. With `group`, every rank makes the same calls.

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
        config: Any = None,
    ) -> None:
        if keep is not None and not isinstance(keep, Policy):
            raise TypeError(f"keep is a policy such as warmstart.keep.last(3), not {keep!r}")
        self.state = state
        self.preempted = False
        self._config = config
        self._steps = Steps(locate.folder_of(locate.anchored(directory)))
        self._keep, self._compress, self._overlap, self._link = keep, compress, overlap, link
        self._group, self._team = group, team_of(group)
        self._lock: WriterLock | None = None
        self._writing = False
        self._position: int | None = None  # the step that the state last came from or went to
        self._surveyed = False
        self._handlers = {number: signal.signal(number, self._note_signal) for number in signals}

    def _note_signal(self, number: int, frame: object) -> None:
        self.preempted = True

    def steps(self) -> list[int]:
        """List the committed steps, oldest first."""
        return self._steps.having(COMMITTED)

    def folders(self) -> dict[str, str]:
        """Map each step folder's name to "committed", "unfinished", "no index" or "set aside"."""
        return self._steps.survey()

    def path(self, step: int) -> str:
        """Return a step's folder, which `load`, `restore` and `open` accept."""
        return self._steps.folder(step).path

    def wait(self) -> None:
        """Return when every save so far is on stable storage, or raise its failure."""
        background.wait()

    def _lead(self, action: Callable[[], T]) -> T:
        """Act on the folder, once for all ranks."""
        return action() if self._team is None else self._team.lead(action)

    def _become_writer(self) -> None:
        def take() -> None:
            self._lock = WriterLock(self._steps.root)
            self._steps.clear_unfinished()

        if not self._writing:
            background.settle()
            self._lead(take)
            self._writing, self._surveyed = True, False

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
        present = self._lead(lambda: self._steps.having(COMMITTED, NO_INDEX))
        if step is not None and step not in present:
            raise FileNotFoundError(2, f"No such step (the run has: {listing(present) or 'none'})", self.path(step))
        damaged: dict[int, CorruptError] = {}
        for candidate in reversed(present) if step is None else [step]:
            try:
                self._verify(candidate)
            except CorruptError as error:
                if step is not None:
                    raise
                damaged[candidate] = error
                continue
            options = Options(None, strict, rename, cast, ignore, takes_at=False)
            self.state = restore_with(self.state, self._steps.folder(candidate), options, self._group)
            self._position, self._surveyed = candidate, False
            self._compare_config(candidate)
            for number, reason in damaged.items():
                name = self._lead(lambda number=number: self._steps.set_aside(number, "damaged"))  # type: ignore[misc]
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
        if self._config is None or (self._team is not None and self._team.rank):  # a step has rank 0's
            return
        then = self._steps.config(step)
        if then is not None and (changes := configs.differences(then, configs.recorded(self._config))):
            warn(f"the config differs from the one that {name_of(step)} was saved with, and is not restored:{changes}")

    def _verify(self, step: int) -> None:
        def verify() -> None:
            if self._steps.status(step) == NO_INDEX:
                raise CorruptError(f"{self._steps.folder(step).name} has shards but no index.")
            with Opened(self._steps.folder(step).child(INDEX_NAME)) as index:
                share = (self._team.rank, self._team.size) if self._team else (0, 1)
                Reader(index).verify(ProgressCounter(), *share)

        if self._team is None:
            verify()
        else:
            self._team.agree(verify)

    def save(self, step: int, metrics: Mapping[str, Any] | None = None) -> Pending:
        """Save the state as this step, in the background. Old steps are pruned only after it is committed."""
        step = operator.index(step)
        if step < 0:
            raise ValueError(f"a step is a number from 0 up, not {step}")
        if self.state is None:
            raise TypeError(f"{self!r} has no state to save. Pass one to Run, or assign run.state.")
        encoded = codec.encode(_plain_metrics(metrics or {}), {}, NO_TRAITS)
        self.wait()
        self._become_writer()
        previous, displaced = self._position, list[int]()
        if not self._surveyed or previous is None or step < previous:
            previous, displaced = self._lead(lambda: self._survey(step))
        if displaced:
            warn(
                f"{listing(map(name_of, displaced))} in {self._steps.root.name} came from another history than "
                f"step {step}, and will be set aside as *.superseded."
            )
        rank = self._team.rank if self._team else 0
        linking = (
            Linking(None if previous is None else self._steps.folder(previous), rank)
            if self._link and self._steps.root.can_link
            else None
        )
        about = FolderManifest(step=step, metrics=encoded, time=time.time())
        if self._config is not None:
            about.config = codec.encode(configs.recorded(self._config), {}, NO_TRAITS)
        folder = self._steps.folder(step)
        store = storing(Request(folder, {}, self._compress, _SHARD_BYTES, None, about, linking), self._team)

        def write(content: Callable[[], Content]) -> None:
            self._surveyed = False
            try:
                self._lead(lambda: self._begin(step, displaced))
                store(content)
            except BaseException:
                if not rank:
                    self._steps.abandon(step)
                raise
            self._position = step
            self._lead(lambda: self._tidy(step, displaced))
            self._surveyed = True

        return start_save(self.state, write, folder.name, overlap=self._overlap, alone=self._team is None)

    def _survey(self, step: int) -> tuple[int | None, list[int]]:
        """Find the step to link from, and the steps that do not lead up to this one."""
        present = self._steps.having(COMMITTED, NO_INDEX)
        last_own = step - 1 if self._position is None else self._position
        displaced = [number for number in present if number > last_own or (step < last_own and number >= step)]
        return max(set(present) - set(displaced), default=None), displaced

    def _begin(self, step: int, displaced: list[int]) -> None:
        if step in displaced:
            self._steps.set_aside(step, "superseded")
        self._steps.begin(step)

    def _tidy(self, step: int, displaced: list[int]) -> None:
        self._steps.end(step)
        for number in displaced:
            if number != step:
                self._steps.set_aside(number, "superseded")
        if self._keep is None:
            return
        try:
            metrics = self._steps.metrics()
            for number in sorted(metrics.keys() - self._keep.kept(metrics) - {step}):
                self._steps.remove(number)
        except OSError as error:
            warn(f"{name_of(step)} is saved, but older steps could not be pruned: {error}")

    def close(self) -> None:
        """Wait for the last save, then give up the lock, the signals and the snapshot's memory."""
        try:
            self.wait()
        finally:
            background.settle()
            snapshot.release()
            if self._lock is not None:
                self._lock.release()
            self._lock, self._writing = None, False
            while self._handlers:
                number, handler = self._handlers.popitem()
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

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
