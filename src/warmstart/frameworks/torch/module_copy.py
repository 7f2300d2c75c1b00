"""A copy of a module on which its load hooks can be tried without any effect on the original."""

from __future__ import annotations

import contextlib
import copy
import functools
import types
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch

from warmstart.frameworks.torch.tensors import is_lazy

_FUNCTIONS = (types.FunctionType, types.MethodType, functools.partial)
_DEEPEST_CODE = 3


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
            is_code = key.startswith("_load_state_dict_") or isinstance(value, _FUNCTIONS)
            vars(twins[id(part)])[key] = value if is_code else _copied(value, twins)
    for part in parts.values():  # last, so that code finds the copy of whatever it refers to
        attributes = vars(twins[id(part)])
        for key, value in attributes.items():
            if key.startswith("_load_state_dict_"):
                attributes[key] = OrderedDict((number, _hook(hook, twins)) for number, hook in value.items())
            else:
                attributes[key] = _rebound(value, twins) if isinstance(value, _FUNCTIONS) else value
    return twins


def _stand_in(tensor: Any, with_values: bool) -> Any:
    if is_lazy(tensor):
        return type(tensor)(device="cpu" if with_values else "meta", dtype=tensor.dtype)
    if with_values and tensor.is_leaf:
        return copy.deepcopy(tensor)
    dtype = torch.uint8 if tensor.is_quantized else tensor.dtype
    made = tensor.detach().clone() if with_values else torch.empty(tensor.shape, dtype=dtype, device="meta")
    return torch.nn.Parameter(made, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else made


def _copied(value: Any, twins: dict[int, Any]) -> Any:
    try:
        return copy.deepcopy(value, twins)
    except Exception:  # a lock, a file or a process group, which the copy can share
        return value


def _hook(hook: Any, twins: dict[int, Any]) -> Any:
    if hasattr(hook, "with_module"):  # torch's wrapper, which passes the module as an argument
        return type(hook)(_hook(hook.hook, twins), twins.get(id(hook.module())) if hook.with_module else None)
    return _rebound(hook, twins) if isinstance(hook, _FUNCTIONS) else _copied(hook, twins)


def _owner(value: Any) -> Any:
    return value.__self__ if isinstance(value, types.MethodType) else value


def _rebound(value: Any, twins: dict[int, Any], depth: int = 0) -> Any:
    """Make code act on the copy, however it knows the original: as `self`, an argument, a closure or a global."""
    if id(value) in twins and not isinstance(value, _FUNCTIONS):
        return twins[id(value)]
    if depth > _DEEPEST_CODE or not isinstance(value, _FUNCTIONS):
        return value

    def inner(part: Any) -> Any:
        return _rebound(part, twins, depth + 1)

    if isinstance(value, types.MethodType):
        owner = value.__self__
        return types.MethodType(value.__func__, inner(owner) if depth else _copied(owner, twins))
    if isinstance(value, functools.partial):
        keywords = {name: inner(part) for name, part in value.keywords.items()}
        return functools.partial(inner(value.func), *map(inner, value.args), **keywords)
    cells = []
    for cell in value.__closure__ or ():
        with contextlib.suppress(ValueError):  # the cell is empty
            contents = inner(cell.cell_contents)
            cell = cell if contents is cell.cell_contents else types.CellType(contents)
        cells.append(cell)
    scope = value.__globals__
    used = {name: scope[name] for name in value.__code__.co_names if name in scope}
    changed = {name: inner(part) for name, part in used.items() if id(_owner(part)) in twins}
    defaults = value.__defaults__ and tuple(map(inner, value.__defaults__))
    made = types.FunctionType(value.__code__, {**scope, **changed} if changed else scope, None, defaults, tuple(cells))
    made.__kwdefaults__ = value.__kwdefaults__
    return functools.update_wrapper(made, value)
