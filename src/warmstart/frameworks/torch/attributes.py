"""Tells a module's plain attributes from its state, in a file that holds the whole module and not its state_dict."""

from __future__ import annotations

import re
from typing import Any

import torch

from warmstart.core.tree import Node, has_tensors
from warmstart.frameworks.contracts import Walk

_CONSTANT = re.compile(r"CONSTANTS\.c\d+")  # what tracing makes of a plain tensor attribute
_ABSENT: Any = object()


def is_plain_attribute(walk: Walk, module: Any, key: str, saved: dict[str, Node]) -> bool:
    """Tell whether a tensor that only the file has is something that no state_dict would have held.

    In an ordinary state_dict it was a parameter or a buffer when it was saved, so it passes only if the live
    attribute has its value already.
    """
    if not has_tensors(saved[key]):
        return False
    if _CONSTANT.search(key):
        return True
    owner, path = module, key.split(".")
    prefix = ""
    while len(path) > 1 and path[0] in owner._modules and owner._modules[path[0]] is not None:
        child = path.pop(0)
        owner, prefix = owner._modules[child], f"{prefix}{child}."
    is_unsaved_buffer = path[0] in owner._non_persistent_buffers_set
    value = owner._buffers[path[0]] if is_unsaved_buffer else _attribute(owner, path[0])
    is_whole_module = walk.plan.request.is_whole_module or type(saved.get(prefix + "training")) is bool
    if value is _ABSENT:
        return False
    if is_whole_module:
        return True
    if len(path) == 2 and isinstance(value, (list, tuple)) and path[1] in map(str, range(len(value))):
        value = value[int(path[1])]
        return isinstance(value, torch.nn.Parameter) or walk.holds(value, saved[key])
    return len(path) == 1 and not is_unsaved_buffer and walk.holds(value, saved[key])


def _attribute(owner: Any, name: str) -> Any:
    if not isinstance(owner, torch.jit.ScriptModule):
        return vars(owner).get(name, _ABSENT)
    is_state = name in owner._parameters or name in owner._buffers or name in owner._modules
    return _ABSENT if is_state else getattr(owner, name, _ABSENT)
