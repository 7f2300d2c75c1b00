"""The thread that keeps a mirror up to date behind training, and tries again for as long as the mirror is away."""

from __future__ import annotations

import contextlib
import os
import sys
import traceback
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import msgspec

from warmstart import log
from warmstart.errors import CorruptError, Error, warn
from warmstart.ranks.coordinator import Coordinator
from warmstart.run.mirror.choosing import Choice
from warmstart.run.mirror.rounds import Rounds
from warmstart.run.writer import Listener
from warmstart.runtime import exiting
from warmstart.runtime.forking import on_fork
from warmstart.runtime.threads import Latch, start_thread
from warmstart.saving.background import Saver, settle_all
from warmstart.series.history import Summary
from warmstart.series.ledger import Ledger
from warmstart.series.replica import LeftBehind

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.5, 15.0
_PARTING_S = 2.0  # for the thread to let go of the mirror, when nobody wants to wait for it
_MOST_STEPS_BEHIND = 1
_POLL_S = 0.1  # between a waiter's looks at whether the thread has ended


@dataclass(slots=True, eq=False)
class _Waiter:
    is_final: bool  # if the next attempt fails, this rank will make no other
    answered: Latch = field(default_factory=Latch)
    failure: Exception | None = None


class _Mood(msgspec.Struct, array_like=True):
    """What the ranks tell one another before each round, so that all of them play the same number."""

    commits: int
    is_waited_for: bool
    is_final: bool
    is_leaving: bool


class MirrorThread(Listener):
    def __init__(self, rounds: Rounds, ranks: Coordinator, saver: Saver) -> None:
        self.rounds, self._ranks, self._saver = rounds, ranks, saver
        self._name = rounds.copier.replica.steps.root.name
        self._commits, self._handled_commits = 0, -1  # an earlier job may have left work
        self._waiters: list[_Waiter] = []
        self._woken, self._ended = Latch(), Latch()
        self._pause_s = _FIRST_PAUSE_S
        self._failure: Exception | None = None  # that no more rounds will mend
        self._has_quit = False  # some rank plays no more rounds
        self._is_leaving = self._is_retiring = False
        self._has_thread = self._has_warned = False
        self._pid = os.getpid()
        self.is_started = False

    @property
    def is_inherited(self) -> bool:
        return self._pid != os.getpid()

    def start(self) -> None:
        if not self.is_started:
            self.is_started = True
            _started.append(self)
            self._has_thread = start_thread(self._serve)

    def note_commit(self, saved: Summary) -> None:
        self.rounds.note_head(saved, is_saved=True)
        self._ask_for_a_round()

    def note_rollback(self, head: Summary) -> None:
        self.rounds.note_head(head, is_saved=False)
        self._ask_for_a_round()

    def note_change(self, step: int, *, is_known_to_all: bool) -> None:
        self.rounds.look_again([step])
        if is_known_to_all:
            self._ask_for_a_round()

    def note_far_change(self, summary: Summary) -> None:
        self.rounds.note_far_change(summary)

    def held_back(self, unwanted: Sequence[int], ledger: Ledger) -> Collection[int]:
        return self.rounds.held_back(unwanted, ledger)

    def look_again(self, steps: Collection[int] | None = None) -> None:
        """Have some copies looked at, by default the newest, and any that wait for it. Every rank calls this."""
        self.rounds.look_again(steps)
        self._ask_for_a_round()

    def _ask_for_a_round(self) -> None:
        """Every rank asks equally often."""
        self._commits += 1
        self.start()
        self._woken.set()

    def warn_if_behind(self) -> None:
        behind = len(self.rounds.behind)
        if not behind:
            self._has_warned = False
        elif behind > _MOST_STEPS_BEHIND and not self._has_warned and not self._ranks.rank:
            self._has_warned = True
            warn(
                f"the mirror {self._name} has fallen behind: the last {behind} saves are not there yet, and would be "
                "lost with this machine. It goes on with the newest."
            )

    def wait(self, *, is_final: bool = False) -> None:
        """Return when the mirror is up to date, or raise the failure of an attempt that began after this call."""
        self.start()
        waiter = _Waiter(is_final)
        try:
            self._waiters.append(waiter)
            self._woken.set()
            while not waiter.answered.wait(_POLL_S if self._has_thread else 0):
                if not self._has_thread or self._ended.is_set:  # as when Python starts no more threads
                    self._take_turn()
        finally:
            self._waiters.remove(waiter)
        if waiter.failure is not None:
            raise waiter.failure

    def stop(self) -> None:
        """Drop what is left to do. It can be called again."""
        self._is_leaving = True
        self._woken.set()
        if not self._has_thread or self.is_inherited:
            self._end()
        elif self._has_work():
            self._ended.wait(_PARTING_S)
        else:
            self._ended.wait()

    def retire(self) -> None:
        """End once the work is done, since no more will come."""
        self._is_retiring = True
        self._woken.set()

    def _has_work(self) -> bool:
        return self._commits > self._handled_commits and not self._has_quit

    def _serve(self) -> None:
        try:
            while True:
                woken = self._woken = Latch()
                pause_s = self._take_turn()
                if (self._is_leaving or self._is_retiring) and not self._has_work():
                    return
                if pause_s != 0 and all(waiter.answered.is_set for waiter in list(self._waiters)):
                    woken.wait(pause_s)
        finally:
            self._end()

    def _end(self) -> None:
        try:
            self.rounds.copier.replica.lock.release()
        finally:
            if self._failure is None or self._is_leaving:  # or exit is to report it
                with contextlib.suppress(ValueError):
                    _started.remove(self)
            self._ended.set()

    def _take_turn(self) -> float | None:
        """Play a round if there is work. Give the pause before the next turn, or None to wait until there is news."""
        waiters = [waiter for waiter in list(self._waiters) if not waiter.answered.is_set]
        if not self._has_work():
            _answer(waiters, self._failure)
            return None
        try:
            self._play(waiters)
        except Exception as error:
            failure = self._explained(error)
            if self._has_quit:
                self._failure = failure
            _answer(waiters, failure)
            return self._pause_after(failure, is_heard=bool(waiters))
        self._pause_s = _FIRST_PAUSE_S
        return 0

    def _play(self, waiters: list[_Waiter]) -> None:
        mood = _Mood(self._commits, bool(waiters), any(each.is_final for each in waiters), self._is_leaving)
        try:
            with self._ranks.together("copy to the mirror"):
                moods = self._ranks.gather(mood, _Mood)
                mood = self._ranks.broadcast(lambda: _common_mood(moods), _Mood)
                choice = None if mood.is_leaving else self._play_round(mood)
            if choice is None:
                raise Error("the copy was called off, because a rank was interrupted.")
        except BaseException:
            self._has_quit = mood.is_final or mood.is_leaving
            self.rounds.forget()
            raise
        if choice.summary is None:
            self._failure = CorruptError(choice.trouble) if choice.trouble else None
            self._handled_commits = mood.commits

    def _play_round(self, mood: _Mood) -> Choice:
        return self.rounds.play(
            is_last=mood.is_waited_for, is_waited_for=lambda: bool(self._waiters), is_left=lambda: self._is_leaving
        )

    def _explained(self, error: Exception) -> Exception:
        traceback.clear_frames(error.__traceback__)
        text = f"the copy to the mirror {self._name} failed: {str(error).rstrip('.')}. The local steps are intact"
        text += "." if isinstance(error, LeftBehind) else ", and the next Run on them finishes the copy."
        if isinstance(error, OSError):
            failure: Exception = OSError(text) if error.errno is None else OSError(error.errno, text)
        else:
            failure = Error(text)
        failure.__cause__ = error
        return failure

    def _pause_after(self, failure: Exception, *, is_heard: bool) -> float:
        is_first, pause_s = self._pause_s == _FIRST_PAUSE_S, self._pause_s
        self._pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
        if self._has_quit:
            return 0
        log.logger.info("%s It is tried again in %.1f s.", failure, pause_s)
        if is_first and not is_heard and not self._ranks.rank:
            with contextlib.suppress(Warning):  # if warnings are errors, `wait` still raises what matters
                warn(f"{failure} Until then it is tried again.")
        return pause_s

    def _finish_at_exit(self) -> None:
        mirror = self.rounds.copier.replica.steps.root
        if self._saver.run_here(lambda: self.wait(is_final=True), mirror)._error is not None:
            self.stop()


def _answer(waiters: list[_Waiter], failure: Exception | None) -> None:
    for waiter in waiters:
        waiter.failure = failure
        waiter.answered.set()


def _common_mood(moods: list[_Mood]) -> _Mood:
    return _Mood(
        commits=min(mood.commits for mood in moods),
        is_waited_for=any(mood.is_waited_for for mood in moods),
        is_final=any(mood.is_final for mood in moods),
        is_leaving=any(mood.is_leaving for mood in moods),
    )


_started: list[MirrorThread] = []


def _finish_all() -> None:
    """A Run that was never closed still gets its last copy, as it gets its last save."""
    is_interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    settle_all()  # a first save starts its thread
    for thread in list(_started):
        if is_interrupted:
            thread.stop()
        else:
            thread._finish_at_exit()


exiting.first_hooks.insert(0, _finish_all)  # ahead of the hook that reports failures
on_fork(after_in_child=_started.clear)
