"""Batches."""

from __future__ import annotations

import operator
import time
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from warmstart.core.tree import Node
from warmstart.errors import Error
from warmstart.frameworks.contracts import Carried
from warmstart.frameworks.data import adoption
from warmstart.frameworks.data.choosing import cursor_around, cursor_within, is_stock, seeding_streams
from warmstart.frameworks.data.cursor import VERSION_KEY, Cursor, seed_streams
from warmstart.frameworks.data.in_state import NodesEpochs, PreparedEpochs, is_nodes_loader
from warmstart.frameworks.data.prepared import follow, is_prepared
from warmstart.frameworks.plan.records import Stage
from warmstart.frameworks.streams import Stream, set_states, states_of

Batch = TypeVar("Batch")


class Batches(Carried, Iterator[Batch]):
    """An iterator over a loader's epochs that can stand in a state, or be the `data` of `Run.loop`.

    `loader` is a DataLoader or any other iterable. `epochs` is how many times it is gone through, by default without
    end. Each epoch begins with `set_epoch` on the sampler or the dataset. A restore goes on after the last batch that
    was taken, whatever workers have fetched beyond it.

    Making one draws a seed from the loader's generator, or else from torch's. The order and the augmentation follow
    from that, so loading never moves the program's own random streams. A map-style loader gives the same batches with
    any number of workers.

    Raises TypeError if `loader` cannot be iterated, and ValueError if `epochs` is negative. Iterating raises Error if
    the loader gives no batch at all.
    """

    stage = Stage.LOADERS

    def __init__(self, loader: Iterable[Batch], epochs: int | None = None) -> None:
        if not isinstance(loader, Iterable) or isinstance(loader, (str, bytes, Batches)):
            raise TypeError(f"the data is a DataLoader or another iterable of batches, not a {type(loader).__name__}")
        if epochs is not None and operator.index(epochs) < 0:
            raise ValueError(f"epochs is a number from 0 up, or None for no end, not {epochs}")
        self._loader, self._epochs = loader, epochs
        streams = {**seeding_streams(None), "own": next(iter(seeding_streams(loader).values()))}
        before = states_of(streams)
        self._cursor = _cursor_for(loader)
        self._draw = (time.monotonic_ns(), streams, before, states_of(streams))
        self._last: Any = self._cursor.position  # the position before the last batch

    @property
    def epoch(self) -> int:
        """The epoch of the last batch that was taken, from 0."""
        return self._cursor.position.epoch

    def __next__(self) -> Batch:
        cursor, before = self._cursor, self._cursor.position
        while self._epochs is None or cursor.position.epoch < self._epochs:
            try:
                batch: Batch = cursor.take()
            except StopIteration:
                if not self._has_another_epoch():
                    break
                cursor.turn()
            else:
                self._last = before
                return batch
        raise StopIteration

    def _has_another_epoch(self) -> bool:
        """An iterator is spent after one, and so may a stream be that keeps its position."""
        epoch, taken = self._cursor.position[:2]
        if not taken and not epoch:
            raise Error(
                f"the {type(self._loader).__name__} gives no batch. It may be empty or used up, or have `drop_last` "
                "and fewer samples than a batch takes."
            )
        return bool(taken) and epoch + 1 != self._epochs

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch that was taken."""
        return self._cursor.state()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a `state` that `state_dict` has returned. Raises MismatchError if the loader no longer fits it."""
        self._cursor.load(state, "the data")

    def fits(self, saved: dict[Any, Node]) -> bool:
        """Tell whether `saved`, the top-level entries of a file's branch, is a position."""
        return VERSION_KEY in saved

    def misfit(self, saved: dict[Any, Any]) -> str | None:
        """Say why the loader cannot go on from a position that is `saved`, or return None."""
        return self._cursor.misfit(saved)

    def streams(self) -> dict[str, Stream]:
        """Give the seeds, from which a new rank derives its own."""
        return seed_streams(self._cursor.seeds)

    @property
    def _can_end(self) -> bool:
        return self._epochs is not None or isinstance(self._loader, Iterator)

    @property
    def _may_end_unevenly(self) -> bool:
        return self._can_end and not self._cursor.course.is_even

    def _put_back(self, batch: Batch) -> None:
        self._cursor.put_back(batch, self._last)

    def _undraw(self, since_ns: int) -> None:
        """Take back the draw of the seeds if it came after that time, and nothing has been drawn since."""
        time_ns, streams, before, after = self._draw
        if time_ns > since_ns and states_of(streams) == after:
            set_states(streams, before)

    def __repr__(self) -> str:
        return f"Batches({type(self._loader).__name__}, epochs={self._epochs})"


def _cursor_for(loader: Any) -> Cursor:
    name = f"the {type(loader).__name__}"
    if is_stock(loader, "__iter__", "_get_iterator"):
        return cursor_within(loader, is_told=True)
    if is_prepared(loader) and (follow(loader) is not None or loader.use_stateful_dataloader):
        return cursor_around(epochs := PreparedEpochs(loader), name, epochs.cursor)
    if adoption.is_stateful_loader(loader) and (adopted := adoption.adopt(loader)) is not None:
        return cursor_around(loader, name, adopted.cursor)
    return cursor_around(NodesEpochs(loader) if is_nodes_loader(loader) else loader, name)
