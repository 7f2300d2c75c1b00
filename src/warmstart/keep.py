"""Which of a run's steps to keep. Policies are values, and `a | b` keeps what either would."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal, NamedTuple

__all__ = ["Mode", "Policy", "best", "every", "last", "within"]

Mode = Literal["min", "max"]  # whether the lowest value of a metric is the best, or the highest

_MetricsByStep = Mapping[int, Mapping[str, Any]]  # each step's metrics
_Times = Mapping[int, float]  # when each was saved, in seconds since the epoch
_Choose = Callable[[_MetricsByStep, _Times], set[int]]
_LOWER_IS_BETTER = {"loss", "error", "err", "perplexity", "ppl", "nll", "mse", "mae", "rmse", "wer", "cer", "fid"}
_HIGHER_IS_BETTER = {"accuracy", "acc", "reward", "f1", "auc", "auroc", "precision", "recall", "bleu", "rouge", "psnr"}
_IN_DOUBT = {"neg", "negative", "minus", "inverse", "inv", "drop", "gap", "delta", "diff", "std", "var", "scale"}


class _Ranking(NamedTuple):
    metric: str
    n: int
    mode: Mode


@dataclass(frozen=True, slots=True)
class _Rule:
    text: str
    choose: _Choose
    reason: str  # for a step that it keeps
    is_a_contest: bool = False  # it keeps some steps in the place of others
    is_for_good: bool = False  # what it has once kept, it always will
    ranking: _Ranking | None = None


@dataclass(frozen=True, slots=True, repr=False)
class Policy:
    """A rule for which steps of a run, or versions of a feed, stay when the others are pruned.

    Make one with `last`, `every`, `best` or `within`. `a | b` keeps what either would.
    """

    _rules: tuple[_Rule, ...]

    def kept(self, steps: _MetricsByStep, times: _Times | None = None) -> set[int]:
        """Return the steps that this policy keeps, and change nothing.

        `steps` maps each step's number to its metrics. `times` maps it to when it was saved, in seconds since the
        epoch. Only `within` looks at those, and it keeps a step that has none.
        """
        return set().union(*(rule.choose(steps, times or {}) for rule in self._rules))

    def __or__(self, other: Policy) -> Policy:
        if not isinstance(other, Policy):
            return NotImplemented
        return Policy(self._rules + other._rules)

    def __repr__(self) -> str:
        return " | ".join(rule.text for rule in self._rules)


def _positive(n: int) -> None:
    if not isinstance(n, int) or n < 1:
        raise ValueError(f"n is a whole number from 1 up, not {n!r}")


def _is_a_number(score: object) -> bool:
    return isinstance(score, (int, float)) and not math.isnan(score)


def _mode_by_name(metric: str) -> Mode | None:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", metric)  # as in valLoss
    words = {re.sub(r"(?<=ss)es$|(?<!s)s$", "", word) for word in re.findall(r"f1|[a-z]+", spaced.lower())}
    is_lower, is_higher = bool(words & _LOWER_IS_BETTER), bool(words & _HIGHER_IS_BETTER)
    return None if is_lower == is_higher or words & _IN_DOUBT else "min" if is_lower else "max"


def last(n: int) -> Policy:
    """Keep the newest `n` steps.

    Raises ValueError unless `n` is a whole number from 1 up.
    """
    _positive(n)

    def choose(steps: _MetricsByStep, times: _Times) -> set[int]:
        return set(sorted(steps)[-n:])

    return Policy((_Rule(f"keep.last({n})", choose, f"one of the last {n}", is_a_contest=True),))


def every(n: int) -> Policy:
    """Keep the steps whose number is a multiple of `n`.

    Raises ValueError unless `n` is a whole number from 1 up.
    """
    _positive(n)

    def choose(steps: _MetricsByStep, times: _Times) -> set[int]:
        return {step for step in steps if step % n == 0}

    return Policy((_Rule(f"keep.every({n})", choose, f"a multiple of {n}", is_for_good=True),))


def best(metric: str, n: int = 1, mode: Mode | None = None) -> Policy:
    """Keep the `n` steps that are best by a metric.

    `metric` is its name, as given to `Run.save` or `Run.note`. `mode` is "min" if the lowest value is the best, and
    "max" if the highest is. It may be left out where the name says which, as with loss, error and perplexity, or
    accuracy, reward and f1. NaN is never the best, and of equal steps the earlier wins. While no step has the metric at
    all, every step is kept, so that a misspelt name deletes nothing.

    Raises ValueError unless `n` is a whole number from 1 up, and `mode` is one of those two or follows from the name.
    """
    _positive(n)
    if mode is None and (mode := _mode_by_name(metric)) is None:
        raise ValueError(f"is the lowest {metric!r} the best, or the highest? Pass mode='min' or mode='max'.")
    if mode not in ("min", "max"):
        raise ValueError(f"mode is 'min' or 'max', not {mode!r}")

    def choose(steps: _MetricsByStep, times: _Times) -> set[int]:
        scores = {step: metrics[metric] for step, metrics in steps.items() if metric in metrics}
        if not scores:
            return set(steps)
        sign = 1 if mode == "min" else -1
        ranked = [(sign * score, step) for step, score in scores.items() if _is_a_number(score)]
        return {step for _, step in sorted(ranked)[:n]}

    text, ranking = f"keep.best({metric!r}, {n}, {mode!r})", _Ranking(metric, n, mode)
    return Policy((_Rule(text, choose, f"best {metric}", is_a_contest=True, ranking=ranking),))


def within(age: timedelta) -> Policy:
    """Keep the steps that were saved no longer ago than `age`, by the clock of the machine that prunes.

    Raises TypeError if `age` is not a timedelta, and ValueError if it is not above zero.
    """
    if not isinstance(age, timedelta):
        raise TypeError(f"age is a timedelta, not {age!r}")
    if age <= timedelta(0):
        raise ValueError(f"age must be above zero, not {age!r}")

    def choose(steps: _MetricsByStep, times: _Times) -> set[int]:
        oldest = time.time() - age.total_seconds()
        return {step for step in steps if times.get(step, math.inf) >= oldest}

    return Policy((_Rule(f"keep.within({age!r})", choose, f"saved within {age}"),))
