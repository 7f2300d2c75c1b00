"""The coordinator of several processes."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from warmstart import errors
from warmstart.engine.saver import is_in_background
from warmstart.errors import Error, listing, printable
from warmstart.ranks.ballot import Ballot, StoreBallot, Wish
from warmstart.ranks.channel import Channel, Closure
from warmstart.ranks.coordinator import Coordinator
from warmstart.ranks.lanes import lanes_of
from warmstart.ranks.network import DEFAULT_TIMEOUT_S, Broken, Network

_INTACT = "Earlier checkpoints are intact."
_DEAD = f"it has died or stopped answering. Restart the job. {_INTACT}"
_LEFT = "a rank was interrupted"
_MOST_LISTED = 8  # failures or topics in one error


class Failure(NamedTuple):
    rank: int
    kind: str
    errno: int | None
    message: str


class _Message(NamedTuple):
    """What a rank sends to rank 0 in an exchange. Both fields arrive undecoded."""

    report: Any
    failure: Any  # a Failure, if the rank could not make its report


class _Greeting(NamedTuple):
    topic: str
    is_in_doubt: bool  # this rank may be one save away from the others


class _Attendance(NamedTuple):
    topics: dict[str, str]  # the ranks that have come for each
    is_in_doubt: bool  # any of them is


class StarCoordinator(Coordinator):
    """Each rank speaks only to rank 0. That rank notices a dead peer's closed socket, and tells the living."""

    def __init__(self, network: Network, timeout_s: float | None, *, own_lane: bool) -> None:
        self.rank, self.size, self.members = network.rank, len(network.members), network.members
        self._network = network
        self._timeout_s = network.timeout_s if timeout_s is None else timeout_s
        self._lanes = lanes_of(network)
        self._lane = None if own_lane else self._lanes.shared
        self._topic = ""
        self._agreed: Exception | None = None  # the last failure of which every rank knows

    @contextlib.contextmanager
    def meeting(self, topic: str) -> Iterator[None]:
        is_new = self._lane is None
        lane = self._lane = self._lane or self._lanes.take(self._network)
        with lane.turn:
            if lane.is_in_meeting:
                raise Error(
                    f"the {topic} was not made, because it has interrupted another call that the ranks are in. "
                    "In a signal handler, only set a flag, as Run(signals=...) does."
                )
            has_met = False
            try:
                lane.is_in_meeting, self._topic = True, printable(topic)
                self._current = lane
                self._greet()
                has_met = True
                yield
            except BaseException as error:
                if error is not self._agreed:  # or the others would wait for a message that never comes
                    self._give_up(_LEFT if has_met else f"rank {self.rank}: it was interrupted. {_INTACT}")
                if is_new and not has_met:  # ranks that never came have not taken it either
                    self._lanes.spare.append(lane)
                    self._lane = None
                raise
            finally:
                lane.is_in_meeting, self._agreed = False, None

    def ballot(self, name: str, wishes: Callable[[], Wish]) -> Ballot:
        if self.size == 1:
            return Ballot(wishes)
        return StoreBallot(wishes, self._network.store_for_a_thread(f"ballot/{name}"), self.size)

    @property
    def _channel(self) -> Channel:
        return self._current.channel

    def _give_up(self, reason: str) -> None:
        self._channel.give_up(Closure(reason, self._current.meetings, self._topic))

    def _greet(self) -> None:
        lane, topic, is_blocking = self._current, self._topic, not is_in_background()

        def greeting() -> _Greeting:
            return _Greeting(topic, is_in_doubt=topic in lane.doubtful and not is_blocking)

        with self._known_to_all():
            lane.begin_meeting(topic)
        for is_retry in (False, True):
            with self._known_to_all():
                lane.catch_up(topic, is_blocking=is_blocking)
            try:
                self._channel.connect(self._timeout_s)
                attendance = _Attendance(*self._exchange(greeting, _attendance, self._timeout_s))
            except Broken as broken:
                # A rank may have left the meeting before this one just after we looked.
                if is_retry or broken.timed_out or self._channel.reason_given() != _LEFT:
                    raise self._explained(broken, self._timeout_s) from None
            else:
                with self._known_to_all():
                    lane.compare(topic, attendance.topics, is_in_doubt=attendance.is_in_doubt, is_blocking=is_blocking)
                return

    @contextlib.contextmanager
    def _known_to_all(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            self._agreed = error
            raise

    def exchange(self, report: Callable[[], Any], decide: Callable[[list[Any]], Sequence[Any]]) -> Any:
        timeout_s = max(self._timeout_s, DEFAULT_TIMEOUT_S)  # all have come, and now some may have much to write
        try:
            return self._exchange(report, decide, timeout_s)
        except Broken as broken:
            raise self._explained(broken, timeout_s) from None

    def _exchange(self, report: Callable[[], Any], decide: Callable[[list[Any]], Sequence[Any]], wait_s: float) -> Any:
        cause: Exception | None = None
        try:
            message = _Message(msgspec.Raw(msgspec.msgpack.encode(report())), None)
        except Exception as error:
            cause, message = error, _Message(None, self._describe(error))
        deadline = time.monotonic() + wait_s
        if self.rank:
            deadline += 1  # so that rank 0, which knows who is missing, gives up first
            self._channel.send(0, message, deadline)
            reply, failures = self._channel.receive(0, deadline + wait_s)
        else:
            messages = [_Message(*_plain(message))]
            messages += [self._hear(rank, deadline) for rank in range(1, self.size)]
            failures = [each.failure for each in messages if each.failure]
            replies: Sequence[Any] = [None] * self.size
            if not failures:
                try:
                    replies = decide([each.report for each in messages])
                except Exception as error:
                    cause, failures = error, [self._describe(error)]
            for rank in range(1, self.size):
                with contextlib.suppress(Broken):  # it has died since, which the next exchange reports
                    self._channel.send(rank, [replies[rank], failures[:_MOST_LISTED]], time.monotonic() + wait_s)
            reply = _plain(replies[0])
        if failures:
            self._agreed = _rebuilt([Failure(*failure) for failure in failures])
            raise self._agreed from cause
        return reply

    def _hear(self, rank: int, deadline: float) -> _Message:
        try:
            return _Message(*self._channel.receive(rank, deadline))
        except Broken as broken:
            if broken.timed_out or self._channel.reason_given() is not None:
                raise
            return _Message(None, Failure(rank, "Error", None, _DEAD))

    def _explained(self, broken: Broken, waited_s: float) -> Exception:
        if broken.timed_out:
            text = (
                f"rank {listing(broken.absent)}: no word of the {self._topic} came within {waited_s:g} s. Every rank "
                "of the group must be alive and make the same calls. If one is only slow, raise `timeout`."
            )
            self._give_up(text)
        elif text := self._channel.reason_given() or "":
            self._channel.close()  # which passes the word on to the ranks that wait for this one
        else:
            text = f"rank {listing(broken.absent) or 0}: {_DEAD}"
        self._agreed = Error(f"{_LEFT}, so the {self._topic} has failed. {_INTACT}" if text == _LEFT else text)
        return self._agreed

    def _describe(self, error: Exception) -> Failure:
        text = str(error) if isinstance(error, (Error, OSError)) else f"{type(error).__name__}: {error}"
        public = (kind for kind in type(error).__mro__ if kind is OSError or kind.__module__ == errors.__name__)
        kind = next(public, Error)
        encodable = text.encode("utf-8", "replace").decode()  # a path's surrogates could not be sent
        return Failure(self.rank, kind.__name__, getattr(error, "errno", None), encodable)


def _plain(message: object) -> Any:
    """Give rank 0 its own message as another rank would get it."""
    return msgspec.msgpack.decode(msgspec.msgpack.encode(message))


def _attendance(reports: list[Any]) -> list[_Attendance]:
    """Tell every rank who has come for what, and whether any doubts that it is level with the others."""
    greetings = [_Greeting(*report) for report in reports]
    ranks: defaultdict[str, list[int]] = defaultdict(list)
    for rank, greeting in enumerate(greetings):
        ranks[greeting.topic].append(rank)
    topics = {topic: listing(each) for topic, each in itertools.islice(ranks.items(), _MOST_LISTED)}
    return [_Attendance(topics, any(each.is_in_doubt for each in greetings))] * len(greetings)


def _rebuilt(failures: Sequence[Failure]) -> Exception:
    # Damage makes a run pass over a step, so it stands for the whole only if nothing else went wrong.
    first = next((each for each in failures if each.kind != "CorruptError"), failures[0])
    text = "\n".join(f"rank {each.rank}: {each.message}" for each in failures[:_MOST_LISTED])
    if first.kind == "OSError":
        return OSError(text) if first.errno is None else OSError(first.errno, text)
    made: Exception = getattr(errors, first.kind, Error)(text)
    return made
