"""Plans an entry of a module that is neither a parameter nor a buffer. Only the module's own code can take it back."""

from __future__ import annotations

from typing import Any

import torch

from warmstart.core.dtype import DType
from warmstart.core.fields import leaves
from warmstart.core.tensor import Shape, Tensor
from warmstart.core.tree import Node, is_sequence
from warmstart.frameworks.contracts import FOR_A_LOADER, Walk
from warmstart.frameworks.plan.findings import summary
from warmstart.frameworks.plan.records import LoadValue, NewArray, Step
from warmstart.frameworks.torch.module_loading import EXTRA_STATE
from warmstart.frameworks.torch.module_sides import Sides
from warmstart.frameworks.torch.placing import Beside
from warmstart.frameworks.torch.tensors import describe, is_distributed


def plan_extra(walk: Walk, sides: Sides, key: str, node: Node) -> Step | None:
    """Return None if the entry is left as it is."""
    name, own = sides.path(key), sides.live[key]
    walk.learn(own)
    is_tensor = isinstance(own, torch.Tensor) and not key.endswith(EXTRA_STATE)
    described = describe(own) if is_tensor else None
    is_packed = type(own) is tuple and not key.endswith(EXTRA_STATE)  # a quantized layer's weight and bias
    if is_packed and (not is_sequence(node) or len(node) != len(own)):
        walk.plan.mismatch(name, f"file has {summary(node)}, state has a tuple of {len(own)}")
        return None
    if described is not None and _must_be_alike(sides, key, node, described):
        source = walk.plan.fit(name, node, *described, is_weight=True)
        return None if source is None else _beside(walk, name, source, own)
    if described is not None and type(node) is Tensor:
        return _beside(walk, name, node, own)
    if walk.can_build(node, None) and not any(walk.plan.ignores(*leaf) for leaf in leaves(node, name)):
        return walk.load(node, name, "torch" if is_tensor else None)
    findings_before = len(walk.plan.findings)
    step = walk.visit(own, node, name, FOR_A_LOADER)
    return step if len(walk.plan.findings) == findings_before else None


def _must_be_alike(sides: Sides, key: str, node: Node, described: tuple[DType, Shape]) -> bool:
    """A loader may take a metric's state in any shape and dtype, but it would round a weight in silence."""
    dtype, shape = described
    if not sides.is_hooked(key):
        return True
    return type(node) is Tensor and node.shape == shape != () and node.dtype.is_floating and dtype.is_floating


def _beside(walk: Walk, name: str, source: Tensor, own: Any) -> Step:
    if own.device.type in ("cpu", "meta") and not is_distributed(own):
        return walk.plan.add(LoadValue(name, source, "torch"))
    return walk.plan.add(NewArray(name, source, Beside(own, own.device)))
