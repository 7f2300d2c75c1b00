"""A copy of a module on which its load hooks can be tried without any effect on the original."""

from __future__ import annotations

import contextlib
import copy
import types
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch

from warmstart.frameworks.torch.tensors import is_lazy


def copy_of(module: Any, needs_values: Callable[[str], bool]) -> dict[int, Any]:
    """Copy a module and whatever its hooks can reach through it. Return the copies by the ids of the originals."""
    parts = dict(module.named_modules())
    twins: dict[int, Any] = {}
    for name, part in parts.items():
        is_scripted = isinstance(part, torch.jit.ScriptModule)  # its tensors live in C++, which a copy would share
        twins[id(part)] = torch.nn.Module() if is_scripted else object.__new__(type(part))
        for tensor in (*part._parameters.values(), *part._buffers.values(), *vars(part).values()):
            if isinstance(tensor, torch.Tensor) and id(tensor) not in twins:
                twins[id(tensor)] = _stand_in(tensor, needs_values(f"{name}." if name else ""))
    for part in parts.values():
        attributes = {
            slot: OrderedDict(getattr(part, slot).items()) for slot in ("_parameters", "_buffers", "_modules")
        }
        if not isinstance(part, torch.jit.ScriptModule):
            attributes = {**vars(part), **attributes}
        for key, value in attributes.items():
            vars(twins[id(part)])[key] = _copied(value, twins, is_hooks=key.startswith("_load_state_dict_"))
    return twins


def _stand_in(tensor: Any, with_values: bool) -> Any:
    if is_lazy(tensor):
        return type(tensor)(device="cpu" if with_values else "meta", dtype=tensor.dtype)
    if with_values and tensor.is_leaf:
        return copy.deepcopy(tensor)
    made = tensor.detach().clone() if with_values else torch.empty(tensor.shape, dtype=_plain(tensor), device="meta")
    return torch.nn.Parameter(made, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else made


def _plain(tensor: Any) -> Any:
    return torch.uint8 if tensor.is_quantized else tensor.dtype


def _copied(value: Any, twins: dict[int, Any], *, is_hooks: bool) -> Any:
    if is_hooks:
        return OrderedDict((key, _rebound(hook, twins)) for key, hook in value.items())
    try:
        return copy.deepcopy(value, twins)
    except Exception:  # a lock, a file or a process group, which the copy can share
        return value


def _rebound(hook: Any, twins: dict[int, Any]) -> Any:
    """Make a hook act on the copy, however it knows its module: as `self`, as an argument or through a closure."""
    hook = _copied(hook, twins, is_hooks=False)
    if hasattr(hook, "with_module"):
        hook = copy.copy(hook)
        hook.hook = _rebound(hook.hook, twins)
    if not isinstance(hook, types.FunctionType) or not hook.__closure__:
        return hook
    cells = []
    for cell in hook.__closure__:
        with contextlib.suppress(ValueError):  # the cell is empty
            cell = types.CellType(twins[id(cell.cell_contents)]) if id(cell.cell_contents) in twins else cell
        cells.append(cell)
    made = types.FunctionType(hook.__code__, hook.__globals__, hook.__name__, hook.__defaults__, tuple(cells))
    made.__kwdefaults__ = hook.__kwdefaults__
    return made
