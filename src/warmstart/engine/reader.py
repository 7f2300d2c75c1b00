"""Carries out reads: from files, through their checksums, into memory on any device."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from warmstart.devices import registry
from warmstart.engine.crc import CrcLedger, crc32
from warmstart.engine.progress import ProgressCounter
from warmstart.engine.read_plan import Read, plan_reads
from warmstart.errors import CorruptError, listing
from warmstart.memory import staging
from warmstart.memory.addresses import SMALL_COPY_BYTES, copy_runs, host_memory
from warmstart.memory.checksums import block_digest
from warmstart.memory.elements import copy_elements
from warmstart.model import workers
from warmstart.model.bases import DamagedRange, DataFile, Deferred, Extent, Sharded
from warmstart.model.dtype import UINT8
from warmstart.model.index import Index
from warmstart.model.limits import MIB
from warmstart.model.storage import Storage
from warmstart.model.tensor import ReadRequest, Tensor, dense, span

_CACHE_BYTES = MIB  # what is still in the processor's cache when it is hashed
_MOST_SCATTERED = 64


class Reader:
    """One operation's reads from a checkpoint. Several threads may call `fetch` at once; `settle` ends the checks."""

    def __init__(self, index: Index, *, verify: bool = True, sound: set[Extent] | None = None) -> None:
        """`sound` holds the zip members whose CRC has been checked. Readers of one checkpoint may share it."""
        self._index, self._verify = index, verify
        self._ledger = CrcLedger(set() if sound is None else sound)

    @property
    def is_sequential(self) -> bool:
        return self._index.sequential

    def verify(self, counter: ProgressCounter, part: int = 0, parts: int = 1) -> None:
        """Read all of the checkpoint's data, or one share of its files, and keep none."""
        extents: list[Extent] = []
        workers.run_tasks(lambda find: extents.append(find()), self._index.contents[part::parts])
        counter.total_bytes = sum(extent.nbytes for extent in extents)
        self.fetch([(dense(extent, UINT8, (extent.nbytes,)), None) for extent in extents], counter, workers.THREADS)
        self.settle()
        counter.finish()

    def settle(self) -> None:
        """Finish the CRCs, which cover whole members: what was not read of one is read now."""
        with self._naming_damage():
            self.fetch([(gap, None) for gap in self._ledger.gaps()], None, workers.THREADS)
            self._ledger.check()

    def fetch(self, jobs: Sequence[ReadRequest], counter: ProgressCounter | None = None, threads: int = 1) -> None:
        """Read tensors that lie in a file. A destination on a device must take its bytes as they are."""
        counter = counter or ProgressCounter()
        pinned = registry.staging_for(dst.base for _, dst in jobs if dst is not None and dst.storage.address is None)
        if deferred := {src.base for src, _ in jobs if type(src.base) is Deferred and not src.base.found}:
            workers.run_tasks(Deferred.extent, list(deferred), threads)

        def work(reads: list[Read]) -> None:
            for read in reads:
                with staging.borrowed(pinned) as buffer:
                    if _goes_in_place(read):
                        self._read_in_place(read, host_memory(buffer))
                    else:
                        self._read_staged(read, buffer)
                counter.advance(sum([move[1] for move in read.moves]))

        tasks: list[list[Read]] = []
        for read in plan_reads(jobs, self._verify):
            if read.file.source.sequential and tasks and tasks[-1][0].file is read.file:
                tasks[-1].append(read)
            else:
                tasks.append([read])
        sample = tasks[:: max(1, len(tasks) // 8)] if min(threads, len(tasks)) > 1 else []
        if sample and all(_is_warm(task[0]) for task in sample):
            threads = min(threads, workers.cores())  # there is no disk to keep busy
        with self._naming_damage():
            counter.run(work, tasks, threads)

    def _read_staged(self, read: Read, buffer: Storage) -> None:
        memory, start, source = host_memory(buffer), read.start_bytes, read.file.source
        shift = source.fetch(start, read.stop_bytes - start, memory) - start
        if self._verify and read.file.sums:
            _check(read.file, start, [memory[start + shift : read.stop_bytes + shift]])
        small, transfers = [], []
        for offset, nbytes, storage, at, extent, views in read.moves:
            if extent.crc32 is not None and self._verify:
                self._ledger.add(extent, offset, nbytes, crc32(host_memory(buffer, offset + shift, nbytes)))
            if views is not None:
                copy_elements(replace(views[0], base=buffer, offset=offset + shift), views[1])
            elif storage is None:
                continue
            elif nbytes < SMALL_COPY_BYTES and storage.address is not None:
                small.append((buffer, offset + shift, storage, at, nbytes))
            else:
                transfers.append((buffer, offset + shift, storage, at, nbytes))
        copy_runs(small)
        registry.transfer_all(transfers)

    def _read_in_place(self, read: Read, spare: memoryview) -> None:
        """Read straight into the tensors, and check the bytes there while the processor still has them."""
        source = read.file.source
        if self._verify and read.file.sums:
            for stretch, parts in _cut(_with_gaps(read, spare), read.start_bytes, _CACHE_BYTES):
                source.read_scattered(stretch, parts)
                _check(read.file, stretch, parts)
            return
        for offset, nbytes, storage, at, extent, _ in read.moves:
            assert storage is not None
            for low, (part,) in _cut([host_memory(storage, at, nbytes)], offset, _CACHE_BYTES):
                source.read_into(low, part)
                if self._verify and extent.crc32 is not None:
                    self._ledger.add(extent, low, len(part), crc32(part))

    @contextlib.contextmanager
    def _naming_damage(self) -> Iterator[None]:
        try:
            yield
        except DamagedRange as damage:
            names = [name for name, tensor in self._index.tensors.items() if _touches(tensor, damage)]
            where = f" They hold {listing(names, 20)}." if names else ""
            raise CorruptError(
                f"{damage}, so the file is damaged.{where} Use another copy or an earlier checkpoint."
            ) from None


def _is_warm(read: Read) -> bool:
    return read.file.source.is_warm(read.start_bytes, read.stop_bytes - read.start_bytes)


def _goes_in_place(read: Read) -> bool:
    """From the page cache, bytes can go straight to tensors in host memory: one copy, not two."""
    if len(read.moves) > _MOST_SCATTERED:
        return False
    reach = read.start_bytes
    for offset, nbytes, storage, *_ in read.moves:
        if storage is None or storage.address is None or offset < reach:
            return False
        reach = offset + nbytes
    return _is_warm(read)


def _with_gaps(read: Read, spare: memoryview) -> list[memoryview]:
    """List a read's destinations, with spare memory for the bytes around them, which the checksums also cover."""
    segments, start, reach = [], read.start_bytes, read.start_bytes
    for offset, nbytes, storage, at, _, _ in read.moves:
        assert storage is not None
        segments += [spare[reach - start : offset - start], host_memory(storage, at, nbytes)]
        reach = offset + nbytes
    return [*segments, spare[reach - start : read.stop_bytes - start]]


def _check(file: DataFile, start_bytes: int, parts: list[memoryview]) -> None:
    """Compare whole blocks, which lie in these parts one after another, with their checksums."""
    sums = file.sums
    assert sums is not None
    for low, block in _cut(parts, start_bytes, sums.block_bytes):
        if block_digest(*block) != sums.digests[(low - sums.start_bytes) // sums.block_bytes]:
            raise DamagedRange(file.source, low, low + sum(map(len, block)))


def _cut(segments: list[memoryview], start: int, unit: int) -> Iterator[tuple[int, list[memoryview]]]:
    """Regroup consecutive segments into runs of unit bytes, each with its offset."""
    parts: list[memoryview] = []
    room = unit
    for segment in segments:
        while len(segment) >= room:
            yield start, [*parts, segment[:room]]
            start, segment, parts, room = start + unit, segment[room:], [], unit
        if segment:
            parts.append(segment)
            room -= len(segment)
    if parts:
        yield start, parts


def _touches(tensor: Tensor, damage: DamagedRange) -> bool:
    if type(tensor.base) is Sharded:
        return any(_touches(piece, damage) for piece in tensor.base.seen.values())
    extent = tensor.base.found if type(tensor.base) is Deferred else tensor.base
    if not isinstance(extent, Extent) or extent.file.source is not damage.source:
        return False
    start, stop = span(tensor)
    return bool(
        max(extent.offset_bytes + start, damage.start_bytes) < min(extent.offset_bytes + stop, damage.stop_bytes)
    )
