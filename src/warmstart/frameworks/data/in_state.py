"""Data loaders that keep their position: torchdata's, and those that accelerate has prepared."""

from __future__ import annotations

from typing import Any

from warmstart.core.tree import Node
from warmstart.errors import Error
from warmstart.frameworks.contracts import Carried
from warmstart.frameworks.plan.records import Stage
from warmstart.frameworks.rng import RandomState

_GENERATOR, _EPOCH = "warmstart.generator", "warmstart.epoch"


def _refuse_old_iterator() -> None:
    raise Error(
        "this iterator was made before its loader was restored, so it would give the wrong batches. Make a new one "
        "after each resume or rollback, and take batches from it with next()."
    )


class StatefulLoader(Carried):
    """torchdata's loader, resumed at once.

    Left alone it resumes at the next iter(), and draws a seed there that the unbroken job never drew.
    """

    stage = Stage.LOADERS

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    @property
    def kind_name(self) -> str:
        return type(self._loader).__name__

    def state_dict(self) -> dict[str, Any]:
        state = dict(self._loader.state_dict())
        if self._loader.generator is not None:
            state[_GENERATOR] = self._loader.generator.get_state()
        return state

    def fits(self, saved: dict[Any, Node]) -> bool:
        return ("_snapshot" if self._loader.num_workers else "_num_yielded") in saved

    def load_state_dict(self, state: dict[str, Any]) -> None:
        generator = state.pop(_GENERATOR, None)
        self._retire_iterator()
        self._loader.load_state_dict(state)
        vars(self._loader).pop("_get_iterator", None)  # of an earlier restore
        if self._is_told_its_epoch():
            self._loader._get_iterator = self._resume_quietly
        else:
            self._loader.state_dict()  # builds the iterator that the next iter() returns
        if generator is not None and self._loader.generator is not None:
            self._loader.generator.set_state(generator)

    def _retire_iterator(self) -> None:
        """It would go on from its old place, and the loader would no longer hear how far it has got."""
        if (iterator := self._loader._iterator) is not None:
            iterator._next_data = _refuse_old_iterator

    def _is_told_its_epoch(self) -> bool:
        """Its order then rests on a call of set_epoch, which the program makes only after the restore."""
        loader = self._loader
        parts = (loader.dataset, loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None))
        return any(hasattr(part, "set_epoch") for part in parts)

    def _resume_quietly(self) -> Any:
        """Build the loader's first iterator, and undo what that draws from the generators."""
        del self._loader._get_iterator
        generator, random_state = self._loader.generator, RandomState().state_dict()
        generator_state = None if generator is None else generator.get_state()
        iterator = self._loader._get_iterator()
        RandomState().load_state_dict(random_state)
        if generator is not None:
            generator.set_state(generator_state)
        return iterator


class PreparedLoader(StatefulLoader):
    """accelerate's wrapper of one. It reads a batch ahead, and counts the epochs by which it shuffles."""

    def __init__(self, prepared: Any) -> None:
        super().__init__(prepared.base_dataloader)
        self._prepared = prepared

    def state_dict(self) -> dict[str, Any]:
        prepared = self._prepared
        state = dict(prepared.state_dict())
        is_in_last_batch = state.get("_iterator_finished") and prepared in prepared.gradient_state.dataloader_references
        state[_EPOCH] = prepared.iteration + bool(is_in_last_batch)
        if self._loader.generator is not None:
            state[_GENERATOR] = self._loader.generator.get_state()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if (epoch := state.pop(_EPOCH, None)) is not None:
            self._prepared.set_epoch(epoch)
        super().load_state_dict(state)
        self._prepared.dl_state_dict = dict(state)

    def _retire_iterator(self) -> None:
        """accelerate's own `load_state` leaves it alone."""

    def _is_told_its_epoch(self) -> bool:
        return True
