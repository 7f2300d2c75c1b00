"""A private connection between the ranks of a group.

A connection on which a wait has timed out is given up, so the group's store says which one is current.
"""

from __future__ import annotations

import contextlib
import time
from typing import Any

import msgspec

from warmstart.ranks.network import Broken, Line, Link

_GRACE_S = 0.2  # for a rank that has closed the connection to say why
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.001, 0.1


class Closure(msgspec.Struct):
    """Why a connection was given up, and during which of its lane's meetings."""

    reason: str
    meeting: int
    topic: str


class _Restarted(Exception):
    """The keys at which this rank was waiting are from before the job's last restart."""


class Channel:
    def __init__(self, line: Line) -> None:
        self._line, self.store, self._rank, self._size = line, line.store, line.rank, line.size
        self._attempt, self._generation = "", 0
        self._link: Link | None = None

    def key(self, name: object) -> str:
        return f"{self._attempt}/{self._generation}/{name}"

    def next_closure(self) -> Closure | None:
        """If a rank has given up the current connection, move on to the next, and say why it did."""
        if self._link is None and self._size > 1:
            with contextlib.suppress(RuntimeError, _Restarted):
                self._follow_restarts()
        if (closure := self._closure()) is not None:
            self.close()
            self._generation += 1
        return closure

    def _closure(self) -> Closure | None:
        if self._size == 1:  # which may have no store
            return None
        with contextlib.suppress(RuntimeError):  # the store has gone with its host, which the link will name
            if self.store.check([self.key("closed")]):
                return msgspec.json.decode(self.store.get(self.key("closed")), type=Closure)
        return None

    def connect(self, timeout_s: float) -> None:
        try:
            while self._link is None and self._size > 1:
                with contextlib.suppress(_Restarted):
                    self._wait_for_all(timeout_s)
                    self._link = self._line.connect(self.key(""), timeout_s, self._check_is_current)
        except RuntimeError as error:
            raise Broken(timed_out=False) from error

    def _follow_restarts(self) -> None:
        if (attempt := self._line.attempt()) != self._attempt:
            self._attempt, self._generation = attempt, 0
            raise _Restarted

    def _check_is_current(self) -> None:
        self._follow_restarts()
        if self.store.check([self.key("closed")]):
            raise Broken(timed_out=False)

    def _wait_for_all(self, timeout_s: float) -> None:
        """Poll, because a store serves one call at a time and the job's other threads need it too."""
        deadline, pause_s = time.monotonic() + timeout_s, _FIRST_PAUSE_S
        self.store.set(self.key(f"rank {self._rank}"), "")
        count = self.store.add(self.key("arrived"), 1)
        while count < self._size:
            self._check_is_current()
            if time.monotonic() > deadline:
                absent = [rank for rank in range(self._size) if not self.store.check([self.key(f"rank {rank}")])]
                raise Broken(timed_out=True, absent=absent)
            time.sleep(pause_s)
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
            count = self.store.add(self.key("arrived"), 0)

    def give_up(self, closure: Closure) -> None:
        """Close the connection, so that no rank waits on it, and leave word why."""
        if self._size == 1:
            return
        with contextlib.suppress(RuntimeError):
            self.store.compare_set(self.key("closed"), "", msgspec.json.encode(closure).decode())
        self.close()

    def close(self) -> None:
        link, self._link = self._link, None
        if link is not None:
            link.close()

    def reason_given(self) -> str | None:
        """Say why another rank has given up the connection, if one has."""
        closure = self._closure()
        if closure is None:
            time.sleep(_GRACE_S)
            closure = self._closure()
        return None if closure is None else closure.reason

    def send(self, rank: int, message: object, deadline: float) -> None:
        self._open_link(rank).send(rank, msgspec.msgpack.encode(message), deadline)

    def receive(self, rank: int, deadline: float) -> Any:
        return msgspec.msgpack.decode(self._open_link(rank).receive(rank, deadline))

    def _open_link(self, rank: int) -> Link:
        if self._link is None:
            raise Broken(timed_out=False, absent=[rank])
        return self._link
