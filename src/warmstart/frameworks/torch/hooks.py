"""A module's own loading code: where it is, and how it is called."""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from warmstart.frameworks.torch.tensors import is_ordinary

# These neither rename nor change what they are given, apart from a wrapper's own prefix.
_HARMLESS_LOADERS = ("torch.nn.modules.module", "torch.nn.modules.batchnorm", "torch.nn.modules.instancenorm")
_HARMLESS_HOOKS = (
    "torch.nn.modules.lazy",
    "torch.distributed.algorithms._checkpoint",
    "torch.distributed.fsdp._fully_shard",
    "torch.distributed._composable",
)
_UNSPOKEN = ("_checkpoint_wrapped_module.", "_fsdp_wrapped_module.")  # a state_dict leaves these out of its names


@dataclass(frozen=True, slots=True)
class OwnCode:
    prefixes: tuple[str, ...]  # of the entries that it sees first, and may rename or rewrite
    exists: bool  # whether load_state_dict would do anything but copy


def own_code(module: Any, parts: dict[str, Any]) -> OwnCode:
    prefixes, exists = [], False
    if has_own_loader(module):
        prefixes.append("")
    for name, part in parts.items():
        hooks = part._load_state_dict_pre_hooks.values()
        exists = exists or bool(hooks or part._load_state_dict_post_hooks)
        is_harmless = all(_home(hook).startswith(_HARMLESS_HOOKS) for hook in hooks)
        if not is_harmless or _home(part._load_from_state_dict) not in _HARMLESS_LOADERS:
            prefix = f"{name}." if name else ""
            for wrapper in _UNSPOKEN:
                prefix = prefix.replace(wrapper, "")
            prefixes.append(prefix)
    return OwnCode(tuple(prefixes), exists or bool(prefixes))


def _home(function: Any) -> str:
    return getattr(getattr(function, "hook", function), "__module__", None) or ""


def has_own_loader(module: Any) -> bool:
    return getattr(module.load_state_dict, "__func__", None) is not torch.nn.Module.load_state_dict


def load(module: Any, entries: dict[str, Any], metadata: Any, strict: bool) -> Any:
    state: Any = OrderedDict(entries)
    state._metadata = copy.deepcopy(metadata)
    if "strict" in inspect.signature(module.load_state_dict).parameters:
        return module.load_state_dict(state, strict=strict)
    return module.load_state_dict(state)


def tensors_of(parts: Iterable[Any]) -> dict[int, Any]:
    """Give the parameters and buffers of some modules, by their ids."""
    owned = (each for part in parts for each in (*part._parameters.values(), *part._buffers.values()))
    return {id(each): each for each in owned if each is not None}


def own_tensors(part: Any) -> dict[str, Any]:
    """Give the parameters and buffers that torch's loader copies into, of one module and not of its children."""
    buffers = {name: each for name, each in part._buffers.items() if name not in part._non_persistent_buffers_set}
    return {name: each for name, each in (*part._parameters.items(), *buffers.items()) if each is not None}


@contextlib.contextmanager
def withholding(module: Any, tensors: list[Any]) -> Iterator[None]:
    """Keep torch's loader from writing these, under whatever names the hooks have offered values for them."""
    spared = set(map(id, tensors))

    def withhold(part: Any, state: dict[str, Any], prefix: str, *rest: object) -> None:
        for name, tensor in own_tensors(part).items():
            if id(tensor) in spared and is_ordinary(tensor):
                state[prefix + name] = tensor
            elif id(tensor) in spared:
                state.pop(prefix + name, None)

    with contextlib.ExitStack() as hooks:
        for part in module.modules() if spared else ():
            if not spared.isdisjoint(map(id, own_tensors(part).values())):
                hooks.enter_context(part._register_load_state_dict_pre_hook(withhold, with_module=True))
        yield
