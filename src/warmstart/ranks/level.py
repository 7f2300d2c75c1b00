"""Refuses a save for which the ranks took their snapshots at different training steps.

That is told from torch's count of collectives, which says nothing where ranks also `send` to one another, or under JAX.
There, only a Run's step numbers tell two saves apart.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from warmstart.errors import Error
from warmstart.ranks.collectives import Counts, counts_only_collectives
from warmstart.ranks.coordinator import Coordinator


class Moment(NamedTuple):
    """When a rank captured its state."""

    collectives: Counts
    is_snapshot: bool  # it has trained on since. Ranks that block are held at one step by the job's collectives


def check_level(ranks: Coordinator, own: Moment, topic: str) -> None:
    """Raise if the job ran a collective between two ranks' moments. Call this within `together`."""
    moments = ranks.gather(own, Moment)
    apart = ranks.broadcast(lambda: _early_and_late(moments), tuple[int, int] | None)
    if apart is not None and not ranks.any(not counts_only_collectives()):
        raise Error(
            f"the {topic} was not made, because it could mix two training steps: the job ran a collective after rank "
            f"{apart[0]} asked for it and before rank {apart[1]} did. Every rank must save at the same place. To save "
            "by the clock, use Run(every=timedelta(...)), whose ranks agree on a step."
        )


def _early_and_late(moments: Sequence[Moment]) -> tuple[int, int] | None:
    first: dict[str, tuple[int, int]] = {}
    for rank, moment in enumerate(moments) if any(moment.is_snapshot for moment in moments) else ():
        for group, count in moment.collectives.items():
            other_count, other = first.setdefault(group, (count, rank))
            if count != other_count:
                return (other, rank) if other_count < count else (rank, other)
    return None
