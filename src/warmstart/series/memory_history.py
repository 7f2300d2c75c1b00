"""Decides which snapshots in memory a run may go on from. Pure."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import NamedTuple

from warmstart.series.history import History, Kinship, Summary
from warmstart.series.memory_folder import Heading


class Candidate(NamedTuple):
    """A snapshot is training that has gone on from a step, and the run's history goes on from that step."""

    snapshot: Summary
    base: Summary | None  # None if the run has no step yet
    is_owed: bool  # it was on its way to the disk, and never got there
    has_diverged: bool

    @property
    def is_on_disk(self) -> bool:
        return self.base is not None and self.base.save == self.snapshot.save


def candidates(
    headings: Iterable[Heading], history: History, numbers: Collection[int], *, is_mirror_away: bool = False
) -> list[Candidate]:
    """List the best first. One that is owed goes before later ones, or its step would never be saved."""
    latest = {each.summary.save: each for each in sorted(headings, key=lambda each: each.summary.revision)}
    found = [_candidate(latest[save], history, numbers, is_mirror_away) for save in sorted(latest, reverse=True)]
    return sorted((each for each in found if each is not None), key=lambda each: not each.is_owed)


def _candidate(heading: Heading, history: History, numbers: Collection[int], is_mirror_away: bool) -> Candidate | None:
    snapshot, parent, head = heading.summary, heading.parent, history.head
    if snapshot.is_partial or snapshot.turn < history.latest.turn:
        return None
    if head is None:
        follows = is_mirror_away or (parent is None and not numbers)
        base = parent
    elif head.is_partial:  # which a resume passes over
        has_step_before = parent is not None and parent.step < head.step and parent.kinship(head) is Kinship.FAMILY
        follows = snapshot.time > head.time and (has_step_before or (parent is None and len(numbers) == 1))
        base = parent
    else:
        follows = snapshot.save >= head.save and snapshot.kinship(head) is Kinship.FAMILY
        base = parent if is_mirror_away and parent is not None and parent.save > head.save else head
    is_owed = heading.is_for_disk and (base is None or base.save != snapshot.save)
    return Candidate(snapshot, base, is_owed, heading.has_diverged) if follows else None
