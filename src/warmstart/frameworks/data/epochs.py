"""Goes through a loader from epoch to epoch."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from typing import Any

from warmstart.errors import Error
from warmstart.frameworks.data import adoption
from warmstart.frameworks.data.choosing import cursor_around, cursor_within, is_stock, seeding_streams
from warmstart.frameworks.data.cursor import Cursor
from warmstart.frameworks.data.held import held_by
from warmstart.frameworks.data.in_state import NodesEpochs, PreparedEpochs, is_nodes_loader
from warmstart.frameworks.data.prepared import follow, is_prepared
from warmstart.frameworks.data.selection import SELECTION_KEY, Selection
from warmstart.frameworks.streams import set_states, states_of


class Epochs(Iterator[Any]):
    def __init__(self, loader: Iterable[Any], count: int | None = None) -> None:
        if not isinstance(loader, Iterable) or isinstance(loader, (str, bytes)):
            raise TypeError(f"the data is a DataLoader or another iterable of batches, not a {type(loader).__name__}")
        self.loader, self.count, self._streams = loader, count, seeding_streams(loader)
        self.selection = Selection.of(loader)
        self._before_the_draw = states_of(self._streams)
        self.cursor = cursor_for(loader, is_told=True)
        self._after_the_draw, self._drawn_ns = states_of(self._streams), time.monotonic_ns()
        self._before_the_batch = self.cursor.position

    @property
    def can_end(self) -> bool:
        return self.count is not None or isinstance(self.loader, Iterator)

    @property
    def may_end_unevenly(self) -> bool:
        """Whether one rank may run out of batches before another."""
        return self.can_end and not self.cursor.course.is_even

    def __next__(self) -> Any:
        cursor, before = self.cursor, self.cursor.position
        while self.count is None or cursor.position.epoch < self.count:
            try:
                batch = cursor.take()
            except StopIteration:
                if not self._has_another_epoch():
                    break
                cursor.turn()
            else:
                self._before_the_batch = before
                return batch
        raise StopIteration

    def _has_another_epoch(self) -> bool:
        """An iterator is spent after one, and so may a stream be that keeps its position."""
        epoch, taken = self.cursor.position[:2]
        if not taken and not epoch:
            raise Error(
                f"the {type(self.loader).__name__} gives no batch. It may be empty or used up, or have `drop_last` "
                "and fewer samples than a batch takes."
            )
        return bool(taken) and epoch + 1 != self.count

    def state(self) -> dict[str, Any]:
        return self.cursor.state() | self.selection.state()

    def misfit(self, saved: dict[str, Any]) -> str | None:
        return self.cursor.misfit(saved) or self.selection.misfit(saved)

    def go_to(self, saved: dict[str, Any], *, warns: bool = True) -> None:
        """Take a saved position, whatever its selection."""
        self.cursor.load({key: value for key, value in saved.items() if key != SELECTION_KEY}, "the data")
        self.selection.load(saved, warns=warns)

    def put_back(self, batch: Any) -> None:
        """Undo the last `next`, which gave this."""
        self.cursor.put_back(batch, self._before_the_batch)

    def undraw(self, since_ns: int) -> None:
        """Take back the draw of the seeds if it came after that time, and nothing has been drawn since."""
        if self._drawn_ns > since_ns and states_of(self._streams) == self._after_the_draw:
            set_states(self._streams, self._before_the_draw)


def cursor_for(loader: Any, *, is_told: bool) -> Cursor:
    name = f"the {type(loader).__name__}"
    if is_stock(loader, "__iter__", "_get_iterator"):
        return cursor_within(loader, is_told=is_told)
    if is_prepared(loader) and (follow(loader) is not None or loader.use_stateful_dataloader):
        return cursor_around(epochs := PreparedEpochs(loader), name, epochs.cursor, is_told=is_told)
    if adoption.is_stateful_loader(loader) and (adopted := adoption.adopt(loader)) is not None:
        return cursor_around(loader, name, adopted.cursor, is_told=is_told)
    if is_nodes_loader(loader):
        return cursor_around(NodesEpochs(loader), name, is_told=is_told)
    return cursor_around(loader, name, is_told=is_told, held=held_by(loader))
