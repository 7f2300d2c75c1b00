"""When a run's next save is due: by steps, by the clock, for a new best, or because it has been told to stop."""

from __future__ import annotations

import math
import operator
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Literal

from warmstart.ranks.coordinator import Coordinator
from warmstart.ranks.vote import SaveVote, Wish
from warmstart.run.interval import AutoInterval
from warmstart.saving.pending import Pending
from warmstart.series.timesheet import Timesheet

Every = int | timedelta | Literal["auto"] | None


class Period:
    """What one option says: a number of steps, a time, or neither. Only rank 0 looks at its clock."""

    def __init__(self, option: str, every: Every, ranks: Coordinator) -> None:
        self._steps, seconds = (None, math.inf) if _is_auto(every) else _parsed(option, every)
        self.is_by_the_clock = seconds < math.inf or _is_auto(every)
        self.seconds = seconds if ranks.is_first else math.inf
        self.auto = AutoInterval(option, ranks.size) if _is_auto(every) and ranks.is_first else None
        self.started: float | None = None

    def restart_clock(self, passed_s: float = 0.0) -> None:
        self.started = time.monotonic() - passed_s

    def note_cost(self, stall_s: float, pending: Pending) -> None:
        if self.auto is not None:
            self.auto.note_save(stall_s, pending)

    def is_up(self) -> bool:
        return self.started is not None and time.monotonic() - self.started >= self.seconds

    def ends_at(self, step: int, last_step: int | None) -> bool:
        """Steps may go up by more than one, and then pass a multiple without being one."""
        if self._steps is None or step <= 0:
            return False
        before = last_step if last_step is not None and last_step < step else step - 1
        return step // self._steps > before // self._steps


class Schedule:
    def __init__(self, every: Every, memory_every: Every, ranks: Coordinator) -> None:
        self.saves, self.snapshots = Period("every", every, ranks), Period("memory_every", memory_every, ranks)
        self.wants_a_snapshot = False  # at the last step, which is not to be saved
        self._ranks = ranks
        self._vote: SaveVote | None = None
        self._votes = 0
        self._last_step: int | None = None
        self._last_answer = False
        self.is_signalled = False  # this process has been told to stop
        self.is_stopping = False  # all the ranks know of it
        self.is_finishing = False  # this process has called `finish`
        self.has_finished = False  # all the ranks know that the run has ended
        self._has_a_score = False
        self._last_score: int | None = None  # the step that was last judged
        self._next_score: int | None = None  # and the next, if it is to be saved whatever its score
        self.is_shared = False  # the ranks are agreeing through `due`

    def start_from(self, step: int, *, has_finished: bool, unsaved_s: float = 0.0) -> None:
        """`unsaved_s` is the training that has been brought back from memory."""
        self.pause()
        self.is_finishing, self.has_finished = False, has_finished
        self._last_score, self._next_score = None, None
        self._last_step, self._last_answer = step, False
        self.restart_clock(unsaved_s)

    def restart_clock(self, passed_s: float = 0.0) -> None:
        self.saves.restart_clock(passed_s)
        self.snapshots.restart_clock()
        self.wants_a_snapshot = False

    def note_size(self, nbytes: int) -> None:
        for auto in filter(None, (self.saves.auto, self.snapshots.auto)):
            auto.note_size(nbytes)

    def note_step(self, step_s: float, sheet: Timesheet) -> None:
        """Saves are for the failures that snapshots do not make up for."""
        for period, failures in ((self.saves, sheet.losses), (self.snapshots, sheet.failures)):
            if period.auto is not None:
                period.auto.note_step(step_s)
                period.seconds = period.auto.choose_s(sheet, failures)

    @property
    def is_open(self) -> bool:
        return self._vote is not None

    def open(self, session: str) -> None:
        """Every rank passes the same name, which no other Run has had."""
        if self.saves.started is None:
            self.restart_clock()
        self._votes += 1
        self._vote = self._ranks.vote(f"{session}/{self._votes}", self._wishes)
        self.is_shared = self._ranks.size > 1

    def pause(self) -> None:
        if self._vote is not None:
            self._vote.close()
            self._vote, self.is_shared = None, False

    def conclude(self) -> None:
        """End a loop. A signal or a finish that came too late for its last step still reaches every rank."""
        with self._ranks.together("end of a loop"):
            is_signalled, is_finishing = self._ranks.any(self.is_signalled), self._ranks.any(self.is_finishing)
        self.has_finished |= is_finishing
        self.is_stopping |= is_signalled
        self.pause()

    def due(self, step: int, has_a_score: bool, is_a_new_best: Callable[[], bool]) -> bool:
        """Every rank is asked `is_a_new_best` at the same step, if any has a score."""
        assert self._vote is not None
        is_urgent = self.is_signalled or (self.is_finishing and not self.has_finished) or has_a_score
        if step == self._last_step and (self.is_shared or not is_urgent):
            return self._last_answer
        try:
            self._has_a_score = has_a_score
            granted = self._vote.granted_at(step, is_urgent=is_urgent)
        finally:
            self._has_a_score = False
        answer = self.is_stopping or step == self._next_score or self.saves.ends_at(step, self._last_step)
        is_new = step != self._last_step
        if Wish.SNAPSHOT in granted or (is_new and self.snapshots.ends_at(step, self._last_step)):
            self.wants_a_snapshot, granted = True, granted & ~Wish.SNAPSHOT
            self.snapshots.restart_clock()
        elif is_new:
            self.wants_a_snapshot = False
        if granted is not Wish.NONE:
            self.is_stopping |= Wish.STOP in granted
            self.has_finished |= Wish.FINISH in granted
            answer |= (Wish.COMPARE in granted and is_a_new_best()) or granted is not Wish.COMPARE
        if answer:
            self.restart_clock()
        self._last_step, self._last_answer = step, answer
        return answer

    def note_score(self, step: int, *, is_in_time: bool) -> None:
        """Where scores come only after training has gone on, save the step that looks like being judged next."""
        if not is_in_time or self._next_score is not None:
            self._next_score = 2 * step - (self._last_score or 0)
        self._last_score = step

    def _wishes(self) -> Wish:
        wishes = Wish.SAVE if self.saves.is_up() else Wish.NONE
        if self.snapshots.is_up():
            wishes |= Wish.SNAPSHOT
        if self.is_signalled and not self.is_stopping:
            wishes |= Wish.STOP
        if self.is_finishing and not self.has_finished:
            wishes |= Wish.FINISH
        return wishes | Wish.COMPARE if self._has_a_score else wishes


def _is_auto(every: Every) -> bool:
    return isinstance(every, str) and every == "auto"


def _parsed(option: str, every: Any) -> tuple[int | None, float]:
    """Give the period in steps, and in seconds."""
    if every is None:
        return None, math.inf
    if isinstance(every, bool) or not (isinstance(every, timedelta) or hasattr(every, "__index__")):
        raise TypeError(f"{option} is a whole number of steps, a timedelta or 'auto', not {every!r}")
    if isinstance(every, timedelta) and every > timedelta(0):
        return None, every.total_seconds()
    if not isinstance(every, timedelta) and every > 0:
        return operator.index(every), math.inf
    raise ValueError(f"{option} must be above zero, not {every!r}")
