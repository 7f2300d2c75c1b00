"""Reads the values that a trainer hands to the user's own code, where there is no live object to fill.

Classes of plain data are built if the program has imported them. No module is imported, and no function is given back.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from warmstart.api.loading import read_tree
from warmstart.core import values
from warmstart.core.index import Index
from warmstart.core.tree import PLAIN, SEQUENCES, Node, Opaque, is_mapping, join, tensors_in
from warmstart.engine.reader import Reader
from warmstart.frameworks import classes, plain, python
from warmstart.frameworks.allocate import Allocation
from warmstart.frameworks.contracts import Decoder

_CONFIGS = ("DictConfig", "ListConfig")


class _Imported(classes.Classes):
    def __init__(self, modules: Sequence[str]) -> None:
        super().__init__()
        self._modules = modules

    def decoder(self, node: Opaque, in_subclass: bool = False) -> Decoder | None:
        kind = None if values.is_subclass(node) else _class_named(values.class_name(node), self._modules)
        if kind is None or node.type_name.startswith(python.CODE_PREFIX):
            return super().decoder(node, in_subclass)
        self.learn(kind)
        if dataclasses.is_dataclass(kind) and type(node.state) is dict:
            return functools.partial(_dataclass, kind)
        return super().decoder(node, in_subclass)


def read(index: Index, tree: Node, allocation: Allocation | None = None, modules: Sequence[str] = ()) -> Any:
    """A class that is not where the file says is looked for in `modules`, as after a script became a module."""
    return read_tree(index, Reader(index), tree, tensors_in(tree), allocation or Allocation(), known=_Imported(modules))


def _class_named(name: str, modules: Sequence[str]) -> type | None:
    parts = name.split(".")
    places = [(".".join(parts[:cut]), parts[cut:]) for cut in range(len(parts) - 1, 0, -1)]
    for module, path in [*places, *((module, parts[-1:]) for module in modules)]:
        found: Any = sys.modules.get(module)
        for part in path:
            found = getattr(found, "__dict__", {}).get(part)
        if isinstance(found, type) and _is_plain_data(found):
            return found
    return None


def _is_plain_data(kind: type) -> bool:
    is_record = dataclasses.is_dataclass(kind) or python.is_named_tuple(kind) or hasattr(kind, "model_fields")
    is_bare_dict = issubclass(kind, dict) and "__init__" not in vars(kind) and kind.__base__ is dict
    return is_record or is_bare_dict or issubclass(kind, enum.Enum) or kind.__name__ in _CONFIGS


def _dataclass(kind: Any, node: Opaque) -> Any:
    """As pickle does, give it all of its attributes, with those that `__post_init__` made."""
    defaults = {field.name: field.default for field in dataclasses.fields(kind)}
    saved = plain.without_notes(node.state)
    attributes = {name: or_default(value, defaults.get(name)) for name, value in saved.items()}
    return python.with_attributes(object.__new__(kind), attributes)


def or_default(value: Any, default: Any) -> Any:
    """Give the default in the place of code that has its name. A lambda's name does not tell it from another."""
    if type(value) is not Opaque or "<lambda>" in getattr(default, "__qualname__", "<lambda>"):
        return value
    return default if value.type_name == python.CODE_PREFIX + python.type_name(default) else value


def unbuilt(value: Any, name: str = "") -> Iterator[str]:
    """Name the places in a value that still hold an Opaque."""
    kind = type(value)
    if kind is Opaque:
        yield name
    elif kind in SEQUENCES or kind in (set, frozenset):
        for at, item in enumerate(value):
            yield from unbuilt(item, join(name, at))
    elif kind not in PLAIN and not hasattr(value, "dtype") and (parts := classes.split(value)) is not None:
        for key, item in parts.fields.items():
            yield from unbuilt([key], name) if type(key) is Opaque else unbuilt(item, join(name, key))


def with_live_code(value: Any, live: Any) -> Any:
    """Put what a live state_dict has in the place of each part that could not be built."""
    if is_mapping(value) and isinstance(live, dict):
        value.update({key: with_live_code(item, live[key]) for key, item in value.items() if key in live})
    elif type(value) is list and isinstance(live, list):
        value[: len(live)] = map(with_live_code, value, live)
    return live if type(value) is Opaque and callable(live) else value
