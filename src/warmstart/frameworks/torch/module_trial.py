"""Decides when a module's own loading code has to be tried on a file, and what it is offered then."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from warmstart.core.tensor import Tensor
from warmstart.core.tree import has_tensors
from warmstart.frameworks.contracts import Walk
from warmstart.frameworks.torch.arrays import ADAPTER
from warmstart.frameworks.torch.dry_run import HookDryRun, ReachedTheOriginal, run_on_a_copy
from warmstart.frameworks.torch.module_sides import Sides
from warmstart.frameworks.torch.tensors import TO_TORCH, is_distributed, is_lazy, is_ordinary


def is_in_doubt(sides: Sides, strangers: list[str]) -> bool:
    """Tell whether the file differs in a way that the module's own code may settle."""
    if not sides.code.prefixes or any(map(is_distributed, sides.tensors.values())):
        return False
    differing = [key for key in strangers if has_tensors(sides.saved[key])]
    for key, real in sides.real.items():
        node = sides.saved.get(key)
        is_absent = node is None and not sides.is_old_batch_norm(key)
        has_other_shape = type(node) is Tensor and not is_lazy(real) and node.shape != real.shape
        if is_absent or has_other_shape:
            differing.append(key)
    return any(sides.is_hooked(key) and not sides.ignores(key) for key in differing)


def try_hooks(walk: Walk, sides: Sides, strangers: list[str]) -> HookDryRun | None:
    """Try the hooks on a copy: first with shapes alone, and with values only if they cannot do without."""
    keys = [*(key for key in sides.live if key in sides.saved), *strangers]
    offered = {key: sides.saved[key] for key in keys if not sides.ignores(key)}
    offered = {key: node for key, node in offered.items() if walk.can_build(node, None)}
    own = {key: _meta_like(value) for key, value in sides.live.items() if sides.ignores(key)}
    shapes_alone: dict[str, Any] = {}
    for key, node in offered.items():
        with contextlib.suppress(Exception):  # a sparse or quantized tensor cannot be made of shapes
            shapes_alone[key] = walk.build_now(node, _meta_tensor)
    with contextlib.suppress(Exception):
        return run_on_a_copy(
            sides.module, {**own, **shapes_alone}, sides.metadata, sides.is_strict, lambda prefix: False
        )
    own = {key: sides.live[key] if sides.is_hooked(key) else value for key, value in own.items()}
    with_values = walk.build_now({key: node for key, node in offered.items() if sides.is_hooked(key)})
    entries = {**{key: ADAPTER.duplicate(value) for key, value in own.items()}, **shapes_alone, **with_values}
    try:
        return run_on_a_copy(sides.module, entries, sides.metadata, sides.is_strict, sides.is_hooked)
    except ReachedTheOriginal:
        return None
    except KeyError as error:  # a loader's way of saying that an entry is missing, which the plan will say too
        if not any(error.args == (key,) for key in sides.live.keys() - sides.saved.keys()):
            raise
        return None


def _meta_tensor(tensor: Tensor) -> Any:
    return torch.empty(tensor.shape, dtype=TO_TORCH.get(tensor.dtype, torch.uint8), device="meta")


def _meta_like(value: Any) -> Any:
    has_a_twin = isinstance(value, torch.Tensor) and is_ordinary(value)
    return torch.empty(value.shape, dtype=value.dtype, device="meta") if has_a_twin else value
