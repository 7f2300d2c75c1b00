"""The layout in which LibTorch's C++ optimizers keep their state, to and from Python's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from warmstart.core.fields import SavedOptimizer
from warmstart.core.tensor import Tensor
from warmstart.core.tree import Node, NodeMapping, OptimizerState, as_mapping, as_sequence, expect
from warmstart.errors import FormatError, UnsupportedError, listing, printable

_VERSION = "1.5.0"
_ADAM = {"lr": float, "betas": tuple, "eps": float, "weight_decay": float, "amsgrad": bool}
OPTIONS: dict[str, dict[str, type]] = {
    "SGD": {"lr": float, "momentum": float, "dampening": float, "weight_decay": float, "nesterov": bool},
    "Adam": _ADAM,
    "AdamW": _ADAM,
    "Adagrad": dict.fromkeys(("lr", "lr_decay", "weight_decay", "initial_accumulator_value", "eps"), float),
    "RMSprop": {**dict.fromkeys(("lr", "alpha", "eps", "weight_decay", "momentum"), float), "centered": bool},
    "LBFGS": {
        **dict.fromkeys(("lr", "tolerance_grad", "tolerance_change"), float),
        **dict.fromkeys(("max_iter", "max_eval", "history_size"), int),
        "line_search_fn": str,
    },
}
# Python options that choose an implementation or serve a scheduler, and do not change an update.
_BOOKKEEPING = {"params", "param_names", "foreach", "fused", "capturable", "initial_lr", "max_lr", "min_lr"}
_BOOKKEEPING |= {"base_momentum", "max_momentum", "swa_lr"}
_NUMBERS = {"step": int, "func_evals": int, "n_iter": int, "t": float, "prev_loss": float}
_OLD_LISTS = {
    "step_buffers": "step",
    "momentum_buffers": "momentum_buffer",
    "exp_average_buffers": "exp_avg",
    "exp_average_sq_buffers": "exp_avg_sq",
    "max_exp_average_sq_buffers": "max_exp_avg_sq",
    "sum_buffers": "sum",
    "square_average_buffers": "square_avg",
    "grad_average_buffers": "grad_avg",
}

Scalar = Callable[[Tensor], Any]  # reads a tensor of one element


def _listed(archive: dict[str, Node], key: str) -> list[Node]:
    count = sum(name.startswith(key + "/") and name != key + "/size" for name in archive)
    return [archive[f"{key}/{at}"] for at in range(count)]


def as_state(tree: Node, scalar: Scalar) -> Node:
    """Show an optimizer's archive as an ordinary optimizer state. Any other tree is returned as it is."""
    if type(tree) is not dict or not all(type(key) is str for key in tree):
        return tree
    if tree.keys() == {"pytorch_version", "state", "param_groups"}:
        if tree["pytorch_version"] != _VERSION:
            raise UnsupportedError(f"it has the unknown optimizer layout {printable(tree['pytorch_version'])}.")
        return _from_current(tree)
    if any(f"{key}/size" in tree for key in (*_OLD_LISTS, "old_dirs")):
        return _from_old(tree, scalar)
    return tree


def _from_current(tree: dict[str, Node]) -> OptimizerState:
    positions: dict[Node, int] = {}
    groups, saved = [], as_mapping(tree["state"])
    for group in map(as_mapping, _listed(as_mapping(tree["param_groups"]), "param_groups")):
        params = [positions.setdefault(key, len(positions)) for key in _listed(group, "params")]
        groups.append({**as_mapping(group["options"]), "params": params})
    if strays := saved.keys() - positions.keys():
        raise FormatError(f"it has state for {listing(strays)}, which no group lists.")
    state = {at: dict(as_mapping(saved[key])) for key, at in positions.items() if key in saved}
    for each in state.values():
        if each.get("al", ()) is None:
            del each["al"]
    return OptimizerState(state=state, param_groups=groups)


def _from_old(tree: dict[str, Node], scalar: Scalar) -> OptimizerState:
    """Before 1.5 there were no groups or options, and only a list of buffers for each kind of state."""
    state: dict[int, dict[str, Node]] = {}
    if "old_dirs/size" in tree:
        # The history is of no use without the products that were not saved, so C++ starts it anew too.
        state[0] = {key: tree[key] for key in ("d", "H_diag", "prev_flat_grad")}
        state[0].update(
            {key: float(scalar(expect(tree[key], Tensor))) for key in ("t", "prev_loss")}, func_evals=0, n_iter=0, ro=[]
        )
        state[0].update({key: _listed(tree, key) for key in ("old_dirs", "old_stps")})
    for key, name in _OLD_LISTS.items():
        for at, buffer in enumerate(_listed(tree, key)):
            state.setdefault(at, {})[name] = int(scalar(expect(buffer, Tensor))) if name == "step" else buffer
    for each in state.values():
        if "square_avg" in each:
            each.setdefault("step", 0)
    return OptimizerState(state=state, param_groups=[{"params": sorted(state)}])


def check_options(kind: str, group: dict[str, Node]) -> None:
    """Refuse a Python option that would make C++ take other steps."""
    if kind not in OPTIONS:
        raise UnsupportedError(f"LibTorch has no {printable(kind)} optimizer. It has {listing(OPTIONS)}.")
    neutral = {"maximize": False, "differentiable": False, "decoupled_weight_decay": kind == "AdamW"}
    for name, value in group.items():
        if name not in OPTIONS[kind] and name not in _BOOKKEEPING and (name not in neutral or neutral[name] != value):
            raise UnsupportedError(
                f"LibTorch's {kind} cannot express the option {printable(name)}={printable(value)}. "
                "Remove it from the parameter group, or keep this optimizer in Python."
            )


def as_archive(kind: str, node: SavedOptimizer, scalar: Scalar, tensor: Callable[[Node], Tensor]) -> dict[str, Node]:
    """Lay an optimizer's state out as C++ reads it. `tensor` makes a 0-d tensor of a number."""

    def number(value: Node, to: type) -> Node:
        if to is tuple:
            return tuple(number(part, float) for part in as_sequence(value))
        return None if value is None else to(scalar(value) if type(value) is Tensor else value)

    keys: dict[Node, str] = {}
    groups: dict[str, Node] = {"param_groups/size": tensor(len(node["param_groups"]))}
    for at, group in enumerate(node["param_groups"]):
        check_options(kind, group)
        made: dict[str, Node] = {"params/size": tensor(len(group["params"]))}
        for position, key in enumerate(group["params"]):
            made[f"params/{position}"] = keys.setdefault(key, str(len(keys) + 1))
        made["options"] = {name: number(group[name], to) for name, to in OPTIONS[kind].items()}
        groups[f"param_groups/{at}"] = made
    state: NodeMapping = {}
    for key, saved in node["state"].items():
        entry = {name: item for name, item in as_mapping(saved).items() if item is not None}
        if kind == "LBFGS":
            entry = {"t": 0.0, "prev_loss": 0.0, "old_dirs": [], "old_stps": [], "ro": [], **entry}
            if None in as_sequence(entry.get("al", ())):  # scratch space, which each step fills before it reads
                del entry["al"]
            if type(entry.get("H_diag")) in (int, float):
                entry["H_diag"] = tensor(entry["H_diag"])
        if entry:
            state[keys[key]] = {
                name: number(item, _NUMBERS[name]) if name in _NUMBERS else item for name, item in entry.items()
            }
    return {"pytorch_version": _VERSION, "state": state, "param_groups": groups}
