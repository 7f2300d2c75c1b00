"""The lists and sums that a module or a callback fills during an epoch, for a hook at its end.

A tally is an attribute that is empty or zero as an epoch's batches begin.
"""

from __future__ import annotations

import collections
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from warmstart.lightning.hyperparameters import is_storable

Key = tuple[str, str]  # an owner's name and an attribute's

_CONTAINERS = (list, dict, collections.defaultdict, collections.Counter)
_NUMBERS = (int, float)
_MOST_ARRAYS, _MOST_BYTES = 10_000, 2**28  # more is a store of samples, which would make every save slow


class Tallies:
    def __init__(self) -> None:
        self._owners: dict[Key, Any] = {}
        self._marks: dict[Key, Any] = {}

    def find(self, trainer: Any) -> None:
        self._owners = {
            (name, attribute): owner
            for name, owner in _owners_in(trainer).items()
            for attribute in sorted(vars(owner).keys() - _inherited_by(owner))
            if _is_blank(vars(owner)[attribute])
        }

    def _values(self) -> dict[Key, Any]:
        return {key: vars(owner)[key[1]] for key, owner in self._owners.items() if key[1] in vars(owner)}

    def mark(self) -> None:
        """A batch or a validation begins, which a resume from inside it would do again."""
        self._marks = {key: len(each) if type(each) is list else each for key, each in self._values().items()}

    def state(self, *, as_marked: bool = False) -> list[dict[str, Any]]:
        values = self._values()
        for key in values.keys() & self._marks.keys() if as_marked else ():
            mark = self._marks[key]
            values[key] = values[key][:mark] if type(values[key]) is list and type(mark) is int else mark
        stored = [_stored(value) | {"key": key} for key, value in values.items() if _is_small(value)]
        return [each for each in stored if is_storable(each)]

    def restore(self, trainer: Any, saved: list[dict[str, Any]]) -> None:
        """One that the program has brought back by itself stays as it is."""
        owners, self._owners = _owners_in(trainer), {}
        for each in saved:
            name, attribute = each["key"]
            if (owner := owners.get(name)) is None:
                continue
            self._owners[name, attribute] = owner
            live, value = vars(owner).get(attribute), _rebuilt(each, trainer.strategy.root_device)
            if type(live) in _CONTAINERS and not live and isinstance(live, type(value)):
                getattr(live, "extend" if type(value) is list else "update")(value)
            elif live is None or _is_blank(live):
                vars(owner)[attribute] = value


def _lightnings_bases(owner: Any) -> list[type]:
    return [kind for kind in type(owner).__mro__ if kind.__module__.startswith(("lightning.", "pytorch_lightning."))]


def _owners_in(trainer: Any) -> dict[str, Any]:
    """Lightning's own callbacks, and their subclasses, choose what they take back."""
    own = [each for each in trainer.callbacks if _lightnings_bases(each)[0].__name__ == "Callback"]
    return {"": trainer.lightning_module} | {f"{each.state_key} {at}": each for at, each in _numbered(own)}


def _numbered(callbacks: list[Any]) -> list[tuple[int, Any]]:
    """Count each among those with its key."""
    keys = [each.state_key for each in callbacks]
    return [(keys[:at].count(keys[at]), each) for at, each in enumerate(callbacks)]


def _inherited_by(owner: Any) -> set[str]:
    return set(vars(_lightnings_bases(owner)[0]()))


def _is_blank(value: Any) -> bool:
    if type(value) is torch.Tensor:
        return value.layout is torch.strided and not value.is_meta and not value.any()
    if type(value) is np.ndarray:
        return value.dtype.kind in "iuf" and not value.any()
    return type(value) in (*_CONTAINERS, *_NUMBERS) and not value


def _can_be_stacked(value: Any) -> bool:
    if type(value) is not list or {type(each) for each in value} != {torch.Tensor}:
        return False
    return len({(each.shape, each.dtype, each.device, each.layout) for each in value}) == 1


def _is_small(value: Any) -> bool:
    arrays = [each for each in tree_leaves(value) if isinstance(each, (torch.Tensor, np.ndarray))]
    size = sum(each.itemsize * int(np.prod(each.shape)) for each in arrays)
    return size <= _MOST_BYTES and (len(arrays) <= _MOST_ARRAYS or _can_be_stacked(value))


def _stored(value: Any) -> dict[str, Any]:
    is_stacked = _can_be_stacked(value)
    value = torch.stack(value) if is_stacked else dict(value) if isinstance(value, dict) else value
    return {
        "value": tree_map_only(torch.Tensor, lambda each: each.detach().to("cpu", copy=True), value),
        "is_stacked": is_stacked,
        "is_on_a_device": any(isinstance(each, torch.Tensor) and not each.is_cpu for each in tree_leaves(value)),
    }


def _rebuilt(stored: dict[str, Any], device: Any) -> Any:
    place = device if stored["is_on_a_device"] else "cpu"
    value = tree_map_only(torch.Tensor, lambda each: each.to(place), stored["value"])
    return list(value.unbind()) if stored["is_stacked"] else value
