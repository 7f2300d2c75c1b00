"""The DataLoaders that a wrapper or a subclass goes through by itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from warmstart.frameworks.arrays import is_a
from warmstart.frameworks.data import adoption
from warmstart.frameworks.data.choosing import cursor_within, is_stock
from warmstart.frameworks.data.course import Held
from warmstart.frameworks.data.cursor import Cursor, Position
from warmstart.frameworks.data.parts import (
    attributes_of,
    is_a_stream,
    is_saved_only_between_epochs,
    loaders_in,
    own_state,
    reachable,
)
from warmstart.frameworks.data.repeating import Repeated, one_pass_of


def held_by(source: Any) -> dict[str, Held]:
    has_state = own_state(source) is not None and not is_saved_only_between_epochs(source)
    found: dict[str, Held] = {}
    for name, loader in loaders_in(source).items():
        kept = None if has_state else _kept(loader, source)
        if (held := kept or _held(loader, has_state)) is not None:
            found[name] = held
    return found


def _kept(loader: Any, source: Any) -> Held | None:
    """Replace an iterator that the source was made with. It may outlast an epoch, where no replay could find it."""
    if isinstance(earlier := vars(loader).get("_get_iterator"), _Kept):
        return earlier
    if not is_stock(loader, "_get_iterator") or adoption.is_stateful_loader(loader):
        return None
    places = _iterators_of(loader, source)
    if len(places) != 1:
        return None
    [(attributes, key)] = places
    if (one_pass := one_pass_of(loader)) is not None:
        repeated = Repeated(cursor_within(one_pass, is_told=True))
        kept = _Kept(repeated.cursor, repeated.with_new_workers)
    elif not attributes[key]._num_yielded:
        adopted = adoption.Adoption(loader, is_told=True)
        kept = _Kept(adopted.cursor, adopted)
    else:
        return None
    vars(loader).update(_get_iterator=kept, _iterator=None)
    attributes[key] = kept()
    return kept


def _iterators_of(loader: Any, source: Any) -> list[tuple[dict[str, Any], str]]:
    """Find the attributes that hold one of torch's iterators over this loader, apart from torch's own."""
    return [
        (attributes_of(part), key)
        for _, part in reachable(source)
        for key, each in attributes_of(part).items()
        if is_a(type(each), "torch.utils.data.dataloader", "_BaseDataLoaderIter")
        and each._index_sampler is loader._index_sampler
        and (part is not loader or key != "_iterator")
    ]


def _held(loader: Any, source_has_state: bool) -> Held | None:
    """A source without a state is replayed, which is exact by itself unless workers last from an earlier epoch."""
    if not hasattr(loader, "_iterator"):  # it only stands for another, as accelerate's does
        return None
    if not source_has_state and not loader.persistent_workers:
        return None
    has_a_stream = is_a_stream(loader.dataset) and is_stock(loader, "_get_iterator")  # which workers may change
    if adoption.is_stateful_loader(loader) or (not source_has_state and has_a_stream):
        if not adoption.is_stateful_loader(loader):
            loader._iterator = None  # one that the source has already used stays in its use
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


class _Kept(_Adopted):
    """Stands in for the loader's `_get_iterator`."""

    has_own_epochs = True

    def __init__(self, cursor: Cursor, new_iterator: Callable[[], Any]) -> None:
        super().__init__(cursor)
        self._new_iterator = new_iterator

    def __call__(self) -> Any:
        return self._new_iterator()

    def begin(self, epoch: int, seed: int) -> None:
        if self._cursor.position == Position():  # a pass that is under way keeps its seeds
            super().begin(epoch, seed)
