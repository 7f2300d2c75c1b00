"""Finds the best snapshot that the nodes have whole and sound between them, and restores it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from warmstart import log
from warmstart.core.index import Index
from warmstart.core.source import Source
from warmstart.errors import CorruptError, warn
from warmstart.formats.native import folder_index
from warmstart.formats.native.folder import FolderReader
from warmstart.formats.native.folder_index import FolderIndex
from warmstart.ranks.coordinator import SOLO, Coordinator
from warmstart.ranks.lending import Borrower, Lender, Offer
from warmstart.ranks.neighbours import Nodes
from warmstart.series.history import History
from warmstart.series.memory_folder import Heading, MemoryFolder
from warmstart.series.memory_history import Candidate, candidates
from warmstart.series.memory_shards import ShardInMemory, shards_in

_REQUEST_BYTES = 256 * 1024


class _Checked(NamedTuple):
    """What one rank has found, of its part of its node's shards."""

    sound: list[str]
    damage: list[str]


class _Verdict(NamedTuple):
    is_whole: bool
    on_this_node: list[str]
    to_lend: list[str]


class _FarShard(Source):
    request_bytes = _REQUEST_BYTES

    def __init__(self, name: str, size_bytes: int, borrower: Borrower, checksum: str) -> None:
        self.name, self.size_bytes, self._borrower, self._checksum = name, size_bytes, borrower, checksum

    def read_into(self, offset_bytes: int, buffer: memoryview) -> None:
        if not (self._borrower.has(self._checksum) and self._borrower.read(self._checksum, offset_bytes, buffer)):
            raise CorruptError(f"{self.name} is on another node, which does not answer.")


class SnapshotSearch:
    """Every rank calls `restore` within `together`."""

    def __init__(self, folder: MemoryFolder, nodes: Nodes, ranks: Coordinator, run_name: str) -> None:
        self._folder, self._nodes, self._ranks, self._run_name = folder, nodes, ranks, run_name
        self._records = folder.indexes() if nodes.place_of(ranks.rank) == 0 else []
        self.has_begun_to_restore = False

    def find(self, history: History, numbers: list[int], *, is_mirror_away: bool) -> list[Candidate]:
        found = self._ranks.gather([record.heading for record in self._records], list[Heading])
        self._holders = {heading.summary.save: rank for rank, own in enumerate(found) for heading in own}
        headings = [heading for own in found for heading in own]
        return self._ranks.broadcast(
            lambda: candidates(headings, history, numbers, is_mirror_away=is_mirror_away), list[Candidate]
        )

    def restore(self, candidate: Candidate, restore: Callable[[Index], None]) -> bool:
        """False: it is not whole, or not sound."""
        ranks, save = self._ranks, candidate.snapshot.save
        name = f"the snapshot of step {save[0]} of {self._run_name} in memory"
        if candidate.has_diverged:
            if ranks.is_first:
                warn(f"passed over {name}: some of its tensors have turned to NaN or infinity.")
            return False
        index, here = self._index_of(save, name), shards_in(self._folder, save)
        checksums = {shard.checksum for shard in index.shards.values()}
        findings = ranks.gather(self._check([here[each] for each in sorted(checksums & here.keys())]), _Checked)
        verdict = ranks.scatter(self._verdicts(findings, checksums), _Verdict)
        _tell(name, [text for each in findings for text in each.damage], is_whole=verdict.is_whole)
        if not verdict.is_whole:
            return False
        with Lender({each: here[each].parts for each in verdict.to_lend}, ranks.store_host()) as lender:
            offers = ranks.gather(lender.offer, Offer | None)
            borrower = Borrower(ranks.broadcast(lambda: list(filter(None, offers)), list[Offer]), ranks.store_host())
            near = {each: here[each] for each in verdict.on_this_node if each in here}
            try:
                with ranks.stage():
                    opened = _opened(name, index, near, borrower, None if ranks is SOLO else ranks.rank)
                self.has_begun_to_restore = True
                with ranks.stage():
                    restore(opened)
            except CorruptError as error:
                warn(f"passed over {name}: {error}")
                return False
        return True

    def _index_of(self, save: tuple[int, float], name: str) -> FolderIndex:
        ranks = self._ranks
        holder = ranks.broadcast(lambda: self._holders[save], int)
        own = [record.text for record in self._records if holder == ranks.rank and record.heading.summary.save == save]
        texts = ranks.gather(own[0] if own else b"", bytes)
        return folder_index.decode(ranks.broadcast(lambda: texts[holder], bytes), name)

    def _check(self, shards: list[ShardInMemory]) -> _Checked:
        rank, checked = self._ranks.rank, _Checked([], [])
        for shard in shards[self._nodes.place_of(rank) :: len(self._nodes.beside(rank))]:
            try:
                shard.verify()
                checked.sound.append(shard.checksum)
            except CorruptError as error:
                checked.damage.append(str(error))
        return checked

    def _verdicts(self, findings: list[_Checked], checksums: set[str]) -> list[_Verdict]:
        by_leader: dict[int, list[str]] = {}
        lenders: dict[str, int] = {}
        for rank, (leader, found) in enumerate(zip(self._nodes.leaders, findings)):
            by_leader.setdefault(leader, []).extend(found.sound)
            lenders.update(dict.fromkeys(found.sound, rank))
        is_whole, is_needed = (
            len(lenders) == len(checksums),
            any(len(each) < len(checksums) for each in by_leader.values()),
        )
        return [
            _Verdict(is_whole, by_leader[leader], [each for each in found.sound if is_needed and lenders[each] == rank])
            for rank, (leader, found) in enumerate(zip(self._nodes.leaders, findings))
        ]


def _opened(
    name: str, index: FolderIndex, near: Mapping[str, ShardInMemory], borrower: Borrower, rank: int | None
) -> Index:
    def open_source(file: str) -> Source:
        shard = index.shards[file]
        return near.get(shard.checksum) or _FarShard(f"<{file}>", shard.nbytes, borrower, shard.checksum)

    return FolderReader(name, index, open_source, lambda: None).read_index(rank)


def _tell(name: str, damage: list[str], *, is_whole: bool) -> None:
    if damage:
        warn(f"{f'another node has made up for damage to {name}' if is_whole else f'passed over {name}'}: {damage[0]}")
    elif not is_whole:
        log.logger.info("passed over %s, which is not whole", name)
