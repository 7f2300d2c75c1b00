"""Tensors that wrap other tensors, such as torchao's quantized weights and 8-bit moments, to and from nodes."""

from __future__ import annotations

from typing import Any

import torch

from warmstart.core.tree import Opaque
from warmstart.core.values import SUBCLASS
from warmstart.errors import UnsupportedError
from warmstart.frameworks.contracts import Decoder
from warmstart.frameworks.python import type_name
from warmstart.frameworks.torch.tensors import is_wrapper_class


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
