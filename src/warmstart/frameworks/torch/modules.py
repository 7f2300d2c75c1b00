"""Restores a torch module: bytes go straight into its tensors, and then its own load_state_dict runs."""

from __future__ import annotations

import inspect
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch

from warmstart.errors import listing, printable, warn
from warmstart.frameworks.allocate import Allocation
from warmstart.frameworks.torch.arrays import ADAPTER, identity, is_distributed
from warmstart.model.tensor import Tensor
from warmstart.model.tree import has_tensors, join, tensors_in
from warmstart.plan.matching import flatten, match_names
from warmstart.plan.plan import Later, Plan, Read
from warmstart.state.stateful import Stage

_HARMLESS_LOADERS = ("torch.nn.modules.module", "torch.nn.modules.batchnorm", "torch.nn.modules.instancenorm")


def _hooked_prefixes(module: Any) -> tuple[str, ...]:
    """Name the submodules whose own code sees the saved values first, and may rename or rewrite them."""
    if type(module).load_state_dict.__module__ != "torch.nn.modules.module":
        return ("",)
    return tuple(
        f"{name}." if name else ""
        for name, part in module.named_modules(remove_duplicate=False)
        if part._load_state_dict_pre_hooks or type(part)._load_from_state_dict.__module__ not in _HARMLESS_LOADERS
    )


def _load(module: Any, state: Any, strict: bool) -> None:
    if "strict" in inspect.signature(module.load_state_dict).parameters:
        module.load_state_dict(state, strict=strict)
    else:
        module.load_state_dict(state)


def _is_old_batch_norm(key: str, node: Any) -> bool:
    """Torch accepts a file without this counter unless the file says that it should have one."""
    owner, _, name = key.rpartition(".")
    versions = getattr(node, "_metadata", None)
    known = versions.get(owner) if isinstance(versions, dict) else None
    return name == "num_batches_tracked" and not (isinstance(known, dict) and known.get("version") == 2)


def plan_module(plan: Plan, module: Any, node: Any, path: str | None, learn: Callable[[Any], object]) -> None:
    keeps_vars = type(module).state_dict is torch.nn.Module.state_dict
    live = module.state_dict(keep_vars=True) if keeps_vars else module.state_dict()
    saved = flatten(node, live.keys())
    pairs = match_names(live.keys(), saved.keys())
    distributed = any(isinstance(value, torch.Tensor) and is_distributed(value) for value in live.values())
    hooked = () if distributed else _hooked_prefixes(module)
    tied = {identity(live[key]) for key in pairs if isinstance(live[key], torch.Tensor)}
    doubtful = False  # a difference that the module's hooks may or may not settle
    results: dict[str, Later] = {}
    for key, value in live.items():
        is_tensor = isinstance(value, torch.Tensor) and not key.endswith("_extra_state")
        if key not in pairs:
            if (is_tensor and identity(value) in tied) or _is_old_batch_norm(key, node):
                results[key] = lambda value=value: value  # type: ignore[misc]
            elif key.startswith(hooked):
                doubtful = True
            else:
                plan.problem(join(path, key), "is in the state, but not in the file")
            continue
        src = saved[pairs[key]]
        if is_tensor and type(src) is Tensor:
            plan.receivers.append((src.name, value))
        if not is_tensor or ADAPTER.describe(value) is None:
            learn(value)
            results[key] = plan.fresh(src, "torch" if is_tensor else None)
        elif key.startswith(hooked) and not value.is_meta:
            if plan.fits(value, src, join(path, key), shapes=False):
                doubtful |= src.shape != tuple(value.shape)
                results[key] = plan.fresh(src, "torch")
        elif plan.fits(value, src, join(path, key)):
            results[key] = plan.fill(value, src)
    used = set(pairs.values())
    strangers = {key: src for key, src in saved.items() if key not in used}
    for key, src in strangers.items():
        if key.startswith(hooked):
            doubtful = True
        elif has_tensors(src) or key.endswith("_extra_state"):  # a TorchScript file also holds plain attributes
            plan.unexpected(join(path, key), src)

    def as_state_dict(values: dict[str, Any]) -> Any:
        state: Any = OrderedDict(values)
        same_names = all(key == name for key, name in pairs.items())
        metadata = getattr(node, "_metadata", None) if same_names else None
        state._metadata = plan.builder().build(metadata) if metadata else getattr(live, "_metadata", None)
        return state

    def load() -> None:
        _load(module, as_state_dict({key: later() for key, later in results.items()}), strict=False)
        if empty := [name for name, value in (*module.named_parameters(), *module.named_buffers()) if value.is_meta]:
            warn(f"{listing(empty)} are still on the meta device, because {plan.name} does not hold them.")

    if doubtful:
        offered = {**strangers, **{key: saved[name] for key, name in pairs.items()}}
        plan.trials.append(lambda read: _try_hooks(plan, module, offered, as_state_dict, path, read))
    else:
        plan.at_the_end(Stage.OBJECTS, load)


def _try_hooks(
    plan: Plan,
    module: Any,
    offered: dict[str, Any],
    as_state_dict: Callable[[dict[str, Any]], Any],
    path: str | None,
    read: Read,
) -> None:
    """Let a module's hooks try a file that does not fit as it stands, and undo it if they cannot."""
    allocation = Allocation("torch")
    allocation.add(tensors_in(offered))
    read(allocation.jobs)
    before = module.state_dict()
    for key, value in list(before.items()):
        if isinstance(value, torch.Tensor):
            if torch.nn.parameter.is_lazy(value):
                del before[key]
            else:
                before[key] = value.clone()
    try:
        _load(module, as_state_dict(plan.builder(allocation).build(offered)), plan.strict)
    except RuntimeError as error:
        if plan.strict:
            _load(module, before, strict=False)
            for line in str(error).splitlines()[1:] or [str(error)]:
                plan.problem(path, printable(line.strip(), 2000))
            raise plan.mismatch("Pass strict=False to restore the rest.") from None
