"""What can be told of an object of any class from its state_dict or from a pickle of it."""

from __future__ import annotations

from collections import deque
from typing import Any, TypeGuard

from warmstart.core import values
from warmstart.core.tree import Node, Opaque, has_tensors, is_mapping
from warmstart.frameworks import classes, plain, python
from warmstart.frameworks.classes import Classes
from warmstart.saving.capture import capture_key


def is_same_kind(own: dict[Any, Any], node: Node) -> bool:
    """Tell whether a node could be a state_dict of the object whose present one is `own`."""
    saved = node.items if type(node) is Opaque else node
    if not is_mapping(saved):
        return False
    return not saved or any(capture_key(key) in saved for key in own) or not has_tensors(saved)


def is_pickled(node: Node, own: Any) -> TypeGuard[Opaque]:
    """Tell whether the file has an object's attributes where the live object has a state_dict."""
    return type(node) is Opaque and type(node.state) is dict and node.items is None and isinstance(own, dict)


def as_state_dict(node: Opaque, own: dict[Any, Any], live: Any, known: Classes) -> dict[Any, Node] | None:
    """Pick a state_dict out of a pickled object's attributes, or return None if they are something else.

    An attribute that the live object does not have yet is taken too, if its state_dict is its attributes.
    """
    attributes = getattr(live, "__dict__", None)
    if not own.keys() <= node.state.keys():
        return None
    if attributes is None or not own.keys() <= attributes.keys():
        return {key: node.state[key] for key in own}
    return {
        key: item for key, item in node.state.items() if key in own or not (key in attributes or known.obstacle(item))
    }


def is_pickled_twin(live: Any, node: Opaque) -> bool:
    """Tell whether a node is a pickle of an object of the live one's class, which setting attributes rebuilds."""
    same_class = python.short_name(node.type_name) == type(live).__name__
    only_attributes = not node.args and node.items is None and (node.state is None or type(node.state) is dict)
    return same_class and only_attributes and python.is_only_attributes(live) and not values.is_object(node)


def can_become(live: Any) -> bool:
    """Tell an object of a registered class that is filled in place. One that hashes by its value is a constant."""
    kind: Any = type(live)
    if kind not in classes.ENCODERS or kind.__hash__ not in (None, object.__hash__) or python.is_frozen(kind):
        return False
    return plain.is_plain_class(kind) or isinstance(live, (dict, set, list, deque))
