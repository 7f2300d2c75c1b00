"""What a sampler or a stream without a state_dict carries from one epoch into the next.

That is whatever it has changed among its counters, indices and names, such as a list that it shuffles in place. Floats
are left alone, since those are mostly weights that training sets.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Collection
from typing import Any

import numpy as np

from warmstart.frameworks.arrays import is_a
from warmstart.frameworks.data.parts import attributes_of, reachable
from warmstart.frameworks.data.snapshots import Snapshot, digest, thawed

_ITEMS = frozenset([int, bool, str, type(None), np.int64, np.int32])
_DEEPEST = 3
_LONGEST_IN_A_STREAM = 100_000
_SHORT = 64  # a longer list of numbers is stored as an array


class Memory:
    def __init__(self, parts: dict[str, Any], data: Any, longest: float) -> None:
        """`data` is the dataset, which a sampler may hold. A container of over `longest` items counts as data too."""
        self._parts, self._data, self._longest = parts, data, longest
        self._as_made = {key: Snapshot(value) for key, value in self._values().items()}

    def _attributes(self) -> dict[str, Any]:
        parts = self._parts.items()
        return {f"{name}.{key}": each for name, part in parts for key, each in attributes_of(part).items()}

    def _values(self) -> dict[str, Any]:
        named = self._attributes().items()
        return {key: each for key, each in named if each is not self._data and self._counts(each, _DEEPEST)}

    def _counts(self, value: Any, depth: int) -> bool:
        if type(value) in _ITEMS:
            return True
        if type(value) is np.ndarray or is_a(type(value), "torch", "Tensor"):
            return "int" in str(value.dtype) and np.prod(value.shape) <= self._longest
        if not depth or type(value) not in (list, tuple, deque, dict) or len(value) > self._longest:
            return False
        items = [*value, *value.values()] if type(value) is dict else value
        return _ITEMS.issuperset(map(type, items)) or all(self._counts(item, depth - 1) for item in items)

    def _changed(self) -> dict[str, Any]:
        made = self._as_made
        return {key: each for key, each in self._values().items() if key not in made or not _is_same(each, made[key])}

    def state(self) -> dict[str, Any]:
        return {key: _packed(value) for key, value in self._changed().items()}

    def set_state(self, state: dict[str, Any]) -> None:
        changed = self._changed()
        values = {key: thawed(self._as_made[key]) for key in changed if key in self._as_made}
        added = [key for key in changed if key not in self._as_made and key not in state]
        values |= {key: each["list"].tolist() if "list" in each else each["value"] for key, each in state.items()}
        for part, _, name in (key.rpartition(".") for key in added):
            if hasattr(type(self._parts[part]), name):  # a counter that began as the class's own
                del attributes_of(self._parts[part])[name]
        present = self._values() if values else {}
        for key, value in values.items():
            part, _, name = key.rpartition(".")
            if part in self._parts and (key not in present or not _is_same(present[key], Snapshot(value))):
                attributes_of(self._parts[part])[name] = value


def _is_same(value: Any, snapshot: Snapshot) -> bool:
    """Equal pickles are the quick proof. Those of equal tensors differ."""
    if Snapshot(value).data == snapshot.data:
        return True
    is_flat = type(value) is list and _ITEMS.issuperset(map(type, value))
    return value == thawed(snapshot) if is_flat else digest(value) == digest(thawed(snapshot))


def _packed(value: Any) -> dict[str, Any]:
    is_numbers = type(value) is list and len(value) > _SHORT and set(map(type, value)) == {int}
    return {"list": array} if is_numbers and (array := np.array(value)).dtype == np.int64 else {"value": value}


class StreamMemory(Memory):
    """A stream also has flags and handles for what it has opened, which must not come back without that.

    So only the numbers and lists count that it was made with, and of the objects within it only counts of epochs.
    """

    def __init__(self, stream: Any, outer: Collection[str]) -> None:
        """`outer` names the parts of which more than that count."""
        parts = dict(reachable(stream))
        self._keys: set[str] = set()
        for name, part in parts.items():
            made = {**vars(type(part)), **attributes_of(part)}
            keys = [key for key, each in made.items() if type(each) in (int, list, deque, np.ndarray)]
            self._keys.update(f"{name}.{key}" for key in keys if name in outer or "epoch" in key)
        super().__init__(parts, None, _LONGEST_IN_A_STREAM)

    def _attributes(self) -> dict[str, Any]:
        return {key: each for key, each in super()._attributes().items() if key in self._keys}
