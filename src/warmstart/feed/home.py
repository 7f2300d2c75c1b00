"""Changes a feed's folder: clears the way for a version, and prunes. One rank does this, and holds the lock."""

from __future__ import annotations

import time
from dataclasses import dataclass

import msgspec

from warmstart.errors import CorruptError, FormatError, warn
from warmstart.formats.feed import names
from warmstart.formats.feed.versions import Versions, digest_of
from warmstart.formats.native import run_folder
from warmstart.formats.native.folder_index import INDEX_NAME, BaseVersion, FolderManifest
from warmstart.keep import Policy
from warmstart.run.locking import RunLock
from warmstart.run.steps import Steps
from warmstart.stores.paths import StorePath


class Outlook(msgspec.Struct, array_like=True):
    """What every rank must know to write a version."""

    base: BaseVersion | None  # what a delta would be added to
    base_ranks: list[int]  # the rank that wrote each of its shards
    is_full_due: bool
    time: float


@dataclass(frozen=True, slots=True)
class _Known:
    has_full: bool
    time: float


class _Folders(Steps):
    """A full version is removed with the same care as a run's step."""

    def folder(self, step: int) -> StorePath:
        return self.root.child(names.name_of(step))


class Home:
    def __init__(self, root: StorePath, keep: Policy | None, full_every: int | None) -> None:
        self._root, self._keep, self._full_every = root, keep, full_every
        self._folders = _Folders(root)
        self.lock = RunLock(root, "Stop that job or use another folder.", writer="Publisher")
        self._known: dict[int, _Known] = {}  # the committed versions, oldest first
        self._newest: FolderManifest | None = None  # if it can be rebuilt
        self._is_sure = False  # that those two are right

    def claim(self) -> None:
        self._root.make_folder()
        if self.lock.take():
            self._is_sure = False
            if run_folder.numbers(self._root):
                self.lock.release()
                raise ValueError(f"{self._root.name} holds a run's steps. Give the feed a folder of its own.")

    def begin(self, version: int) -> Outlook:
        self.lock.held.check()
        if not self._is_sure or names.numbers_in(self._root.entries()) != list(self._known):
            self._survey()
        self._is_sure = False
        if self._known and version <= max(self._known):
            self._go_back_to(version)
        newest, now = self._newest, time.time()
        if newest is None or newest.step is None:
            return Outlook(base=None, base_ranks=[], is_full_due=True, time=now)
        since_full = next(at for at, each in enumerate(reversed(self._known.values()), 1) if each.has_full)
        is_due = self._full_every is not None and since_full >= self._full_every
        ranks = [shard.rank for shard in newest.shards.values()]
        return Outlook(BaseVersion(newest.step, digest_of(newest)), ranks, is_due, now)

    def _survey(self) -> None:
        self._known, self._newest = {}, None
        for version in names.numbers_in(self._root.entries()):
            folder = self._folders.folder(version)
            entries = folder.entries()
            if names.is_committed(entries):
                self._known[version] = _Known(INDEX_NAME in entries, max(each.modified_s for each in entries.values()))
            if not folder.is_link() and names.DELTA_INDEX not in entries:
                self._remove_deltas(folder)
            if run_folder.MARKER in entries or not names.is_committed(entries):
                self._folders.clear_unfinished([version])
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
            self._remove_deltas(self._folders.folder(version))
        else:
            self._find_newest()

    def begin_full(self, version: int) -> None:
        self._folders.begin(version)

    def end(self, version: int, delta: FolderManifest | None, *, has_full: bool) -> BaseVersion:
        """Note a version that is committed, prune, and say what the next delta is to be added to."""
        if has_full:
            self._folders.end(version)
        self._newest = delta or Versions(self._root).route_from_full(version).end.manifest
        for later in [each for each in self._known if each > version]:
            self._remove(later)
        self._known[version] = _Known(has_full, time.time())
        for unneeded in self._unneeded():
            self._remove(unneeded)
        self._is_sure = True
        return BaseVersion(version, digest_of(self._newest))

    def _unneeded(self) -> list[int]:
        """Give them newest first. In that order, each version that is left can be rebuilt at any moment."""
        if self._keep is None:
            return []
        times = {version: known.time for version, known in self._known.items()}
        kept = self._keep.kept({version: {} for version in times}, times) | {max(times)}
        unneeded, is_a_base = [], False
        for version, known in reversed(self._known.items()):
            if version in kept or is_a_base:
                is_a_base = not known.has_full
            else:
                unneeded.append(version)
        return unneeded

    def _remove(self, version: int) -> None:
        folder = self._folders.folder(version)
        self.lock.held.check()
        if not folder.is_link():
            self._remove_deltas(folder)
        if self._known[version].has_full or folder.is_link():
            self._folders.remove(version)
        else:
            self._folders.clear(version)
        del self._known[version]

    def _remove_deltas(self, folder: StorePath) -> None:
        present = folder.entries()
        if names.DELTA_INDEX in present:
            folder.child(names.DELTA_INDEX).remove()
            folder.flush_folder()
        for name in filter(names.DELTA_NAME.fullmatch, present):
            folder.child(name).remove()
