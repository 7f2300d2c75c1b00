"""Tensors that wrap other tensors, such as torchao's quantized weights and 8-bit moments."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from warmstart.errors import UnsupportedError, listing
from warmstart.frameworks.contracts import Decoder, Scope, Walk
from warmstart.frameworks.python import short_name, type_name
from warmstart.model.tensor import Tensor
from warmstart.model.tree import Opaque, tensors_in
from warmstart.model.values import SUBCLASS, class_name, is_subclass
from warmstart.plan.findings import summary
from warmstart.plan.records import FillArray, Keep, LoadValue, NewArray, Step

_PARAMETER_MARK = "_is_param"  # the attribute by which a subclass counts as a Parameter


def is_wrapper_class(kind: Any) -> bool:
    return issubclass(kind, torch.Tensor) and kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def can_flatten(value: Any) -> bool:
    return hasattr(value, "__tensor_flatten__") and value.layout is torch.strided and not value.is_nested


def flattened(value: Any) -> tuple[dict[str, Any], Any]:
    """Give the tensors inside a wrapper, by name, and its other settings."""
    names, context = value.__tensor_flatten__()
    return {name: getattr(value, name) for name in names}, context


def encode(value: Any) -> Opaque:
    if not can_flatten(value):
        raise UnsupportedError(f"is a {type(value).__name__}. Teach warmstart its parts with register_type")
    parts, context = flattened(value)
    about = {
        "class": type_name(type(value)),
        "dtype": value.dtype,
        "shape": tuple(value.shape),
        "strides": tuple(value.stride()),
        "requires_grad": value.requires_grad,
        "parameter": isinstance(value, torch.nn.Parameter),
        "context": context,
    }
    return Opaque(SUBCLASS, state=about, items=parts)


def decoder_for(kind: Any) -> Decoder | None:
    if not is_wrapper_class(kind) or kind.__module__.startswith("torch.distributed"):
        return None
    return lambda node: _decode(kind, node)


def _decode(kind: Any, node: Opaque) -> Any:
    attributes = node.items if node.type_name == SUBCLASS else node.state
    parts = [part for part in attributes.values() if isinstance(part, torch.Tensor)]
    if not parts or _has_opaque(attributes) or _has_opaque(node.state):  # as with framework="numpy"
        return node
    if node.type_name == SUBCLASS:
        about = node.state
        made = kind.__tensor_unflatten__(node.items, about["context"], torch.Size(about["shape"]), about["strides"])
        trainable = about["requires_grad"]
        return torch.nn.Parameter(made, trainable) if about["parameter"] else made.requires_grad_(trainable)
    dtype, shape, strides, offset, layout, _, trainable = node.args
    made = torch.Tensor._make_wrapper_subclass(
        kind, shape, strides, offset, dtype=dtype, layout=layout, device=parts[0].device, requires_grad=trainable
    )
    if kind.__setstate__ is torch.Tensor.__setstate__:
        vars(made).update(attributes)
    else:
        made.__setstate__(attributes)
    return made


def _has_opaque(value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    return any(map(_has_opaque, value)) if isinstance(value, (list, tuple)) else isinstance(value, Opaque)


@dataclass(frozen=True, slots=True)
class _Saved:
    """A wrapper in a file, whichever way it was stored."""

    dtype: Any
    shape: Any
    parts: dict[str, Any]
    settings: dict[str, Any] | None  # a pickle's other attributes
    context: Any = None

    @classmethod
    def of(cls, node: Opaque) -> _Saved:
        state = node.state if type(node.state) is dict else {}
        if node.type_name == SUBCLASS:
            parts = node.items if type(node.items) is dict else {}
            return cls(state.get("dtype"), state.get("shape"), parts, None, state.get("context"))
        parts = {key: item for key, item in state.items() if type(item) is Tensor or is_subclass(item)}
        settings = {key: item for key, item in state.items() if key not in parts and key != _PARAMETER_MARK}
        return cls(node.args[0], node.args[1], parts, settings)


def difference(walk: Walk, live: Any, node: Any, pairs: list[tuple[Any, Tensor]]) -> str | None:
    """Say how a saved wrapper is unlike a live one. If it is not, `pairs` gets each inner tensor with its source."""
    from warmstart.frameworks.torch.arrays import ADAPTER

    if (described := ADAPTER.describe(live)) is not None:
        if type(node) is not Tensor or (node.dtype, node.shape) != described:
            return f"file has {summary(node)} inside it, state has {described[0]} {described[1]}"
        pairs.append((live, node))
        return None
    kind = type(live).__name__
    if not (can_flatten(live) and is_subclass(node) and short_name(class_name(node)) == kind):
        return f"file has {summary(node)}, state has a {kind}"
    saved, (parts, context) = _Saved.of(node), flattened(live)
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


def plan_wrapper(walk: Walk, live: Any, node: Any, name: str, scope: Scope, owner: object = None) -> Step | None:
    """Plan a live wrapper: its inner tensors are filled, or a new one is built on its device."""
    from warmstart.frameworks.filling import Overwrite
    from warmstart.frameworks.torch.arrays import ADAPTER, Beside

    plan = walk.plan
    walk.learn(live)
    pairs: list[tuple[Any, Tensor]] = []
    if type(node) is Tensor and (inner := _only_wraps(live)) is not None and scope.in_place:
        source = plan.fit(name, node, *inner[1], is_weight=True)
        pairs += [(inner[0], source)] if source else []
        if source is None:
            return None
    elif (why := difference(walk, live, node, pairs)) is not None and not (scope.lenient and not plan.request.strict):
        plan.mismatch(name, why)
        return None
    if plan.is_barred(name):
        return None
    if scope.in_place and not live.is_meta:
        for inner_tensor, source in pairs:
            plan.add(FillArray(name, source, inner_tensor, owner))
        return Keep(live)
    if not walk.can_build(node, name):
        return None
    placed: dict[Tensor, Step] = {}
    if live.device.type not in ("cpu", "meta"):
        placed = {each: plan.add(NewArray(name, each, Beside(None, live.device))) for each in tensors_in(node)}
    loaded = plan.add(LoadValue(name, node, "torch", placed))
    return Overwrite(ADAPTER, live, loaded) if scope.in_place else loaded


def _only_wraps(live: Any) -> tuple[Any, Any] | None:
    """Find the plain weight that a wrapper holds as it is, as torchao's do for training in float8."""
    from warmstart.frameworks.torch.arrays import ADAPTER

    parts = list(flattened(live)[0].values()) if can_flatten(live) and not live.is_meta else []
    if len(parts) != 1 or (parts[0].dtype, parts[0].shape) != (live.dtype, live.shape):
        return None
    described = ADAPTER.describe(parts[0])
    return described and (parts[0], described)
