"""Plans a live tensor that is not one dense block: a lazy, sparse, quantized or wrapping one."""

from __future__ import annotations

from typing import Any

from warmstart.core.tensor import Tensor
from warmstart.core.tree import Node, Opaque, is_mapping
from warmstart.core.values import QUANTIZED, SPARSE, is_subclass
from warmstart.errors import printable
from warmstart.frameworks.arrays import named
from warmstart.frameworks.contracts import Scope, Walk
from warmstart.frameworks.filling import Overwrite
from warmstart.frameworks.plan.findings import summary
from warmstart.frameworks.plan.plan import Plan
from warmstart.frameworks.plan.records import FillArray, Step
from warmstart.frameworks.torch import subclasses, wrappers
from warmstart.frameworks.torch.tensors import FROM_TORCH, is_distributed, is_lazy, is_wrapper


def plan_composite(walk: Walk, value: Any, node: Node, name: str, scope: Scope) -> Step | None:
    plan = walk.plan
    if is_lazy(value) and scope.in_place:
        source = plan.fit(name, node, FROM_TORCH[value.dtype], getattr(node, "shape", ()), is_weight=True)
        return None if source is None else plan.add(FillArray(name, source, value))
    if is_wrapper(value) and not is_distributed(value) and subclasses.can_flatten(value):
        return wrappers.plan_wrapper(walk, value, node, name, scope)
    walk.learn(value)
    if not (is_lazy(value) or scope.lenient or (type(node) is Tensor and not is_wrapper(value))):
        if (reason := misfit(value, node)) is not None:
            plan.mismatch(name, reason)
            return None
        if (node := in_its_dtype(plan, value, node, name)) is None:
            return None
    loaded = walk.load(node, name, "torch")
    return Overwrite(named("torch"), value, loaded) if loaded and scope.in_place else loaded


def in_its_dtype(plan: Plan, value: Any, node: Node, name: str) -> Node:
    """Return a node that fits a sparse or wrapping tensor with its values cast if need be, or note why not."""
    sparse = node.state if type(node) is Opaque and node.type_name == SPARSE and is_mapping(node.state) else None
    saved = sparse.get("values") if sparse else node
    if type(saved) is not Tensor or value.dtype not in FROM_TORCH:
        return node
    source = plan.fit(name, saved, FROM_TORCH[value.dtype], saved.shape, is_weight=True)
    return Opaque(SPARSE, state={**sparse, "values": source}) if sparse and source else source


def misfit(value: Any, node: Node) -> str | None:
    """Say how a saved node is unlike a live tensor that is not dense and is not flattened, apart from its dtype."""
    if is_distributed(value):
        return "is a DTensor of a tensor subclass, which cannot be restored. Quantize it after the restore"
    if is_wrapper(value):
        fits = node.shape == value.shape if type(node) is Tensor else is_subclass(node)
        return None if fits else f"file has {summary(node)}, state has a {type(value).__name__} {tuple(value.shape)}"
    kind, form = (QUANTIZED, "dtype") if value.is_quantized else (SPARSE, "layout")
    own = str(getattr(value, form)).removeprefix("torch.")
    saved = node.state if type(node) is Opaque and node.type_name == kind and type(node.state) is dict else {}
    if saved.get(form) != own:
        return f"file has {printable(saved.get(form) or summary(node))}, state has a {own} tensor"
    if saved.get("shape") != value.shape:
        return f"file has {saved.get('shape')}, state has {tuple(value.shape)}"
    return None
