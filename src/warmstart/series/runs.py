"""A run's folder, whose steps go by their numbers and are known by their indexes."""

from __future__ import annotations

import contextlib
from collections.abc import Collection

from warmstart.core import workers
from warmstart.errors import Error
from warmstart.formats.native import folder_index
from warmstart.formats.native.folder_index import INDEX_NAME, FolderIndex
from warmstart.formats.native.run_folder import MARKER, name_of
from warmstart.saving import ownership
from warmstart.series.editing import WritableSeries
from warmstart.series.history import Summary
from warmstart.series.kinds import COMMITTED, NO_INDEX, RUN
from warmstart.series.series import Entry
from warmstart.stores import locate
from warmstart.stores.paths import StorageOptions, StorePath


class RunFolder(WritableSeries):
    def __init__(self, root: StorePath) -> None:
        super().__init__(root, RUN)

    @classmethod
    def at(cls, location: object, options: StorageOptions | None = None) -> RunFolder:
        return cls(locate.folder_of(locate.anchored(locate.with_options(location, options))))

    def folder(self, step: int) -> StorePath:
        return self.root.child(name_of(step))

    def index(self, step: int) -> StorePath:
        return self.folder(step).child(INDEX_NAME)

    def status(self, step: int) -> str | None:
        return self.status_of(name_of(step))

    def saved(self) -> list[int]:
        """List the steps that have been committed, be they sound or not."""
        return [entry.step for entry in self.having(COMMITTED, NO_INDEX)]

    def has(self, step: int) -> bool:
        return self.status(step) in (COMMITTED, NO_INDEX)

    def summary(self, step: int) -> Summary | None:
        return self.summary_of(Entry(step, name_of(step)))

    def summaries(self, steps: Collection[int]) -> dict[int, Summary]:
        found: dict[int, Summary | None] = dict.fromkeys(steps)
        threads = 1 if self.root.can_link else workers.THREADS  # only a bucket gains by them
        workers.run_tasks(lambda step: found.update({step: self.summary(step)}), list(steps), threads)
        return {step: summary for step, summary in found.items() if summary is not None}

    def newest(self) -> Summary | None:
        entry = self.newest_entry()
        return None if entry is None else self.summary_of(entry)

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

    def is_all_ours(self, step: int) -> bool:
        folder = self.folder(step)
        listed = ownership.listed_shards(folder)
        return listed is not None and not folder.is_link() and folder.entries().keys() <= {*listed, INDEX_NAME, MARKER}
