"""Plans a live tensor subclass, which must wrap the same kinds of tensor as the saved one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from warmstart.core.tensor import Tensor
from warmstart.core.tree import Node, Opaque, tensors_in
from warmstart.core.values import SUBCLASS, class_name, is_subclass
from warmstart.errors import listing
from warmstart.frameworks.arrays import named
from warmstart.frameworks.contracts import Scope, Walk
from warmstart.frameworks.filling import Overwrite
from warmstart.frameworks.plan.findings import summary
from warmstart.frameworks.plan.records import FillArray, Keep, LoadValue, NewArray, Step
from warmstart.frameworks.python import short_name
from warmstart.frameworks.torch.placing import Beside
from warmstart.frameworks.torch.subclasses import can_flatten, flattened
from warmstart.frameworks.torch.tensors import FROM_TORCH, describe

_PARAMETER_MARK = "_is_param"  # the attribute by which a subclass counts as a Parameter


@dataclass(frozen=True, slots=True)
class _SavedWrapper:
    """A wrapper in a file, whichever way it was stored."""

    dtype: Node
    shape: Node
    parts: dict[str, Node]
    settings: dict[str, Node] | None  # a pickle's other attributes
    context: Node = None

    @classmethod
    def of(cls, node: Opaque) -> _SavedWrapper:
        state = node.state if type(node.state) is dict else {}
        if node.type_name == SUBCLASS:
            parts = node.items if type(node.items) is dict else {}
            return cls(state.get("dtype"), state.get("shape"), parts, None, state.get("context"))
        parts = {key: item for key, item in state.items() if type(item) is Tensor or is_subclass(item)}
        settings = {key: item for key, item in state.items() if key not in parts and key != _PARAMETER_MARK}
        return cls(dtype=node.args[0], shape=node.args[1], parts=parts, settings=settings)


@dataclass(frozen=True, slots=True)
class InnerPair:
    """A plain tensor inside a live wrapper, and the file's tensor for it."""

    live: Any
    source: Tensor


def difference(walk: Walk, live: Any, node: Node, pairs: list[InnerPair]) -> str | None:
    """Say how a saved wrapper is unlike a live one. If it is not, `pairs` gets each inner tensor with its source."""
    if (described := describe(live)) is not None:
        dtype, shape = described
        if type(node) is not Tensor or (node.dtype, node.shape) != described:
            return f"file has {summary(node)} inside it, state has {dtype} {shape}"
        pairs.append(InnerPair(live, node))
        return None
    kind = type(live).__name__
    if not (can_flatten(live) and is_subclass(node) and short_name(class_name(node)) == kind):
        return f"file has {summary(node)}, state has a {kind}"
    saved, (parts, context) = _SavedWrapper.of(node), flattened(live)
    if not walk.holds((live.dtype, tuple(live.shape)), (saved.dtype, saved.shape)):
        return f"file has another shape or dtype of {kind} than the state's {live.dtype} {tuple(live.shape)}"
    parts.update({key: getattr(live, key) for key in saved.parts if isinstance(getattr(live, key, None), torch.Tensor)})
    if parts.keys() != saved.parts.keys():
        return f"file has a {kind} of {listing(saved.parts)}, state has one of {listing(parts)}"
    if saved.settings is None:
        changed = [] if walk.holds(context, saved.context) else ["its context"]
    else:
        changed = [key for key, item in saved.settings.items() if not walk.holds(getattr(live, key, None), item)]
    if changed:
        return f"file has a {kind} with other settings ({listing(changed)}). Make this one as that was made"
    return next(filter(None, (difference(walk, parts[key], saved.parts[key], pairs) for key in parts)), None)


def plan_wrapper(walk: Walk, live: Any, node: Node, name: str, scope: Scope) -> Step | None:
    """Plan a live wrapper: its inner tensors are filled, or a new one is built on its device."""
    plan = walk.plan
    walk.learn(live)
    pairs: list[InnerPair] = []
    if type(node) is Tensor and (inner := _only_wraps(live)) is not None and scope.in_place:
        source = plan.fit(name, node, FROM_TORCH[inner.dtype], tuple(inner.shape), is_weight=True)
        if source is None:
            return None
        pairs.append(InnerPair(inner, source))
    elif (why := difference(walk, live, node, pairs)) is not None and not (scope.lenient and not plan.request.strict):
        plan.mismatch(name, why)
        return None
    if plan.is_barred(name):
        return None
    if scope.in_place and not live.is_meta:
        for pair in pairs:
            plan.add(FillArray(name, pair.source, pair.live))
        return Keep(live)
    if not walk.can_build(node, name):
        return None
    placed: dict[Tensor, Step] = {}
    if live.device.type not in ("cpu", "meta"):
        placed = {each: plan.add(NewArray(name, each, Beside(None, live.device))) for each in tensors_in(node)}
    loaded = plan.add(LoadValue(name, node, "torch", placed))
    return Overwrite(named("torch"), live, loaded) if scope.in_place else loaded


def _only_wraps(live: Any) -> Any | None:
    """Find the plain weight that a wrapper holds as it is, as torchao's do for training in float8."""
    if not can_flatten(live) or live.is_meta:
        return None
    by_name, _ = flattened(live)
    parts = list(by_name.values())
    if len(parts) != 1 or (parts[0].dtype, parts[0].shape) != (live.dtype, live.shape):
        return None
    return None if describe(parts[0]) is None else parts[0]
