"""Changes a feed's folder: clears the way for a version, and prunes. One rank does this, and holds the lock."""

from __future__ import annotations

import time

import msgspec
from msgspec.structs import replace

from warmstart.errors import CorruptError, FormatError, warn
from warmstart.formats.feed import names
from warmstart.formats.feed.versions import Versions, digest_of
from warmstart.formats.native.folder_index import BaseVersion, FolderManifest
from warmstart.keep import Policy
from warmstart.series.editing import WritableSeries
from warmstart.series.history import Summary
from warmstart.series.kinds import COMMITTED, FEED, RUN
from warmstart.series.locking import RunLock
from warmstart.series.pruning import Pruner
from warmstart.series.series import Entry, Series
from warmstart.stores.paths import StorePath


class Outlook(msgspec.Struct, array_like=True):
    """What every rank must know to write a version."""

    base: BaseVersion | None  # what a delta would be added to
    base_ranks: list[int]  # the rank that wrote each of its shards
    is_full_due: bool
    time: float


class FeedUpkeep:
    def __init__(self, root: StorePath, keep: Policy | None, full_every: int | None) -> None:
        self._root, self._full_every = root, full_every
        self.series = WritableSeries(root, FEED)
        self.lock = RunLock(root, "Stop that job or use another folder.", writer="Publisher")
        self._pruner = Pruner(self.series, keep, names.name_of)
        self._ledger = self._pruner.ledger
        self._known = self._ledger.summaries  # the committed versions, oldest first
        self._newest: FolderManifest | None = None  # if it can be rebuilt
        self._is_sure = False  # that those two are right

    def claim(self) -> None:
        self._root.make_folder()
        if self.lock.take():
            self.series.check_lock = self.lock.held.check
            self._is_sure = False
            if Series(self._root, RUN).named():
                self.lock.release()
                raise ValueError(f"{self._root.name} holds a run's steps. Give the feed a folder of its own.")

    def begin(self, version: int) -> Outlook:
        self.lock.held.check()
        if not self._is_sure or self.series.numbers() != list(self._known):
            self._survey()
        self._is_sure = False
        if self._known and version <= max(self._known):
            self._go_back_to(version)
        newest, now = self._newest, time.time()
        if newest is None or newest.step is None:
            return Outlook(base=None, base_ranks=[], is_full_due=True, time=now)
        since_full = next(at for at, each in enumerate(reversed(self._known.values()), 1) if not each.is_delta)
        is_due = self._full_every is not None and since_full >= self._full_every
        ranks = [shard.rank for shard in newest.shards.values()]
        return Outlook(BaseVersion(newest.step, digest_of(newest)), ranks, is_due, now)

    def _survey(self) -> None:
        for version in list(self._known):
            self._ledger.drop(version)
        for entry, status in self.series.statuses().items():
            if status == COMMITTED and (summary := self.series.summary_of(entry)):
                self._ledger.add(replace(summary, is_own=True))
            with self.series.passing_over(entry.name, "cleared"):
                self.series.clear_unfinished(entry.name)
        self._find_newest()

    def _find_newest(self) -> None:
        self._newest = None
        if self._known:
            try:
                self._newest = Versions(self._root).route_from_full(max(self._known)).end.manifest
            except (CorruptError, FormatError, FileNotFoundError) as error:
                warn(f"the next version is published in full, because {error}")

    def _go_back_to(self, version: int) -> None:
        """The oldest version stays until the new one is there, so that the feed is never empty."""
        warn(
            f"{self._root.name} already has version {max(self._known)}. The feed goes back to {version}, and the "
            "versions from there on are replaced."
        )
        for later in [each for each in self._known if each >= version][::-1]:
            if len(self._known) > 1:
                self._remove(later)
        if min(self._known) >= version:
            self._newest = None
            self.series.remove_delta(names.name_of(version))
        else:
            self._find_newest()

    def end(self, version: int, delta: FolderManifest | None, *, has_full: bool) -> BaseVersion:
        """Note a version that is committed, prune, and say what the next delta is to be added to."""
        if has_full:
            self.series.end(names.name_of(version))
        self._newest = delta or Versions(self._root).route_from_full(version).end.manifest
        for later in [each for each in self._known if each > version]:
            self._remove(later)
        full = self.series.summary_of(Entry(version, names.name_of(version))) if has_full else None
        count = None if full is None else full.not_finite
        self._ledger.add(Summary(version, is_own=True, time=time.time(), is_delta=not has_full, not_finite=count))
        self._pruner.remove(self._pruner.unwanted())
        self._is_sure = True
        return BaseVersion(version, digest_of(self._newest))

    def _remove(self, version: int) -> None:
        self.series.remove(names.name_of(version))
        self._ledger.drop(version)
