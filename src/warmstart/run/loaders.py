"""Makes the loaders in a Run's state exact, and refuses the ways of using one that a resume would not repeat."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable
from typing import Any

from warmstart.errors import Error, UnsupportedError, printable
from warmstart.frameworks.contents import Contents, Kind, is_a
from warmstart.frameworks.data import in_state
from warmstart.frameworks.data.adoption import (
    adoption_of,
    is_exact_by_itself,
    is_stateful_loader,
    refuse_old_iterator,
    retire_iterator,
)
from warmstart.frameworks.data.batches import Batches, epochs_of
from warmstart.frameworks.data.cursor import Cursor
from warmstart.frameworks.data.parts import is_a_stream, reachable, samplers_in
from warmstart.frameworks.data.snapshots import digest
from warmstart.frameworks.plain import is_data_loader
from warmstart.run.holder import Holder
from warmstart.runtime.workers.running import live_iterators

_USE_DATA = "Pass the loader to the loop, as in `for step, batch in run.loop(n, data=loader)`"


class Loaders:
    def __init__(self, holder: Holder) -> None:
        self._holder = holder
        self._has_resumed = self._has_stepped = False
        self._is_as_made = True  # otherwise `iter` may change a loader's state, as it takes up the loaded one
        self._has_moved: dict[str, Callable[[], bool]] = {}  # since the resume, until the first step
        self._yardstick = object()  # has as many references as an iterator that only its loader holds

    def _objects(self) -> dict[str, Any]:
        return Contents(self._holder.state).named(Kind.OBJECT)

    def _holders(self) -> dict[str, Any]:
        holders = {}
        for name, value in self._objects().items():
            with contextlib.suppress(UnsupportedError):  # which the first save says, with its name
                holders[name] = in_state.holder_of(value)
        return holders

    def _cursors(self) -> dict[str, Cursor]:
        cursors = {}
        for name, each in self._holders().items():
            if isinstance(each, Batches):
                cursors[name] = epochs_of(each).cursor
            elif isinstance(each, in_state.StatefulLoader) and each.cursor is not None:
                cursors[name] = each.cursor
        return cursors

    def _left_to_torchdata(self) -> dict[str, Any]:
        loaders = {name: each for name, each in self._objects().items() if is_stateful_loader(each)}
        return {name: loader for name, loader in loaders.items() if adoption_of(loader) is None}

    @property
    def have_changed(self) -> bool:
        """Whether the last restore has given one a position from other ranks, or from batches of another size."""
        return any(cursor.has_another_layout for cursor in self._cursors().values())

    def positions(self) -> dict[str, Any]:
        return {name: cursor.state() for name, cursor in self._cursors().items()}

    def before_resume(self) -> None:
        objects = self._objects()
        for name, each in self._holders().items():
            if isinstance(each, Batches):
                epochs_of(each).selection.leave_out(self._holder.state)
            elif isinstance(each, in_state.StatefulLoader):
                each.note_selection().leave_out(self._holder.state)
            if is_stateful_loader(loader := objects[name]) and is_exact_by_itself(loader):
                if not self._has_resumed and not loader._initial_iter_for_state_dict:
                    retire_iterator(loader)
                    loader._iterator = None
            elif isinstance(each, in_state.StatefulLoader):
                each.adopt()
            elif isinstance(each, in_state.NodesLoader) and each.has_handed_out_an_iterator and not self._has_resumed:
                each.retire_iterator()
        for _, iterator in [] if self._has_resumed else self._readers():
            has_begun = iterator._num_yielded or _begins_at_once(iterator._dataset)
            if has_begun and not iterator._num_workers:
                iterator._next_data = refuse_old_iterator
        self._has_resumed = True

    def after_resume(self, *, has_restored: bool) -> None:
        self._is_as_made &= not has_restored
        self._has_moved = {name: _watch_cursor(cursor) for name, cursor in self._cursors().items()}
        self._has_moved |= {name: _watch_count(loader) for name, loader in self._left_to_torchdata().items()}

    def begin_loop(self) -> None:
        for name, value in self._objects().items() if self._is_as_made and not self._has_stepped else ():
            if in_state.keeps_its_own_position(value) and not _begins_at_once(value):
                with contextlib.suppress(UnsupportedError):
                    self._has_moved[name] = _watch_state(in_state.holder_of(value))

    def begin_first_step(self) -> None:
        watched, self._has_moved = self._has_moved, {}
        for name in (name for name, has_moved in watched.items() if has_moved()):
            raise Error(
                f"a batch was taken from {printable(name or 'the state')!r} after the resume and before the first "
                f"step, as zip(loader, run.loop(n)) does. Each resume would then skip a batch. {_USE_DATA}."
            )

    def before_a_due_save(self) -> None:
        """A save that follows the loop is another matter, since the program has dropped its iterator to get there."""
        for each in self._objects().values():
            if is_stateful_loader(each) and (adoption := adoption_of(each)) is not None:
                adoption.end_a_dropped_epoch()
        for loader in self._left_to_torchdata().values():
            is_handed_out = loader._iterator is not None and not loader._initial_iter_for_state_dict
            if is_handed_out and sys.getrefcount(loader._iterator) <= sys.getrefcount(self._yardstick):
                loader._iterator._finished = not loader.num_workers or loader._iterator._finished

    def end_step(self) -> None:
        if self._has_stepped:
            return
        self._has_stepped = True
        for name, iterator in self._readers():
            if iterator._num_workers and iterator._rcvd_idx < iterator._send_idx:
                raise Error(
                    f"{printable(name or 'the state')!r} is read by a DataLoader with workers, so its own state is not "
                    f"that of the batch in use. {_USE_DATA}, which follows each worker."
                )
        for name in (name for name, each in self._holders().items() if _runs_unseeded_workers(each)):
            raise Error(
                f"{printable(name or 'the state')!r} is a loader whose state lacks the random state of its workers. "
                f"{_USE_DATA}, and leave it out of the state."
            )

    def _readers(self) -> list[tuple[str, Any]]:
        """Find torch's iterators that read a stream or a sampler of the state, and whose position is not saved."""
        objects = self._objects()
        names = {id(each): name for name, each in objects.items() if is_a_stream(each) or _is_a_sampler(each)}
        saving = [getattr(each, "_iterator", None) for each in objects.values() if hasattr(type(each), "__iter__")]
        found = []
        for iterator in live_iterators() if names else ():
            is_ours = type(iterator._dataset).__module__.startswith("warmstart.")
            if not is_ours and all(iterator is not each for each in saving):
                parts = [*samplers_in(iterator._index_sampler), *(part for _, part in reachable(iterator._dataset))]
                found += [(names[id(part)], iterator) for part in parts if id(part) in names]
        return found

    def close(self) -> None:
        self._has_moved = {}
        for cursor in self._cursors().values() if self._has_resumed else ():
            cursor.close()


def _is_a_sampler(value: Any) -> bool:
    return is_a(value, "torch.utils.data", "Sampler")


def _runs_unseeded_workers(value: Any) -> bool:
    """One that is the loop's data too has been given a `_get_iterator` that seeds them."""
    return is_data_loader(type(value)) and bool(value.num_workers) and "_get_iterator" not in vars(value)


def _begins_at_once(value: Any) -> bool:
    """Tell a stream whose `iter` may read or change its state, where a generator waits for the first `next`."""
    return is_a_stream(value) and not inspect.isgeneratorfunction(type(value).__iter__)


def _watch_cursor(cursor: Cursor) -> Callable[[], bool]:
    """A whole pass, as for a first validation, does no harm."""
    moves = cursor.moves
    return lambda: cursor.moves != moves and not cursor.position.is_over


def _watch_count(loader: Any) -> Callable[[], bool]:
    """A loaded state may wait for the next iterator, and then tells nothing yet."""
    is_known, count = loader.next_iter_state is None, getattr(loader._iterator, "_num_yielded", 0)

    def has_moved() -> bool:
        iterator = loader._iterator
        return is_known and iterator is not None and iterator._num_yielded not in (0, count) and not iterator._finished

    return has_moved


def _watch_state(stateful: Any) -> Callable[[], bool]:
    before = digest(stateful.state_dict())
    return lambda: digest(stateful.state_dict()) != before
