"""Copies one step to the mirror, on all ranks together. Each sends its own shards, and rank 0 then the index.

Only the shards and the index are copied, and no other file in a step's folder. A shard that has gone from the mirror is
sent again while the local step is there. Other damage in the mirror shows only when it is read.
"""

from __future__ import annotations

import contextlib
import enum
import time
from collections.abc import Callable, Sequence

import msgspec

from warmstart import log
from warmstart.engine.file_copy import measure
from warmstart.errors import CorruptError, Error
from warmstart.formats.native import folder_index
from warmstart.formats.native.folder_index import FolderIndex
from warmstart.keep import Policy
from warmstart.ranks.coordinator import Coordinator
from warmstart.series.folder_copy import ShardCopier, Transfer
from warmstart.series.history import Summary
from warmstart.series.replica import Replica
from warmstart.series.runs import RunFolder
from warmstart.stores.paths import StorePath

GivesUp = Callable[[float], bool]  # is told what share of this rank's part has been done


class End(enum.IntEnum):
    """How a copy has ended. Where the ranks differ, the highest stands."""

    COPIED = 0
    INCOMPLETE = 1  # some shard is in no folder
    DAMAGED = 2
    DROPPED = 3  # the step has been pruned or replaced meanwhile, or a rank has given up


class Outcome(msgspec.Struct, array_like=True):
    end: End = End.COPIED
    reason: str = ""


class _GivenUp(Exception):
    pass


class Copier:
    def __init__(self, local: RunFolder, mirror: RunFolder, leaders: Sequence[int], policy: Policy | None) -> None:
        self.local, self.leaders = local, leaders
        self.replica = Replica(mirror, policy)  # which only rank 0 changes
        self._shards = ShardCopier()

    def copy(self, ranks: Coordinator, summary: Summary, gives_up: GivesUp = lambda done: False) -> Outcome:
        """Call this within `together`. Trouble with the mirror is raised."""
        copy = _StepCopy(self, ranks, summary, gives_up)
        try:
            return copy.carry_out(self._shards)
        except (Error, FileNotFoundError):  # as when the lock has been lost
            if copy.has_begun:
                self.replica.steps.disclaim(summary.step)
            raise


class _StepCopy:
    def __init__(self, copier: Copier, ranks: Coordinator, summary: Summary, gives_up: GivesUp) -> None:
        self._local, self._replica = copier.local, copier.replica
        self._ranks, self._summary, self._gives_up = ranks, summary, gives_up
        self._step = summary.step
        self._index_here: FolderIndex | None = None
        self._sent_bytes = 0
        # Rank 0 alone fills these in.
        self._index: FolderIndex | None = None
        self._transfers: list[Transfer] = []
        self.has_begun = False

    def carry_out(self, shards: ShardCopier) -> Outcome:
        ranks, started = self._ranks, time.monotonic()
        self._index_here = self._local.index_of(self._summary)
        held = None if self._index_here is None else self._local.held(self._step, self._index_here)
        is_in_part = held is not None and len(held) < self._summary.shard_count
        if is_in_part and self._local.index_of(self._summary) is None:  # it has just been pruned, or saved again
            held = None
        holdings = ranks.gather(held, list[int] | None)
        providers = [rank for rank, each in enumerate(holdings) if each is not None]
        provider = ranks.broadcast(lambda: min(providers, default=None), int | None)
        if provider is None:
            return Outcome(End.DROPPED)
        texts = ranks.gather(self._index_text() if provider == ranks.rank else b"", bytes)
        share = ranks.scatter(self._plan(texts[provider], holdings) if ranks.is_first else [], list[Transfer] | str)
        if isinstance(share, str):
            return Outcome(End.INCOMPLETE, share)
        outcomes = ranks.gather(self._send(share, shards), Outcome)
        outcome = ranks.broadcast(lambda: self._commit(outcomes), Outcome)
        if outcome.end is End.COPIED:
            target = self._replica.steps.folder(self._step)
            log.done("copy", f"to {target.name}", self._sent_bytes, time.monotonic() - started)
        return outcome

    def _index_text(self) -> bytes:
        index = self._index_here
        assert index is not None and index.manifest is not None
        return folder_index.encode(index.manifest, index.weight_map, index.metadata["total_size"], index.in_pieces)

    def _plan(self, text: bytes, holdings: list[list[int] | None]) -> Sequence[list[Transfer] | str]:
        index = self._index = folder_index.decode(text, self._local.index(self._step).name)
        holders = _holders(holdings)
        is_whole = len(holders) == len(index.shards)
        # Look before waiting for a lock that would not help.
        if not is_whole and (lost := _lost(index, self._replica.plan(self._step, index), holders)):
            return [lost] * len(holdings)
        self._replica.begin(self._summary)
        self.has_begun = True
        self._transfers = self._replica.plan(self._step, index)
        shares: list[list[Transfer]] = [[] for _ in holdings]
        for turn, transfer in enumerate(self._transfers):
            able = holders.get(transfer.position, [0])
            sender = transfer.shard.rank if transfer.shard.rank in able else able[turn % len(able)]
            shares[sender].append(transfer)
        return shares

    def _send(self, transfers: list[Transfer], shards: ShardCopier) -> Outcome:
        names = list(self._index_here.shards) if self._index_here else []
        total_bytes = sum(transfer.shard.nbytes for transfer in transfers)
        counts: list[int] = []
        folder, target = self._local.folder(self._step), self._replica.steps.folder(self._step)

        def advance(nbytes: int) -> None:
            counts.append(nbytes)
            if self._gives_up(sum(counts) / max(total_bytes, 1)):
                raise _GivenUp

        source = None
        try:
            for transfer in transfers:
                advance(0)
                source = folder.child(names[transfer.position]) if names else None
                if shards.carry_out(transfer, source, target, advance):
                    self._sent_bytes += transfer.shard.nbytes
        except _GivenUp:
            return Outcome(End.DROPPED)
        except (CorruptError, OSError) as error:
            if names and self._local.index_of(self._summary) is None:
                return Outcome(End.DROPPED)
            if isinstance(error, OSError) and (source is None or _can_read(source)):
                raise  # it is the mirror that has failed
            return Outcome(End.DAMAGED, str(error))
        return Outcome()

    def _commit(self, outcomes: list[Outcome]) -> Outcome:
        worst = max(outcomes, key=lambda outcome: outcome.end)
        if worst.end is End.COPIED:
            assert self._index is not None
            self._replica.commit(self._step, self._index, self._transfers)
        return worst


def _can_read(file: StorePath) -> bool:
    try:
        with contextlib.closing(file.open()) as source:
            measure(source)
    except OSError:
        return False
    return True


def _holders(holdings: list[list[int] | None]) -> dict[int, list[int]]:
    """Give the ranks that have each shard."""
    holders: dict[int, list[int]] = {}
    for rank, held in enumerate(holdings):
        for position in held or ():
            holders.setdefault(position, []).append(rank)
    return holders


def _lost(index: FolderIndex, transfers: list[Transfer], holders: dict[int, list[int]]) -> str:
    """Name a shard that is neither in a local folder nor in the mirror."""
    for name, transfer in zip(index.shards, transfers):
        if transfer.position not in holders and not transfer.is_there and transfer.twin is None:
            return (
                f"{name}, which rank {transfer.shard.rank} wrote, is in no local folder, and never reached the mirror."
            )
    return ""
