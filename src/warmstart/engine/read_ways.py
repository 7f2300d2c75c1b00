"""Carries out one read, by the way that touches its bytes least."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from warmstart.core.bases import BlockSums, DamagedRange
from warmstart.core.device import Allocator
from warmstart.core.limits import KIB, MIB, PAGE_BYTES, round_up
from warmstart.core.storage import Storage
from warmstart.devices import registry
from warmstart.engine.crc import CrcLedger
from warmstart.engine.read_plan import Move, Read, joined
from warmstart.memory import core, staging
from warmstart.memory.addresses import ByteCopy, copy_runs, host_memory
from warmstart.memory.checksums import block_digests
from warmstart.memory.elements import copy_elements
from warmstart.memory.scatter import Scatter, can_hash

_CACHE_BYTES = MIB  # what is still in the processor's cache when it is hashed
_MOST_SCATTERED = 64
_LEAST_MAPPED_BYTES = 256 * KIB
_LEAST_DIRECT_BYTES = 64 * KIB


@dataclass(frozen=True, slots=True)
class Ways:
    """Safe for several threads. Without a ledger nothing is checked."""

    ledger: CrcLedger | None
    pinned: Allocator | None  # the staging memory that the destinations' device prefers
    streaming: bool

    def carry_out_all(self, reads: list[Read]) -> Iterator[Read]:
        """Yield what has been done, as it is done. Reads that need no staging go as one."""
        whole = joined(reads) if len(reads) > 1 and not reads[0].file.source.sequential else None
        if whole is not None and (self._from_memory(whole) or self._from_mapping(whole)):
            yield whole
            return
        for read in reads:
            self._carry_out(read)
            yield read

    def _carry_out(self, read: Read) -> None:
        held, source = read.file.held, read.file.source
        if self._from_memory(read):
            return
        if held is None and self._from_another_rank(read):
            return
        if held is None and source.frames is not None and self._from_planes(read, source.frames):
            return
        is_warm = held is None and read.is_warm()
        if is_warm and self._from_mapping(read):
            return
        with staging.borrowed(self.pinned) as buffer:
            if held is not None:
                at_bytes = held.at_bytes + read.start_bytes - held.start_bytes
                copy_runs([ByteCopy(held.storage, at_bytes, buffer, 0, read.nbytes)])
                self._hand_out(read, buffer, 0)
            elif is_warm and _has_own_places(read):
                self._in_place(read, host_memory(buffer))
            elif is_warm or not self._straight_from_disk(read, buffer):
                self._hand_out(read, buffer, source.fetch(read.start_bytes, read.nbytes, host_memory(buffer)))

    def lands_in_place(self, read: Read) -> bool:
        """Tell whether the disk could put some of a read's pages straight where they belong.

        Only for what has checksums: on older kernels, a fork can lose a direct read into memory that the child shares.
        """
        if not self._sums(read) or read.start_bytes % PAGE_BYTES or not _has_own_places(read):
            return False
        return read.file.source.mappable(read.start_bytes) is not None and any(map(_whole_page_bytes, read.moves))

    def _sums(self, read: Read) -> BlockSums | None:
        return read.file.sums if self.ledger is not None and read.file.held is None else None

    def _scatter(self, read: Read, moves: Sequence[Move], block_bytes: int = 0) -> Scatter:
        return Scatter(moves, read.start_bytes, read.nbytes, block_bytes, self.streaming)

    def _from_memory(self, read: Read) -> bool:
        if (held := read.file.held) is None:
            place = read.file.source.in_memory(read.start_bytes, read.nbytes)
        else:
            place = held.storage, held.at_bytes + read.start_bytes - held.start_bytes
        if place is None or self.pinned is not None:
            return False
        self._hand_out(read, *place)
        return True

    def _from_another_rank(self, read: Read) -> bool:
        """What it sends is checked as the file's own bytes are. If it fails in any way, the file is still there."""
        if read.file.read_nearby is None or not self._sums(read) or read.is_warm():
            return False
        with staging.borrowed(self.pinned) as buffer, contextlib.suppress(DamagedRange):
            if read.file.read_nearby(read.start_bytes, host_memory(buffer, 0, read.nbytes)):
                self._hand_out(read, buffer, 0)
                return True
        return False

    def _from_mapping(self, read: Read) -> bool:
        """From the page cache, the core hashes and delivers in one pass. False: this read cannot go that way."""
        if core.compiled is None or read.file.held or not read.is_plain or read.nbytes < _LEAST_MAPPED_BYTES:
            return False
        sums = self._sums(read)
        if sums and not can_hash(read.nbytes, sums.block_bytes):
            return False
        if (place := read.file.source.mappable(read.start_bytes)) is None:
            return False
        digests = self._scatter(read, read.moves, sums.block_bytes if sums else 0).from_page_cache(place)
        if digests is not None and sums:
            _compare(read, read.start_bytes, digests)
        return digests is not None

    def _from_planes(self, read: Read, frames: range) -> bool:
        """The core joins a compressed file's planes as it hashes and delivers. False: this read cannot go that way."""
        sums = self._sums(read)
        if not sums or not read.is_plain or not can_hash(read.nbytes, sums.block_bytes):
            return False
        if (sums.start_bytes, sums.stop_bytes, sums.block_bytes) != (frames.start, frames.stop, frames.step):
            return False
        with staging.borrowed() as buffer, staging.borrowed() as spare:
            blocks = read.file.source.fetch_planes(read.start_bytes, read.nbytes, host_memory(buffer), spare.numpy())
            _compare(read, read.start_bytes, self._scatter(read, read.moves, sums.block_bytes).from_planes(blocks))
        return True

    def _in_place(self, read: Read, spare: memoryview) -> None:
        """Read straight into the tensors, and check the bytes there while the processor still has them."""
        source = read.file.source
        if self._sums(read):
            for stretch, parts in _cut(_with_gaps(read, read.moves, spare), read.start_bytes, _CACHE_BYTES):
                source.read_scattered(stretch, parts)
                _check(read, stretch, parts)
            return
        for move in read.moves:
            for low, (part,) in _cut([_place_of(move)], move.offset_bytes, _CACHE_BYTES):
                source.read_into(low, part)
                if self.ledger is not None and move.extent.crc32 is not None:
                    self.ledger.add(move.extent, low, part)

    def _straight_from_disk(self, read: Read, buffer: Storage) -> bool:
        """Have the disk put whole pages where they belong, and the bytes around them in the buffer."""
        if not self.lands_in_place(read):
            return False
        pages, edges = _whole_pages(read.moves)
        spare = host_memory(buffer)
        segments = _with_gaps(read, pages, spare)
        tail_bytes = read.nbytes - len(segments[-1])
        whole_tail = spare[tail_bytes : round_up(read.nbytes, PAGE_BYTES)]
        if not read.file.source.read_direct(read.start_bytes, read.nbytes, [*segments[:-1], whole_tail]):
            return False
        _check(read, read.start_bytes, segments)
        if edges:
            self._scatter(read, edges).from_memory(buffer, 0)
        return True

    def _hand_out(self, read: Read, data: Storage, at_bytes: int) -> None:
        """Check and deliver a read whose bytes lie in memory."""
        sums = self._sums(read)
        if sums and read.is_plain and can_hash(read.nbytes, sums.block_bytes):
            digests = self._scatter(read, read.moves, sums.block_bytes).from_memory(data, at_bytes)
            _compare(read, read.start_bytes, digests)
            return
        if sums:
            _check(read, read.start_bytes, [host_memory(data, at_bytes, read.nbytes)])
        on_host = read.moves if read.is_plain else self._hand_out_unusual(read, data, at_bytes - read.start_bytes)
        self._scatter(read, on_host).from_memory(data, at_bytes)

    def _hand_out_unusual(self, read: Read, data: Storage, shift: int) -> list[Move]:
        """See to CRCs, strides and devices, and return the moves that are left."""
        on_host, transfers = [], []
        for move in read.moves:
            at_bytes = move.offset_bytes + shift
            if move.extent.crc32 is not None and self.ledger is not None:
                self.ledger.add(move.extent, move.offset_bytes, host_memory(data, at_bytes, move.nbytes))
            if move.views is not None:
                copy_elements(replace(move.views[0], base=data, offset=at_bytes), move.views[1])
            elif move.storage is not None and move.storage.address is None:
                transfers.append(ByteCopy(data, at_bytes, move.storage, move.at_bytes, move.nbytes))
            else:
                on_host.append(move)
        registry.transfer_all(transfers)
        return on_host


def _place_of(move: Move) -> memoryview:
    assert move.storage is not None
    return host_memory(move.storage, move.at_bytes, move.nbytes)


def _has_own_places(read: Read) -> bool:
    """Tell whether a read is of a few runs, each of which goes as it is to one place in host memory."""
    if len(read.moves) > _MOST_SCATTERED:
        return False
    reach = read.start_bytes
    for move in read.moves:
        if move.storage is None or move.storage.address is None or move.cast or move.offset_bytes < reach:
            return False
        reach = move.offset_bytes + move.nbytes
    return True


def _whole_page_bytes(move: Move) -> int:
    """Count the bytes of a move that are whole pages, both of the file and of memory, if they are worth a place."""
    assert move.storage is not None and move.storage.address is not None
    lead_bytes = -move.offset_bytes % PAGE_BYTES
    whole_bytes = (move.nbytes - lead_bytes) // PAGE_BYTES * PAGE_BYTES
    lines_up = not (move.storage.address + move.at_bytes + lead_bytes) % PAGE_BYTES
    return whole_bytes if lines_up and whole_bytes >= _LEAST_DIRECT_BYTES else 0


def _whole_pages(moves: list[Move]) -> tuple[list[Move], list[Move]]:
    """Divide moves into runs of whole pages, and the rest."""
    pages, rest = [], []
    for move in moves:
        lead_bytes, whole_bytes = -move.offset_bytes % PAGE_BYTES, _whole_page_bytes(move)
        if not whole_bytes:
            rest.append(move)
            continue
        pages.append(move.part(lead_bytes, lead_bytes + whole_bytes))
        edges = [move.part(0, lead_bytes), move.part(lead_bytes + whole_bytes, move.nbytes)]
        rest += [edge for edge in edges if edge.nbytes]
    return pages, rest


def _with_gaps(read: Read, moves: list[Move], spare: memoryview) -> list[memoryview]:
    """List the moves' destinations, with spare memory for the bytes around them, which the checksums also cover."""
    segments, reach = [], 0
    for move in moves:
        segments += [spare[reach : move.offset_bytes - read.start_bytes], _place_of(move)]
        reach = move.offset_bytes + move.nbytes - read.start_bytes
    return [*segments, spare[reach : read.nbytes]]


def _check(read: Read, start_bytes: int, parts: list[memoryview]) -> None:
    """Check whole blocks, which lie in these parts one after another."""
    assert read.file.sums is not None
    _compare(read, start_bytes, block_digests(parts, read.file.sums.block_bytes))


def _compare(read: Read, start_bytes: int, digests: Iterable[int]) -> None:
    sums = read.file.sums
    assert sums is not None
    for number, digest in enumerate(digests, (start_bytes - sums.start_bytes) // sums.block_bytes):
        if digest != sums.digests[number]:
            low = sums.start_bytes + number * sums.block_bytes
            raise DamagedRange(read.file.source, low, min(low + sums.block_bytes, sums.stop_bytes))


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
