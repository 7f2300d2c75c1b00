"""Other libraries' loaders and iterators, as they are saved and restored when they stand in a state."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from warmstart.core.tree import Node
from warmstart.errors import UnsupportedError
from warmstart.frameworks.arrays import is_a
from warmstart.frameworks.contracts import Carried
from warmstart.frameworks.data import adoption, left_over
from warmstart.frameworks.data.cursor import VERSION_KEY, Cursor, seed_streams
from warmstart.frameworks.data.parts import has_a_shuffle_buffer, is_a_stream, loses_its_pairs, mixes_in_several_workers
from warmstart.frameworks.data.prepared import follow, is_in_last_batch, is_prepared
from warmstart.frameworks.data.selection import SELECTION_KEY, Selection, note_selection, noted_selection
from warmstart.frameworks.data.snapshots import digest
from warmstart.frameworks.plan.records import Stage
from warmstart.frameworks.python import has_iterator_state
from warmstart.frameworks.streams import Stream

PASS_AS_DATA = (
    "Pass it to the loop instead, as in `for step, batch in run.loop(n, data=loader)`. Or put "
    "warmstart.Batches(loader) in the state, and take the batches from that"
)
_GENERATOR, _EPOCH = "warmstart.generator", "warmstart.epoch"


def holder_of(value: Any) -> Any:
    """Give what is saved and restored in the place of a loader, or any other value as it is."""
    if adoption.is_stateful_loader(value):
        return StatefulLoader(value)
    if is_prepared(value) and not value.use_stateful_dataloader:
        raise UnsupportedError(f"is a DataLoader that was prepared without use_stateful_dataloader. {PASS_AS_DATA}")
    if is_prepared(value):
        return PreparedLoader(value)
    if is_nodes_loader(value):
        return NodesLoader(value)
    if is_a(type(value), "datasets", "IterableDataset") and has_a_shuffle_buffer(value):
        raise UnsupportedError(f"is a stream whose state lacks the samples in its shuffle buffer. {PASS_AS_DATA}")
    if is_a(type(value), "litdata", "StreamingDataLoader") and mixes_in_several_workers(value):
        raise UnsupportedError(f"is a mixture whose state lacks what each of its workers has taken. {PASS_AS_DATA}")
    if is_a(type(value), "litdata", "StreamingDataLoader") and loses_its_pairs(value):
        raise UnsupportedError(f"has parallel datasets whose state lacks their draws or cycles. {PASS_AS_DATA}")
    return IteratorState(value) if has_iterator_state(value) else value


def is_nodes_loader(value: Any) -> bool:
    return is_a(type(value), "torchdata.nodes", "Loader")


def keeps_its_own_position(value: Any) -> bool:
    """Tell a stream or a loader whose saved position, if it has one, only its own library understands."""
    is_a_node = is_nodes_loader(value) or is_a(type(value), "torchdata.nodes", "BaseNode")
    return is_a_node or is_a_stream(value) or has_iterator_state(value)


def cannot_be_split(value: Any, saved: dict[Any, Node]) -> bool:
    """Tell whether a saved position is of no use on another number of ranks. Those of our own say so themselves."""
    if adoption.is_stateful_loader(value) or is_prepared(value):
        return VERSION_KEY not in saved and saved.get("_iterator_finished") is False
    return keeps_its_own_position(value)


class _StandIn(Carried):
    stage = Stage.LOADERS

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    @property
    def kind_name(self) -> str:
        return type(self._loader).__name__


class StatefulLoader(_StandIn):
    """torchdata's loader. Once a Run has adopted it, its state is a position of ours."""

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self._selection = noted_selection(loader)

    @property
    def cursor(self) -> Cursor | None:
        adopted = adoption.adoption_of(self._loader)
        return None if adopted is None else adopted.cursor

    def note_selection(self) -> Selection:
        return note_selection(self._loader)

    def adopt(self) -> None:
        adoption.adopt(self._loader)

    def streams(self) -> dict[str, Stream]:
        return {} if self.cursor is None else seed_streams(self.cursor.seeds)

    def state_dict(self) -> dict[str, Any]:
        return self._completed(self._loader.state_dict())

    def _completed(self, own: dict[str, Any]) -> dict[str, Any]:
        loader = self._loader
        state, iterator = own | self._selection.state(), loader._iterator
        if self.cursor is not None and not hasattr(iterator, "_num_yielded"):  # which torchdata's own has
            return state
        is_under_way = iterator is not None and iterator._num_yielded and not iterator._finished
        if lost := adoption.what_its_state_loses(loader):
            is_lost = is_under_way and not left_over.can_be_told(loader)
            if is_lost and self.cursor is None:  # otherwise this is only the rest of an epoch that torchdata began
                raise UnsupportedError(f"is a {self.kind_name} whose state lacks {lost}. {PASS_AS_DATA}")
            state |= left_over.state_of(loader, is_under_way=bool(is_under_way and not is_lost))
        return state if loader.generator is None else state | {_GENERATOR: loader.generator.get_state()}

    def fits(self, saved: dict[Any, Node]) -> bool:
        has_its_own_form = not type(self._loader).state_dict.__module__.startswith("torchdata.")
        return has_its_own_form or not saved.keys().isdisjoint([VERSION_KEY, "_snapshot", "_num_yielded"])

    def misfit(self, saved: dict[Any, Any]) -> str | None:
        if (reason := self._selection.misfit(saved)) is not None:
            return reason
        if VERSION_KEY in saved:
            return None if self.cursor is None else self.cursor.misfit(saved)
        workers = saved["_snapshot"]["_main_snapshot"]["_num_workers"] if "_snapshot" in saved else 0
        if workers == self._loader.num_workers or saved.keys().isdisjoint(["_snapshot", "_num_yielded"]):
            return None
        return f"was saved with {workers} workers, and torchdata cannot go on with {self._loader.num_workers}"

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._selection.load(state)
        state.pop(SELECTION_KEY, None)
        self._load_position(state)

    def _load_position(self, state: dict[str, Any]) -> None:
        loader, generator = self._loader, state.pop(_GENERATOR, None)
        if (adopted := adoption.adoption_of(loader)) is not None and adopted.cursor.is_at(state):
            adopted.load(state)  # and its iterator may go on
            return
        if self.cursor is None and self._is_at(state):
            loader._initial_iter_for_state_dict = True  # so the next iter() goes on, as may the present iterator
        else:
            self._load(state)
        if generator is not None and loader.generator is not None:
            loader.generator.set_state(generator)

    def _is_at(self, state: dict[str, Any]) -> bool:
        loader = self._loader
        is_comparable = loader._iterator is not None and adoption.is_exact_by_itself(loader)
        return is_comparable and digest(loader.state_dict()) == digest(state)

    def _load(self, state: dict[str, Any]) -> None:
        loader, rest = self._loader, state.pop(left_over.KEY, None)
        self._retire_iterator()
        if self.cursor is None:
            vars(loader).pop("_get_iterator", None)  # of an earlier restore
        loader.load_state_dict(state)
        if VERSION_KEY in (loader.next_iter_state or {}):
            self.adopt()
        elif self.cursor is None:
            loader._get_iterator = functools.partial(_resume_once, loader)
        if VERSION_KEY in (loader.next_iter_state or {}) or not self._is_told_its_epoch():
            loader.state_dict()  # builds the iterator that the next iter() returns
        if rest is not None:
            left_over.put_back(loader, rest)

    def _retire_iterator(self) -> None:
        adoption.retire_iterator(self._loader)

    def _is_told_its_epoch(self) -> bool:
        """Its order then rests on a call of set_epoch, which the program makes only after the restore."""
        loader = self._loader
        parts = (loader.dataset, loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None))
        return any(hasattr(part, "set_epoch") for part in parts)


def _resume_once(loader: Any) -> Any:
    del loader._get_iterator
    return adoption.resume_quietly(loader)


class PreparedLoader(StatefulLoader):
    """accelerate's wrapper of a loader, which counts the epochs by which it shuffles."""

    def __init__(self, prepared: Any) -> None:
        super().__init__(prepared.base_dataloader)
        self._prepared = prepared

    def adopt(self) -> None:
        follow(self._prepared)

    def state_dict(self) -> dict[str, Any]:
        prepared = self._prepared
        return self._completed(prepared.state_dict()) | {_EPOCH: prepared.iteration + is_in_last_batch(prepared)}

    def _load_position(self, state: dict[str, Any]) -> None:
        prepared = self._prepared
        if (epoch := state.pop(_EPOCH, None)) is not None:
            prepared.set_epoch(epoch)
        if VERSION_KEY in state and (follower := follow(prepared)) is not None:
            follower.load(state)
            return
        super()._load_position(state)
        prepared.dl_state_dict = dict(state)

    def _retire_iterator(self) -> None:
        """accelerate's own `load_state` leaves it alone."""

    def _is_told_its_epoch(self) -> bool:
        return True


class PreparedEpochs(PreparedLoader):
    """The same for `Batches`, to which a loader that was saved at its last batch must show that epoch's end."""

    def __init__(self, prepared: Any) -> None:
        super().__init__(prepared)
        self.dataset, self._is_over = prepared.dataset, False
        self._selection = Selection([])  # `Batches` has its own, and asks for this state at each batch

    def __len__(self) -> int:
        return len(self._prepared)

    def set_epoch(self, epoch: int) -> None:
        self._prepared.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        is_over, self._is_over = self._is_over, False
        return iter(() if is_over else self._prepared)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._is_over = bool(state.get("is_over") or state.get("_iterator_finished"))
        super().load_state_dict(state)


class NodesLoader(_StandIn):
    """A Loader of torchdata.nodes, which forgets a loaded state if it has been asked for one before."""

    def state_dict(self) -> dict[str, Any]:
        if (iterator := self._loader._it) is not None and iterator._cached_item is None:
            iterator._cached_state_dict = None  # which it keeps for good after a resume at an epoch's end
        return dict(self._loader.state_dict())

    def fits(self, saved: dict[Any, Node]) -> bool:
        return "root" in saved or type(self._loader).__name__ != "Loader"

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.retire_iterator()
        self._loader.load_state_dict(state)

    @property
    def has_handed_out_an_iterator(self) -> bool:
        return self._loader._it is not None and not self._loader._iter_for_state_dict

    def retire_iterator(self) -> None:
        """An iterator that it has handed out would go on from its old place."""
        if self._loader._it is not None:
            self._loader._it.next = adoption.refuse_old_iterator
        self._loader._it, self._loader._iter_for_state_dict = None, False


class NodesEpochs(NodesLoader):
    """The same for `Batches`, which counts the epochs and so begins each itself."""

    def __iter__(self) -> Any:
        loader = self._loader
        restarts, loader.restart_on_stop_iteration = loader.restart_on_stop_iteration, False
        try:
            return iter(loader)
        finally:
            loader.restart_on_stop_iteration = restarts


class IteratorState(_StandIn):
    """An iterator that has `get_state` and `set_state`, as Grain's do."""

    def state_dict(self) -> dict[str, Any]:
        return {"iterator_state": self._loader.get_state()}

    def fits(self, saved: dict[Any, Node]) -> bool:
        return "iterator_state" in saved

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loader.set_state(state["iterator_state"])
