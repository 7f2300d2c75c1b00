"""A run's folder, whose steps go by their numbers and are known by their indexes."""

from __future__ import annotations

import contextlib
from collections.abc import Collection

from msgspec import Raw
from msgspec.structs import replace

from warmstart.errors import Error
from warmstart.formats.native import folder_index
from warmstart.formats.native.file import NO_TREE
from warmstart.formats.native.folder_index import INDEX_NAME, FolderIndex
from warmstart.formats.native.run_folder import MARKER, name_of
from warmstart.saving import ownership
from warmstart.series import head
from warmstart.series.editing import WritableSeries
from warmstart.series.history import Summary
from warmstart.series.kinds import COMMITTED, NO_INDEX, RUN, UNREADABLE
from warmstart.stores import locate
from warmstart.stores.paths import StorageOptions, StorePath

_SAVED = (COMMITTED, NO_INDEX, UNREADABLE)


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
        """List the steps that have been committed, be they sound or not, and of any history."""
        return [entry.step for entry in self.having(*_SAVED)]

    def has(self, step: int) -> bool:
        return self.status(step) in _SAVED

    def disclaim(self, step: int) -> None:
        """Mark this writer's shards as litter, if they have arrived after another writer had cleared their folder."""
        with contextlib.suppress(OSError):
            if self.status(step) == NO_INDEX:
                self.folder(step).child(MARKER).write(b"")

    def announce(self, mark: Summary, save: Summary) -> None:
        """Record that `mark` tells the head from the moment at which a save is committed."""
        record = head.read_record(self)
        self._record(replace(record, coming=head.Coming(head.Mark.of(mark), save.save)))

    def turn_to(self, mark: Summary, strays: Collection[int]) -> dict[int, str]:
        """Record that `mark` tells the head, set aside the steps of other histories, and give their new names.

        Nothing is written where the steps say all that there is to say.
        """
        aside, present = dict[int, str](), [step for step in sorted(strays) if self.has(step)]
        if not present and not self._needs_a_record_of(mark):
            return aside
        if present:
            self._record(head.Record(head.Mark.of(mark)))
        for step in present:
            with self.passing_over(name_of(step), "set aside"):
                aside[step] = self.set_aside(name_of(step), "superseded")
        if len(aside) == len(present):
            self._record(head.Record(head.Mark.of(mark), is_tidy=True))
        else:  # the record is all that tells them from the run's own
            self._replace(self.root.child(head.SPARE_NAME), head.Record(head.Mark.of(mark)).encoded())
        return aside

    def _needs_a_record_of(self, mark: Summary) -> bool:
        record, highest = head.read_record(self), head.highest_own(self)
        is_under_way = record.coming is not None or (record.mark is not None and not record.is_tidy)
        return is_under_way or record == head.LOST or highest is None or highest.turn < mark.turn

    def _record(self, record: head.Record) -> None:
        self._replace(self.root.child(head.RECORD_NAME), record.encoded())

    def _replace(self, file: StorePath, data: bytes) -> None:
        # The condition is taken before the lock is checked, so that no later holder's file can be replaced.
        with file.unless_changed().create(len(data), ordered=True) as sink:
            sink.write_at(0, memoryview(data))
            sink.flush()
            self.check_lock()

    def revise(self, summary: Summary) -> bool:
        """Give this very save what a summary has been given since. False: it is not here."""
        if (index := self.index_of(summary)) is None or (manifest := index.manifest) is None:
            return False
        manifest.metrics, manifest.unranked = Raw(summary.encoded_metrics), summary.unranked
        manifest.next_step, manifest.revision = Raw(summary.next_step) or NO_TREE, summary.revision
        self.rewrite_index(summary.step, index)
        return True

    def rewrite_index(self, step: int, index: FolderIndex) -> None:
        assert index.manifest is not None
        text = folder_index.encode(index.manifest, index.weight_map, index.metadata["total_size"], index.in_pieces)
        self.folder(step).detach()
        self._replace(self.index(step), text)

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

    def is_whole(self, summary: Summary) -> bool:
        """Tell whether each shard of this very save is here at its size. None is read."""
        with self.passing_over(name_of(summary.step), "read"):
            index, present = self.index_of(summary), self.folder(summary.step).entries()
            shards = {} if index is None else index.shards
            sizes = {name: present[name].size_bytes for name in shards if name in present}
            return index is not None and all(
                name in sizes and shard.nbytes in (0, sizes[name]) for name, shard in shards.items()
            )
        return False

    def is_all_ours(self, step: int) -> bool:
        folder = self.folder(step)
        listed = ownership.listed_shards(folder)
        return listed is not None and not folder.is_link() and folder.entries().keys() <= {*listed, INDEX_NAME, MARKER}
