"""Goes through one epoch of any iterable, and marks each place so that it can be found again.

A mark has a state to start from, and a count of the items to pass over after that. The state is the iterable's own if
that holds its position. Otherwise it is that of the epoch's start, and the epoch is replayed.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, NamedTuple

from warmstart.errors import DivergenceWarning, Error, warn
from warmstart.frameworks.data.course import Held
from warmstart.frameworks.data.memory import Memory
from warmstart.frameworks.data.parts import (
    OwnState,
    attributes_of,
    augmenting_streams,
    forget_loaded_state,
    has_loaded_its_end,
    is_saved_only_between_epochs,
    own_state,
    own_streams,
    repeats_work,
)
from warmstart.frameworks.data.private import Private
from warmstart.frameworks.data.snapshots import Snapshot, digest, thawed
from warmstart.frameworks.streams import Stream, set_states, states_of

MANY_INDICES = 2**16
_STATE_BYTES_A_BATCH = 2**16  # a larger state is taken less often
_KEEPING_POSITIONS = ("datasets", "grain", "torchdata", "warmstart")


# Its keys:
#   start          a snapshot of `own`, `memory`, `held`, `streams` and `later_streams`, of which any may be missing
#   since          the number of items that have been taken since
#   batches        the number of this epoch's batches so far
#   first          a digest of the epoch's first item, by which a replay is checked, or None
#   has_position   whether the iterable's own state holds its position, or None until that is known
#   last           until then, a digest of that state after the last batch
#   is_over        the epoch has ended
Mark = dict[str, Any]


class Read(NamedTuple):
    batch: Any
    mark: Mark | None  # None while it replays, and `batch` is then the number of items that it has passed over


class Batching(NamedTuple):
    size: int | None = None  # None if each item is a batch
    drops_last: bool = False


class Reader:
    """`name` says what the source is. A sampler gets new seeds for each epoch, so its marks need few streams."""

    def __init__(
        self,
        source: Any,
        name: str,
        memory: Memory,
        batching: Batching,
        *,
        is_a_sampler: bool,
        held: dict[str, Held] | None = None,
    ) -> None:
        self._source, self._name, self._memory, self._batching = source, name, memory, batching
        self._is_a_sampler, self._held = is_a_sampler, held or {}
        self._own = own_state(source)
        self._has_position = _is_known_to_keep_a_position(source)
        if self._own and self._has_position is None and is_saved_only_between_epochs(source):
            self._has_position = False
        is_replayed = not self._own or self._has_position is False
        self._streams = {} if is_a_sampler else own_streams(source) if is_replayed else augmenting_streams(source)
        self._draws_again = not is_a_sampler and repeats_work(source)
        self._first_start: Snapshot | None = None

    def rewind(self) -> None:
        """Make the source as it was before its first epoch."""
        if self._first_start is None:
            return
        if isinstance(self._source, Iterator) and not self._own and not attributes_of(self._source):
            raise Error(f"{self._name} is an iterator, which cannot go back. Pass an iterable that makes a new one.")
        self._load(thawed(self._first_start))

    def take_over(self, end: Mark) -> None:
        """Make the source as an epoch that is over has left it."""
        start, self._has_position = thawed(Snapshot(end["start"])), end["has_position"]
        self._load(start)
        if self._own and self._has_position and "own" in start:  # it may prepare an epoch as it finds the last's end
            one_more = end["since"] + (self._batching.size or 1)
            if _pass_over(_onward(iter(self._source)), one_more) == one_more:  # it has begun the next epoch by itself
                self._load(thawed(Snapshot(end["start"])))
            forget_loaded_state(self._source)
            set_states(self._streams, start["streams"] if self._streams else {})

    def _load(self, start: dict[str, Any]) -> None:
        if self._own and "own" in start:
            self._own.set(start["own"])
            if self._has_position is False:
                forget_loaded_state(self._source)
        elif "memory" in start:
            self._memory.set_state(start["memory"])
        set_states(self._streams, start.get("streams", {}))
        for name, state in start.get("held", {}).items():
            if name in self._held:
                self._held[name].load(state)

    def _held_states(self) -> dict[str, Any]:
        return {"held": {name: held.state() for name, held in self._held.items()}} if self._held else {}

    def _between_epochs(self, private: Private) -> dict[str, Any]:
        start: dict[str, Any] = {} if self._own else {"memory": self._memory.state()}
        start |= self._held_states()
        if self._own and not self._has_position:
            start["own"] = self._own.get()
        return start if self._is_a_sampler else start | {"streams": states_of({**private.streams, **self._streams})}

    def read(self, mark: Mark | None, private: Private, tell: Callable[[], None]) -> Generator[Read, None, Mark]:
        """Give the batches after `mark`, or all, and return the mark of the end. `tell` gives the source its epoch."""
        with private:
            if self._first_start is None:
                own_at_first = {"own": self._own.get()} if self._own else {}
                self._first_start = Snapshot(self._between_epochs(private) | own_at_first)
            mark, items, own = self._begin(mark, private, tell)
        yield from self._replay(items, mark, private)
        mark = yield from self._read_on(items, mark, private, own)
        if own and self._has_position is None:  # an epoch of one batch does not show it
            self._has_position = True
        with private:
            end = self._between_epochs(private)
        if self._own and self._has_position and "own" in (last := thawed(mark["start"])):
            end["own"] = last["own"]  # which is that after a batch. A stream may or may not clear it at its end
        return mark | {"start": Snapshot(end), "has_position": self._has_position, "is_over": True}

    def _begin(
        self, mark: Mark | None, private: Private, tell: Callable[[], None]
    ) -> tuple[Mark, Iterator[Any], OwnState | None]:
        mark = mark and mark | {"start": Snapshot(mark["start"])}  # since the source may change what it is given
        start = {} if mark is None else thawed(mark["start"])
        self._load(start)
        set_states(private.streams, start.get("streams", {}))
        if mark is None:
            start_now = Snapshot(self._between_epochs(private))
            mark = {"start": start_now, "since": 0, "first": None, "has_position": self._has_position, "is_over": False}
        tell()
        is_at_the_end = "later_streams" in start and has_loaded_its_end(self._source)
        items = iter(() if is_at_the_end else self._source)
        own = self._own or own_state(items)
        if own and not self._own and "own" in start:
            own.set(start["own"])
        if "later_streams" in start:
            set_states(self._drawn_on(private), start["later_streams"])
        self._has_position = mark["has_position"]
        if self._has_position is None:
            self._has_position = _is_known_to_keep_a_position(items)
        return mark, _onward(items), own

    def _replay(self, items: Iterator[Any], mark: Mark, private: Private) -> Iterator[Read]:
        left, most = mark["since"], MANY_INDICES if self._is_a_sampler else self._batching.size or 1
        if left and mark["first"] is not None:
            with private:
                head = list(itertools.islice(items, 1))
            _check_first(self._name, head, mark["first"])
            items = itertools.chain(head, items)
        while left:
            with private:
                count = _pass_over(items, min(left, most))
            if not count:
                warn(DivergenceWarning(f"warmstart: {self._name} now ends before its saved position."))
                return
            left -= count
            yield Read(count, None)

    def _read_on(
        self, items: Iterator[Any], mark: Mark, private: Private, own: OwnState | None
    ) -> Generator[Read, None, Mark]:
        (size, drops_last), start = self._batching, thawed(mark["start"])
        is_whole, wait = True, 0  # the wait is in batches, until the next state is taken
        for number in itertools.count():
            with private:
                taken = list(itertools.islice(items, size or 1)) if is_whole else []
                is_whole = len(taken) == (size or 1)
                if number == 0 and "own" in start and self._has_position is not False:
                    forget_loaded_state(self._source)
                if not taken or (drops_last and not is_whole):
                    break
                if mark["since"] == 0 and not self._has_position:
                    mark = mark | {"first": digest(taken[:1])}
                if own and self._has_position is None:  # it has if one batch changes it, other than an epoch's first
                    last, mark = mark.get("last"), mark | {"last": digest(own.get())}
                    self._has_position = None if last is None else last != mark["last"]
                counts = {"since": mark["since"] + len(taken), "batches": mark.get("batches", 0) + 1}
                mark, wait = mark | counts | {"has_position": self._has_position}, wait - 1
                if own and self._has_position and is_whole and wait < 0 and (here := self._here(start, own, private)):
                    mark = mark | {"start": here, "since": 0, "first": None}
                    wait = len(here.data) // _STATE_BYTES_A_BATCH
            yield Read(taken if size else taken[0], mark)
        return mark

    def _here(self, start: dict[str, Any], own: OwnState, private: Private) -> Snapshot | None:
        """Give None if going on from here would draw other numbers, so that only a replay is exact."""
        streams = states_of(self._drawn_on(private))
        if self._draws_again and any(start["streams"].get(name, state) != state for name, state in streams.items()):
            return None
        here = {"own": own.get(), "later_streams": streams, **self._held_states()}
        return Snapshot(here if self._own and not self._draws_again else start | here)

    def _drawn_on(self, private: Private) -> Mapping[str, Stream]:
        """Give the generators that go on from a mark. A state of the source's own seldom has its augmentation's."""
        return {**private.streams, **self._streams} if self._own else private.streams


def _onward(items: Iterator[Any]) -> Iterator[Any]:
    """`islice` and `chain` call `iter`, at which a stream that is its own iterator would begin again."""
    return map(next, itertools.repeat(items))


def _pass_over(items: Iterator[Any], most: int) -> int:
    last = deque(enumerate(itertools.islice(items, most), 1), maxlen=1)
    return last[0][0] if last else 0


def _check_first(name: str, head: list[Any], first: str) -> None:
    if digest(head) != first:
        warn(
            DivergenceWarning(
                f"warmstart: {name} begins its epoch otherwise than in the stopped job, so the rest of this epoch may "
                "repeat and skip samples. Unless it has been changed, it draws from something that no seed fixes, or "
                "goes on with an iterator from an earlier epoch."
            )
        )


def _is_known_to_keep_a_position(value: Any) -> bool | None:
    is_known = type(value).__module__.partition(".")[0] in _KEEPING_POSITIONS and own_state(value) is not None
    return is_known or None
