"""Sends each rank's part of a snapshot to its neighbour on the next node, less what that node has anyway."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from warmstart.core.limits import MIB, PAGE_BYTES, round_up
from warmstart.memory.addresses import host_memory
from warmstart.ranks.coordinator import Coordinator
from warmstart.ranks.lending import Borrower, Lender, Offer
from warmstart.run.memory.snapshot_draft import SnapshotDraft
from warmstart.series.memory_folder import SHARDS, SlotRecord, SlotShard
from warmstart.series.memory_shards import ShardInMemory

_ASKED_AT_ONCE_BYTES = 256 * MIB


class _Parcel(NamedTuple):
    offer: Offer | None  # None if that rank cannot listen
    sizes: dict[str, int]  # by checksum


def send_to_neighbours(draft: SnapshotDraft, ranks: Coordinator) -> list[int]:
    """Tell rank 0 which ranks could not reach the one whose part they were to keep."""
    sources = [ShardInMemory(draft.topic, shard, draft.side.own.data) for shard in draft.unreplicated]
    with contextlib.ExitStack() as serving, ranks.together(f"neighbour's copy of the {draft.topic}"):
        lender = serving.enter_context(Lender({each.checksum: each.parts for each in sources}, ranks.store_host()))
        parcels = ranks.gather(_Parcel(lender.offer, {each.checksum: each.size_bytes for each in sources}), _Parcel)
        by_receiver: list[list[_Parcel]] = [[] for _ in parcels]
        for rank, parcel in enumerate(parcels):
            by_receiver[draft.nodes.neighbour_of(rank)].append(parcel)
        has_all = _receive(ranks.scatter(by_receiver, list[_Parcel]), draft, ranks.store_host())
        results = ranks.gather(has_all, bool)
        ranks.barrier()
    return [rank for rank, has_all in enumerate(results) if not has_all]


def _receive(parcels: Sequence[_Parcel], draft: SnapshotDraft, store_host: str | None) -> bool:
    slot, shards, at_bytes = draft.side.neighbours, [], 0
    sizes = {checksum: nbytes for parcel in parcels for checksum, nbytes in parcel.sizes.items()}
    total_bytes = sum(round_up(nbytes, PAGE_BYTES) for nbytes in sizes.values())
    borrower = Borrower([parcel.offer for parcel in parcels if parcel.offer], store_host)
    with draft.naming_the_size(neighbours_bytes=total_bytes):
        data = slot.fit(total_bytes)
        for checksum, nbytes in sizes.items():
            memory, starts = host_memory(data, at_bytes, nbytes), range(0, nbytes, _ASKED_AT_ONCE_BYTES)
            reads = (borrower.read(checksum, at, memory[at : at + _ASKED_AT_ONCE_BYTES]) for at in starts)
            if not borrower.has(checksum) or not all(reads):
                return False
            shards.append(SlotShard(checksum, b"", [(at_bytes, nbytes)]))
            at_bytes += round_up(nbytes, PAGE_BYTES)
        draft.folder.write(slot.name + SHARDS, SlotRecord(draft.save, shards))
    return True
