"""Puts Lightning's save before a SLURM requeue off until the batch has ended on every rank.

Its own handler saves wherever the signal finds the job, which may be half way through an optimizer's step.
"""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

from warmstart.integrations.trainer_ranks import TrainerRanks
from warmstart.ranks.vote import SaveVote, Wish
from warmstart.runtime.signals import Listening, is_main_thread
from warmstart.runtime.threads import Latch, start_thread

_PATIENCE_S = 5.0  # with a validation, which may outlast the time that the job has left


class Requeue:
    def __init__(self) -> None:
        self.is_agreed = False  # the save under way is one to which all ranks come
        self._vote: SaveVote | None = None
        self._is_wanted = self._is_overdue = False

    @contextlib.contextmanager
    def put_off(self, trainer: Any, ranks: TrainerRanks) -> Iterator[None]:
        number = _signal_of(trainer)
        if number is None:
            yield
            return
        self._trainer, self._number, self._stock = trainer, number, signal.getsignal(number)
        self._has_ended, listening = Latch(), Listening([number])
        self._vote = vote = ranks.vote(lambda: Wish.SAVE if self._is_wanted else Wish.NONE)
        try:
            listening.start(self._hear)
            yield
            if ranks.any(self._is_wanted):
                self._carry_out(is_agreed=True)
        finally:
            self._has_ended.set()
            listening.stop()
            vote.close()
            self._vote = None

    def after_a_batch(self, batches: int) -> None:
        if self._vote is not None and self._vote.granted_at(batches, is_urgent=self._is_wanted):
            self._carry_out(is_agreed=True)

    def _hear(self) -> bool:
        was_wanted, is_overdue = self._is_wanted, self._is_overdue
        self._is_overdue = False
        if not was_wanted and not is_overdue:
            self._is_wanted = True
            start_thread(self._remind)
        elif was_wanted and is_overdue and self._trainer.validating:  # which changes no weight
            self._carry_out(is_agreed=False)
        return False

    def _remind(self) -> None:
        main = threading.main_thread().ident
        assert main is not None
        while not self._has_ended.wait(_PATIENCE_S) and self._is_wanted:
            if self._trainer.validating:
                self._is_overdue = True
                signal.pthread_kill(main, self._number)

    def _carry_out(self, *, is_agreed: bool) -> None:
        assert callable(self._stock)
        self._is_wanted, self.is_agreed = False, is_agreed
        try:
            self._stock(self._number, None)
        finally:
            self.is_agreed = False


def _signal_of(trainer: Any) -> int | None:
    """Give it only if Lightning handles it, which it does not if the program has a handler of its own."""
    environment = trainer._accelerator_connector.cluster_environment
    number: int | None = getattr(environment, "requeue_signal", None)
    if number is None or not environment.auto_requeue or not is_main_thread():
        return None
    is_lightnings = type(signal.getsignal(number)).__name__ == "_HandlersCompose"
    return number if is_lightnings else None
