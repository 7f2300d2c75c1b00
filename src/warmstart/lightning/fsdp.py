"""The first FSDP, whose parameters are flat. Its state dicts have pieces by rows, which we see as DTensors."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable
from typing import Any

import torch

from warmstart.core.index import Index
from warmstart.core.tensor import Tensor
from warmstart.core.tree import children
from warmstart.errors import MismatchError
from warmstart.frameworks.arrays import is_a
from warmstart.integrations.trainer_ranks import has_dtensors
from warmstart.restoring.build import Builder


def _flat_modules(model: Any) -> list[Any]:
    return [each for each in model.modules() if is_a(type(each), "torch.distributed.fsdp", "FullyShardedDataParallel")]


def is_flat(model: Any) -> bool:
    return bool(_flat_modules(model))


def is_sharded(model: Any) -> bool:
    return is_flat(model) or has_dtensors(model)


def saves_pieces(strategy: Any) -> bool:
    """Tell whether a strategy has each rank write its part of a checkpoint."""
    is_distributed = getattr(strategy, "_save_distributed_checkpoint", False)
    return bool(is_distributed or getattr(strategy, "_state_dict_type", None) == "sharded")


def _by_rows(local: Any, shape: Any, group: Any) -> Any:
    from torch.distributed.tensor import DeviceMesh, DTensor, Shard

    mesh, strides = DeviceMesh.from_group(group, local.device.type), torch.empty(shape, device="meta").stride()
    return DTensor.from_local(local, mesh, [Shard(0)], shape=torch.Size(shape), stride=strides)


def as_dtensors(tree: Any) -> Any:
    """Give a tree with a DTensor on the memory of each ShardedTensor."""
    if "torch.distributed._shard.sharded_tensor" not in sys.modules:
        return tree
    if is_a(type(tree), "torch.distributed._shard.sharded_tensor", "ShardedTensor"):
        shards, shape = tree.local_shards(), tree.size()
        local = shards[0].tensor.detach() if shards else torch.empty(0, *shape[1:], dtype=tree.dtype, device="cpu")
        return _by_rows(local, shape, tree._process_group)
    if type(tree) is list:
        return [as_dtensors(item) for item in tree]
    if isinstance(tree, dict):
        changed = {key: new for key, item in tree.items() if (new := as_dtensors(item)) is not item}
        if changed:
            tree = copy.copy(tree)
            tree.update(changed)
    return tree


def _in_pieces(model: Any) -> Any:
    from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType

    return FullyShardedDataParallel.state_dict_type(model, StateDictType.SHARDED_STATE_DICT)


def restore_module(model: Any, restore: Callable[[Any], Any]) -> None:
    with _in_pieces(model):
        state = model.state_dict()
        restored = restore(as_dtensors(state))
        state.update({name: value for name, value in restored.items() if not isinstance(value, torch.Tensor)})
        model.load_state_dict(state)


def template_of(index: Index, keys: tuple[str | int, ...], model: Any) -> Any:
    """Make this rank's rows of a saved optimizer's state, with no values yet."""
    module = _flat_modules(model)[0]
    group, rank, size = module.process_group, module.rank, module.world_size

    def empty(tensor: Tensor) -> Any:
        dtype, shape = getattr(torch, tensor.dtype.name), tensor.shape
        if not shape:
            return torch.empty((), dtype=dtype, device="cpu")
        most = -(-shape[0] // size)  # rounded up, so the last ranks may have fewer rows or none
        rows = max(0, min(most, shape[0] - rank * most))
        return _by_rows(torch.empty(rows, *shape[1:], dtype=dtype, device=module.compute_device), shape, group)

    saved = index.tree
    try:
        for key in keys:
            saved = dict(children(saved))[key]
    except LookupError:
        raise MismatchError(f"{index.name} has no {'.'.join(map(str, keys))}: it may hold only weights.") from None
    return Builder(index.name, empty).build(saved)


def load_optimizer(model: Any, optimizer: Any, state: dict[str, Any]) -> None:
    from torch.distributed.fsdp import FullyShardedDataParallel, OptimStateKeyType

    with _in_pieces(model):
        state = FullyShardedDataParallel.rekey_optim_state_dict(state, OptimStateKeyType.PARAM_NAME, model)
        optimizer.load_state_dict(FullyShardedDataParallel.optim_state_dict_to_load(model, optimizer, state))


def _handles_of(model: Any) -> dict[str, Any]:
    return {f"flat.{at}": each._handle for at, each in enumerate(_flat_modules(model)) if each._handle is not None}


def gradients_of(model: Any) -> dict[str, Any]:
    """Lightning puts their reduction off until the update, so each is this rank's own, and whole."""
    flat = {name: handle.flat_param.grad for name, handle in _handles_of(model).items()}
    return {name: {"values": grad.detach()} for name, grad in flat.items() if grad is not None}


def restore_gradients(model: Any, saved: dict[str, Any]) -> None:
    for name, handle in _handles_of(model).items():
        if name not in saved:
            continue
        flat, values = handle.flat_param, saved[name]["values"]
        is_a_shard = values.shape == flat.shape
        flat.grad = torch.empty_like(flat)  # torch allows another shape only by way of `data`
        flat.grad.data = values.to(flat.device if is_a_shard else handle.device, copy=True)
        if handle._use_orig_params and is_a_shard:
            handle._use_sharded_grad_views()
        elif handle._use_orig_params:
            handle._use_unsharded_grad_views()
