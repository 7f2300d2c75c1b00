"""A loader that accelerate has prepared. It reads ahead of training, and may hand one rank's batches to the others."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from warmstart.frameworks.arrays import is_a
from warmstart.frameworks.data.adoption import Adoption, adopt, adoption_of
from warmstart.frameworks.data.cursor import Position

_PADDING = "warmstart.padding"
_FOLLOWER = "_warmstart_follower"


def is_prepared(value: Any) -> bool:
    return is_a(type(value), "accelerate.data_loader", "DataLoaderAdapter")


def is_dispatched(prepared: Any) -> bool:
    return hasattr(type(prepared), "_fetch_batches")


def is_in_last_batch(prepared: Any) -> bool:
    return bool(prepared.end_of_dataloader and prepared in prepared.gradient_state.dataloader_references)


class Follower:
    """Notes the position of the inner loader just before the wrapper reads ahead, which is that of the last batch."""

    def __init__(self, prepared: Any, adoption: Adoption) -> None:
        self._prepared, self._adoption, self.cursor = prepared, adoption, adoption.cursor
        self._used: Position | None = None
        self._padding: Any = None  # the epoch's first samples, with which a dispatcher fills up its last batch
        self._is_first_cut = self._keeps_padding = False
        hooks = {_FOLLOWER: self, "_update_state_dict": self._note, "state_dict": self.state, "begin": self._begin}
        if is_dispatched(prepared):
            self._cut = prepared.slice_fn
            hooks |= {"_fetch_batches": self._fetch, "slice_fn": self._cut_noting_the_first}
        vars(prepared).update(hooks)

    def _is_followed(self) -> bool:
        """It is not while the inner loader goes on from a state of torchdata's."""
        loader = self._prepared.base_dataloader
        return adoption_of(loader) is not None and not hasattr(loader._iterator, "_num_yielded")

    def _begin(self) -> None:
        type(self._prepared).begin(self._prepared)
        self._used, self._is_first_cut = None, not self._prepared._drop_last

    def _note(self) -> None:
        prepared = self._prepared
        if not self._is_followed():
            type(prepared)._update_state_dict(prepared)
        elif prepared.end_of_dataloader:  # of which only the first rank's own loader may know
            self._used = self.cursor.position = self.cursor.position._replace(is_over=True, is_spent=True)
        elif not is_dispatched(prepared):
            self._used = self.cursor.position

    def _fetch(self, iterator: Iterator[Any]) -> Any:
        self._used = self.cursor.position
        return type(self._prepared)._fetch_batches(self._prepared, iterator)

    def _cut_noting_the_first(self, *args: Any, **options: Any) -> Any:
        if not self._is_first_cut:
            return self._cut(*args, **options)
        if not self._keeps_padding:
            self._padding = self._cut(*args, **options)
        self._is_first_cut = self._keeps_padding = False
        return sys.modules["accelerate.utils"].send_to_device(self._padding, self._prepared.state.device)

    def state(self) -> dict[str, Any]:
        if not self._is_followed():
            return dict(self._prepared.dl_state_dict)
        state = self.cursor.state(self._used)
        return state | {_PADDING: None if state["is_over"] else self._padding}

    def load(self, state: dict[str, Any]) -> None:
        self._used, self._padding = None, state.pop(_PADDING, None)
        self._keeps_padding = self._padding is not None
        self._adoption.load(state)


def follower_of(prepared: Any) -> Follower | None:
    follower: Follower | None = vars(prepared).get(_FOLLOWER)
    return follower


def follow(prepared: Any) -> Follower | None:
    if follower_of(prepared) is None and (adoption := adopt(prepared.base_dataloader)) is not None:
        Follower(prepared, adoption)
    return follower_of(prepared)
