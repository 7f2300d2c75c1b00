"""Changes the dtype of a tree's floating tensors lazily: values are rounded block by block, as they are written."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from msgspec.structs import replace

from warmstart.errors import UnsupportedError
from warmstart.model import overlap
from warmstart.model.bases import Computed, Sharded
from warmstart.model.dtype import DType, dtype_named
from warmstart.model.tensor import Placement, Tensor, covering, strides_of
from warmstart.model.tree import MAPPINGS, SEQUENCES, Opaque, map_tensors
from warmstart.model.values import QUANTIZED

_TARGETS = (
    "float64",
    "float32",
    "float16",
    "bfloat16",
    "float8_e4m3fn",
    "float8_e5m2",
    "float8_e4m3fnuz",
    "float8_e5m2fnuz",
)
_SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}


def _round(out: Any, values: Any) -> None:
    with np.errstate(all="ignore"):
        # Torch reaches every type narrower than float32 by way of float32.
        values = values.astype(np.float32, copy=False) if out.itemsize < 4 or values.itemsize < 4 else values
        if out.dtype.name == "float8_e4m3fn":  # it has no infinity, and torch saturates
            values = np.clip(values, -448, 448)
        np.copyto(out, values, casting="unsafe")


def cast(tree: Any, name: object) -> Any:
    """Return the tree with its floating tensors in another dtype. Sharing and strides are kept."""
    dtype = dtype_named(_SHORT_NAMES.get(str(name), name))
    if dtype.name not in _TARGETS:
        raise UnsupportedError(f"dtype changes floating tensors only, to one of {', '.join(_TARGETS)}; not {dtype}.")
    wanted = [tensor for tensor in _outside_quantized(tree) if tensor.dtype.is_floating and tensor.dtype != dtype]
    changed: dict[Tensor, Tensor] = {}
    for views in overlap.by_base(wanted):
        kinds: dict[object, list[Tensor]] = {}
        for view in views:
            width = view.dtype.itemsize
            regular = all(step % width == 0 for step in strides_of(view))
            kinds.setdefault((view.dtype, view.offset % width) if regular else view, []).append(view)
        for key, same in kinds.items():
            changed.update(_cast_views(same, dtype, whole=type(key) is Tensor or type(same[0].base) is Sharded))
    return map_tensors(tree, lambda tensor: changed.get(tensor, tensor))


def _outside_quantized(node: Any) -> list[Tensor]:
    """A quantized tensor's scales are part of its encoding, not weights."""
    if type(node) is Opaque:
        return [] if node.type_name == QUANTIZED else _outside_quantized([node.args, node.state, node.items])
    if type(node) in MAPPINGS or type(node) in SEQUENCES:
        return [
            tensor
            for item in (node.values() if type(node) in MAPPINGS else node)
            for tensor in _outside_quantized(item)
        ]
    return [node] if type(node) is Tensor else []


def _cast_views(views: list[Tensor], dtype: DType, *, whole: bool) -> dict[Tensor, Tensor]:
    first, old, new = views[0], views[0].dtype.itemsize, dtype.itemsize
    start, stop = overlap.hull(views)
    source = (
        first if whole else replace(covering(first, start, stop), dtype=first.dtype, shape=((stop - start) // old,))
    )
    base = Computed((source,), _round, dtype)

    def scaled(steps: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(step // old * new for step in steps)

    made = {}
    for view in views:
        tensor = Tensor(
            base, dtype, view.shape, math.prod(view.shape) * new, replace(view.traits, big_endian=False), view.name
        )
        if not whole:
            tensor.offset, tensor.strides = ((view.offset - start) // old * new, view.strides and scaled(view.strides))
        if (place := view.placement) and not any(step % old for step in (place.offset, *place.strides)):
            group = None if place.group is None else f"{place.group} as {view.dtype}"
            tensor.placement = Placement(scaled(place.strides), place.offset // old * new, group)
        made[view] = tensor
    return made
