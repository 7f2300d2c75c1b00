"""Removes the steps that a policy does not keep, at a cost that does not grow with the steps that it does."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection

from warmstart import log
from warmstart.formats.native import run_folder
from warmstart.keep import Policy
from warmstart.run.history import Ledger
from warmstart.run.steps import Steps
from warmstart.stores.locks import Lock

_MOST_CHECKED = 16

Spared = Callable[[Ledger], Collection[int]]


class Pruner:
    """Lists the folder once. After that it goes by what the writer has done, since nobody else may write there."""

    def __init__(self, steps: Steps, policy: Policy) -> None:
        self._steps, self._policy = steps, policy
        self._ledger: Ledger | None = None

    def forget(self) -> None:
        self._ledger = None

    def prune(self, added: Collection[int], lock: Lock, spared: Spared) -> None:
        ledger, self._ledger = self._ledger, None  # a failure leaves it to be listed again
        unread = run_folder.numbers(self._steps.root) if ledger is None else added
        ledger = ledger or Ledger()
        for summary in self._steps.summaries(unread).values():
            ledger.add(summary)
        for step in self.unwanted(ledger, spared(ledger)):
            self.remove(step, ledger, lock)
        self._ledger = ledger

    def remove(self, step: int, ledger: Ledger, lock: Lock) -> None:
        started = time.monotonic()
        lock.check()
        self._steps.remove(step)
        what = f"of {self._steps.folder(step).name}"
        log.done("prune", what, ledger.summaries[step].nbytes, time.monotonic() - started)
        ledger.drop(step)

    def unwanted(self, ledger: Ledger, spared: Collection[int]) -> list[int]:
        while unwanted := ledger.summaries.keys() - ledger.kept_by(self._policy) - set(spared):
            # A step that someone has deleted by hand must not cost another its place.
            winners = sorted(ledger.winners_of(self._policy) - {max(ledger.summaries)})[:_MOST_CHECKED]
            gone = [step for step in winners if not self._steps.index(step).is_file()]
            if not gone:
                break
            for step in gone:
                ledger.drop(step)
        return sorted(unwanted)
