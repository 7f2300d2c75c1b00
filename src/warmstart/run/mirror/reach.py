"""One rank's view of a step with two homes: each shard comes from the local folder if it can, or else the mirror."""

from __future__ import annotations

import contextlib
import functools
from dataclasses import dataclass

from warmstart.core.index import Index
from warmstart.core.source import Source
from warmstart.engine.file_copy import check_shard
from warmstart.errors import CorruptError
from warmstart.formats.native.folder import FolderReader, open_shard
from warmstart.formats.native.folder_index import FolderIndex
from warmstart.formats.native.run_folder import name_of
from warmstart.series.history import Summary
from warmstart.series.runs import RunFolder
from warmstart.stores.paths import StorePath
from warmstart.stores.reopening import open_one_of_many


@dataclass(frozen=True, slots=True)
class _StepInHome:
    folder: StorePath
    index: FolderIndex
    files: list[str]  # by position. The same shard may have another name in the other home


class Reach:
    def __init__(self, local: RunFolder, mirror: RunFolder | None, summary: Summary, damaged: dict[int, str]) -> None:
        """`damaged` has the local shards that are known to be, by position, each with the reason. This adds to it."""
        self._local, self._mirror, self._summary = local, mirror, summary
        self.damaged = damaged
        self._read_locally: set[int] = set()
        self.has_missed = False

    @functools.cached_property
    def _near(self) -> _StepInHome | None:
        try:
            return self._copy_in(self._local)
        except OSError:
            if self._far is None:
                raise
            return None

    @functools.cached_property
    def _far(self) -> _StepInHome | None:
        return None if self._mirror is None else self._copy_in(self._mirror)

    def _copy_in(self, steps: RunFolder) -> _StepInHome | None:
        index = steps.index_of(self._summary)
        return None if index is None else _StepInHome(steps.folder(self._summary.step), index, index.files)

    def open(self, rank: int | None, held: contextlib.ExitStack) -> Index:
        copy = self._near or self._far
        if copy is None:
            raise self._missed(f"the index of {name_of(self._summary.step)}")
        positions = {name: position for position, name in enumerate(copy.files)}

        def open_source(name: str) -> Source:
            source = self._open_near(positions[name]) or self._open_far(positions[name], name)
            held.callback(source.close)
            return source

        return FolderReader(copy.folder.name, copy.index, open_source, lambda: None).read_index(rank)

    def _open_near(self, position: int) -> Source | None:
        if self._near is None or position in self.damaged:
            return None
        name = self._near.files[position]
        try:
            source = open_one_of_many(self._near.folder.child(name))
        except FileNotFoundError:
            return None
        try:
            open_shard(source, self._near.index.shards[name].checksum)
        except CorruptError as error:
            source.close()
            self.damaged[position] = str(error)
            return None
        self._read_locally.add(position)
        return source

    def _open_far(self, position: int, name: str) -> Source:
        if self._far is not None:
            with contextlib.suppress(FileNotFoundError):
                return open_one_of_many(self._far.folder.child(self._far.files[position]))
        if position in self.damaged:
            raise CorruptError(f"{self.damaged[position]} No mirror has another copy.")
        raise self._missed(name)

    def _missed(self, what: str) -> CorruptError:
        self.has_missed = True
        where = "and the mirror cannot be read" if self._mirror is None else f"nor in {self._mirror.root.name}"
        return CorruptError(f"{what} is not in {self._local.root.name}, {where}.")

    def find_damage(self) -> dict[int, str]:
        """Read through the local shards that were opened, and give those that turn out to be damaged."""
        found = {}
        for position in sorted(self._read_locally):
            assert self._near is not None
            name = self._near.files[position]
            try:
                check_shard(self._near.folder.child(name), self._near.index.shards[name].checksum)
            except CorruptError as error:
                found[position] = str(error)
        return found
