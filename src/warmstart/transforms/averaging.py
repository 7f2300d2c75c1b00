"""The weighted mean of several trees, which is worked out block by block as it is read."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from warmstart.core import overlap
from warmstart.core.bases import Computed, Kernel, Sharded
from warmstart.core.dtype import DType
from warmstart.core.fields import optimizers_in
from warmstart.core.tensor import Tensor, strides_of, view_key
from warmstart.core.tree import Node, Opaque, children, is_mapping, like, map_tensors, tensors_in
from warmstart.core.values import LONG_BYTES, PRNG_KEY, is_whole
from warmstart.errors import MismatchError, listing, printable, warn
from warmstart.memory.numbers import weighted_sum
from warmstart.transforms import adapters
from warmstart.transforms.casting import computed_views, round_values, weights_in
from warmstart.transforms.counters import is_counter, is_setting
from warmstart.transforms.encodings import is_codes, quantized_parts
from warmstart.transforms.overflow import InRange

_CACHED_ELEMENTS = 1 << 14  # worked on at once, so that NumPy's temporary arrays stay in the processor's cache
_MOST_LISTED = 20


@dataclass(frozen=True, slots=True)
class Ingredient:
    """One checkpoint of a mean. The shares of all add up to 1."""

    name: str
    tree: Node
    tensors: dict[str, Tensor]
    share: float
    digest: Callable[[Tensor], str]  # of a tensor's values


def shares_of(weights: Sequence[float] | None, count: int) -> list[float]:
    numbers = [1.0] * count if weights is None else [float(weight) for weight in weights]
    if len(numbers) != count:
        raise ValueError(f"there are {count} sources and {len(numbers)} weights. Give one weight for each source.")
    if not 0 < sum(numbers) < math.inf:
        raise ValueError(f"weights are finite numbers whose sum is above 0, not {listing(numbers)}.")
    total = math.fsum(numbers)
    return [number / total for number in numbers]


def mean_tree(ingredients: Sequence[Ingredient], dtype: DType | None) -> Node:
    """Return the last tree, with the mean of all in place of each weight. A `dtype` is that of the floating means."""
    ingredients = [_with_tied_names(each, ingredients) for each in ingredients]
    weights = [_averaged_in(each.tree) for each in ingredients]
    _check_alike(ingredients, weights, dtype)
    _check_has_a_mean(ingredients)
    kernel = functools.partial(mean_values, [each.share for each in ingredients if each.share])
    counted = [named for named, each in zip(weights, ingredients) if each.share]  # or 0 times infinity would be NaN
    means: dict[Tensor, Tensor] = {}
    for views in overlap.by_base(weights[-1].values()):
        for group in overlap.overlapping(views) if len(views) > 1 else [views]:
            partners = [[named[view.name] for view in group] for named in counted]
            means.update(_means_of(group, partners, InRange(kernel, group[0].name), dtype))
    return map_tensors(ingredients[-1].tree, lambda tensor: means.get(tensor, tensor))


def _with_tied_names(one: Ingredient, every: Sequence[Ingredient]) -> Ingredient:
    """Give a flat source the names that another has for the same tensors. Some tools store only one name of a tie."""
    if not is_mapping(one.tree) or all(each.tensors.keys() <= one.tensors.keys() for each in every):
        return one
    added: dict[str, Tensor] = {}
    for other in every:
        known = {view_key(tensor): name for name, tensor in other.tensors.items() if name in one.tensors}
        for name, tensor in other.tensors.items():
            if name not in one.tensors and view_key(tensor) in known:
                added[name] = replace(one.tensors[known[view_key(tensor)]], name=name)
    return dataclasses.replace(one, tree=like(one.tree, {**one.tree, **added}), tensors=one.tensors | added)


def _check_has_a_mean(ingredients: Sequence[Ingredient]) -> None:
    """What every source has alike, as the frozen base under an adapter, loses nothing."""
    last = ingredients[-1]

    def differing(tensors: Iterable[Tensor]) -> list[str]:
        return [tensor.name for tensor in tensors if _differs(tensor.name, ingredients)]

    of_optimizers = {each for node in optimizers_in(last.tree) for each in tensors_in(cast(Node, node))}
    of_models = [each for each in tensors_in(last.tree) if each not in of_optimizers]
    encoded = _encoded(last.tree)
    weights = {each for each in of_models if each in encoded or (is_codes(each) and not each.dtype.is_floating)}
    if names := differing(each for each in of_models if each in weights):
        raise MismatchError(
            f"the sources differ in {listing(names)}, which are quantized or sparse, and so have no mean. Average the "
            "weights before you quantize them, or leave these out with `exclude`. Nothing was written."
        )
    if names := adapters.without_a_mean(
        differing(each for each in of_models if adapters.may_be_an_adapters(each.name))
    ):
        raise MismatchError(
            f"the sources differ in {listing(names)}, which are adapters. Their means would not make the mean of the "
            "adapters' changes. Export each source with merge=True, and average those. Nothing was written."
        )
    if names := differing(each for each in _doubtful_weights(last.tree) if each not in weights):
        warn(
            f"the sources differ in {listing(names)}, which are integers, counters, or an optimizer's quantized state. "
            f"Those get no mean, and come from {last.name}."
        )


def _differs(name: str, ingredients: Sequence[Ingredient]) -> bool:
    digests = {each.digest(each.tensors[name]) if name in each.tensors else None for each in ingredients}
    return len(digests) > 1


def _doubtful_weights(tree: Node) -> list[Tensor]:
    """List the tensors that get no mean and may well be weights: matrices of integers, what encodings hold, and numbers
    that only their names show to be counters."""
    averaged, every = set(_averaged_in(tree).values()), list(tensors_in(tree))
    sure = {each for node in optimizers_in(tree) for each in tensors_in(cast(Node, node)) if math.prod(each.shape) == 1}
    encoded = _encoded(tree)

    def is_doubtful(tensor: Tensor) -> bool:
        if not _has_mean(tensor.dtype):
            return len(tensor.shape) > 1
        return tensor not in averaged and tensor not in sure and not is_setting(tensor.name)

    return [tensor for tensor in every if tensor in encoded or is_doubtful(tensor)]


def _has_mean(dtype: DType) -> bool:
    return dtype.is_floating or dtype.is_complex


def _encoded_in(node: Node) -> Iterator[Tensor]:
    """Yield the parts of sparse, quantized and other wrapped tensors."""
    if type(node) is Opaque and is_whole(node):
        if node.type_name not in (LONG_BYTES, PRNG_KEY):
            yield from tensors_in(node)
        return
    for _, child in children(node):
        yield from _encoded_in(child)


def _encoded(tree: Node) -> set[Tensor]:
    return {*_encoded_in(tree), *quantized_parts(tensors_in(tree))}


def _averaged_in(tree: Node) -> dict[str, Tensor]:
    wanted = {*weights_in(tree), *_in_modules(tree)} - _encoded(tree)
    return {tensor.name: tensor for tensor in tensors_in(tree) if tensor in wanted and _has_mean(tensor.dtype)}


def _in_modules(node: Node) -> Iterator[Tensor]:
    """Yield what torch modules hold, which is a weight even if it is named like a counter."""
    for _, child in children(node):
        if type(child) is not Tensor:
            yield from _in_modules(child)
        elif hasattr(node, "_metadata"):
            yield child


def _check_alike(ingredients: Sequence[Ingredient], weights: list[dict[str, Tensor]], dtype: DType | None) -> None:
    last = ingredients[-1]
    problems: list[str] = []
    for each, named in zip(ingredients[:-1], weights):
        problems += _mismatches(each, named, last, weights[-1], may_mix=dtype is not None)
    if problems:
        lines = "".join(f"\n  {problem}" for problem in problems[:_MOST_LISTED])
        more = f"\n  and {len(problems) - _MOST_LISTED} more" if len(problems) > _MOST_LISTED else ""
        raise MismatchError(
            f"these checkpoints cannot be averaged (nothing was written):{lines}{more}\n"
            "Take the part that they share with `at`, `select` or `exclude`."
        )
    if not weights[-1]:
        raise MismatchError(f"{last.name} has no floating tensors to average. Nothing was written.")


def _mismatches(
    one: Ingredient, ours: dict[str, Tensor], last: Ingredient, theirs: dict[str, Tensor], *, may_mix: bool
) -> Iterator[str]:
    if only := [name for name in ours if name not in last.tensors]:
        yield f"{one.name} has {listing(only)}, which {last.name} lacks."
    if lacking := [name for name in theirs if name not in one.tensors]:
        yield f"{one.name} lacks {listing(lacking)}, which {last.name} has."
    shapes: list[str] = []
    retyped: dict[str, list[str]] = {}
    for name in {**ours, **theirs}:
        if name not in one.tensors or name not in last.tensors:
            continue
        a, b = one.tensors[name], last.tensors[name]
        are_floating = a.dtype.is_floating and b.dtype.is_floating
        if a.shape != b.shape:
            shapes.append(f"{printable(name)} is {a.shape} and not {b.shape}")
        elif a.dtype != b.dtype and not (may_mix and are_floating):
            remedy = " Pass `dtype` to say which the mean has." if are_floating else ""
            retyped.setdefault(f"{a.dtype} and not {b.dtype}, as in {last.name}.{remedy}", []).append(name)
        elif (name in ours) != (name in theirs):
            yield f"{printable(name)} is a weight in only one of {one.name} and {last.name}."
    if shapes:
        yield f"In {one.name}, {listing(shapes)}, as in {last.name}."
    for how, names in retyped.items():
        yield f"{one.name} has {listing(names)} as {how}"


def _means_of(
    group: list[Tensor], partners: list[list[Tensor]], kernel: Kernel, dtype: DType | None
) -> dict[Tensor, Tensor]:
    """Average views that overlap in the last tree. They go on sharing memory as far as they share it in every tree."""
    layout = _layout_of(group)
    if layout is not None and all(_layout_of(views) == layout for views in partners):
        return computed_views(group, partners, kernel, _result_dtype(group[0], dtype), whole=False)
    ties: dict[object, list[int]] = {}
    for at in range(len(group)):
        key = tuple(view_key(views[at]) for views in (group, *partners))
        ties.setdefault(key, []).append(at)
    means: dict[Tensor, Tensor] = {}
    for tie in ties.values():
        twins, inputs = [group[at] for at in tie], [[views[tie[0]]] for views in partners]
        for twin, mean in computed_views(twins, inputs, kernel, _result_dtype(twins[0], dtype), whole=True).items():
            means[twin] = mean
            if mean.placement is not None and mean.placement.group is not None:
                mean.placement = None  # it might overlap a mean that has other values
    return means


def _result_dtype(tensor: Tensor, dtype: DType | None) -> DType:
    is_rounded = tensor.dtype.is_floating and not is_counter(tensor.name, tensor)
    return dtype if dtype is not None and is_rounded else tensor.dtype


def _layout_of(views: list[Tensor]) -> list[object] | None:
    """Say, in elements, how views lie in one run of values. None: they do not lie in one."""
    first = views[0]
    if isinstance(first.base, (Sharded, Computed)):
        return None
    start, _ = overlap.hull(views)
    layout: list[object] = []
    for view in views:
        steps = (view.offset - start, *strides_of(view))
        is_alike = view.base is first.base and (view.dtype, view.encoding) == (first.dtype, first.encoding)
        is_placed_apart = view.placement is not None and view.placement.group is not None
        if not is_alike or is_placed_apart or any(step % view.dtype.itemsize for step in steps):
            return None
        layout.append([step // view.dtype.itemsize for step in steps])
    return layout


def mean_values(shares: Sequence[float], out: NDArray[Any], *terms: NDArray[Any]) -> None:
    """Add up in float64, which is wide enough that the mean of equal values of a narrower type is that value."""
    if min(shares) > 0 and weighted_sum(out, terms, shares):
        return
    wide = np.complex128 if "complex" in out.dtype.name else np.float64
    with np.errstate(all="ignore"):
        for first in range(0, out.size, _CACHED_ELEMENTS):
            window = slice(first, first + _CACHED_ELEMENTS)
            values = [term[window].astype(wide) for term in terms]
            total = functools.reduce(np.add, map(np.multiply, shares, values))
            # Equal values stay exact, even if they are float64, or infinities of which one has a share below 0.
            are_equal = np.logical_and.reduce([each == values[0] for each in values]) & (values[0] != 0)
            np.copyto(total, values[0], where=are_equal)
            if wide is np.complex128:
                out[window] = total
            else:
                round_values(out[window], total)
