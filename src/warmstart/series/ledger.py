"""Decides which steps of a series stay. Pure, except that a caller may offer a way to look for NaN."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from warmstart.keep import Policy
from warmstart.series.history import Summary

NEWEST, FINITE, A_BASE = "newest", "newest with finite weights", "a kept delta needs it"
PARTIAL = "partial"
CountNotFinite = Callable[[int], int | None]  # reads a step that has recorded no count


def last_finite(newest_first: Iterable[tuple[int, int | None]]) -> Iterator[int]:
    """Of steps with the bytes of their tensors that hold NaN or infinity, give each with fewer than all later ones.

    Some states always have a few, as in a mask. It is a rise that shows that training has gone wrong.
    """
    fewest = None
    for step, count in newest_first:
        if count is not None and fewest is not None and count < fewest:
            yield step
        if count is not None:
            fewest = count if fewest is None else min(fewest, count)
        if fewest == 0:
            return


class Ledger:
    """A series' own steps, and what a policy makes of them. The newest always stays, as does the newest finite one.

    A partial step stays too, and takes the place of no other, since a resume passes over it.

    A step that is kept for good and has lost every contest is no longer looked at. So a verdict takes no longer as
    such steps pile up.
    """

    def __init__(
        self, policy: Policy | None, summaries: Iterable[Summary] = (), count: CountNotFinite = lambda step: None
    ) -> None:
        self._policy, self._count = policy, count
        self.summaries: dict[int, Summary] = {}
        self._scores: dict[int, dict[str, Any]] = {}  # of the steps that are still looked at
        self._times: dict[int, float] = {}
        self._counts: dict[int, int | None] = {}
        self._has_deltas = False
        self._kept: set[int] | None = None  # the last verdict, until a step comes or a kept one goes
        self.winners: set[int] = set()  # by that verdict, those that are kept in the place of others
        for summary in summaries:
            self.add(summary)

    def add(self, summary: Summary) -> None:
        step, old = summary.step, self.summaries.get(summary.step)
        if old is not None and old.save != summary.save:
            self.drop(step)
        if summary.is_own and summary.is_partial:
            self.summaries[step] = summary
        elif summary.is_own:
            self.summaries[step], self._times[step], self._scores[step] = summary, summary.time, summary.scores()
            self._has_deltas |= summary.is_delta
            self._kept = None

    def drop(self, step: int) -> None:
        for table in (self.summaries, self._scores, self._times, self._counts):
            table.pop(step, None)
        if step in self.winners:  # one that had lost to it may win now
            self._scores = _scores_of(self.summaries)
            self.winners = set()
        if self._kept is not None and step in self._kept:
            self._kept = None

    def wanted_among(self, newcomers: Mapping[int, Summary]) -> set[int]:
        """Tell which of some steps would stay if they were added."""
        rivals = _scores_of(newcomers)
        if self._policy is None or not rivals:
            return set(newcomers)
        scores = self._scores | rivals
        times = {step: (newcomers.get(step) or self.summaries[step]).time for step in scores}
        kept = {*self._policy.kept(scores, times), max(scores), *self._last_finite(scores, newcomers, may_read=False)}
        return newcomers.keys() - (rivals.keys() - kept)

    def unwanted(self, spared: Collection[int] = ()) -> list[int]:
        """Give the steps to remove, in an order in which each that is left can be read at any moment."""
        if self._policy is None or not self._scores:
            return []
        if self._kept is None:
            self._kept = self._judge(self._policy)
        unwanted = self._scores.keys() - self._kept - set(spared)
        if not self._has_deltas:
            return sorted(unwanted)
        is_a_base, newest_first = False, []
        for step in sorted(self.summaries, reverse=True):
            if is_a_base or step not in unwanted:
                is_a_base = self.summaries[step].is_delta
            else:
                newest_first.append(step)
        return newest_first

    def _judge(self, policy: Policy) -> set[int]:
        chosen = [(rule, rule.choose(self._scores, self._times)) for rule in policy._rules]
        kept = set().union(*(steps for _, steps in chosen))
        self.winners = {max(self._scores)}.union(*(steps for rule, steps in chosen if rule.is_a_contest))
        self.winners.update(self._last_finite(self._scores, {}, may_read=len(kept | self.winners) < len(self._scores)))
        for step in set().union(*(steps for rule, steps in chosen if rule.is_for_good)) - self.winners:
            del self._scores[step]
        return kept | self.winners

    def _last_finite(self, steps: Collection[int], newcomers: Mapping[int, Summary], *, may_read: bool) -> list[int]:
        def count_of(step: int) -> int | None:
            count = (newcomers.get(step) or self.summaries[step]).not_finite
            if count is None and may_read and step not in self._counts:
                self._counts[step] = self._count(step)
            return self._counts.get(step) if count is None else count

        return list(last_finite((step, count_of(step)) for step in sorted(steps, reverse=True)))

    def reasons(self) -> dict[int, list[str]]:
        """Say why each step stays. A step that may go has no reason."""
        assert self._policy is not None
        scores = _scores_of(self.summaries)
        newest = max(scores, default=None)
        reasons: dict[int, list[str]] = {step: [NEWEST] if step == newest else [] for step in scores}
        for rule in self._policy._rules:
            metric = None if rule.ranking is None else rule.ranking.metric
            for step in rule.choose(scores, self._times):
                if metric is None:
                    reasons[step].append(rule.reason)
                elif metric in scores[step]:
                    reasons[step].append(f"{rule.reason} ({scores[step][metric]:.6g})")
                else:
                    reasons[step].append(f"no step has {metric}")
        unwanted = set(self.unwanted())
        for step in reasons.keys() - unwanted:
            reasons[step] = reasons[step] or [FINITE if step in self.winners else A_BASE]
        return {step: reasons.get(step, [PARTIAL]) for step in self.summaries}


def _scores_of(summaries: Mapping[int, Summary]) -> dict[int, dict[str, Any]]:
    return {step: summary.scores() for step, summary in summaries.items() if not summary.is_partial}
