"""A module's own loading code: where it is, how it is called, and what it does with a file, tried on a copy."""

from __future__ import annotations

import contextlib
import copy
import inspect
import types
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from warmstart.frameworks.torch.arrays import is_dense, is_lazy, is_wrapper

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
    if getattr(module.load_state_dict, "__func__", None) is not torch.nn.Module.load_state_dict:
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


def load(module: Any, entries: dict[str, Any], metadata: Any) -> Any:
    """Call load_state_dict. Names were checked before, so it need not be strict."""
    state: Any = OrderedDict(entries)
    state._metadata = copy.deepcopy(metadata)
    if "strict" in inspect.signature(module.load_state_dict).parameters:
        return module.load_state_dict(state, strict=False)
    return module.load_state_dict(state)


def own_tensors(part: Any) -> dict[str, Any]:
    """Give the parameters and buffers that torch's loader copies into, of one module and not of its children."""
    buffers = {name: each for name, each in part._buffers.items() if name not in part._non_persistent_buffers_set}
    return {name: each for name, each in (*part._parameters.items(), *buffers.items()) if each is not None}


def can_copy_to_itself(tensor: Any) -> bool:
    return not (is_lazy(tensor) or is_wrapper(tensor)) and is_dense(tensor)


@contextlib.contextmanager
def withholding(module: Any, tensors: list[Any]) -> Iterator[None]:
    """Keep torch's loader from writing these, under whatever names the hooks have offered values for them."""
    spared = set(map(id, tensors))

    def withhold(part: Any, state: dict[str, Any], prefix: str, *rest: object) -> None:
        for name, tensor in own_tensors(part).items():
            if id(tensor) in spared and can_copy_to_itself(tensor):
                state[prefix + name] = tensor
            elif id(tensor) in spared:
                state.pop(prefix + name, None)

    with contextlib.ExitStack() as hooks:
        for part in module.modules() if spared else ():
            if not spared.isdisjoint(map(id, own_tensors(part).values())):
                hooks.enter_context(part._register_load_state_dict_pre_hook(withhold, with_module=True))
        yield


@dataclass(frozen=True, slots=True)
class Offer:
    """What the hooks have made for one parameter or buffer."""

    origin: str | None  # the file's key, if they passed its tensor on as it was
    dtype: Any
    shape: tuple[int, ...]
    wanted_shape: tuple[int, ...] | None  # a loader may have resized the tensor by now, and a lazy one has none


@dataclass(slots=True)
class Rehearsal:
    """What a module's own code did with a file. Live tensors are known by their id."""

    offers: dict[int, Offer] = field(default_factory=dict)
    forgiven: set[int] = field(default_factory=set)  # they were offered nothing, and the code does not mind
    refused: list[str] = field(default_factory=list)  # the keys that nothing took
    complaints: list[str] = field(default_factory=list)


def rehearse(module: Any, entries: dict[str, Any], metadata: Any, needs_values: Callable[[str], bool]) -> Rehearsal:
    """Load into a copy of the module. Only the submodules whose names need values get real tensors."""
    twins = _copy_of(module, needs_values)
    watcher = _Watcher({id(value): key for key, value in entries.items()})
    for part in module.modules():
        watcher.watch(part, twins[id(part)])
    with torch.random.fork_rng(devices=[]), _quietly():
        load(twins[id(module)], entries, metadata)
    return watcher.outcome()


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """What a hook has to say, it says again in the real load."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


@dataclass(slots=True)
class _Verdicts:
    """The lists that one call of torch's loader passes to every hook."""

    missing: list[str]
    unexpected: list[str]
    errors: list[str]


class _Watcher:
    """Looks on as the last pre-hook of every submodule, and takes torch's verdict before torch can raise it."""

    def __init__(self, origins: dict[int, str]) -> None:
        self._origins = origins
        self._found = Rehearsal()
        self._calls: list[tuple[Any, _Verdicts]] = []  # the module on which each began, innermost last
        self._unoffered: dict[str, list[int]] = {}
        self._missing: set[str] = set()
        self._unwatched: dict[int, list[tuple[int, Any, int]]] = {}

    def watch(self, live: Any, twin: Any) -> None:
        ids = {name: id(tensor) for name, tensor in own_tensors(live).items()}
        ordinary = {name: tensor for name, tensor in own_tensors(twin).items() if can_copy_to_itself(tensor)}
        self._unwatched[id(twin)] = [(ids[name], tensor, tensor._version) for name, tensor in ordinary.items()]

        def before(state: dict[str, Any], prefix: str, _: object, __: object, *lists: list[str]) -> None:
            self._unwatched.pop(id(twin), None)
            if not any(verdicts.missing is lists[0] for _, verdicts in self._calls):
                self._calls.append((twin, _Verdicts(*lists)))
            for name, tensor in own_tensors(twin).items():
                self._look_at(state, prefix + name, tensor, ids.get(name))

        twin._register_load_state_dict_pre_hook(before)
        twin.register_load_state_dict_post_hook(self._after)

    def _look_at(self, state: dict[str, Any], key: str, tensor: Any, live_id: int | None) -> None:
        offered = state.get(key)
        if not isinstance(offered, torch.Tensor):
            self._unoffered.setdefault(key, []).extend([] if live_id is None else [live_id])
            return
        if live_id is not None and offered is not tensor:
            wanted = None if is_lazy(tensor) else tuple(tensor.shape)
            origin = self._origins.get(id(offered))
            self._found.offers[live_id] = Offer(origin, offered.dtype, tuple(offered.shape), wanted)
        elif live_id is not None:
            self._found.forgiven.add(live_id)
        if can_copy_to_itself(tensor):
            state[key] = tensor  # there is nothing to learn from the copy itself
        else:
            del state[key]

    def _after(self, twin: Any, _: object) -> None:
        if self._calls and self._calls[-1][0] is twin:
            self._take(self._calls.pop()[1])

    def _take(self, verdicts: _Verdicts) -> None:
        self._missing.update(verdicts.missing)
        self._found.refused += verdicts.unexpected
        self._found.complaints += verdicts.errors
        for each in (verdicts.missing, verdicts.unexpected, verdicts.errors):
            each.clear()

    def outcome(self) -> Rehearsal:
        found = self._found
        for _, verdicts in self._calls:
            self._take(verdicts)
        found.forgiven.update(each for key, ids in self._unoffered.items() if key not in self._missing for each in ids)
        # A loader that never calls torch's shows only in what it has written.
        for live_id, tensor, version in (each for tensors in self._unwatched.values() for each in tensors):
            if tensor._version != version:
                found.offers[live_id] = Offer(None, tensor.dtype, tuple(tensor.shape), None)
        return found


def _copy_of(module: Any, needs_values: Callable[[str], bool]) -> dict[int, Any]:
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
