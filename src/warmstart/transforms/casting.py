"""Changes the dtype of a tree's floating tensors lazily: values are rounded block by block, as they are read."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from warmstart.core import overlap
from warmstart.core.bases import Computed, Kernel, Sharded
from warmstart.core.dtype import DType, dtype_named
from warmstart.core.fields import is_optimizer_state
from warmstart.core.tensor import Placement, Tensor, covering, strides_of
from warmstart.core.tree import Node, Opaque, children, join, map_tensors, tensors_in
from warmstart.core.values import QUANTIZED, is_subclass
from warmstart.errors import UnsupportedError
from warmstart.memory.scatter import cast_array
from warmstart.transforms.counters import is_counter, is_optimizer_counter
from warmstart.transforms.encodings import quantized_parts
from warmstart.transforms.overflow import InRange, largest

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


def _widen_bfloat16(out: NDArray[Any], values: NDArray[Any]) -> None:
    """A bfloat16 is the upper half of a float32. Widening it two bytes further on is NumPy's quickest way there."""
    halves, words = values.view(np.uint16), out.view(np.uint16)
    np.copyto(words[1:-1].view(np.uint32), halves[:-1])
    words[0], words[-1] = 0, halves[-1]


def round_values(out: NDArray[Any], values: NDArray[Any]) -> None:
    if cast_array(out, values):
        return
    if out.dtype == np.float32 and values.dtype.type.__name__ == "bfloat16":
        _widen_bfloat16(out, values)
        return
    with np.errstate(all="ignore"):
        # Torch reaches every type narrower than float32 by way of float32.
        if out.dtype != np.float32 and min(out.itemsize, values.itemsize) < 4:
            values = values.astype(np.float32, copy=False)
        if out.dtype.name == "float8_e4m3fn":  # it has no infinity, and torch saturates
            values = np.clip(values, -448, 448)
        np.copyto(out, values, casting="unsafe")
        if {out.dtype.name, values.dtype.name} == {"float16", "float32"} and _numpy_changes_nans():
            _carry_nans_over(out, values)


@functools.cache
def _numpy_changes_nans() -> bool:
    """On ARM it uses an instruction that makes a signalling NaN quiet."""
    signalling = np.array([0x7C01], np.uint16)
    return bool(signalling.view(np.float16).astype(np.float32).view(np.uint32)[0] != 0x7F802000)


def _carry_nans_over(out: NDArray[Any], values: NDArray[Any]) -> None:
    """Give each NaN the bits that the compiled core does, so that a cast has the same bytes on any processor."""
    nans = np.isnan(values)
    bits = values[nans].astype(values.dtype.newbyteorder("=")).view(f"u{values.itemsize}").astype(np.uint32)
    if out.itemsize == 4:
        out.view(np.uint32)[nans] = (bits & 0x8000) << 16 | 0x7F800000 | (bits & 0x3FF) << 13
    else:
        out.view(np.uint16)[nans] = bits >> 16 & 0x8000 | 0x7C00 | np.maximum(bits >> 13 & 0x3FF, 1)


def floating_dtype(name: object) -> DType:
    dtype = dtype_named(_SHORT_NAMES.get(str(name), name))
    if dtype.name not in _TARGETS:
        raise UnsupportedError(f"dtype changes floating tensors only, to one of {', '.join(_TARGETS)}; not {dtype}.")
    return dtype


def can_cast(old: DType, new: DType) -> bool:
    return old.is_floating and new.name in _TARGETS


def cast_tensor(tensor: Tensor, dtype: DType, kernel: Kernel = round_values) -> Tensor:
    """Return a tensor's values in another floating dtype, row-major."""
    base = Computed((tensor,), kernel, dtype)
    return Tensor(base, dtype, tensor.shape, base.nbytes, replace(tensor.traits, big_endian=False), tensor.name)


def cast_tree(tree: Node, dtype: DType, *, is_written: bool, spared: Collection[Tensor] = ()) -> Node:
    """Return the tree with its weights in another dtype, unless they are quantized. Sharing and strides are kept.

    What `is_written` to a checkpoint raises where it would overflow. Anything else rounds as torch does.
    """
    kept = quantized_parts(tensors_in(tree)).union(spared)
    floating = (tensor for tensor in weights_in(tree) if tensor.dtype.is_floating and tensor not in kept)
    wanted = [tensor for tensor in floating if tensor.dtype != dtype]
    changed: dict[Tensor, Tensor] = {}
    for views in overlap.by_base(wanted):
        kinds: dict[object, list[Tensor]] = {}
        for view in views:
            width = view.dtype.itemsize
            regular = all(step % width == 0 for step in strides_of(view))
            kinds.setdefault((view.dtype, view.offset % width) if regular else view, []).append(view)
        for key, same in kinds.items():
            whole = type(key) is Tensor or isinstance(same[0].base, (Sharded, Computed))
            may_overflow = is_written and largest(same[0].dtype) > largest(dtype)
            kernel: Kernel = InRange(round_values, same[0].name) if may_overflow else round_values
            changed.update(computed_views(same, [same], kernel, dtype, whole=whole))
    return map_tensors(tree, lambda tensor: changed.get(tensor, tensor))


def cast_pieces(tree: Node, dtype: DType) -> Node:
    """As `cast_tree`, for a live state: a sharded tensor stays one, and each of its pieces is cast."""
    made: dict[object, Sharded] = {}

    def by_piece(tensor: Tensor) -> Tensor:
        if type(tensor.base) is not Computed or type(old := tensor.base.inputs[0].base) is not Sharded:
            return tensor
        pieces = [cast_tensor(old.values(number), dtype, tensor.base.kernel) for number in range(len(old.boxes))]
        new = Sharded(tensor.nbytes, old.boxes, pieces.__getitem__, ranks=old.ranks)
        return replace(tensor, base=made.setdefault(old, new))

    return map_tensors(cast_tree(tree, dtype, is_written=True), by_piece)


def weights_in(node: Node, name: str = "") -> Iterator[Tensor]:
    """Yield the tensors that a cast or a mean is for: all but counters and the parts of an encoding."""
    if type(node) is Tensor:
        if not is_counter(name, node):
            yield node
    elif is_optimizer_state(node):
        for state in node["state"].values():
            for key, entry in children(state):
                yield from (tensor for tensor in weights_in(entry) if not is_optimizer_counter(key, tensor))
    elif not _is_encoded(node):
        for key, child in children(node):
            yield from weights_in(child, join(name, key))


def _is_encoded(node: Node) -> bool:
    """The scales of a quantized tensor, or the parts of a subclass, are its encoding and not weights."""
    return type(node) is Opaque and (node.type_name == QUANTIZED or is_subclass(node))


def computed_views(
    views: list[Tensor], inputs: list[list[Tensor]], kernel: Kernel, dtype: DType, *, whole: bool
) -> dict[Tensor, Tensor]:
    """Map views of one base to views of a kernel's result, with the same sharing and strides.

    Each input is a list of views that lie among one another as `views` do. With `whole`, the views are all the same.
    """
    old, new = views[0].dtype.itemsize, dtype.itemsize
    start, _ = overlap.hull(views)
    base = Computed(tuple(each[0] if whole else _run_under(each) for each in inputs), kernel, dtype)

    def scaled(steps: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(step // old * new for step in steps)

    made = {}
    for view in views:
        traits = replace(view.traits, big_endian=False)
        tensor = Tensor(base, dtype, view.shape, math.prod(view.shape) * new, traits, view.name)
        if not whole:
            tensor.offset = (view.offset - start) // old * new
            tensor.strides = view.strides and scaled(view.strides)
        if (place := view.placement) and not any(step % old for step in (place.offset, *place.strides)):
            group = None if place.group is None else f"{place.group} as {view.dtype}"
            tensor.placement = Placement(scaled(place.strides), place.offset // old * new, group)
        made[view] = tensor
    return made


def _run_under(views: list[Tensor]) -> Tensor:
    first = views[0]
    start, stop = overlap.hull(views)
    return replace(covering(first, start, stop), dtype=first.dtype, shape=((stop - start) // first.dtype.itemsize,))
