"""Ranks whose folder is local to their node: which of them share one, and a save that is committed in each."""

from __future__ import annotations

import contextlib
import os
import secrets
from collections.abc import Sequence
from typing import Any

import msgspec

from warmstart.engine.folder import Written, unique_suffix
from warmstart.engine.saving import SaveRequest
from warmstart.formats.native.folder_index import FolderManifest
from warmstart.ranks.coordinator import Coordinator
from warmstart.ranks.job import RanksJob, Receipt
from warmstart.ranks.planner import Assignment, Inventory, plan_team
from warmstart.stores.local import LocalPath
from warmstart.stores.paths import StorePath

_PROBE = ".probe-"
_TOKEN_BYTES = 8  # follow that in a probe's name, as two hex digits each


def find_leaders(folder: StorePath, coordinator: Coordinator) -> list[int]:
    """Give for each rank the lowest rank that has the same folder. Call this within a meeting.

    Paths prove nothing: one path is another folder on each node, and two may lead to one. So the ranks race to make
    a file, and those that find it made share its maker's folder.
    """
    if coordinator.size == 1:
        return [0]
    if not isinstance(folder, LocalPath):
        return list(coordinator.exchange(folder.identity, _lowest_of_equals))
    probe = folder.child(_PROBE + coordinator.lead(lambda: secrets.token_hex(_TOKEN_BYTES)))
    try:
        coordinator.agree(lambda: _make_first(probe, coordinator.rank))
        return list(coordinator.exchange(lambda: _maker_of(probe), _lowest_of_equals))
    finally:
        with contextlib.suppress(OSError):
            probe.remove()


def _make_first(probe: LocalPath, rank: int) -> None:
    probe.parent().make_folder()
    with contextlib.suppress(FileExistsError), open(probe.path, "x") as file:
        file.write(str(rank))


def _maker_of(probe: LocalPath) -> str:
    with open(probe.path) as file:
        return file.read()


def _lowest_of_equals(marks: list[str]) -> list[list[int]]:
    lowest: dict[str, int] = {}
    leaders = [lowest.setdefault(mark, rank) for rank, mark in enumerate(marks)]
    return [leaders] * len(marks)


def clear_probes(folder: StorePath) -> None:
    """Remove those of jobs that were killed as they started. The caller holds the folder's lock."""
    for name in folder.entries():
        is_probe = name.startswith(_PROBE) and len(name) == len(_PROBE) + 2 * _TOKEN_BYTES
        if is_probe and isinstance(folder, LocalPath):
            with contextlib.suppress(OSError):
                os.unlink(folder.child(name).path)


class _Drawn(msgspec.Struct, array_like=True):
    """An index that is yet to be written."""

    manifest: bytes
    written: list[Written]
    in_pieces: list[str]


class NodesJob(RanksJob):
    """Each folder gets the shards of its own ranks, and from its leader the index of all of them.

    Leaders `claim` as they prepare. Rank 0's `commit` only draws the index up, and each then calls `commit_here`.
    """

    def __init__(self, request: SaveRequest, coordinator: Coordinator, leaders: list[int]) -> None:
        super().__init__(request, coordinator)
        self.leaders = leaders
        self._drawn: _Drawn | None = None

    def claim(self) -> None:
        self._write.begin(self.request.lock)

    def plan(self, reports: Sequence[Any]) -> list[Assignment]:
        self._plan = plan_team(msgspec.convert(reports, list[Inventory]), unique_suffix())  # to be free in every folder
        return self._plan.assignments

    def write(self, share: Any) -> Receipt:
        outcome = super().write(share)
        present = self.folder.entries()
        for name, shard in outcome.written.shards.items():  # the other leaders cannot look
            if not shard.nbytes and name in present:
                shard.nbytes = present[name].size_bytes
        return outcome

    def commit(self, outcomes: Sequence[Any]) -> None:
        manifest, written = self._draw_up(outcomes)
        manifest.node_local = True
        self._drawn = _Drawn(msgspec.json.encode(manifest), written, self._plan.in_pieces)

    def for_leaders(self, reports: list[None]) -> list[_Drawn | None]:
        return [self._drawn if leader == rank else None for rank, leader in enumerate(self.leaders)]

    def commit_here(self, message: Any) -> None:
        drawn = msgspec.convert(message, _Drawn)
        manifest = msgspec.json.decode(drawn.manifest, type=FolderManifest)
        here = [rank for rank, leader in enumerate(self.leaders) if leader == self._rank]
        self._write.commit(manifest, drawn.written, drawn.in_pieces, here=here)
