"""The writing side of a run: its lock, and its place in the history."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection
from typing import NamedTuple

from warmstart.errors import listing, warn
from warmstart.formats.native.folder_index import FolderManifest
from warmstart.formats.native.run_folder import name_of
from warmstart.keep import Policy
from warmstart.ranks.nodes import clear_probes
from warmstart.series.history import Ledger, Lineage, Summary
from warmstart.series.kinds import UNFINISHED
from warmstart.series.locking import RunLock
from warmstart.series.pruning import Pruner, Spared
from warmstart.series.runs import RunFolder
from warmstart.stores.locks import Lock


class Ancestry(NamedTuple):
    previous: int | None  # the step to link from
    displaced: list[int]  # the steps that do not lead up to the new one


class RunWriter:
    """Every rank has one, and only a leader's touches the folder: rank 0's, or one on each node.

    The lock lasts as long as this, or a save of its.
    """

    def __init__(self, steps: RunFolder, keep: Policy | None) -> None:
        self.steps = steps
        self.pruner = None if keep is None else Pruner(steps, keep)
        self.is_leader = True
        self.position: int | None = None  # the step that the state last came from or went to
        self.knows_folder = False  # nothing in it lies beyond the position
        self.calls = itertools.count(1)
        self.last_committed_call = 0
        self.lineage: Lineage | None = None  # on rank 0
        self.strangers: set[int] = set()  # earlier steps here that the run has gone on without, on another machine
        self.held_back: Spared | None = None  # names the steps that a mirror still needs
        self.after_commit: Callable[[Summary], None] | None = None
        self._lock = RunLock(steps.root)

    def take_lock(self) -> None:
        if self.is_leader and self._lock.take():
            for entry in self.steps.having(UNFINISHED):
                self.steps.clear_unfinished(entry.name)
            clear_probes(self.steps.root)

    @property
    def lock(self) -> Lock:
        self.take_lock()  # again, if this is a forked child or exit has already let go of it
        return self._lock.held

    def release(self) -> None:
        self._lock.release()

    def prune(self, newest: int, added: Collection[int]) -> None:
        def spared(ledger: Ledger) -> set[int]:
            return {newest, *(self.held_back(ledger) if self.held_back else ())}

        if self.pruner is not None:
            try:
                self.pruner.prune(added, self.lock, spared)
            except OSError as error:
                warn(f"{name_of(newest)} is saved, but older steps could not be pruned: {error}")

    def prune_again(self) -> None:
        if self.is_leader and self.knows_folder and self.position is not None:
            self.prune(self.position, [])

    def describe(self, step: int, about: FolderManifest) -> None:
        """Call this on rank 0. A job that has not resumed goes on from what its folder has."""
        if self.lineage is None:
            self.lineage = Lineage(self.steps.newest())
            self.lineage.learn(list(filter(None, [self.lineage.head])))
        last_kept = step - 1 if self.position is None or step < self.position else self.position
        self.lineage.describe(about, last_kept)

    def ancestry(self, step: int, call: int) -> Ancestry:
        if self.knows_folder and self.position is not None and step >= self.position:
            return Ancestry(self.position, [])
        if self.pruner is not None:
            self.pruner.forget()
        present = self.steps.saved()
        last_own = step - 1 if self.position is None else self.position
        displaced = [number for number in present if number > last_own or (step < last_own and number >= step)]
        displaced = sorted({*displaced, *self.strangers.intersection(present)})
        if not self.is_latest(call):
            displaced = []
        self.warn_of(displaced, step)
        return Ancestry(max(set(present) - set(displaced), default=None), displaced)

    def is_latest(self, call: int) -> bool:
        """False if a signal handler has saved since this call began. The run then goes on from that step."""
        return call > self.last_committed_call

    def note_commit(self, saved: Summary, call: int) -> None:
        if self.is_leader and self.is_latest(call):
            self.position, self.knows_folder, self.last_committed_call = saved.step, True, call
            self.strangers.clear()
            if self.lineage is not None:
                self.lineage.advance(saved)
        if self.after_commit is not None:
            self.after_commit(saved)

    def warn_of(self, displaced: list[int], step: int) -> None:
        if displaced:
            warn(
                f"{listing(map(name_of, displaced))} in {self.steps.root.name} came from another history than "
                f"the new step {step}, and will be set aside as *.superseded."
            )
