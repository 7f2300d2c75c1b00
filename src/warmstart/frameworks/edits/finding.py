"""Finds what has hyperparameters in a live state."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from warmstart.core.tree import key_text
from warmstart.frameworks.contents import Contents, Kind, name_of
from warmstart.frameworks.edits import objects, optax, replay
from warmstart.frameworks.edits.contracts import Hyperparameters
from warmstart.frameworks.edits.optimizers import OptimizerHyperparameters, layers_of
from warmstart.frameworks.edits.replay import is_scheduler


@dataclass(frozen=True, slots=True)
class Holder:
    """A live object, with those that share its hyperparameters."""

    parts: list[Any]
    note: Callable[[], Hyperparameters]  # takes them as they are then

    def is_same_as(self, other: Holder | None) -> bool:
        return other is not None and list(map(id, self.parts)) == list(map(id, other.parts))


def holders_in(state: Any) -> dict[str, Holder]:
    contents = Contents(state)
    holders = dict(optimizers_in(state, contents))
    for name, value in _objects(state, contents):
        made = objects.settings_in(value)
        if made and name not in holders and not is_scheduler(value) and not objects.is_config(value):
            holders[name] = Holder([value], partial(objects.NamedHyperparameters, name, type(value).__name__, made))
    for name, value in optax.injected_states(state).items():
        holders[name] = Holder([value], partial(optax.InjectedHyperparameters, name, value))
    return holders


def optimizers_in(state: Any, contents: Contents) -> Iterator[tuple[str, Holder]]:
    """A wrapper and what it wraps count once, as do a scheduler and those inside it."""
    schedulers = contents.named(Kind.SCHEDULER, Kind.OBJECT)
    schedulers = {name: each for name, each in schedulers.items() if is_scheduler(each)}
    inner = {id(each) for outer in schedulers.values() for path, each in replay.nested(outer) if path}
    schedulers = {name: each for name, each in schedulers.items() if id(each) not in inner}
    # One that was first met inside a scheduler still goes by its own name, which is what `ignore` is given.
    own_names = {id(each): key_text(key) for key, each in state.items()} if type(state) is dict else {}
    optimizers = {own_names.get(id(each), name): each for name, each in contents.named(Kind.OPTIMIZER).items()}
    optimizers |= {name: each.optimizer for name, each in schedulers.items()}
    wrapped = {id(each) for outer in optimizers.values() for each in layers_of(outer)[1:]}
    parameter_names = cache(lambda: {id(each): name for name, each in contents.parameters().items()})
    seen: set[int] = set()
    for name, optimizer in sorted(optimizers.items(), key=lambda pair: id(pair[1]) in wrapped):
        layers = {id(each) for each in layers_of(optimizer)}
        if layers & seen:
            continue
        seen |= layers
        own = {key: each for key, each in schedulers.items() if layers & set(map(id, layers_of(each.optimizer)))}
        note = partial(OptimizerHyperparameters, name, optimizer, own, parameter_names)
        yield name, Holder([optimizer, *own.values()], note)


def _objects(state: Any, contents: Contents) -> Iterator[tuple[str, Any]]:
    yield from contents.named(Kind.OBJECT).items()
    for path, _ in contents.parts[Kind.NUMBER]:  # an object without a state_dict shows only by its numbers
        if path and objects.is_setting(path[-1]):
            yield name_of(path[:-1]), _at(state, path[:-1])


def _at(value: Any, path: tuple[Any, ...]) -> Any:
    for key in path:
        if isinstance(value, dict):
            value = value.get(key)
        elif isinstance(value, (list, tuple)) and type(key) is int:
            value = value[key]
        else:
            value = getattr(value, str(key), None)
    return value
