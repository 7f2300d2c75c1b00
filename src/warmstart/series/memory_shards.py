"""Reads and checks the shards that lie in a machine's shared memory."""

from __future__ import annotations

import bisect
import contextlib
import itertools
import os
from collections.abc import Iterator

from warmstart.core.index import Index
from warmstart.core.source import Source
from warmstart.core.storage import Storage
from warmstart.engine.progress import ProgressCounter
from warmstart.engine.reader import Reader
from warmstart.formats.native.folder import open_shard
from warmstart.memory import shared_file
from warmstart.memory.addresses import host_memory
from warmstart.series.memory_folder import DATA, SHARDS, MemoryFolder, SlotRecord, SlotShard


class ShardInMemory(Source):
    def __init__(self, name: str, shard: SlotShard, data: Storage) -> None:
        self.name, self.size_bytes, self.checksum = name, shard.nbytes, shard.checksum
        self._header, self._runs, self._data = shard.header, shard.runs, data
        self._starts = list(itertools.accumulate((nbytes for _, nbytes in shard.runs), initial=len(shard.header)))

    def parts(self, offset_bytes: int, nbytes: int) -> Iterator[memoryview]:
        if not 0 <= offset_bytes <= self.size_bytes - nbytes:
            raise self.cut_short(offset_bytes + nbytes)
        yield memoryview(self._header)[offset_bytes : offset_bytes + nbytes]
        for at_bytes, length in self._places(offset_bytes, offset_bytes + nbytes):
            yield host_memory(self._data, at_bytes, length)

    def _places(self, start_bytes: int, stop_bytes: int) -> Iterator[tuple[int, int]]:
        starts = self._starts
        for number in range(max(bisect.bisect(starts, start_bytes) - 1, 0), bisect.bisect_left(starts, stop_bytes)):
            low, high = max(start_bytes, starts[number]), min(stop_bytes, starts[number + 1])
            yield self._runs[number][0] + low - starts[number], high - low

    def read_into(self, offset_bytes: int, buffer: memoryview) -> None:
        for part in self.parts(offset_bytes, len(buffer)):
            buffer[: len(part)] = part
            buffer = buffer[len(part) :]

    def in_memory(self, offset_bytes: int, nbytes: int) -> tuple[Storage, int] | None:
        at_bytes, length = next(self._places(offset_bytes, offset_bytes + nbytes), (0, -1))
        return (self._data, at_bytes) if length == nbytes else None

    def is_warm(self, offset_bytes: int, nbytes: int) -> bool:
        return True

    def verify(self) -> None:
        """Raise CorruptError unless all of it is sound."""
        opened = open_shard(self, self.checksum)
        index = Index(self.name, "", dict(opened.entries), opened.entries, contents=[lambda: opened.data])
        Reader(index).verify(ProgressCounter())


def shards_in(folder: MemoryFolder, save: tuple[int, float]) -> dict[str, ShardInMemory]:
    """Give what a machine has of one snapshot, by checksum."""
    found = {}
    for slot in folder.names(SHARDS):
        if (record := folder.read(slot + SHARDS, SlotRecord)) is None or record.save != save:
            continue
        path = folder.path_of(slot + DATA)
        with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
            data = shared_file.mapped(file.fileno(), os.fstat(file.fileno()).st_size)
            whole = [each for each in record.shards if all(at + nbytes <= data.nbytes for at, nbytes in each.runs)]
            found.update({shard.checksum: ShardInMemory(path, shard, data) for shard in whole})
    return found
