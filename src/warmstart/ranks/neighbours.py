"""Decides how a snapshot gets onto a second node. Pure.

A rank's *counterpart* on another node has the same place among the ranks there. What all its counterparts have too,
each of them keeps from its own state. The rest is sent to its *neighbour*, the counterpart on the next node.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from warmstart.ranks.planner import Assignment, Inventory, Replicated


class Nodes:
    def __init__(self, leaders: Sequence[int]) -> None:
        """`leaders` has for each rank the lowest that shares its memory."""
        by_leader: dict[int, list[int]] = {}
        for rank, leader in enumerate(leaders):
            by_leader.setdefault(leader, []).append(rank)
        self.leaders, self.members = leaders, list(by_leader.values())
        self._places = {rank: (node, at) for node, ranks in enumerate(self.members) for at, rank in enumerate(ranks)}

    def place_of(self, rank: int) -> int:
        return self._places[rank][1]

    def beside(self, rank: int) -> list[int]:
        """List the ranks of this one's node."""
        return self.members[self._places[rank][0]]

    def counterparts(self, rank: int) -> Iterator[int]:
        node, place = self._places[rank]
        for distance in range(1, len(self.members)):
            ranks = self.members[(node + distance) % len(self.members)]
            yield ranks[place % len(ranks)]

    def neighbour_of(self, rank: int) -> int:
        return next(self.counterparts(rank))


def assign_copies(reports: Sequence[Inventory], assignments: Sequence[Assignment], nodes: Nodes) -> None:
    for rank, assignment in enumerate(assignments if len(nodes.members) > 1 else []):
        own, shared, pieces = reports[rank], assignment.shared, assignment.pieces
        for other in map(reports.__getitem__, nodes.counterparts(rank)):
            shared = [name for name in shared if other.whole.get(name) == own.whole[name]]
            pieces = [name for name in pieces if _piece_in(other, name) == _piece_in(own, name)]
            if not shared and not pieces:
                break
        else:
            assignment.replicated = Replicated(shared, pieces)
            for counterpart in nodes.counterparts(rank):
                assignments[counterpart].copies.append(assignment.replicated)


def _piece_in(report: Inventory, name: str) -> object:
    placed = report.on_submesh.get(name)
    return report.parts.get(name), placed and placed.digest
