"""Changes a run's folder: how a step is begun, set aside and removed without risk. The caller holds the lock."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

from warmstart.engine import ownership
from warmstart.errors import Error, parsing
from warmstart.formats.native import folder_index, run_folder
from warmstart.formats.native.folder import metrics_of, plain_values
from warmstart.formats.native.folder_index import INDEX_NAME
from warmstart.formats.native.run_folder import MARKER, SET_ASIDE, STEP_NAME, UNFINISHED, name_of
from warmstart.model import workers
from warmstart.model.tree import unused_name
from warmstart.stores.locks import Lock
from warmstart.stores.paths import StorePath


class Steps:
    def __init__(self, root: StorePath) -> None:
        self.root = root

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

    def metrics(self, step: int) -> dict[str, Any] | None:
        """Give a step's metrics, or None unless a Run saved it under this number and we can read it."""
        index = self.index(step)
        with contextlib.suppress(FileNotFoundError, Error), parsing(index.name, "the metrics"):
            manifest = folder_index.read(index).manifest
            if manifest is not None and manifest.step == step:
                return metrics_of(manifest)
        return None

    def config(self, step: int) -> Any:
        """Give the config that a step records, or None."""
        index = self.index(step)
        with parsing(index.name, "the config"):
            manifest = folder_index.read(index).manifest
            return plain_values(manifest.config) if manifest is not None and manifest.config else None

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

    def copy_aside(self, step: int, reason: str) -> None:
        """Keep a step that is about to be overwritten. Readers, and a save that fails, still find it in place."""
        folder = self.folder(step)
        listed = ownership.listed_shards(folder) or ()
        self._copy(folder, self.root.child(self._unused(step, reason)), {*listed, INDEX_NAME})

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
