"""Stores an optimizer's state under its parameters' names, so that it can be restored to them in any order."""

from __future__ import annotations

from typing import Any

import torch

from warmstart.core.fields import is_optimizer_state, rekey_optimizer
from warmstart.core.tensor import Tensor
from warmstart.core.tree import OptimizerState, tensors_in
from warmstart.frameworks.torch.tensors import identity


def key_by_name(optimizers: list[tuple[Any, OptimizerState]], live: list[tuple[Any, Tensor]]) -> None:
    """Replace positions with names, for the parameters that the state holds. load_state_dict takes either."""
    theirs = {id(tensor) for _, node in optimizers for tensor in tensors_in(node)}
    names: dict[object, str] = {}
    for value, tensor in live:
        if isinstance(value, torch.Tensor) and id(tensor) not in theirs:
            names.setdefault(identity(value), tensor.name)
    for optimizer, node in optimizers:
        if not is_optimizer_state(node):
            continue
        keys: dict[Any, Any] = {}
        for group, saved in zip(optimizer.param_groups, node["param_groups"]):
            keys.update((key, names.get(identity(each), key)) for each, key in zip(group["params"], saved["params"]))
        others = node["state"].keys() - keys.keys()
        if len({*keys.values(), *others}) == len(keys) + len(others):
            order = {key: at for at, key in enumerate(keys)}
            node["state"] = dict(sorted(node["state"].items(), key=lambda item: order.get(item[0], len(order))))
            rekey_optimizer(node, keys)
