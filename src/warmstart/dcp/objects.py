"""Objects of any class in a DCP state, which the stock writer pickles.

They are stored as what pickle would take from them, in plain values. A class is only ever taken from the state that
is being loaded, so the file chooses no code.
"""

from __future__ import annotations

import contextlib
import gc
import io
import types
from collections.abc import Callable
from typing import Any

from warmstart.api.loading import load
from warmstart.core.tree import Opaque
from warmstart.dcp.common import torch
from warmstart.errors import UnsupportedError
from warmstart.frameworks import python
from warmstart.frameworks.classes import Classes
from warmstart.frameworks.contracts import Captured
from warmstart.runtime.frames import local_of_caller
from warmstart.saving.capture import capture

_NOT_DATA = (type, types.ModuleType, types.FunctionType, types.MethodType, types.BuiltinFunctionType)
_MOST_OBJECTS = 100_000


def captured(name: str, value: Any) -> Captured:
    """Capture `{name: value}`."""
    with contextlib.suppress(UnsupportedError):
        whole = capture({name: value}, keeps_code=True, takes_objects=False)
        if not whole.objects:  # inside a value, one with a state_dict must come back as itself
            return whole
    pickled = io.BytesIO()
    torch.save(value, pickled)
    return capture({name: load(io.BytesIO(pickled.getvalue()))})


def state_being_loaded() -> Any:
    """Find the state in the frames of dcp.load. A reader is shown it only after the planner has blanked its objects."""
    return local_of_caller("torch.distributed.checkpoint.state_dict_loader", "state_dict")


class LiveClasses(Classes):
    """Builds an object of any class of which the live state has an instance, as pickle would."""

    def __init__(self, live: Any) -> None:
        super().__init__()
        self._others: dict[str, Any] = {}
        self._code: dict[str, Any] = {}
        seen, waiting = set[int](), [live]
        while waiting and len(seen) < _MOST_OBJECTS:
            value = waiting.pop()
            if id(value) in seen:
                continue
            seen.add(id(value))
            kind: Any = type(value)
            if issubclass(kind, _NOT_DATA):
                if hasattr(value, "__qualname__"):
                    self._code[python.CODE_PREFIX + python.type_name(value)] = value
                continue
            self.learn(kind)
            if kind.__reduce_ex__ is object.__reduce_ex__ and kind.__reduce__ is object.__reduce__:
                self._others[python.type_name(kind)] = kind
            if not isinstance(value, torch.Tensor):
                waiting += gc.get_referents(value)

    def decoder(self, node: Opaque, in_subclass: bool = False) -> Callable[[Opaque], Any] | None:
        if (decoder := super().decoder(node, in_subclass)) is not None:
            return decoder
        if node.type_name in self._code:
            return lambda node: self._code[node.type_name]
        if node.type_name == "_io.BytesIO":
            return lambda node: _instance(io.BytesIO, node)
        kind = self._others.get(node.type_name)
        return None if kind is None or kind.__module__ == "builtins" else lambda node: _instance(kind, node)

    def _own_obstacle(self, node: Opaque, in_subclass: bool) -> str | None:
        return None if node.type_name in self._code else super()._own_obstacle(node, in_subclass)


def _instance(kind: Any, node: Opaque) -> Any:
    made = kind.__new__(kind, *node.args)
    if isinstance(node.items, dict):
        made.update(node.items)
    elif node.items:
        made.extend(node.items)
    if node.state is None:
        return made
    if hasattr(made, "__setstate__"):
        made.__setstate__(node.state)
        return made
    for attributes in node.state if type(node.state) is tuple else [node.state]:  # the second holds the slots
        python.with_attributes(made, attributes or {})
    return made
