"""Objects with state_dict and load_state_dict, and the order in which they must be saved and restored."""

from __future__ import annotations

import abc
import enum
from typing import Any

from warmstart.frameworks.arrays import is_a

_GENERATOR = "warmstart.generator"


class Stage(enum.IntEnum):
    OBJECTS = 0
    OPTIMIZERS = 1  # after schedulers, which may set a learning rate as they load
    LOADERS = 2
    RANDOM = 3  # last, because the others may draw numbers


class Carried(abc.ABC):
    """State of our own, which is replaced whole: the live object is never asked what it holds now."""

    stage = Stage.OBJECTS

    @abc.abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abc.abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def fits(self, saved: dict[Any, Any]) -> bool:
        """Tell from its top-level keys whether a saved branch is this kind of state."""
        return True


class _Loader(Carried):
    """torchdata's loader, resumed at once.

    Left alone it resumes at the next iter(), and draws a seed there that the unbroken job never drew.
    """

    stage = Stage.LOADERS

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def state_dict(self) -> dict[str, Any]:
        state = dict(self._loader.state_dict())
        if self._loader.generator is not None:
            state[_GENERATOR] = self._loader.generator.get_state()
        return state

    def fits(self, saved: dict[Any, Any]) -> bool:
        return ("_snapshot" if self._loader.num_workers else "_num_yielded") in saved

    def load_state_dict(self, state: dict[str, Any]) -> None:
        generator = state.pop(_GENERATOR, None)
        self._loader.load_state_dict(state)
        self._loader.state_dict()  # builds the iterator that the next iter() returns
        if generator is not None and self._loader.generator is not None:
            self._loader.generator.set_state(generator)


def as_carried(value: Any) -> Carried | None:
    if isinstance(value, Carried):
        return value
    return _Loader(value) if is_a(type(value), "torchdata.stateful_dataloader", "StatefulDataLoader") else None


def is_stateful(value: Any) -> bool:
    methods = (getattr(value, name, None) for name in ("state_dict", "load_state_dict"))
    return not isinstance(value, type) and all(map(callable, methods))


def is_module(value: Any) -> bool:
    return is_a(type(value), "torch.nn", "Module")


def is_optimizer(value: Any) -> bool:
    """Tell a torch optimizer that keeps torch's layout. One with a layout of its own is just stateful."""
    return is_a(type(value), "torch.optim", "Optimizer") and all(
        getattr(type(value), method).__module__ == "torch.optim.optimizer"
        for method in ("state_dict", "load_state_dict")
    )


def optimizer_kind(optimizer: Any) -> str:
    standard = (kind for kind in type(optimizer).__mro__ if kind.__module__.startswith("torch.optim."))
    name = next(standard).__name__
    return type(optimizer).__name__ if name == "Optimizer" else name
