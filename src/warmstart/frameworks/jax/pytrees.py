"""Registered pytrees. JAX's arrays are immutable, but an object that holds them need not be."""

from __future__ import annotations

import copy
from collections.abc import Mapping, MutableMapping
from typing import Any

from jax import tree_util

from warmstart.core.tensor import Tensor
from warmstart.core.tree import Node, Opaque
from warmstart.core.values import PRNG_KEY
from warmstart.frameworks.arrays import is_a
from warmstart.frameworks.contracts import Framework, Parts


def key_of(entry: Any) -> Any:
    return next((getattr(entry, name) for name in ("name", "key", "idx") if hasattr(entry, name)), str(entry))


class _Pytree(Parts):
    """A pytree that is replaced by a new one."""

    is_pytree = True
    is_mutable = False

    def __init__(self, live: Any) -> None:
        pairs, self._structure = tree_util.tree_flatten_with_path(live, is_leaf=lambda part: part is not live)
        super().__init__(live, {key_of(path[0]): child for path, child in pairs})

    def rebuilt(self, contents: dict[Any, Any], *, in_place: bool) -> Any:
        made = self._structure.unflatten([contents[key] for key in self.fields])
        if not (in_place and self.is_mutable):
            return made
        self._become(made, contents)
        return self.live

    def _become(self, made: Any, contents: dict[Any, Any]) -> None:
        raise NotImplementedError


class _FrozenMapping(_Pytree):
    """A FrozenDict hands out the plain dicts inside it, which must stay as they are too."""

    def __init__(self, live: Any) -> None:
        super().__init__(live)
        self.fields = {key: _own_dicts(child) for key, child in self.fields.items()}


def _own_dicts(value: Any) -> Any:
    return {key: _own_dicts(item) for key, item in value.items()} if type(value) is dict else value


class _AttributeObject(_Pytree):
    """An object that keeps its children in attributes."""

    is_mutable = True

    def _become(self, made: Any, contents: dict[Any, Any]) -> None:
        attributes = copy.copy(vars(made))
        attributes.pop("_pytree__state", None)  # nnx's note of the trace in which the object was made
        vars(self.live).update(attributes)


class _NnxObject(_AttributeObject):
    is_model = True
    spare_keys = ("_pytree__state",)


class _MutableMapping(_Pytree):
    is_mutable = True

    def _become(self, made: Any, contents: dict[Any, Any]) -> None:
        for key in made:
            if key not in contents or contents[key] is not self.fields[key]:
                self.live[key] = made[key]


class _Variable(_Pytree):
    is_mutable = True

    def as_its_own(self, node: Node) -> Node:
        """`to_pure_dict` leaves a variable's value alone."""
        is_bare = type(node) is Tensor or (type(node) is Opaque and node.type_name == PRNG_KEY)
        return dict.fromkeys(self.fields, node) if is_bare and len(self.fields) == 1 else node

    def _become(self, made: Any, contents: dict[Any, Any]) -> None:
        self.live.set_raw_value(made.get_raw_value())  # past the hooks, which have seen this value before


class _JaxFramework(Framework):
    def split(self, value: Any) -> Parts | None:
        kind: Any = type(value)
        if value is None or tree_util.all_leaves([value]):
            return None
        if is_a(kind, "flax.nnx", "Variable"):
            return _Variable(value)
        if is_a(kind, "flax.nnx", "Pytree"):
            return _NnxObject(value)
        if isinstance(value, Mapping):
            return _MutableMapping(value) if isinstance(value, MutableMapping) else _FrozenMapping(value)
        is_ordinary = kind.__setattr__ is object.__setattr__ and kind.__base__.__module__ != "functools"
        has_attributes = hasattr(value, "__dict__") and not isinstance(value, (tuple, list))
        return (
            _AttributeObject(value)
            if is_ordinary and has_attributes and not hasattr(kind, "__slots__")
            else _Pytree(value)
        )


FRAMEWORK = _JaxFramework()
