"""Changes a run's folder: how a step is begun, set aside and removed without risk. The caller holds the lock."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator

from warmstart.core import workers
from warmstart.core.tree import unused_name
from warmstart.engine import ownership
from warmstart.errors import Error, parsing
from warmstart.formats.native import folder_index, run_folder
from warmstart.formats.native.folder_index import INDEX_NAME, FolderIndex
from warmstart.formats.native.run_folder import MARKER, SET_ASIDE, STEP_NAME, UNFINISHED, name_of
from warmstart.run.history import Summary
from warmstart.stores import locate
from warmstart.stores.locks import Lock
from warmstart.stores.paths import StorageOptions, StorePath


class Steps:
    def __init__(self, root: StorePath) -> None:
        self.root = root

    @classmethod
    def at(cls, location: object, options: StorageOptions | None = None) -> Steps:
        return cls(locate.folder_of(locate.anchored(locate.with_options(location, options))))

    def folder(self, step: int) -> StorePath:
        return self.root.child(name_of(step))

    def index(self, step: int) -> StorePath:
        return self.folder(step).child(INDEX_NAME)

    def status(self, step: int) -> str | None:
        return run_folder.status(self.folder(step))

    def having(self, *statuses: str) -> list[int]:
        return [step for step, status in run_folder.statuses(self.root).items() if status in statuses]

    def survey(self) -> dict[str, str]:
        found = {name_of(step): status for step, status in run_folder.statuses(self.root).items()}
        aside = [name for name in self.root.entries() if "." in name and STEP_NAME.fullmatch(name.partition(".")[0])]
        return found | dict.fromkeys(sorted(aside), SET_ASIDE)

    def summary(self, step: int) -> Summary | None:
        """Give what a step's index says, or None if it has none."""
        index = self.index(step)
        try:
            with parsing(index.name, "the metrics"):
                manifest = folder_index.read(index).manifest
                summary = Summary(step) if manifest is None else Summary.of(step, manifest)
                summary.metrics()  # so that no later call fails
        except (FileNotFoundError, NotADirectoryError):
            return None
        except Error:
            return Summary(step)
        return summary

    def summaries(self, steps: Collection[int]) -> dict[int, Summary]:
        found: dict[int, Summary | None] = dict.fromkeys(steps)
        threads = 1 if self.root.can_link else workers.THREADS  # only a bucket gains by them
        workers.run_tasks(lambda step: found.update({step: self.summary(step)}), list(steps), threads)
        return {step: summary for step, summary in found.items() if summary is not None}

    def newest(self) -> Summary | None:
        step = run_folder.newest(self.root)
        return None if step is None else self.summary(step)

    def index_of(self, summary: Summary) -> FolderIndex | None:
        """Give the index of this very save, if that is what the folder has under its number."""
        with contextlib.suppress(FileNotFoundError, Error):
            index = folder_index.read(self.index(summary.step))
            if index.manifest is not None and folder_index.fingerprint(index.manifest) == summary.fingerprint:
                return index
        return None

    def held(self, step: int, index: FolderIndex) -> list[int]:
        """Give the positions in a step's index of the shards that are here."""
        present = self.folder(step).entries()
        return [position for position, name in enumerate(index.shards) if name in present]

    def lacks_shards(self, summary: Summary) -> bool:
        index = self.index_of(summary)
        return index is not None and len(self.held(summary.step, index)) < summary.shard_count

    def begin(self, step: int) -> None:
        folder = self.folder(step)
        folder.detach()
        folder.make_folder()
        folder.child(MARKER).write(b"")

    def end(self, step: int) -> None:
        with contextlib.suppress(OSError):  # beside an index, the marker means nothing
            self.folder(step).child(MARKER).remove()

    def set_aside(self, step: int, reason: str, lock: Lock) -> str:
        folder, aside = self.folder(step), self._unused(step, reason)
        lock.check()
        if not folder.rename_folder(self.root.child(aside)):
            copied = self._copy(folder, self.root.child(aside))
            lock.check()
            self._withdraw(step)
            for name in copied:
                folder.child(name).remove()
            self.clear(step)
        return aside

    def is_all_ours(self, step: int) -> bool:
        folder = self.folder(step)
        listed = ownership.listed_shards(folder)
        return listed is not None and not folder.is_link() and folder.entries().keys() <= {*listed, INDEX_NAME, MARKER}

    def copy_aside(self, step: int, reason: str) -> str:
        """Keep a step that is about to be overwritten. Readers, and a save that fails, still find it in place."""
        folder = self.folder(step)
        listed = ownership.listed_shards(folder) or ()
        aside = self._unused(step, reason)
        self._copy(folder, self.root.child(aside), {*listed, INDEX_NAME})
        return aside

    def _unused(self, step: int, reason: str) -> str:
        return unused_name(f"{name_of(step)}.{reason}", self.root.entries())

    def _copy(self, folder: StorePath, target: StorePath, only: Collection[str] | None = None) -> list[str]:
        """Copy a folder's files, the index last, and name them."""

        def copy(name: str) -> None:
            if not folder.child(name).link_to(target.child(name)):
                folder.child(name).copy_file(target.child(name))

        files = [name for name in _files_under(folder) if name != MARKER and (only is None or name in only)]
        target.make_folder()
        workers.run_tasks(copy, [name for name in files if name != INDEX_NAME], workers.THREADS // 2)
        if INDEX_NAME in files:
            copy(INDEX_NAME)
        target.flush_folder()
        return files

    def remove(self, step: int) -> None:
        folder = self.folder(step)
        if folder.is_link():  # what it leads to is another checkpoint
            folder.remove()
        elif (listed := ownership.listed_shards(folder)) is not None:
            self._withdraw(step)
            self.clear(step, listed)

    def _withdraw(self, step: int) -> None:
        """The index goes first, and durably, so that no crash leaves a step that looks whole and is not."""
        self.begin(step)
        self.index(step).remove()
        self.folder(step).flush_folder()

    def clear_unfinished(self, steps: Collection[int] | None = None) -> None:
        for step in self.having(UNFINISHED) if steps is None else steps:
            # Through a link, it may be the step that another run is writing now.
            if not self.folder(step).is_link() and self.status(step) == UNFINISHED:
                self.clear(step)

    def clear(self, step: int, listed: Collection[str] = ()) -> None:
        folder = self.folder(step)
        names = folder.entries()
        ownership.remove_shards(folder, {*names, *listed}, listed)
        if MARKER in names:
            folder.flush_folder()  # or shards could outlive the marker that explains them
        folder.clear_drafts()
        folder.child(MARKER).remove()
        folder.remove_folder()


def _files_under(folder: StorePath) -> Iterator[str]:
    for name, entry in folder.entries().items():
        if not entry.is_folder:
            yield name
        elif not folder.child(name).is_link():
            yield from (f"{name}/{inner}" for inner in _files_under(folder.child(name)))
