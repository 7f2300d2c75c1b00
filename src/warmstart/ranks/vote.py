"""Lets ranks settle on one step at which to act, with no message in the steps at which nobody wants to.

A thread on each rank watches the group's store. When a rank has a wish, each thread reports the last step that its
rank has passed, and holds the rank there until the count is in. All then act at the first step beyond the furthest.
The threads need nothing of the training loops, so a rank that waits in one of the job's collectives still votes.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import operator
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass

from warmstart.errors import Error
from warmstart.ranks.network import KeyStore
from warmstart.runtime import exiting
from warmstart.runtime.forking import on_fork
from warmstart.runtime.threads import Latch, start_thread

_SHORTEST_POLL_S = 0.05
_POLLS_PER_S = 2000  # that one store is asked to bear, from all ranks together
_PATIENCE_S = 5.0  # with a rank that does not vote. The count is then called off, and begun again
_CALLED_OFF = "off"
_LOOK_S = 0.1  # between a waiting rank's looks at whether its thread has ended


class Wish(enum.Flag):
    NONE = 0
    SAVE = enum.auto()
    STOP = enum.auto()
    FINISH = enum.auto()
    COMPARE = enum.auto()  # a metric has been noted, which may be a new best
    SNAPSHOT = enum.auto()


class SaveVote:
    """One process's own, which grants each wish at once."""

    def __init__(self, wishes: Callable[[], Wish]) -> None:
        self._wishes = wishes

    def granted_at(self, step: int, *, is_urgent: bool) -> Wish:
        """Give the wishes on which every rank acts at this step. If urgent, this rank waits to have its own heard."""
        return self._wishes()

    def close(self) -> None:
        """Stop taking part."""


@dataclass(slots=True, eq=False)
class _Decision:
    after_step: int
    wishes: Wish
    is_delivered: bool = False


class StoreVote(SaveVote):
    def __init__(self, wishes: Callable[[], Wish], store: KeyStore, size: int) -> None:
        super().__init__(wishes)
        self._store, self._size = store, size
        self._poll_s = max(_SHORTEST_POLL_S, size / _POLLS_PER_S)
        self._passed_step = -1
        self._decisions: list[_Decision] = []
        self._round = 0
        self._is_counting = False
        self._counted = Latch()  # is set at the end of the present round, or of the next
        self._woken, self._ended = Latch(), Latch()
        self._is_closed = False
        self._failure: Exception | None = None
        _open.add(self)
        if not start_thread(self._serve):
            self._ended.set()

    def granted_at(self, step: int, *, is_urgent: bool) -> Wish:
        for decision in self._decisions.copy():
            if decision.is_delivered:
                self._decisions.remove(decision)
        counted = self._counted
        if is_urgent and self._unheard_wishes():
            self._woken.set()
            self._wait_for(counted)
        # The thread does these two in the other order, so either it sees this step or this sees its count.
        self._passed_step = max(self._passed_step, step)
        counted = self._counted
        if self._is_counting:
            self._wait_for(counted)
        if self._failure is not None:
            raise Error(
                f"the ranks cannot agree on when to save, because the job's store does not answer: {self._failure}"
            ) from self._failure
        granted = Wish.NONE
        for decision in list(self._decisions):
            if step > decision.after_step:
                decision.is_delivered = True
                granted |= decision.wishes
        return granted

    def _wait_for(self, counted: Latch) -> None:
        while not self._ended.is_set and not counted.wait(_LOOK_S):
            pass

    def _unheard_wishes(self) -> Wish:
        heard = _union([decision.wishes for decision in list(self._decisions)])  # first, as a wish outlasts its grant
        return self._wishes() & ~heard

    def _key(self, name: str) -> str:
        return f"{self._round}/{name}"

    def _serve(self) -> None:
        try:
            while not self._is_closed:
                woken = self._woken = Latch()
                if self._unheard_wishes() or self._store.check([self._key("votes")]):
                    self._take_part()
                else:
                    woken.wait(self._poll_s)
        except Exception as error:
            self._failure = error
        finally:
            del self._store  # so that its connection closes with the thread
            self._ended.set()

    def _take_part(self) -> None:
        self._is_counting = True
        self._store.append(self._key("votes"), f"{self._passed_step},{self._unheard_wishes().value} ")
        if self._store.add(self._key("voters"), 1) == self._size:
            self._announce(_count(self._store.get(self._key("votes")).decode()))
        result = self._result()
        if result != _CALLED_OFF:
            after_step, wishes = map(int, result.split(","))
            self._decisions.append(_Decision(after_step, Wish(wishes)))
        self._round += 1
        self._is_counting = False
        counted, self._counted = self._counted, Latch()
        counted.set()

    def _announce(self, result: str) -> str:
        """The first result to be announced stands, and is returned."""
        return str(self._store.compare_set(self._key("result"), "", result).decode())

    def _result(self) -> str:
        deadline, pause_s = time.monotonic() + _PATIENCE_S + 2 * self._poll_s, self._poll_s / 50
        while not self._store.check([self._key("result")]):
            if self._is_closed or time.monotonic() > deadline:
                return self._announce(_CALLED_OFF)
            time.sleep(pause_s)
            pause_s = min(2 * pause_s, self._poll_s / 4)
        return str(self._store.get(self._key("result")).decode())

    def close(self) -> None:
        self._is_closed = True
        self._woken.set()
        if self in _open:
            self._ended.wait(_PATIENCE_S)
            _open.discard(self)


def _union(wishes: list[Wish]) -> Wish:
    return functools.reduce(operator.or_, wishes, Wish.NONE)


def _count(text: str) -> str:
    votes = [vote.split(",") for vote in text.split()]
    furthest = max(int(step) for step, _ in votes)
    wished = _union([Wish(int(wishes)) for _, wishes in votes])
    return f"{furthest},{wished.value}"


_open: weakref.WeakSet[StoreVote] = weakref.WeakSet()


def _close_all() -> None:
    """A thread that comes back from torch while Python shuts down aborts the process."""
    for vote in list(_open):
        with contextlib.suppress(KeyboardInterrupt):
            vote.close()


exiting.last_hooks.append(_close_all)
on_fork(after_in_child=_open.clear)
