"""Chooses the interval for "auto": the one at which saving and redoing cost least together."""

from __future__ import annotations

import math
import statistics
import time
from collections import deque
from collections.abc import Sequence

from warmstart import log
from warmstart.run.timekeeper import FAILURES_KEPT
from warmstart.saving.pending import Pending
from warmstart.series.timesheet import Cost, Timesheet

# Llama 3's training met 419 failures in 54 days on 16,384 GPUs. A small job sooner dies of something else.
_FAILURE_OF_A_RANK_S, _FAILURE_OF_ANY_JOB_S = 50_000 * 3600.0, 6 * 3600.0
_WEIGHT_OF_THE_GUESS = 0.5  # in failures
_GUESSED_BYTES_PER_S, _GUESSED_LEAST_S = 4e9, 0.005
_NEWS = 1.5  # the factor by which the interval changes before the log says so again


def best_interval_s(cost_s: float, between_failures_s: float) -> float:
    """Young's rule, with Daly's terms for a cost that is not small."""
    ratio = cost_s / (2 * between_failures_s)
    if ratio >= 1:
        return between_failures_s
    return math.sqrt(2 * cost_s * between_failures_s) * (1 + math.sqrt(ratio) / 3 + ratio / 9) - cost_s


def time_between_failures_s(failures: Sequence[float], uptime_s: float, ranks: int) -> float:
    """The guess and the run's own mean are averaged as logarithms, since they may lie orders of magnitude apart."""
    guess_s = min(_FAILURE_OF_A_RANK_S / ranks, _FAILURE_OF_ANY_JOB_S)
    if not failures:
        return max(guess_s, uptime_s)
    since_s, count = (failures[0], len(failures) - 1) if len(failures) >= FAILURES_KEPT else (0.0, len(failures))
    seen_s, share = max(uptime_s - since_s, 1e-3) / count, count / (count + _WEIGHT_OF_THE_GUESS)
    return float(seen_s**share * guess_s ** (1 - share))


class AutoInterval:
    """A save costs its stall, and whatever the steps beside it take longer than usual."""

    def __init__(self, option: str, ranks: int) -> None:
        self._option, self._ranks = option, ranks
        self._guess: Cost | None = None
        self._costs: deque[Cost] = deque(maxlen=5)
        self._calm_steps_s: deque[float] = deque(maxlen=15)
        self._under_way: _Measure | None = None
        self._told_s = 0.0

    def note_size(self, nbytes: int) -> None:
        lost_s = _GUESSED_LEAST_S + nbytes / _GUESSED_BYTES_PER_S
        self._guess = Cost(lost_s, lost_s)

    def note_save(self, stall_s: float, pending: Pending) -> None:
        self._conclude()
        self._under_way = _Measure(stall_s, pending)

    def note_step(self, step_s: float) -> None:
        if (measure := self._under_way) is None:
            self._calm_steps_s.append(step_s)
            return
        measure.steps_s += step_s
        measure.steps += 1
        if measure.behind_s is not None:
            self._conclude()

    def _conclude(self) -> None:
        measure, self._under_way = self._under_way, None
        if measure is not None and measure.behind_s is not None:
            usual_s = statistics.median(self._calm_steps_s or [math.inf])
            slowed_s = min(max(measure.steps_s - max(measure.steps, 1) * usual_s, 0.0), measure.behind_s)
            self._costs.append(Cost(measure.stall_s + slowed_s, measure.stall_s + measure.behind_s))

    def choose_s(self, sheet: Timesheet, failures: Sequence[float]) -> float:
        """It is never shorter than a save takes, since the next would only wait."""
        if self._costs:
            lost_s = statistics.median_low(each.lost_s for each in self._costs)
            duration_s = statistics.median_low(each.duration_s for each in self._costs)
            sheet.costs[self._option] = Cost(lost_s, duration_s)
        if (cost := sheet.costs.get(self._option, self._guess)) is None:
            return math.inf
        between_s = time_between_failures_s(failures, sheet.uptime_s, self._ranks)
        interval_s = max(best_interval_s(max(cost.lost_s, 0.0), between_s), cost.duration_s)
        if not self._told_s / _NEWS < interval_s < self._told_s * _NEWS:
            self._told_s = interval_s
            log.logger.info(
                '%s="auto" has chosen %s: each %s %s, and a failure is expected every %s',
                self._option,
                log.duration(interval_s),
                "is guessed to cost" if cost is self._guess else "costs",
                log.duration(cost.lost_s),
                log.duration(between_s),
            )
        return interval_s


class _Measure:
    def __init__(self, stall_s: float, pending: Pending) -> None:
        self.stall_s, self.steps_s, self.steps = stall_s, 0.0, 0
        self.behind_s: float | None = None
        self._started = time.monotonic()
        pending.add_done_callback(self._note_end)

    def _note_end(self, _: Pending) -> None:
        self.behind_s = time.monotonic() - self._started
