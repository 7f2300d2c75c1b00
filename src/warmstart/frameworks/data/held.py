"""The DataLoaders that a wrapper or a subclass goes through by itself."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from warmstart.frameworks.arrays import is_a
from warmstart.frameworks.data import adoption
from warmstart.frameworks.data.choosing import cursor_within, is_stock
from warmstart.frameworks.data.course import Held
from warmstart.frameworks.data.cursor import Cursor, Position
from warmstart.frameworks.data.parts import attributes_of, can_only_count, loaders_in, own_state, reachable
from warmstart.frameworks.data.repeating import one_pass_of


def held_by(source: Any) -> dict[str, Held]:
    has_state = own_state(source) is not None and not can_only_count(source)
    loaders = loaders_in(source).items()
    found = {name: (not has_state and _kept(loader, source)) or _held(loader, has_state) for name, loader in loaders}
    return {name: held for name, held in found.items() if held is not None}


def _kept(loader: Any, source: Any) -> Held | None:
    """Replace an iterator that the source was made with. It may outlast an epoch, where no replay could find it."""
    if not is_stock(loader, "_get_iterator") or adoption.is_stateful_loader(loader):
        return None
    holders = [attributes_of(part) for _, part in reachable(source)]
    places = [(each, key) for each in holders for key in each if key != "_iterator" and _is_unused(each[key], loader)]
    if len(places) != 1:
        return None
    (holder, key), loader._iterator = places[0], None
    if (one_pass := one_pass_of(loader)) is not None:
        holder[key] = repeated = _Repeated(cursor_within(one_pass, is_told=True))
        loader._get_iterator = repeated.with_new_workers
        return repeated
    adopted = adoption.Adoption(loader, is_told=True)
    holder[key] = adopted()
    return _Kept(adopted.cursor)


def _is_unused(iterator: Any, loader: Any) -> bool:
    is_torchs = is_a(type(iterator), "torch.utils.data.dataloader", "_BaseDataLoaderIter")
    return is_torchs and iterator._index_sampler is loader._index_sampler and not iterator._num_yielded


def _held(loader: Any, source_has_state: bool) -> Held | None:
    """A source without a state is replayed, which is exact by itself unless workers last from an earlier epoch."""
    if not hasattr(loader, "_iterator"):  # it only stands for another, as accelerate's does
        return None
    if not source_has_state and not loader.persistent_workers:
        return None
    if adoption.is_stateful_loader(loader) or (not source_has_state and is_stock(loader, "_get_iterator")):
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
    has_own_epochs = True


class _Repeated(_Kept, Iterator[Any]):
    """Stands in for the endless iterator of a loader whose sampler repeats."""

    def __next__(self) -> Any:
        try:
            return self._cursor.take()
        except StopIteration:
            self._cursor.turn()
            return self._cursor.take()

    def with_new_workers(self) -> _Repeated:
        """The program asks for another iterator once it has changed the dataset."""
        self._cursor.close()
        return self

    def _reset(self, loader: Any) -> None:
        self._cursor.turn()
