"""Decides which step is copied next. Pure."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence

import msgspec

from warmstart.keep import Policy
from warmstart.series.history import Ledger, Summary

_MOST_PASSES = 2  # a wanted step waits while this many newer ones go first


class StepOffer(msgspec.Struct, array_like=True):
    """A step as one local folder has it."""

    summary: Summary
    held: list[int]  # the positions in its index of the shards that are there


class Choice(msgspec.Struct, array_like=True):
    summary: Summary | None = None  # of the step to copy
    settled: list[Summary] = []  # are in the mirror, or are not wanted there
    trouble: str = ""  # why the newest step can never be copied


def whole_steps(offers: Sequence[StepOffer], already_sent: Callable[[Summary], Collection[int]]) -> dict[int, Summary]:
    """Give the steps of which every shard is somewhere. Of two saves under one number, the later stands."""
    held: dict[str, set[int]] = {}
    for offer in offers:
        held.setdefault(offer.summary.fingerprint, set()).update(offer.held)
    summaries = {(offer.summary.step, offer.summary.fingerprint): offer.summary for offer in offers}
    whole = {}
    for summary in sorted(summaries.values(), key=lambda summary: summary.time):
        positions = held[summary.fingerprint]
        if len(positions) == summary.shard_count or len(positions | {*already_sent(summary)}) == summary.shard_count:
            whole[summary.step] = summary
    return whole


class Chooser:
    def __init__(self, policy: Policy | None) -> None:
        self._policy = policy
        self._passes: dict[int, int] = {}  # by wanted step, how many others have gone first
        self._took_an_old_one = False
        self.hopeless: dict[str, str] = {}  # by fingerprint, why a step cannot be copied
        self.wanted: set[int] = set()

    def choose(
        self, local: Mapping[int, Summary], mirrored: Mapping[int, Summary], saved: Collection[int], *, is_last: bool
    ) -> Choice:
        """All the steps are of one history. This job has saved `saved`. If `is_last`, it may have little time left."""
        lacking = {
            step: summary for step, summary in local.items() if _is_lacking(summary, mirrored.get(step), step in saved)
        }
        copyable = {step: summary for step, summary in lacking.items() if summary.fingerprint not in self.hopeless}
        known = {**mirrored, **copyable}
        kept = Ledger(known.values()).kept_by(self._policy) | {step for step in known if not known[step].is_own}
        newest = max(known, default=None)
        self.wanted = {step for step in copyable if step in kept or step == newest}
        waiting = self.wanted | (lacking.keys() - copyable.keys())
        choice = Choice(settled=[summary for step, summary in local.items() if step not in waiting])
        if lacking and max(lacking) >= max(known, default=0):
            choice.trouble = self.hopeless.get(lacking[max(lacking)].fingerprint, "")
        if self.wanted:
            choice.summary = copyable[self._next(is_last)]
        return choice

    def _next(self, is_last: bool) -> int:
        """The newest goes first. So that saves which never let up starve no older step, those then take turns."""
        self._passes = {step: self._passes.get(step, -1) + 1 for step in self.wanted}
        overdue = [step for step, passes in self._passes.items() if passes >= _MOST_PASSES]
        self._took_an_old_one = bool(overdue) and not is_last and not self._took_an_old_one
        return min(overdue) if self._took_an_old_one else max(self.wanted)


def _is_lacking(local: Summary, mirrored: Summary | None, is_saved_now: bool) -> bool:
    if mirrored is None:
        return True
    return local.fingerprint != mirrored.fingerprint and (is_saved_now or local.time > mirrored.time)
