"""Tells a new best, for the metrics by which a run's policies rank its steps."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from warmstart import keep
from warmstart.keep import Policy
from warmstart.series.history import Summary


class BestScores:
    def __init__(self, policies: Iterable[Policy | None]) -> None:
        rankings = {rule.ranking for policy in policies if policy for rule in policy._rules if rule.ranking}
        self.metrics = {ranking.metric for ranking in rankings}
        self._policies = {ranking: keep.best(*ranking) for ranking in rankings}
        self._best: dict[int, dict[str, Any]] = {}  # the steps that lead by any of them

    def clear(self) -> None:
        self._best = {}

    def add(self, summary: Summary) -> None:
        if self.metrics:
            steps = self._best | {summary.step: summary.scores()}
            self._best = {step: steps[step] for step in self._leading(steps)}

    @property
    def unscored(self) -> set[str]:
        return self.metrics - {name for scores in self._best.values() for name in scores}

    def is_beaten_by(self, step: int, scores: Mapping[str, Any]) -> bool:
        return step in self._leading(self._best | {step: dict(scores)})

    def _leading(self, steps: dict[int, dict[str, Any]]) -> set[int]:
        return {
            step
            for ranking, policy in self._policies.items()
            for step in policy.kept(steps)
            if ranking.metric in steps[step]
        }
