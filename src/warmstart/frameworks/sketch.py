"""A small sketch of what a training step has done to the weights, by which two jobs' steps can be compared."""

from __future__ import annotations

import functools
import math
import sys
from typing import Any, NamedTuple

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from warmstart.core.dtype import limits_of
from warmstart.frameworks import glimpse
from warmstart.frameworks.contents import Contents, is_a, name_of, some_of

_MOST_TENSORS, _MOST_VALUES, _SUMS = 16, 1024, 8
_LARGEST = 1e30  # change that is summed
_NOISE = 0.02  # the share of an update by which another order of sums may change it, even under bfloat16
_ODD_WEIGHTS = 0.1  # the share that may differ by more. Adam makes whole updates of a gradient that is only noise


class Sample(NamedTuple):
    """Some values of one weight."""

    values: NDArray[np.float64]
    epsilon: float  # of its dtype
    size: int  # of the whole weight


class Update(msgspec.Struct, array_like=True):
    digest: str  # of the sampled values afterwards
    sums: list[float]  # of their changes, each with other signs. Two such lists are as far apart as the changes


def samples_of(weights: dict[str, Any]) -> dict[str, Sample]:
    return {name: sample for name, weight in weights.items() if (sample := _sample_of(weight)) is not None}


def chosen_weights(state: Any) -> dict[str, Any]:
    contents = Contents(state)
    weights = [(path, each) for path, each in contents.weights() if type(each) not in (int, float)]
    weights = some_of([pair for pair in weights if getattr(pair[1], "requires_grad", True)] or weights, _MOST_TENSORS)
    has_parameters = any(path is None for path, _ in weights)
    names = {id(each): name for name, each in contents.parameters().items()} if has_parameters else {}
    return {
        names.get(id(each), f"parameter {position}") if path is None else name_of(path): each
        for position, (path, each) in enumerate(weights)
    }


def _sample_of(weight: Any) -> Sample | None:
    if is_a(weight, "torch", "Tensor"):
        torch, values = sys.modules["torch"], glimpse.sample_of(weight)
        if values is None or not values.is_floating_point() or values.element_size() < 2:
            return None
        return Sample(values.cpu().double().numpy(), torch.finfo(values.dtype).eps, weight.numel())
    if "float" not in str(weight.dtype) or getattr(weight.dtype, "names", None) or not weight.size:
        return None
    if is_a(weight, "jax", "Array"):
        if weight.is_deleted() or not weight.addressable_shards:
            return None
        shard = weight.addressable_shards[0]
        local = np.asarray(shard.data) if shard.device.platform == "cpu" else shard.data  # which compiles nothing
    else:
        local = weight
    values = np.asarray(local[glimpse.spread(local.shape, _MOST_VALUES)])
    return Sample(values.astype(np.float64).reshape(-1), float(limits_of(values.dtype).eps), weight.size)


def updates_between(before: dict[str, Sample], after: dict[str, Sample]) -> dict[str, Update]:
    """Give nothing if no sampled value has changed."""
    pairs = {name: (before[name].values, after[name].values) for name in after if name in before}
    pairs = {name: (old, new) for name, (old, new) in pairs.items() if old.shape == new.shape}
    if all(old.tobytes() == new.tobytes() for old, new in pairs.values()):
        return {}
    updates = {}
    for name, (old, new) in pairs.items():
        with np.errstate(all="ignore"):
            change = (new - old)[:_MOST_VALUES]
        if not abs(change).max(initial=0) < _LARGEST:
            change = np.nan_to_num(change, nan=0.0).clip(-_LARGEST, _LARGEST)
        sums = (_signs()[:, : len(change)] * change).sum(axis=1) / math.sqrt(_SUMS)
        updates[name] = Update(xxhash.xxh3_64_hexdigest(new.tobytes()), [float(f"{each:.4g}") for each in sums])
    return updates


@functools.cache
def _signs() -> NDArray[np.float64]:
    """They are part of the format, so they come from a hash and not from a generator that may change."""
    bits = bytes(xxhash.xxh3_64_intdigest(str(at).encode()) % 256 for at in range(_MOST_VALUES))
    return np.unpackbits(np.frombuffer(bits, np.uint8)).reshape(-1, _SUMS).T * 2.0 - 1.0


def beyond_rounding(
    then: dict[str, Update], now: dict[str, Update], before: dict[str, Sample], after: dict[str, Sample]
) -> list[str]:
    """Name the weights whose updates differ by more than rounding explains. `before` and `after` gave `now`."""
    differing, moved_size = [], 0
    for name in [name for name in now if name in then and len(then[name].sums) == _SUMS]:
        sample, update = after[name], max(math.hypot(*each[name].sums) for each in (then, now))
        moved = sample.values[(sample.values != before[name].values) & np.isfinite(sample.values)]
        rounding = 2 * sample.epsilon * math.hypot(*moved.tolist())
        moved_size += sample.size if update else 0
        if math.dist(then[name].sums, now[name].sums) > _NOISE * update + rounding:
            differing.append(name)
    return differing if sum(after[name].size for name in differing) > _ODD_WEIGHTS * moved_size else []
