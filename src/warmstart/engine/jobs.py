"""A save in its stages. One process and many go through the same ones."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import Any

from warmstart.engine.folder import FolderWrite, Written
from warmstart.engine.gather import Gatherer
from warmstart.engine.progress import ProgressCounter
from warmstart.engine.saving import Content, SaveRequest
from warmstart.engine.writer import FileWrite
from warmstart.formats.native import file as native
from warmstart.stores import locate
from warmstart.stores.paths import StorePath


class SaveJob(abc.ABC):
    """Rank 0 alone calls `plan` and `commit`, and every rank the other stages.

    Nothing that a reader can see changes before `commit`. What the stages hand one another may have crossed the network
    as plain values, so each job converts it to its own records.
    """

    topic = "save"  # ranks whose topics differ are not making the same save
    is_overtaken = False  # a signal handler has since saved to the same place, and that save is to stand

    def __init__(self, request: SaveRequest) -> None:
        self.request = request
        self.target: StorePath | None = locate.place_of(request.target)
        self.counter = ProgressCounter(request.progress)

    def prepare(self, content: Content) -> Any:
        """Take what is to be saved, and say what rank 0 needs to know of it."""
        self._content = content
        self.counter.total_bytes = sum([tensor.nbytes for tensor in content.layout.entries.values()])

    def plan(self, reports: Sequence[Any]) -> Sequence[Any]:
        """Claim the target, and give each rank its share."""
        return [None] * len(reports)

    @abc.abstractmethod
    def write(self, share: Any) -> Any:
        """Put this rank's share on stable storage, and say what was written."""

    @abc.abstractmethod
    def commit(self, outcomes: Sequence[Any]) -> None: ...

    def conclude(self) -> None:  # noqa: B027
        """Do what is left after rank 0's commit, on every rank, while the ranks can still speak."""

    def finish(self) -> None:
        self.counter.finish()

    @abc.abstractmethod
    def close(self) -> None:
        """Let go of the target, and remove what was not committed. It may be called at any stage, and again."""


class FileJob(SaveJob):
    _write: FileWrite | None = None

    def write(self, share: None) -> None:
        content, request = self._content, self.request
        manifest = native.Manifest(content.encoded_tree(), content.traits)
        plan = native.plan_file(content.layout.entries, manifest, request.metadata, compress=request.compress)
        self._write = FileWrite(plan, request.target, Gatherer(content.reader), self.counter)
        self._write.write()

    def commit(self, outcomes: Sequence[None]) -> None:
        assert self._write is not None
        if not self.is_overtaken or self.target is None:
            self._write.commit()

    def close(self) -> None:
        if self._write is not None:
            self._write.abort()


class FolderJob(SaveJob):
    """A folder, by one process."""

    def __init__(self, request: SaveRequest) -> None:
        super().__init__(request)
        self.folder = locate.folder_of(request.target)
        self._write = request.folder_write or FolderWrite(self.folder)

    def plan(self, reports: Sequence[Any]) -> Sequence[Any]:
        return [self._write.begin(self.request.lock)]

    def write(self, share: Any) -> Any:
        content, request = self._content, self.request
        self._manifest = request.manifest(content.encoded_tree(), content.traits)
        entries = content.layout.entries
        gatherer = Gatherer(content.reader)
        writer = request.shard_writer(self.folder, gatherer, self.counter, request.compress, request.linking)
        return writer.write(writer.group(entries, request.shard_bytes, content.frozen), entries, share)

    def commit(self, outcomes: Sequence[Written]) -> None:
        self._write.commit(self._manifest, outcomes, unless=lambda: self.is_overtaken)

    @property
    def may_yet_commit(self) -> bool:
        return self._write.may_yet_commit

    def close(self) -> None:
        self._write.close()
