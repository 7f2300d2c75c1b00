"""A torch optimizer's state, stored under its parameters' names and restored to them in any order."""

from __future__ import annotations

from typing import Any

import torch

from warmstart.errors import listing, printable
from warmstart.frameworks.torch import optimizer_kinds
from warmstart.frameworks.torch.arrays import ADAPTER, empty_like, identity
from warmstart.model.tensor import Tensor
from warmstart.model.tree import MAPPINGS, SEQUENCES, OptimizerState, join, map_tensors, tensors_in
from warmstart.plan.plan import Plan, summary
from warmstart.state.stateful import Stage, optimizer_kind

Pairs = list[tuple[Any, Any]]  # each live parameter, with its key in the saved state


def key_by_name(optimizers: list[tuple[Any, OptimizerState]], live: list[tuple[Any, Tensor]]) -> None:
    """Replace positions with names, for the parameters that the state holds. load_state_dict takes either."""
    theirs = {id(tensor) for _, node in optimizers for tensor in tensors_in(node)}
    names: dict[object, str] = {}
    for value, tensor in live:
        if isinstance(value, torch.Tensor) and id(tensor) not in theirs:
            names.setdefault(identity(value), tensor.name)
    for optimizer, node in optimizers:
        if not _is_layout(node):
            continue
        keys: dict[Any, Any] = {}
        for group, saved in zip(optimizer.param_groups, node["param_groups"]):
            keys.update((key, names.get(identity(each), key)) for each, key in zip(group["params"], saved["params"]))
        if len(set(keys.values())) == len(keys):
            order = {key: at for at, key in enumerate(keys)}
            for saved in node["param_groups"]:
                saved["params"] = [keys.get(key, key) for key in saved["params"]]
            items = sorted(node["state"].items(), key=lambda item: order.get(item[0], len(order)))
            node["state"] = {keys.get(key, key): item for key, item in items}


def _is_layout(node: Any) -> bool:
    return (
        type(node) in MAPPINGS
        and type(node.get("state")) in MAPPINGS
        and type(node.get("param_groups")) in SEQUENCES
        and all(
            type(group) in MAPPINGS
            and type(group.get("params")) in SEQUENCES
            and all(type(key) in (int, str) for key in group["params"])
            for group in node["param_groups"]
        )
    )


def plan_optimizer(plan: Plan, optimizer: Any, node: Any, path: str | None) -> None:
    kind = optimizer_kind(optimizer)
    if not _is_layout(node):
        plan.problem(path, f"file has {summary(node)}, which is not an optimizer's state and param_groups")
    elif other := optimizer_kinds.other_kind(kind, node):
        plan.problem(path, f"file has the state of {printable(other)}, state has {kind}")
    elif len(node["param_groups"]) != len(optimizer.param_groups):
        counts = len(node["param_groups"]), len(optimizer.param_groups)
        plan.problem(join(path, "param_groups"), "file has {} groups, state has {}".format(*counts))
    else:
        if node["param_groups"][0].keys() == {"params"}:  # LibTorch before 1.5 lists only parameters with state
            count = max(len(node["param_groups"][0]["params"]), len(optimizer.param_groups[0]["params"]))
            node = {**node, "param_groups": [{"params": list(range(count))}, *node["param_groups"][1:]]}
        order, groups = _match(plan, optimizer, node["param_groups"], path)
        if order != sorted(order):
            plan.group_orders[id(optimizer)] = order
        if kind == "LBFGS" and [key for _, key in groups[0]] != list(node["param_groups"][0]["params"]):
            plan.problem(path, "LBFGS keeps one flat history, so its parameters must come in the saved order")
            return
        groups = [[pair for pair in pairs if _fits(plan, optimizer, node["state"], pair, path)] for pairs in groups]
        plan.preparations.append(lambda: _prepare(plan, optimizer, node, order, groups))


def _match(plan: Plan, optimizer: Any, saved: list[Any], path: str | None) -> tuple[list[int], list[Pairs]]:
    """Return the saved group for each live one, and each live group's parameters with their keys."""
    group_of = {key: at for at, group in enumerate(saved) for key in group["params"]}
    named = {
        identity(value): key
        for name, value in plan.receivers
        for key in (name.partition(".")[2], name)  # torch.distributed.checkpoint leaves out the model's own key
        if key in group_of and isinstance(value, torch.Tensor)
    }
    aliases = {name: key for group in saved for name, key in zip(group.get("param_names", ()), group["params"])}
    labels = [
        [named.get(identity(each), aliases.get(name)) for each, name in zip(group["params"], _own_names(group))]
        for group in optimizer.param_groups
    ]
    order = [next((group_of[key] for key in keys if key is not None), at) for at, keys in enumerate(labels)]
    if len(set(order)) != len(order):
        order = sorted(range(len(order)))
    groups = []
    for at, (group, keys) in enumerate(zip(optimizer.param_groups, labels)):
        where, claimed = join(join(path, "param_groups"), at), {key for each in labels for key in each}
        pairs = list(zip(group["params"], keys))
        if moved := [key for key in keys if key is not None and group_of[key] != order[at]]:
            plan.problem(where, f"has {listing(moved)}, which the file has in another group")
        rest = [key for key in saved[order[at]]["params"] if key not in claimed]
        # Positions decide only where names cannot: with the model at hand, a stray name is another parameter.
        strays = [key for key in rest if type(key) is str] if named else []
        if keys.count(None) == len(rest) and not strays:
            spare = iter(rest)
            pairs = [(each, next(spare) if key is None else key) for each, key in pairs]
        elif strays:
            plan.problem(where, f"file has state for {listing(strays)}, which this optimizer does not train")
        else:
            plan.problem(where, f"file has {len(saved[order[at]]['params'])} parameters, state has {len(keys)}")
        groups.append([(each, key) for each, key in pairs if key is not None])
    return order, groups


def _own_names(group: dict[str, Any]) -> list[str | None]:
    return list(group.get("param_names") or [None] * len(group["params"]))


def _fits(plan: Plan, optimizer: Any, state: dict[Any, Any], pair: tuple[Any, Any], path: str | None) -> bool:
    parameter, key = pair
    saved, before = state.get(key, {}), len(plan.problems)
    where = join(join(path, "state"), key)
    if type(saved) not in MAPPINGS:
        plan.problem(where, f"file has {summary(saved)}, not a parameter's state")
    elif not torch.nn.parameter.is_lazy(parameter):
        for name, node in saved.items():
            shape = optimizer_kinds.expected_shape(optimizer, parameter, name)
            for tensor in tensors_in(node) if type(node) in (Tensor, list) else ():
                if shape is not None and tensor.shape != shape:
                    plan.problem(join(where, name), f"file has {tensor.shape}, its parameter needs {shape}")
                elif not ADAPTER.accepts(tensor.dtype):
                    plan.problem(join(where, name), f"file has {tensor.dtype}, which torch does not have")
    return len(plan.problems) == before


def _prepare(plan: Plan, optimizer: Any, node: Any, order: list[int], groups: list[Pairs]) -> None:
    """Allocate the state, reusing the optimizer's own tensors, and load it when the reads are done."""
    states: dict[Any, Any] = {}
    for at, pairs in zip(order, groups):
        on_device = any(node["param_groups"][at].get(option) is True for option in ("fused", "capturable"))
        for parameter, key in pairs:
            live = optimizer.state.get(parameter, {})
            states[parameter] = {
                name: _receive(plan, item, live.get(name), parameter, on_device)
                for name, item in node["state"].get(key, {}).items()
            }
    options = [
        plan.fresh({k: v for k, v in node["param_groups"][at].items() if k not in ("params", "param_names")})
        for at in order
    ]
    keys = {key for group in node["param_groups"] for key in group["params"]}
    extra_state = plan.fresh({key: item for key, item in node["state"].items() if key not in keys})
    extra = plan.fresh({key: item for key, item in node.items() if key not in ("state", "param_groups")})

    def load() -> None:
        # Parameters that the file has nothing for (strict=False) keep what they have.
        kept = {
            each: optimizer.state[each]
            for group in optimizer.param_groups
            for each in group["params"]
            if each in optimizer.state
        }
        restored = {**kept, **{each: plan.builder().build(state) for each, state in states.items()}}
        _load(optimizer, restored, [later() for later in options], extra_state(), extra())

    plan.at_the_end(Stage.OPTIMIZERS, load)


def _receive(plan: Plan, node: Any, live: Any, parameter: Any, on_device: bool) -> Any:
    def tensor_for(src: Tensor) -> Any:
        on_host = not src.shape and src.traits.device == "cpu" and not on_device  # a step counter
        device = torch.device("cpu") if on_host else parameter.device
        reusable = isinstance(live, torch.Tensor) and src is node and live.device == device
        value = (
            live
            if reusable and ADAPTER.describe(live) == (src.dtype, src.shape)
            else empty_like(parameter, src, device)
        )
        plan.fill(value, src)
        return value

    return map_tensors(node, tensor_for)


def _load(
    optimizer: Any, states: dict[Any, Any], options: list[Any], extra_state: dict[Any, Any], extra: dict[Any, Any]
) -> None:
    """Go through load_state_dict, for its hooks and upgrades, but keep it from casting the saved values."""
    numbers: dict[Any, int] = {}
    groups = [
        {**group, **saved, "params": [numbers.setdefault(each, len(numbers)) for each in group["params"]]}
        for group, saved in zip(optimizer.param_groups, options)
    ]
    exact = {
        each: {name: item for name, item in state.items() if name != "step" and _would_change(item, each)}
        for each, state in states.items()
    }
    passed = {
        numbers[each]: {name: item for name, item in state.items() if name not in exact[each] or _is_scalar(item)}
        for each, state in states.items()
        if state
    }
    optimizer.load_state_dict({**extra, "state": {**extra_state, **passed}, "param_groups": groups})
    for each, items in exact.items():
        if items:
            loaded = {**states[each], **optimizer.state[each], **items}
            optimizer.state[each] = loaded


def _is_scalar(item: Any) -> bool:
    return isinstance(item, torch.Tensor) and item.ndim == 0


def _would_change(item: Any, parameter: Any) -> bool:
    if isinstance(item, torch.Tensor):
        return bool(item.dtype != parameter.dtype or item.device != parameter.device)
    return item is not None and not isinstance(item, (int, float))
