"""The user's own classes: registered ones, and records that can be taken apart and put together again."""

from __future__ import annotations

import argparse
import copy
import dataclasses
import enum
import sys
import types
from collections.abc import Callable
from typing import Any, TypeVar

from warmstart.model import values
from warmstart.model.tree import PLAIN, Opaque

T = TypeVar("T")
Decoder = Callable[[Opaque], Any]

ENCODERS: dict[type, Callable[[Any], Opaque]] = {}
DECODERS: dict[str, Decoder] = {}
_registered: dict[str, str] = {}


def type_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def register_type(
    cls: type[T],
    name: str | None = None,
    encode: Callable[[T], Any] | None = None,
    decode: Callable[[Any], T] | None = None,
) -> None:
    """Let instances of a class stand in a state, and come back from `load` as that class.

    `encode` turns one into any state and `decode` turns that back. Files hold only `name`. A dataclass,
    named tuple or enum needs neither function.
    """
    label = name or type_name(cls)
    if label in values.DECODERS or label in values.TORCH_VALUES or label in values.WHOLE_VALUES:
        raise ValueError(f"{label!r} is the name of a built-in type. Choose another.")
    if _registered.get(label, type_name(cls)) != type_name(cls):
        raise ValueError(f"{label!r} is already registered for {_registered[label]}. Choose another name.")
    if encode is not None and decode is not None:
        ENCODERS[cls] = lambda value: Opaque(label, state=encode(value))
        DECODERS[label] = lambda node: decode(node.state)
    elif encode is None and decode is None and (decoder := decoder_for(cls)) is not None:
        ENCODERS[cls] = lambda value: dataclasses.replace(encode_own(value) or Opaque(""), type_name=label)
        DECODERS[label] = decoder
    else:
        raise TypeError(f"{type_name(cls)} needs both an encode and a decode function")
    _registered[label] = type_name(cls)


def _is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


def split(value: Any) -> tuple[dict[Any, Any], Callable[[dict[Any, Any]], Any]] | None:
    """Give a record's fields, and a function that returns it with new ones: in place if it allows that."""
    kind = type(value)
    if _is_named_tuple(kind):
        return value._asdict(), lambda fields: kind._make(fields[name] for name in kind._fields)
    if kind is argparse.Namespace or kind is types.SimpleNamespace:

        def refill(fields: dict[str, Any]) -> Any:
            vars(value).clear()
            return _with_attributes(value, fields)

        return dict(vars(value)), refill
    if (tree_util := sys.modules.get("jax.tree_util")) and not tree_util.all_leaves([value]):
        pairs, structure = tree_util.tree_flatten_with_path(value, is_leaf=lambda part: part is not value)
        own = {_pytree_key(path[0]): child for path, child in pairs}
        return own, lambda fields: structure.unflatten([fields[key] for key in own])
    if dataclasses.is_dataclass(kind):
        frozen = kind.__dataclass_params__.frozen  # type: ignore[attr-defined]
        own = {
            field.name: getattr(value, field.name) for field in dataclasses.fields(kind) if hasattr(value, field.name)
        }
        return own, lambda fields: _with_attributes(copy.copy(value) if frozen else value, fields)
    return None


def _pytree_key(entry: Any) -> Any:
    return next((getattr(entry, name) for name in ("name", "key", "idx") if hasattr(entry, name)), str(entry))


def _with_attributes(value: Any, fields: dict[str, Any]) -> Any:
    for name, field in fields.items():
        object.__setattr__(value, name, field)
    return value


def encode_own(value: Any) -> Opaque | None:
    name = type_name(type(value))
    if isinstance(value, enum.Enum):
        return Opaque(name, (value.value,)) if type(value.value) in PLAIN else Opaque(name, state=value.name)
    record = split(value)
    return None if record is None else Opaque(name, state=record[0])


def decoder_for(kind: Any) -> Decoder | None:
    """Build instances from our nodes or from a pickle's, which holds the same things in other places."""
    if issubclass(kind, enum.Enum):
        return lambda node: kind(*node.args) if node.args else kind[node.state]
    if _is_named_tuple(kind):
        return lambda node: kind(*node.args, **(node.state or {}))
    if dataclasses.is_dataclass(kind):
        names = {field.name for field in dataclasses.fields(kind)}

        def build(node: Opaque) -> Any:
            fields = {name: field for name, field in (node.state or {}).items() if name in names}
            return _with_attributes(object.__new__(kind), fields)  # type: ignore[arg-type]

        return build
    return None
