"""A live state that is taken along routes through a feed, and that always knows which version it holds."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from warmstart.api.loading import read_tree
from warmstart.core.index import Index, warn_of_other_ranks
from warmstart.core.tree import tensors_in
from warmstart.engine import fill
from warmstart.engine.progress import ProgressCounter
from warmstart.engine.reader import Reader
from warmstart.errors import CorruptError, MismatchError, listing, printable, warn
from warmstart.feed import naming, patching
from warmstart.feed.open_route import OpenRoute, WatchedVersion
from warmstart.feed.targets import PatchTargets
from warmstart.formats.feed.chain import Stretch
from warmstart.formats.feed.versions import Route, Stored, Versions
from warmstart.formats.native.folder_index import BaseVersion
from warmstart.frameworks.allocate import Allocation
from warmstart.frameworks.torch.guard import wait_for_snapshots
from warmstart.ranks.coordinator import SOLO
from warmstart.restoring.restore import Options, Restoring

_WORTH_A_WARNING = 0.1  # of the bytes


@dataclass(slots=True)
class Held:
    """The version that the state was last given."""

    identity: BaseVersion
    time: float | None
    sums: dict[str, Sequence[int]]  # the publisher's checksums
    own_digests: dict[str, str]  # of what those do not cover
    rebuilt: frozenset[Stretch]  # what an update by deltas reads from the full version under them

    def is_of(self, stored: Stored | None) -> bool:
        return stored is not None and stored.identity == self.identity and stored.manifest.time == self.time


class Receiver:
    def __init__(self, state: Any, options: Options) -> None:
        """Without a state, it keeps a flat copy of the tensors."""
        self.state, self._options, self._has_own_copy = state, options, state is None
        self.held: Held | None = None
        self.is_mixed = False
        self.sent: set[str] = set()  # the tensors that `changes` has yielded since they last changed
        self._has_warned = False

    def give_up_its_version(self, unchanged: frozenset[str] = frozenset()) -> None:
        self.is_mixed, self.held = True, None
        self.sent &= unchanged

    def take(self, route: Route, versions: Versions) -> None:
        with contextlib.closing(OpenRoute(route, versions)) as opened:
            self.take_open(opened)

    def take_open(self, opened: OpenRoute) -> None:
        """Raise Drift, with nothing changed, if the route starts from a version that the state no longer holds."""
        self._name_tensors(opened.index)
        wait_for_snapshots()
        if opened.route.start is None:
            self._add_deltas(opened)
        elif self.held is not None and self.held.is_of(opened.route.end):
            self._check(PatchTargets(self._planned(opened.index).plan))
        else:
            opened.chain.check_deltas()  # before the long read that a damaged one would waste
            self._start_anew(opened)

    def _name_tensors(self, index: Index) -> None:
        if self._has_own_copy:
            index.tree = naming.for_a_server(index, self._options)

    def _planned(self, index: Index) -> Restoring:
        restoring = Restoring(self.state, index, Options() if self._has_own_copy else self._options, SOLO)
        restoring.check()
        return restoring

    def _check(self, targets: PatchTargets) -> None:
        assert self.held is not None
        before, now = self.held.own_digests, targets.own_digests()
        if drifted := [name.rpartition(" ")[0] for name, digest in now.items() if before.get(name) != digest]:
            raise patching.Drift(drifted)
        patching.check(targets, self.held.sums)

    def _add_deltas(self, opened: OpenRoute) -> None:
        index = opened.index
        opened.chain.rebuilt.clear()  # of what a fetch has read
        restoring = self._planned(index)
        targets = PatchTargets(restoring.plan)
        patching.fetch_codes(targets)
        self._check(targets)
        _check_ties(targets, index)
        self._check_the_other_reads(targets, index)
        unchanged = [each for each in targets.arrays if not patching.has_changes(each)]
        patch = patching.Patching(targets)
        self.give_up_its_version(frozenset(record.name for each in unchanged for record in each.records))
        try:
            restoring.read(None, patch.fill)
            self.state = restoring.finish()
            if not patch.checks_the_result:
                patching.check(targets := PatchTargets(self._planned(index).plan))
        except patching.Drift as drift:
            raise CorruptError(
                f"{index.name}: with its delta added, {listing(drift.names)} do not match the publisher's checksums."
            ) from None
        self._note(opened.route.end, targets, frozenset(opened.chain.rebuilt))

    def _check_the_other_reads(self, targets: PatchTargets, index: Index) -> None:
        others = targets.other_reads()
        fill.read([(tensor, None) for tensor in others], Reader(index))
        share = sum(each.nbytes for each in others) / max(1, sum(each.nbytes for each in index.tensors.values()))
        if share > _WORTH_A_WARNING and not self._has_warned:
            self._has_warned = True
            warn(
                f"{listing([each.name for each in others])} cannot take a delta in place, so each update reads them "
                "from a full version. They are cast, overlap, or go through a module's own loader. For a module, "
                "subscribe with its state_dict() instead."
            )

    def _start_anew(self, opened: OpenRoute) -> None:
        warn_of_other_ranks(index := opened.index)
        if (restoring := self._planned_unless_own_copy_is_outgrown(index)) is None:
            tree = read_tree(index, Reader(index), index.tree, tensors_in(index.tree), Allocation())
            self.give_up_its_version()
            self.state = tree
        else:
            _check_ties(PatchTargets(restoring.plan), index)
            if self.held is not None and not opened.is_verified:
                Reader(index).verify(ProgressCounter())
            self.give_up_its_version()
            restoring.read(None)
            self.state = restoring.finish()
        # Planning reads some tensors itself, such as two that are tied only in the state.
        watched = WatchedVersion(opened.chain)
        self._name_tensors(watched.index)
        targets = PatchTargets(self._planned(watched.index).plan)
        self._note(opened.route.end, targets, watched.stretches(targets.other_reads()))

    def _planned_unless_own_copy_is_outgrown(self, index: Index) -> Restoring | None:
        try:
            return None if self.state is None else self._planned(index)
        except MismatchError:
            if self._has_own_copy:
                return None
            raise

    def _note(self, end: Stored, targets: PatchTargets, rebuilt: frozenset[Stretch]) -> None:
        self.held = Held(end.identity, end.manifest.time, targets.sums(), targets.own_digests(), rebuilt)
        self.is_mixed = False


def _check_ties(targets: PatchTargets, index: Index) -> None:
    """A restore's plan compares tied tensors, but not those whose values a module's own code makes."""
    for names in targets.tied_but_unequal():
        raise MismatchError(
            f"{index.name} has different values for {printable(' and '.join(names))}, which are one tensor in this "
            "state. Build the model without that tie. Nothing was changed."
        )
