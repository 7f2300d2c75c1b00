"""Stands between Lightning and its loaders, so that a checkpoint can hold the place of each.

A plain loader goes on giving its own batches. Any other is gone through by the cursor that `Batches` has.
"""

from __future__ import annotations

import abc
import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from warmstart.frameworks.data import adoption
from warmstart.frameworks.data.choosing import cursor_around, is_stock
from warmstart.frameworks.data.cursor import Cursor, Position
from warmstart.frameworks.data.epochs import cursor_for
from warmstart.frameworks.data.order import has_a_stock_sampler
from warmstart.frameworks.data.parts import epoch_told_to, is_a_stream, length_of, own_state, own_streams, tell_epoch
from warmstart.frameworks.data.replay_bar import ReplayBar
from warmstart.frameworks.data.selection import Selection
from warmstart.frameworks.streams import host_streams, set_states, states_of
from warmstart.lightning.hyperparameters import is_storable

Place = dict[str, Any]

_MARKS = 4  # Lightning may be in a batch, have fetched the next, and have begun a short loader again for that


class _Mark(NamedTuple):
    batches: int  # of this epoch
    passes: int  # a short loader beside a long one has several in an epoch
    position: Any


class KeptLoader(Iterator[Any]):
    def __init__(self, loader: Any) -> None:
        self.loader, self.selection = loader, Selection.of(loader)
        self.passes = self._batches = 0
        self._marks: deque[_Mark] = deque(maxlen=_MARKS)
        self._goes_on = False  # the next `iter` takes up a pass that has been restored

    def __reduce__(self) -> tuple[Any, ...]:
        """A spawned worker is sent the whole Trainer if its dataset holds that."""
        return tuple, ()

    def __len__(self) -> int:
        return len(self.loader)

    def begin_epoch(self) -> None:
        if not self._goes_on:
            self.passes = self._batches = 0
            self._marks.clear()

    def __iter__(self) -> KeptLoader:
        goes_on, self._goes_on = self._goes_on, False
        if not goes_on:
            self._begin_pass()
            self.passes += 1
        if not self._marks:
            self._mark()
        return self

    def __next__(self) -> Any:
        try:
            batch = self._take()
            self._batches += 1
        finally:
            self._mark()
        return batch

    def _mark(self) -> None:
        self._marks.append(_Mark(self._batches, self.passes, self._position()))

    def place(self, after: int | None) -> Place | None:
        """Give the place after so many of the epoch's batches. With None, Lightning has left the epoch."""
        marks = [mark for mark in self._marks if after is None or mark.batches <= after]
        if not marks:
            return None
        dataset = getattr(self.loader, "dataset", None)
        place = {"passes": marks[-1].passes, "told": epoch_told_to(dataset)} | self.selection.state()
        place |= self._sizes() | self._stored(marks[-1].position, is_left=after is None)
        return place if is_storable(place) else None

    def _sizes(self) -> dict[str, int | None]:
        dataset = getattr(self.loader, "dataset", None)
        return {"samples": None if is_a_stream(dataset) else length_of(dataset), "batches": length_of(self.loader)}

    def is_split_anew(self, place: Place) -> bool:
        """Tell whether the same samples now make another number of batches, as on other ranks."""
        own = self._sizes()
        has_sizes = all([*own.values(), place["batches"]])
        return has_sizes and own["samples"] == place["samples"] and own["batches"] != place["batches"]

    def misfit(self, place: Place) -> str | None:
        """Say why a saved place cannot be gone on from."""
        if self.is_split_anew(place):
            return None
        for unit, count in self._sizes().items():
            if count != place[unit]:
                return f"had {place[unit] or 'an unknown number of'} {unit}, and has {count or 'an unknown number'} now"
        return self._misfit(place)

    def go_to(self, place: Place, *, goes_on: bool) -> None:
        tell_epoch([getattr(self.loader, "dataset", None)], place["told"])  # which a hook did as the epoch began
        if self.is_split_anew(place):
            self._restore_roughly(place, place["taken"] * len(self) // place["batches"] if goes_on else 0)
        else:
            self._restore(place)
        self.passes, self._goes_on = place["passes"], goes_on
        self._mark()

    def close(self) -> None:
        """End the workers."""

    @abc.abstractmethod
    def _begin_pass(self) -> None: ...

    @abc.abstractmethod
    def _take(self) -> Any: ...

    @abc.abstractmethod
    def _position(self) -> Any:
        """This is asked for after each batch, and must not change afterwards."""

    @abc.abstractmethod
    def _stored(self, position: Any, *, is_left: bool) -> Place:
        """Among other things, say how many batches of the pass have been `taken`."""

    @abc.abstractmethod
    def _misfit(self, place: Place) -> str | None: ...

    @abc.abstractmethod
    def _restore(self, place: Place) -> None: ...

    @abc.abstractmethod
    def _restore_roughly(self, place: Place, taken: int) -> None:
        """Begin the place's pass again, in the same order, and pass over so many batches."""


class _Plain(KeptLoader):
    """Its order follows from the generators as its first batch finds them, so a resume draws its indices again."""

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self._own = own_streams([loader.generator, loader._index_sampler])
        self._streams = {"torch": host_streams()["torch"], **self._own}
        self._iterator: Any = None
        self._start: dict[str, Any] = {}
        self._taken = 0

    def _begin_pass(self) -> None:
        self._iterator, self._taken = iter(self.loader), 0
        self._start = states_of(self._streams)

    def _take(self) -> Any:
        if not self._taken:
            self._start = states_of(self._streams)
        batch = next(self._iterator)
        self._taken += 1
        return batch

    def _position(self) -> Any:
        return self._start, self._taken

    def _stored(self, position: Any, *, is_left: bool) -> Place:
        start, taken = position
        return {"start": start, "taken": taken, "generators": states_of(self._own) if taken else start}

    def _misfit(self, place: Place) -> str | None:
        return None if "start" in place else "came from a loader with workers, a state or a sampler of its own"

    def _restore(self, place: Place) -> None:
        self._restore_roughly(place, place["taken"])

    def _restore_roughly(self, place: Place, taken: int) -> None:
        self._iterator, self._taken = iter(self.loader), taken
        set_states(self._streams, place.get("start", {}))
        self._start = states_of(self._streams)
        for _ in range(taken):
            self._iterator._next_index()
        set_states(self._own, place.get("generators", {}))


class _WithCursor(KeptLoader):
    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self._cursors = _cursors_for(loader)
        for cursor in self._cursors:
            cursor.draw_the_samplers_seeds()
        self._cursor = self._cursors[0]
        self._before = self._cursor.position  # the last batch
        self._length: int | None = None

    def _begin_pass(self) -> None:
        if self._cursor.position.taken or self._cursor.position.is_over:
            self._cursor.turn()

    def begin_epoch(self) -> None:
        super().begin_epoch()
        self._length = length_of(self.loader)

    def _take(self) -> Any:
        cursor, before = self._cursor, self._cursor.position
        batch = cursor.take()
        self._before, after = before, cursor.position
        if after.taken == self._length:  # Lightning asks for no more, but a sampler or a stream may act on its end
            with contextlib.suppress(StopIteration):
                cursor.put_back(cursor.take(), after)
        return batch

    def _position(self) -> Any:
        return self._before, self._cursor.position

    def _stored(self, position: Any, *, is_left: bool) -> Place:
        """A pass that was left before its end is saved a batch early. Taking that leaves the source as it is now."""
        before, after = position
        is_cut_short = is_left and bool(after.taken) and not after.is_over
        follows_a_cut = not after.taken and after.place is None and before.epoch < after.epoch
        is_early = (is_cut_short or follows_a_cut) and not self._cursor.course.is_even
        return {
            "cursor": self._cursor.state(before if is_early else after),
            "seeds": [dict(cursor.seeds) for cursor in self._cursors],
            "is_early": is_early,
            "pass": after.epoch,
            "taken": after.taken,
        }

    def _misfit(self, place: Place) -> str | None:
        return self._cursor.misfit(place["cursor"]) if "cursor" in place else "came from a plain loader with no workers"

    def _restore(self, place: Place) -> None:
        for cursor, seeds in zip(self._cursors, place["seeds"]):
            cursor.seeds |= seeds
        self._cursor.load(place["cursor"], f"the {type(self.loader).__name__}")
        self._before = self._cursor.position
        self._pass_over(int(place["is_early"]))
        if self._cursor.position.epoch < place["pass"]:
            self._cursor.turn()

    def _restore_roughly(self, place: Place, taken: int) -> None:
        for cursor, seeds in zip(self._cursors, place.get("seeds", ())):
            cursor.seeds |= seeds
            cursor.position = Position(place["pass"] + (not taken))
        self._pass_over(taken)

    def _pass_over(self, count: int) -> None:
        with ReplayBar(f"the {type(self.loader).__name__}", count) as bar, contextlib.suppress(StopIteration):
            for _ in range(count):
                self._take()
                bar.advance(1)

    def close(self) -> None:
        self._cursor.close()


def _cursors_for(loader: Any) -> list[Cursor]:
    """Lightning saves and loads a StatefulDataLoader's own state too, so that has a second cursor inside."""
    if not adoption.is_stateful_loader(loader):
        return [cursor_for(loader, is_told=False)]
    adopted = adoption.adopt(loader)
    inner = [] if adopted is None else [adopted.cursor]
    return [cursor_around(loader, f"the {type(loader).__name__}", *inner, is_told=False), *inner]


def _is_plain(loader: Any) -> bool:
    if not is_stock(loader, "__iter__", "_get_iterator") or adoption.is_stateful_loader(loader):
        return False
    if loader.num_workers or is_a_stream(loader.dataset) or not has_a_stock_sampler(loader):
        return False
    return own_state(loader.dataset) is None and not own_streams([loader.dataset, loader.collate_fn])


def for_training(loader: Any) -> KeptLoader:
    return _Plain(loader) if _is_plain(loader) else _WithCursor(loader)


def for_validation(loader: Any) -> Any:
    """Only workers that persist carry anything from one validation into the next."""
    return _WithCursor(loader) if getattr(loader, "persistent_workers", False) else loader


class Loaders:
    """Those of one CombinedLoader, which goes through ours in their place until it is reset."""

    def __init__(self, combined: Any, keep: Callable[[Any], Any], earlier: Loaders | None) -> None:
        known = {} if earlier is None else {id(each.loader): each for each in earlier.kept}
        self._parts = [known.pop(id(each)) if id(each) in known else keep(each) for each in combined.flattened]
        self.kept: list[KeptLoader] = [each for each in self._parts if isinstance(each, KeptLoader)]
        self.skips_an_iter = False
        for replaced in known.values():
            replaced.close()
        combined._kept_by_warmstart = self

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()


def loaders_of(combined: Any, *_: object) -> Loaders | None:
    loaders = getattr(combined, "_kept_by_warmstart", None)
    return loaders if isinstance(loaders, Loaders) else None


def begin_epoch(loaders: Loaders, stock: Callable[[], Any], combined: Any) -> Any:
    """Stand in for a CombinedLoader's `__iter__`."""
    if loaders.skips_an_iter:
        loaders.skips_an_iter = False
        return _with_parts(combined, [_Unread(each) for each in combined.flattened], stock)
    for kept in loaders.kept:
        kept.begin_epoch()
    iterator = _with_parts(combined, loaders._parts, stock)
    if hasattr(combined._iterator, "_consumed") and loaders.kept == loaders._parts:
        combined._iterator._consumed = [kept.passes > 1 for kept in loaders.kept]
    return iterator


def end(loaders: Loaders, stock: Callable[[], Any], combined: Any) -> None:
    """Stand in for a CombinedLoader's `reset`."""
    stock()
    del combined._kept_by_warmstart
    for kept in loaders.kept:
        kept.close()


def _with_parts(combined: Any, parts: list[Any], begin: Callable[[], Any]) -> Any:
    own, combined._flattened = combined._flattened, parts
    try:
        return begin()
    finally:
        combined._flattened = own


class _Unread:
    """Has a loader's length, and none of its batches."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return iter(())
