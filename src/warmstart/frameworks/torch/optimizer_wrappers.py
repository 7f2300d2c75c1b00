"""What the state_dict of an optimizer that wraps another leaves out.

The usual SAM saves its own state and not its base optimizer's. The usual Lookahead saves the inner optimizer's, and
neither its slow weights nor its count of steps. Those parts are stored beside the wrapper's state_dict.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

import torch

from warmstart.core.tree import Node, is_mapping, join, like
from warmstart.frameworks.contracts import IN_PLACE, Walk
from warmstart.frameworks.plan.records import CallLoader, Entries

KEY = "warmstart.wrapped"
_OWN_STATE = "state"


class WrapperState(torch.optim.Optimizer):  # type: ignore[misc]
    """A wrapper's own state for each parameter, as an optimizer without options, so that it follows their names."""

    def __init__(self, wrapper: Any) -> None:
        self._attributes = vars(wrapper)  # whose loader may bind its state anew
        groups = [{"params": list(group["params"])} for group in wrapper.param_groups]
        self.__setstate__({"defaults": {}, "param_groups": groups})

    @property
    def state(self) -> Any:
        return self._attributes[_OWN_STATE]


class _Counters:
    def __init__(self, wrapper: Any) -> None:
        self._wrapper = wrapper

    def load_state_dict(self, counters: dict[str, Any]) -> None:
        vars(self._wrapper).update(counters)


def _holders(wrapper: Any) -> dict[str, Any]:
    """List the optimizers inside a wrapper, and its own state if that is another."""
    attributes = getattr(wrapper, "__dict__", {})
    holders = {name: each for name, each in attributes.items() if isinstance(each, torch.optim.Optimizer)}
    if not holders or type(getattr(wrapper, "param_groups", None)) is not list:
        return {}
    own = attributes.get(_OWN_STATE)
    if isinstance(own, dict) and not any(own is getattr(each, "state", None) for each in holders.values()):
        return {**holders, _OWN_STATE: WrapperState(wrapper)}
    return holders if own is None else {}


def _tensor_ids(value: Any) -> Iterator[int]:
    """A state_dict has the optimizer's very tensors, and a copy of one is at worst saved twice."""
    if isinstance(value, torch.Tensor):
        yield id(value)
    elif isinstance(value, (dict, list, tuple)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensor_ids(item)


def left_out(wrapper: Any, state_dict: Any) -> dict[str, Any]:
    """Give the parts of a wrapper that its state_dict lacks. One that is still empty may turn out to be lacking."""
    holders = _holders(wrapper)
    saved = set(_tensor_ids(state_dict)) if holders else set()
    held = {name: set(_tensor_ids(getattr(holder, "state", None))) for name, holder in holders.items()}
    parts = {name: holder for name, holder in holders.items() if not (held[name] and held[name] <= saved)}
    return {**parts, **_counters(wrapper)} if parts else {}


def _counters(wrapper: Any) -> dict[str, int]:
    """A number that is called as an argument of the class is a setting, which stays as the code has made it."""
    settings = inspect.signature(type(wrapper).__init__).parameters
    numbers = {name: each for name, each in vars(wrapper).items() if type(each) is int}
    return {name: each for name, each in numbers.items() if name.lstrip("_") not in settings}


def split(node: Node) -> tuple[Node, dict[Any, Node]]:
    """Part a saved state into the wrapper's state_dict, and what that left out."""
    if not is_mapping(node) or not is_mapping(parts := node.get(KEY)):
        return node, {}
    return like(node, {key: item for key, item in node.items() if key != KEY}), parts


def plan_left_out(walk: Walk, wrapper: Any, parts: dict[Any, Node], name: str | None) -> None:
    holders, counters, steps = _holders(wrapper), _counters(wrapper), {}
    for key, node in parts.items():
        path = join(join(name, KEY), key)
        if key in holders:
            walk.visit(holders[key], node, path, IN_PLACE)
        elif type(node) is int and type(key) is str:
            steps[key] = walk.visit(counters.get(key), node, path, IN_PLACE)
        else:
            walk.plan.unexpected(path, node)
    walk.plan.calls.append(CallLoader(name, _Counters(wrapper), Entries(steps)))
