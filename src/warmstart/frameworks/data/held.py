"""The DataLoaders that a wrapper or a subclass goes through by itself, and whose workers it does not save."""

from __future__ import annotations

from typing import Any

from warmstart.frameworks.data import adoption
from warmstart.frameworks.data.choosing import is_stock
from warmstart.frameworks.data.course import Held
from warmstart.frameworks.data.cursor import Cursor, Position
from warmstart.frameworks.data.parts import loaders_in, own_state


def held_by(source: Any) -> dict[str, Held]:
    has_state = own_state(source) is not None
    found = {name: _held(loader, has_state) for name, loader in loaders_in(source).items()}
    return {name: held for name, held in found.items() if held is not None}


def _held(loader: Any, source_has_state: bool) -> Held | None:
    """A source without a state is replayed, which is exact by itself unless workers last from an earlier epoch."""
    if not hasattr(loader, "_iterator"):  # it only stands for another, as accelerate's does
        return None
    if not source_has_state and not loader.persistent_workers:
        return None
    if adoption.is_stateful_loader(loader) or (not source_has_state and is_stock(loader, "_get_iterator")):
        if not adoption.is_stateful_loader(loader):
            loader._iterator = None  # one that the source has already taken stays in its use
        adopted = adoption.adopt(loader)
        return None if adopted is None else _Adopted(adopted.cursor)
    from warmstart.frameworks.data.seeded_workers import SeededWorkers

    return SeededWorkers(loader)


class _Adopted(Held):
    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor

    def begin(self, epoch: int, seed: int) -> None:
        self._cursor.seeds["torch"] = seed
        self._cursor.draw_the_samplers_seeds()
        if self._cursor.position._replace(epoch=0) == Position():  # it has no past, whose orders must not recur
            self._cursor.position = Position(epoch)

    def state(self) -> Any:
        return self._cursor.state()

    def load(self, state: Any) -> None:
        self._cursor.load(state, "a DataLoader within the data")

    def close(self) -> None:
        self._cursor.close()
