"""Which of a run's steps to keep. Policies are values, and `a | b` keeps what either would."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

__all__ = ["Policy", "best", "every", "last"]

_Steps = Mapping[int, Mapping[str, Any]]  # each step's metrics


@dataclass(frozen=True, slots=True, repr=False)
class Policy:
    _text: str
    _choose: Callable[[_Steps], set[int]]
    _winners: Callable[[_Steps], set[int]] = lambda steps: set()  # those kept in the place of others

    def kept(self, steps: _Steps) -> set[int]:
        """Return the steps to keep, given each step's metrics."""
        return self._choose(steps)

    def __or__(self, other: Policy) -> Policy:
        if not isinstance(other, Policy):
            return NotImplemented
        return Policy(
            f"{self!r} | {other!r}",
            lambda steps: self.kept(steps) | other.kept(steps),
            lambda steps: self._winners(steps) | other._winners(steps),
        )

    def __repr__(self) -> str:
        return self._text


def _positive(n: int) -> None:
    if not isinstance(n, int) or n < 1:
        raise ValueError(f"n is a whole number from 1 up, not {n!r}")


def last(n: int) -> Policy:
    """Keep the newest n steps."""
    _positive(n)

    def choose(steps: _Steps) -> set[int]:
        return set(sorted(steps)[-n:])

    return Policy(f"keep.last({n})", choose, choose)


def every(n: int) -> Policy:
    """Keep the steps whose number is a multiple of n."""
    _positive(n)
    return Policy(f"keep.every({n})", lambda steps: {step for step in steps if step % n == 0})


def best(metric: str, n: int = 1, mode: str = "min") -> Policy:
    """Keep the n steps with the lowest ("min") or highest ("max") metric. NaN is never the best.

    While no step has the metric at all, every step is kept, so that a misspelt name deletes nothing.
    """
    _positive(n)
    if mode not in ("min", "max"):
        raise ValueError(f"mode is 'min' or 'max', not {mode!r}")

    def choose(steps: _Steps) -> set[int]:
        scores = {step: metrics[metric] for step, metrics in steps.items() if metric in metrics}
        if not scores:
            return set(steps)
        sign = 1 if mode == "min" else -1
        ranked = [(sign * x, step) for step, x in scores.items() if isinstance(x, (int, float)) and not math.isnan(x)]
        return {step for _, step in sorted(ranked)[:n]}

    return Policy(f"keep.best({metric!r}, {n}, {mode!r})", choose, choose)
