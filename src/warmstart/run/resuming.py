"""Finds the newest sound step of a run, and restores it."""

from __future__ import annotations

import contextlib
import enum
import errno
import platform
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from warmstart.api.restoring import opened_together
from warmstart.core.index import Index
from warmstart.engine import holding
from warmstart.engine.reader import contents_of
from warmstart.engine.snapshot import Buffers
from warmstart.errors import CorruptError, listing, warn
from warmstart.formats.native.run_folder import name_of
from warmstart.ranks.coordinator import Coordinator
from warmstart.run.writer import RunWriter
from warmstart.series.history import Lineage
from warmstart.series.kinds import COMMITTED
from warmstart.series.runs import RunFolder


class Flaw(enum.Enum):
    ABSENT = enum.auto()  # it is no step after all
    DAMAGED = enum.auto()
    INCOMPLETE = enum.auto()  # part of it was lost with a node, before it was copied
    OUT_OF_REACH = enum.auto()  # some rank cannot get at a shard that it needs


class Refusal(NamedTuple):
    flaw: Flaw
    error: Exception | None = None


class _MemoryNeed(NamedTuple):
    """The memory in which one rank would hold its share of a checkpoint."""

    machine: str
    nbytes: int


class Resumption:
    """One call of `resume`, on a run with one home. Every rank calls `carry_out` within `together`."""

    def __init__(
        self, writer: RunWriter, ranks: Coordinator, buffers: Buffers, restore: Callable[[Index], None]
    ) -> None:
        self._writer, self._steps, self._ranks = writer, writer.steps, ranks
        self._buffers, self._restore = buffers, restore
        self._lineage = Lineage()  # on rank 0

    def carry_out(self, step: int | None) -> int | None:
        """Give the step that was restored, or None for a new run."""
        present = self._numbers(exact=step is not None)
        if step is not None and step not in present:
            known = listing(present) or "none"
            raise FileNotFoundError(errno.ENOENT, f"No such step (the run has: {known})", self._steps.folder(step).path)
        refused: dict[int, Refusal] = {}
        for candidate in reversed(present) if step is None else [step]:
            refusal = self._try(candidate, is_named=step is not None)
            if refusal is None:
                self._writer.position, self._writer.knows_folder = candidate, False
                self._note_restored(candidate)
                self._tell_of(refused)
                later = [name_of(number) for number in present if number > candidate and number not in refused]
                if later:
                    warn(f"resumed from {name_of(candidate)}. The next save sets the later {listing(later)} aside.")
                return candidate
            if step is not None:
                raise refusal.error or FileNotFoundError(errno.ENOENT, "No such step", self._steps.folder(step).path)
            refused[candidate] = refusal
        self._check_may_start_afresh(refused)
        if any(refusal.flaw is Flaw.INCOMPLETE for refusal in refused.values()):
            self._writer.position, self._writer.knows_folder = -1, False  # so that no step leads up to the next
            self._writer.lineage = self._lineage
        self._tell_of(refused)
        return None

    def _note_restored(self, step: int) -> None:
        if not self._ranks.rank:
            self._lineage.head = self._steps.summary(step)
            self._lineage.learn(list(filter(None, [self._steps.newest()])))
            self._writer.lineage = self._lineage

    def _numbers(self, *, exact: bool) -> list[int]:
        """List the steps, oldest first. Unless exact, some may turn out to be absent."""
        return self._ranks.broadcast(self._steps.saved, list[int])

    def _try(self, step: int, *, is_named: bool) -> Refusal | None:
        return self._try_folder(self._steps, step)

    def _try_folder(self, steps: RunFolder, step: int) -> Refusal | None:
        with contextlib.ExitStack() as held:
            try:
                with self._ranks.stage():
                    _check_has_index(steps, step)
                index = held.enter_context(opened_together(steps.index(step), self._ranks))
                self._check(index, held)
            except CorruptError as error:
                return Refusal(Flaw.DAMAGED, error)
            self._restore(index)
        return None

    def _check(self, index: Index, held: contextlib.ExitStack) -> None:
        check_together(index, self._ranks, self._buffers, held)

    def _tell_of(self, refused: dict[int, Refusal]) -> None:
        for step, (flaw, error) in refused.items():
            if flaw is Flaw.DAMAGED:
                warn(f"passed over {name_of(step)}, which is damaged and is now {self._set_aside(step)}: {error}")
            elif flaw is not Flaw.ABSENT:
                warn(f"passed over {name_of(step)}, which the next save sets aside: {error}")

    def _set_aside(self, step: int) -> str:
        return self._ranks.broadcast(lambda: self._steps.set_aside(name_of(step), "damaged", self._writer.lock), str)

    def _check_may_start_afresh(self, refused: dict[int, Refusal]) -> None:
        if any(refusal.flaw in (Flaw.DAMAGED, Flaw.OUT_OF_REACH) for refusal in refused.values()):
            raise self._no_sound_step(refused, "nothing was changed")

    def _no_sound_step(self, refused: dict[int, Refusal], consequence: str) -> CorruptError:
        reasons = "".join(f"\n  {name_of(step)}: {error}" for step, (_, error) in refused.items() if error)
        return CorruptError(
            f"{self._steps.root.name} has no sound step, and {consequence}:{reasons}\n"
            "Bring a step back from a copy, or move these away to start afresh."
        )


def check_together(index: Index, ranks: Coordinator, buffers: Buffers, held: contextlib.ExitStack) -> None:
    """Raise CorruptError unless all of a checkpoint is sound. Each rank checks its share, and holds that."""
    with ranks.stage():
        share = contents_of(index, ranks.rank, ranks.size)
        needs = ranks.gather(_MemoryNeed(platform.node(), holding.holding_bytes(share)), _MemoryNeed)
        machine_bytes = ranks.scatter(_sums_by_machine(needs), int)
        held.enter_context(holding.checked(index, share, buffers, machine_bytes))


def _check_has_index(steps: RunFolder, step: int) -> None:
    if steps.status(step) != COMMITTED:
        folder = steps.folder(step)
        if folder.is_link() or steps.index(step).is_link():
            raise CorruptError(f"{folder.name} links to a checkpoint that is gone.")
        raise CorruptError(f"{folder.name} has shards but no index.")


def _sums_by_machine(needs: list[_MemoryNeed]) -> list[int]:
    """Tell each rank what all the ranks on its machine need together."""
    sums: Counter[str] = Counter()
    for need in needs:
        sums[need.machine] += need.nbytes
    return [sums[need.machine] for need in needs]
