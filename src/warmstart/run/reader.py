"""The methods of a Run that take no lock and change nothing."""

from __future__ import annotations

import math
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from warmstart import keep as policies
from warmstart.keep import Mode
from warmstart.run import reading
from warmstart.series import head
from warmstart.series.kinds import SET_ASIDE
from warmstart.series.runs import RunFolder
from warmstart.stores import underway


class RunReader:
    def __init__(self, steps: RunFolder, mirror: RunFolder | None) -> None:
        self._steps, self._far = steps, mirror

    def steps(self) -> list[int]:
        """List the committed steps in `directory`, oldest first, once this process's own save to it has ended."""
        underway.settle(self._steps.root)
        return [entry.step for entry in head.live_entries(self._steps)]

    def folders(self) -> dict[str, str]:
        """Map each step folder's name to "committed", "unfinished", "no index", "unreadable" or "set aside"."""
        underway.settle(self._steps.root)
        strays, statuses = head.strays_in(self._steps), self._steps.statuses()
        found = {entry.name: SET_ASIDE if entry.step in strays else statuses[entry] for entry in statuses}
        return found | {entry.name: SET_ASIDE for entry in self._steps.set_aside_entries()}

    def path(self, step: int) -> str:
        """Return a step's folder, which `load`, `restore` and `open` accept.

        `step` is its number, and need not exist. The folder is the mirror's if only that has the step.
        """
        found = None if self._far is None else self._homes().find(step)
        return (self._steps if found is None else found.home).folder(step).path

    def latest(self) -> int | None:
        """Return the run's head, or None. A resume tries that step first, unless it is partial."""
        return self._homes().latest()

    def metrics(self) -> dict[int, dict[str, Any]]:
        """Map each committed step of either home to its metrics, oldest first."""
        return {step: found.summary.metrics() for step, found in self._homes().find_all().items()}

    def best(self, metric: str, mode: Mode | None = None) -> int | None:
        """Return the best step of either home by a metric, or None if no step has a number for it.

        `metric` is its name. `mode` is "min" if the lowest value is the best, and "max" if the highest is. It may be
        left out where the name says which, as in `keep.best`. Raises ValueError if it does not, or for any other mode.
        """
        scores = {step: found.summary.scores() for step, found in self._homes().find_all().items()}
        scored = {step: each for step, each in scores.items() if metric in each}
        if not scored and mode is None:
            return None
        return min(policies.best(metric, 1, mode).kept(scored), default=None)

    def follow(self, timeout: float | timedelta | None = None) -> Iterator[int]:
        """Yield the steps that are committed, and then each new one.

        It ends once `timeout`, in seconds or as a timedelta, has passed without a new step, and by default never. A
        step that is pruned before its turn comes is left out. Raises ValueError if `timeout` is negative.
        """
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        if seconds is not None and not seconds >= 0:
            raise ValueError(f"timeout is a number of seconds from 0 up, not {timeout!r}")
        underway.settle(self._steps.root)
        return reading.follow(self._steps, self._far, math.inf if seconds is None else seconds)

    def _homes(self) -> reading.RunCopies:
        underway.settle(self._steps.root)
        return reading.RunCopies(self._steps, self._far)
