"""Decides which step is copied next. Pure."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Sequence

import msgspec

from warmstart.series.history import Summary
from warmstart.series.ledger import Ledger

_MOST_PASSES = 2  # a wanted step waits while this many newer ones go first


class StepOffer(msgspec.Struct, array_like=True):
    """A step as one local folder has it."""

    summary: Summary
    held: list[int]  # the positions in its index of the shards that are there


class Choice(msgspec.Struct, array_like=True):
    summary: Summary | None = None  # of the step to copy
    settled: list[int] = []  # the steps that have been found to be in the mirror, or not to be wanted there
    trouble: str = ""  # why the newest step can never be copied


def whole_save(offers: Sequence[StepOffer], already_sent: Callable[[Summary], Collection[int]]) -> Summary | None:
    """Of the saves that are offered under one number, give the latest of which every shard is somewhere."""
    in_order = sorted((offer.summary for offer in offers), key=lambda each: (each.time, each.revision))
    for summary in reversed({each.fingerprint: each for each in in_order}.values()):
        held = {at for offer in offers if offer.summary.fingerprint == summary.fingerprint for at in offer.held}
        if len(held) == summary.shard_count or len(held | {*already_sent(summary)}) == summary.shard_count:
            return summary
    return None


class Backlog:
    """The steps that the mirror lacks. Only `sift` looks at them all, so a long one is worked off at an even pace."""

    def __init__(self) -> None:
        self.lacking: dict[int, Summary] = {}
        self._queue: deque[int] = deque()  # oldest first
        self._since: dict[int, int] = {}  # the turn at which each was first wanted
        self._turn = 0
        self._took_an_old_one = False

    def sift(self, mirrored: Ledger) -> list[int]:
        """Drop the steps that the mirror would not keep, and give them."""
        wanted = mirrored.wanted_among({step: each for step, each in self.lacking.items() if each.is_own})
        unwanted = [step for step, each in self.lacking.items() if each.is_own and step not in wanted]
        for step in unwanted:
            del self.lacking[step]
        self._queue = deque(sorted(self.lacking))
        self._since = {step: self._since.get(step, self._turn) for step in self._queue}
        return unwanted

    def take(self, *, is_last: bool) -> Summary | None:
        """The newest goes first. So that saves which never let up starve no older step, those then take turns.

        If `is_last`, the job may have little time left.
        """
        if not self._queue:
            return None
        is_overdue = self._turn - self._since[self._queue[0]] >= _MOST_PASSES
        self._took_an_old_one = is_overdue and not is_last and not self._took_an_old_one
        self._turn += 1
        return self.lacking.pop(self._queue.popleft() if self._took_an_old_one else self._queue.pop())
