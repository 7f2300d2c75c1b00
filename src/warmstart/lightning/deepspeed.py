"""What a DeepSpeed engine holds of an update that is under way, none of which is in its own checkpoint."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._pytree import tree_map_only

# Each of its optimizers has some of these attributes, by its stage and release.
_REPLACED = (
    "micro_step_id",
    "_epilogue_ran_this_backward",
    "all_grad_tensors",
    "averaged_gradients",
    "fp32_groups_has_gradients",
    "_offload_accumulated_param_ids",
    "_offload_partition_only_param_ids",
    "norm_for_param_grads",
)
_WRITTEN = "_offload_boundary_param_ids"  # stage 3's, with offloading or without. Another process has other ids
_ON_THE_HOST = "accumulated_grads_in_cpu"
_FILLED = ("grad_partitions_flat_buffers", "grad_partitions_flat_buffer", "fp32_groups_gradients_flat")  # have views


def engine_of(trainer: Any) -> Any:
    return getattr(trainer.strategy, "deepspeed_engine", None)


def is_accumulating(engine: Any) -> bool:
    """It counts on through an epoch's end, where Lightning takes an update for made."""
    return bool(engine.micro_steps % engine.gradient_accumulation_steps())


def _buffers_of(optimizer: Any) -> list[Any]:
    held: Any = next((getattr(optimizer, name) for name in _FILLED if hasattr(optimizer, name)), [])
    return [held] if isinstance(held, torch.Tensor) else list(held.values() if isinstance(held, dict) else held)


def accumulated(engine: Any, parameters: dict[str, Any]) -> dict[str, Any]:
    optimizer, names = engine.optimizer, [*_REPLACED, _ON_THE_HOST]
    if hasattr(optimizer, "grad_partitions_flat_buffer"):  # stage 3's are views of that
        names.remove("averaged_gradients")
    written = getattr(optimizer, _WRITTEN, ())
    return {
        "written": [name for name, each in parameters.items() if getattr(each, "ds_id", None) in written],
        "micro_steps": engine.micro_steps,
        "attributes": {name: getattr(optimizer, name) for name in names if hasattr(optimizer, name)},
        "buffers": _buffers_of(optimizer),
        "sums": {name: each.grad_accum for name, each in parameters.items() if hasattr(each, "grad_accum")},
    }


def restore(engine: Any, parameters: dict[str, Any], saved: dict[str, Any]) -> None:
    def on_the_device(value: Any) -> Any:
        return tree_map_only(torch.Tensor, lambda each: each.to(engine.device), value)

    engine.micro_steps = saved["micro_steps"]
    for name, value in saved["attributes"].items():
        setattr(engine.optimizer, name, value if name == _ON_THE_HOST else on_the_device(value))
    for name in saved["written"]:
        getattr(engine.optimizer, _WRITTEN, set()).add(parameters[name].ds_id)
    for buffer, values in zip(_buffers_of(engine.optimizer), saved["buffers"], strict=True):
        buffer.copy_(values)
    for name, value in saved["sums"].items():
        parameters[name].grad_accum = on_the_device(value)
