"""Removes the steps that a policy does not keep, at a cost that does not grow with the steps that it does."""

from __future__ import annotations

from typing import Any

from warmstart.formats.native import run_folder
from warmstart.keep import Policy
from warmstart.run.steps import Steps
from warmstart.stores.locks import Lock

_MOST_CHECKED = 16


class Pruner:
    """Lists the folder once. After that it goes by what the writer has done, since nobody else may write there."""

    def __init__(self, steps: Steps, policy: Policy) -> None:
        self._steps, self._policy = steps, policy
        self._metrics: dict[int, dict[str, Any]] | None = None  # of our own steps, the only ones ever pruned

    def forget(self) -> None:
        self._metrics = None

    def prune(self, newest: int, lock: Lock) -> None:
        known, self._metrics = self._metrics, None  # a failure leaves it to be listed again
        unread = run_folder.numbers(self._steps.root) if known is None else [newest]
        known = known or {}
        known.update({step: metrics for step in unread if (metrics := self._steps.metrics(step)) is not None})
        for step in self._unwanted(known, newest):
            lock.check()
            self._steps.remove(step)
            del known[step]
        self._metrics = known

    def _unwanted(self, known: dict[int, dict[str, Any]], newest: int) -> list[int]:
        while unwanted := known.keys() - self._policy.kept(known) - {newest}:
            # A step that someone has deleted by hand must not cost another its place.
            winners = sorted(self._policy._winners(known) - {newest})[:_MOST_CHECKED]
            gone = [step for step in winners if not self._steps.index(step).is_file()]
            if not gone:
                break
            for step in gone:
                del known[step]
        return sorted(unwanted)
