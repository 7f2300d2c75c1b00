"""Names the ranks that a meeting is waiting for, while the wait goes on. A thread does it, as a wait cannot pause."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Iterator
from typing import NamedTuple

from warmstart import log
from warmstart.errors import listing
from warmstart.ranks.network import KeyStore
from warmstart.runtime.threads import Latch, start_thread

PATIENCE_S = 20.0
_LOOKS = 20  # within that time


class _Wait(NamedTuple):
    turn: int
    peer: int
    since: float


class _Meeting(NamedTuple):
    store: KeyStore
    prefix: str
    topic: str

    def key(self, turn: int, rank: int) -> str:
        return f"{self.prefix}/turn {turn}/rank {rank} waits"


class WaitWatch:
    """A rank that has waited a while says so in the store. Those that have not said so are the ones waited for.

    Rank 0 names them. The others speak only if rank 0 is among them, so that a large job logs few lines.
    """

    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size = rank, size
        self.turn = 0  # counts the meeting's rounds of messages, alike on all ranks
        self._wait: _Wait | None = None
        self._ended = Latch()

    def start(self, store: KeyStore, prefix: str, topic: str) -> None:
        self.stop()
        self.turn, self._ended = 0, Latch()
        start_thread(functools.partial(self._watch, _Meeting(store, prefix, topic), self._ended))

    def stop(self) -> None:
        self._ended.set()

    @contextlib.contextmanager
    def waiting(self, peer: int) -> Iterator[None]:
        """In this turn, rank 0 has heard from the ranks below `peer`."""
        self._wait = _Wait(self.turn, peer, time.monotonic())
        try:
            yield
        finally:
            self._wait = None

    def _watch(self, meeting: _Meeting, ended: Latch) -> None:
        look_s, marked, named = PATIENCE_S / _LOOKS, None, None
        with contextlib.suppress(RuntimeError):  # the store has gone with its host, which the wait itself will tell
            while not ended.wait(look_s):
                if (wait := self._wait) is None:
                    continue
                waited_s = time.monotonic() - wait.since
                if waited_s > look_s and marked != wait.turn:
                    marked = wait.turn
                    meeting.store.set(meeting.key(wait.turn, self._rank), "")
                if waited_s > PATIENCE_S and named is not wait:
                    named = wait
                    self._name_the_absent(meeting, wait, waited_s)

    def _name_the_absent(self, meeting: _Meeting, wait: _Wait, waited_s: float) -> None:
        peers = [0] if self._rank else range(wait.peer, self._size)
        if absent := [peer for peer in peers if not meeting.store.check([meeting.key(wait.turn, peer)])]:
            log.logger.warning(
                "warmstart: rank %d has waited %.0f s for rank %s in the %s, and goes on waiting. Every rank of the "
                "group must make the same calls.",
                *(self._rank, waited_s, listing(absent), meeting.topic),
            )
