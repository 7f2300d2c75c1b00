"""Python's own containers and records, and what counts as code."""

from __future__ import annotations

import argparse
import copy
import dataclasses
import functools
import inspect
import logging
import types
from collections import deque
from typing import Any

from warmstart.core.tree import MAPPINGS, Opaque
from warmstart.frameworks.contracts import Parts

CODE_PREFIX = "global "  # starts the type name of a node that stands for a function or a class


def type_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def short_name(name: str) -> str:
    return name.rpartition(".")[2]


def is_stateful(value: Any) -> bool:
    methods = (getattr(value, name, None) for name in ("state_dict", "load_state_dict"))
    return not isinstance(value, type) and all(map(callable, methods))


def has_iterator_state(value: Any) -> bool:
    """Tell an iterator that keeps its position as Grain's do."""
    kind = type(value)
    return hasattr(kind, "__next__") and hasattr(kind, "get_state") and hasattr(kind, "set_state")


def has_state(value: Any) -> bool:
    """Tell an object that is saved and restored through methods of its own."""
    return is_stateful(value) or has_iterator_state(value)


def is_code(value: Any) -> bool:
    """Tell a function, class, module or logger. An instance that is merely callable may have state, and is not code."""
    if isinstance(value, (types.ModuleType, logging.Logger)):
        return True
    if not callable(value) or is_stateful(value):
        return False
    return isinstance(value, functools.partial) or inspect.isroutine(value) or hasattr(value, "__name__")


def code_node(value: Any) -> Opaque:
    """Stand for code by its name alone, as a pickle does."""
    if isinstance(value, functools.partial):
        return Opaque("functools.partial")
    if isinstance(value, logging.Logger):
        value = type(value)
    name = getattr(value, "__qualname__", None) or value.__name__
    return Opaque(f"{CODE_PREFIX}{getattr(value, '__module__', None) or type(value).__module__}.{name}")


def is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


class SequenceParts(Parts):
    is_sequence = True
    has_fixed_keys = False

    def __init__(self, live: Any, saved_maxlen: int | None = None) -> None:
        super().__init__(live, dict(enumerate(live)))
        self.is_mutable = type(live) is not tuple
        self._saved_maxlen = saved_maxlen

    def rebuilt(self, contents: list[Any], *, in_place: bool) -> Any:
        live = self.live
        if type(live) is tuple:
            return tuple(contents)
        if type(live) is deque and live.maxlen is not None and live.maxlen < len(contents):
            return deque(contents, self._saved_maxlen)
        target = live if in_place else copy.copy(live)
        target.clear()
        target.extend(contents)
        return target


class DictParts(Parts):
    """A dict, or a subclass such as EasyDict, whose own methods keep its attributes in step with its items."""

    has_fixed_keys = False

    def __init__(self, live: dict[Any, Any]) -> None:
        super().__init__(live, dict(live.items()))

    def rebuilt(self, contents: dict[Any, Any], *, in_place: bool) -> Any:
        target = self.live if in_place else copy.copy(self.live)
        if list(contents) != list(target):
            for key in list(target):
                target.pop(key)
        for key, item in contents.items():
            if key not in target or target[key] is not item:
                target[key] = item
        return target

    def encoded(self, type_name: str) -> Opaque:
        return Opaque(type_name, items=self.fields)


class AttributeParts(Parts):
    def __init__(self, live: Any, fields: dict[str, Any], *, is_mutable: bool = True) -> None:
        super().__init__(live, fields)
        self.is_mutable = is_mutable

    def rebuilt(self, contents: dict[str, Any], *, in_place: bool) -> Any:
        target = self.live if in_place and self.is_mutable else copy.copy(self.live)
        for name in self.fields.keys() - contents.keys():
            object.__delattr__(target, name)
        return with_attributes(target, contents)


class _NamespaceParts(AttributeParts):
    has_fixed_keys = False


class _NamedTupleParts(Parts):
    is_mutable = False

    def rebuilt(self, contents: dict[str, Any], *, in_place: bool) -> Any:
        return self.live._make(contents[name] for name in self.fields)


def with_attributes(value: Any, fields: dict[str, Any]) -> Any:
    for name, field in fields.items():
        object.__setattr__(value, name, field)
    return value


def split_first(value: Any) -> Parts | None:
    """Take apart what is Python's own whatever a library has registered for it."""
    kind = type(value)
    if kind in MAPPINGS:
        return DictParts(value)
    if is_named_tuple(kind):
        return _NamedTupleParts(value, value._asdict())
    if kind is argparse.Namespace or kind is types.SimpleNamespace:
        return _NamespaceParts(value, dict(vars(value)))
    return None


def split_last(value: Any) -> Parts | None:
    """Take apart a record or a dict that no library claims."""
    kind = type(value)
    if dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind) if hasattr(value, field.name)]
        return AttributeParts(value, {name: getattr(value, name) for name in names}, is_mutable=not is_frozen(kind))
    return DictParts(value) if isinstance(value, dict) else None


def is_frozen(kind: type) -> bool:
    return bool(getattr(getattr(kind, "__dataclass_params__", None), "frozen", False))


def is_only_items(value: dict[Any, Any]) -> bool:
    """Tell whether a subclass of dict holds nothing beside its items, except its own bookkeeping."""
    return all(name in value or name.startswith("__") for name in getattr(value, "__dict__", ()))


def is_only_attributes(value: Any) -> bool:
    """Tell whether pickle would save and rebuild an object as its attributes and nothing else."""
    kind: Any = type(value)
    reduces_plainly = kind.__reduce_ex__ is object.__reduce_ex__ and kind.__reduce__ is object.__reduce__
    return reduces_plainly and not hasattr(kind, "__setstate__")
