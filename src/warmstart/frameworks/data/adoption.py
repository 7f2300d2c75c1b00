"""Makes a StatefulDataLoader's own iterators and state exact, for a program that goes through it by itself."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from warmstart.core.job import ranks_in_job
from warmstart.errors import Error
from warmstart.frameworks.arrays import is_a
from warmstart.frameworks.data.choosing import cursor_within, is_stock, seeding_streams
from warmstart.frameworks.data.cursor import VERSION_KEY
from warmstart.frameworks.data.parts import has_a_shuffle_buffer, is_a_stream, own_state, own_streams, samplers_in
from warmstart.frameworks.data.private import Private
from warmstart.frameworks.streams import global_streams

_RANDOM_SAMPLERS = ("RandomSampler", "SubsetRandomSampler", "WeightedRandomSampler")


def is_stateful_loader(value: Any) -> bool:
    return is_a(type(value), "torchdata.stateful_dataloader", "StatefulDataLoader")


def what_its_state_loses(loader: Any) -> str | None:
    """Name what torchdata's own state of a loader is known to lack in the middle of an epoch."""
    for sampler in samplers_in(loader._index_sampler):
        is_random = any(is_a(type(sampler), "torch.utils.data", kind) for kind in _RANDOM_SAMPLERS)
        if is_random and not hasattr(sampler, "set_epoch"):
            return f"the order of its {type(sampler).__name__}"
    return "the samples in its shuffle buffer" if has_a_shuffle_buffer(loader.dataset) else None


def is_exact_by_itself(loader: Any) -> bool:
    """Tell a loader that torchdata's own state resumes exactly, so that it may keep the batches that it gives."""
    if loader.num_workers or is_a_stream(loader.dataset) or ranks_in_job() > 1:
        return False
    inner = type(loader.sampler)
    is_torchdatas = inner.__module__.startswith("torchdata.") and inner.__name__ == "RandomSampler"
    is_plain = inner is sys.modules["torch.utils.data"].SequentialSampler or is_torchdatas
    has_own_batches = loader.batch_size is None and loader.batch_sampler is not None
    return is_plain and not has_own_batches and not own_streams([loader.dataset, loader.collate_fn])


def refuse_old_iterator() -> None:
    raise Error(
        "this iterator was made before its loader was restored, or before its Run resumed, so it would give the wrong "
        "batches. Pass the loader to the loop, as in `for step, batch in run.loop(n, data=loader)`. Or make a new "
        "iterator after each resume or rollback."
    )


def retire_iterator(loader: Any) -> None:
    """It would go on from its old place, and the loader would no longer hear how far it has got."""
    if (iterator := loader._iterator) is not None:
        iterator._next_data = refuse_old_iterator


def resume_quietly(loader: Any) -> Any:
    """Build torchdata's iterator from a loaded state. It draws a seed, which the unbroken job never drew here."""
    with Private(global_streams(), goes_on=False), Private(seeding_streams(loader), goes_on=False):
        state, iterator = loader.next_iter_state, type(loader)._get_iterator(loader)
    if "_num_yielded" in (state or {}):  # as it replays a stream, it counts those batches again
        iterator._num_yielded = state["_num_yielded"]
        iterator._sampler_iter_yielded = state["_sampler_iter_yielded"]
    return iterator


class Adoption:
    """Stands in for a loader's `_get_iterator`, through which its `__iter__` and its `state_dict` both go."""

    def __init__(self, loader: Any, *, is_told: bool = False) -> None:
        self._loader, self.cursor = loader, cursor_within(loader, is_told=is_told)
        self._iterator: _Iterator | None = None
        self._moves = 0  # the cursor's, when that iterator began its epoch
        self._is_unclaimed = False  # a position has been loaded, and no iterator has been made for it
        self._yardstick = object()  # has as many references as an iterator that only this holds
        retire_iterator(loader)
        vars(loader).update(_get_iterator=self, _iterator=None, _initial_iter_for_state_dict=False)

    def __call__(self) -> Any:
        loader, state = self._loader, getattr(self._loader, "next_iter_state", None)
        if state is not None and VERSION_KEY not in state:
            return self._go_on_from_torchdatas()
        if state is None:
            self.begin_epoch()
        else:
            loader.next_iter_state = None
            self.load(state)
            self._is_unclaimed = False
        if self._iterator is not None:
            self._iterator._next_data = _refuse_second_iterator if state is None else refuse_old_iterator
        self._iterator = _Iterator(self, loader)
        return self._iterator

    def load(self, state: dict[str, Any]) -> None:
        self.cursor.load(state, f"the {type(self._loader).__name__}")
        self._moves, self._is_unclaimed = self.cursor.moves, True

    def begin_epoch(self) -> None:
        position, is_unclaimed = self.cursor.position, self._is_unclaimed and self.cursor.moves == self._moves
        if position.is_over or (position.taken and not is_unclaimed):
            self.cursor.turn()
        self._moves, self._is_unclaimed = self.cursor.moves, False

    def end_a_dropped_epoch(self) -> None:
        """If the program has let go of its iterator, its next begins an epoch, and so must a resumed job's."""
        is_dropped = sys.getrefcount(self._iterator) <= sys.getrefcount(self._yardstick) + 1  # the loader has one
        if is_dropped and self.cursor.moves != self._moves:
            self.begin_epoch()

    def _go_on_from_torchdatas(self) -> Any:
        """A job that began with torchdata's own order keeps it, unless that could not be saved again."""
        if what_its_state_loses(self._loader) is None:
            del self._loader._get_iterator
        return resume_quietly(self._loader)


def _refuse_second_iterator() -> None:
    raise Error(
        "this iterator's loader has made another since, and its state can hold the position of only one. Use a second "
        "loader for the other purpose, such as a sample to log."
    )


class _Iterator(Iterator[Any]):
    """It has what torchdata asks of its own iterators."""

    def __init__(self, adoption: Adoption, loader: Any) -> None:
        self._adoption, self._loader = adoption, loader
        self._next_data: Any = adoption.cursor.take

    def __next__(self) -> Any:
        return self._next_data()

    def __len__(self) -> int:
        return len(self._loader)

    @property
    def _finished(self) -> bool:
        return self._adoption.cursor.position.is_over

    def _reset(self, loader: Any) -> None:
        self._adoption.begin_epoch()

    def state_dict(self) -> dict[str, Any]:
        return self._adoption.cursor.state()


def adoption_of(loader: Any) -> Adoption | None:
    adoption = vars(loader).get("_get_iterator")
    return adoption if isinstance(adoption, Adoption) else None


def adopt(loader: Any) -> Adoption | None:
    """Give None for a loader that is better left to torchdata."""
    if "_get_iterator" in vars(loader) or not is_stock(loader, "_get_iterator") or _holds_a_loaded_state(loader):
        return adoption_of(loader)
    has_state_in_workers = loader.num_workers and not is_a_stream(loader.dataset) and own_state(loader.dataset)
    return None if has_state_in_workers and what_its_state_loses(loader) is None else Adoption(loader)


def _holds_a_loaded_state(loader: Any) -> bool:
    if (state := getattr(loader, "next_iter_state", None)) is not None:
        return VERSION_KEY not in state
    return bool(getattr(loader, "_initial_iter_for_state_dict", False) and loader._iterator._num_yielded)
