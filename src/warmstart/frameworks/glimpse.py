"""A glimpse of a state's weights, which tells later whether training has moved them.

It is cheap enough for every training step. It waits for no device, and calls no `state_dict`, which may be a
collective.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import sys
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from warmstart.frameworks.python import is_code, is_stateful

_MOST_PARTS, _MOST_SAMPLED, _DEEPEST = 2048, 16, 12
_MOST_ITEMS = 256  # of a list, which may be a replay buffer
_EAGER_DEVICES = ("cpu", "cuda", "mps", "xpu")
_TORCH_VALUES, _NUMPY_VALUES = 2**10, 2**12  # that are taken of each array
_HASHED_BYTES = 2**22  # of NumPy's arrays, which count no writes, this much is looked at whole
# What stands for the weights: the first of these that the state has. The rest may change without any training.
_OPTIMIZED, _TRAINABLE, _FLOATS, _OTHER_ARRAY, _NUMBER, _MODULE = range(6)


@dataclass(frozen=True, slots=True)
class Glimpse:
    _facts: list[object]
    _samples: list[Any]  # torch tensors, which stay on their devices until they are compared
    _immutable: list[weakref.ref[Any]]

    def is_like(self, other: Glimpse) -> bool:
        if (self._facts, len(self._samples), len(self._immutable)) != (
            other._facts,
            len(other._samples),
            len(other._immutable),
        ):
            return False
        if not all(one() is not None and one() is two() for one, two in zip(self._immutable, other._immutable)):
            return False
        return all(one.cpu().equal(two.cpu()) for one, two in zip(self._samples, other._samples))


def glimpse_of(state: Any) -> Glimpse:
    found: dict[int, list[Any]] = defaultdict(list)
    for rank, leaf in _leaves(state, set(), _DEEPEST, is_inside_an_object=False):
        found[rank].append(leaf)
    modules = found.pop(_MODULE, [])
    for module in [] if _OPTIMIZED in found else modules:  # which are slow to walk
        for each in module.parameters():
            found[_TRAINABLE if each.requires_grad else _FLOATS].append(each)
    weights, glimpse = found[min(found, default=_NUMBER)], Glimpse([], [], [])
    tensors, room_bytes = [], _HASHED_BYTES
    for each in weights:
        if isinstance(each, np.ndarray):
            is_whole = each.nbytes <= room_bytes
            room_bytes -= each.nbytes if is_whole else 0
            values = each if is_whole else each[_spread(each.shape, _NUMPY_VALUES)]
            glimpse._facts.append(xxhash.xxh3_64_intdigest(values.tobytes()))
        elif _is_a(each, "torch", "Tensor"):
            tensors.append(each)
        elif _is_a(each, "jax", "Array"):
            glimpse._immutable.append(weakref.ref(each))
        else:
            glimpse._facts.append(repr(each))
    _add_tensors(glimpse, tensors)
    return glimpse


def _add_tensors(glimpse: Glimpse, tensors: list[Any]) -> None:
    """Torch counts most writes, and a sample shows those that go through `.data` or a fused kernel."""
    sampled = {id(each) for each in _some_of(tensors, _MOST_SAMPLED)}
    for tensor in tensors:
        sample = _sample_of(tensor) if id(tensor) in sampled else None
        if sample is not None:
            glimpse._samples.append(sample)
        if sample is None or tensor.numel() > _TORCH_VALUES:
            with contextlib.suppress(RuntimeError, ValueError):  # a tensor of inference mode, or one yet to be made
                glimpse._facts.append(tensor._version)


def _sample_of(tensor: Any) -> Any:
    torch = sys.modules["torch"]
    plain = getattr(tensor, "_local_tensor", tensor)
    if type(plain) not in (torch.Tensor, torch.nn.Parameter) or plain.layout != torch.strided:
        return None
    if plain.device.type not in _EAGER_DEVICES or plain.is_quantized or plain.is_nested:
        return None
    if not plain.untyped_storage().nbytes():  # it has been freed, as FSDP does
        return None
    with contextlib.suppress(RuntimeError):  # torch cannot copy every dtype
        values = plain.detach()[_spread(plain.shape, _TORCH_VALUES)].clone(memory_format=torch.contiguous_format)
        return values.reshape(-1).view(torch.uint8)  # in which NaN equals itself
    return None


def _spread(shape: Sequence[int], most: int) -> tuple[slice, ...]:
    if math.prod(shape) <= most:
        return tuple(slice(None) for _ in shape)
    along_each = most ** (1 / sum(size > 1 for size in shape))
    return tuple(slice(None, None, math.ceil(size / along_each)) for size in shape)


def _some_of(items: Any, most: int) -> list[Any]:
    return list(itertools.islice(items, 0, None, max(1, math.ceil(len(items) / most))))


def _is_a(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _leaves(value: Any, seen: set[int], depth: int, *, is_inside_an_object: bool) -> Iterator[tuple[int, Any]]:
    """Of an object with a `state_dict`, only modules and optimizers count, since the rest may be its data."""
    if _is_a(value, "torch.optim", "Optimizer"):
        yield from ((_OPTIMIZED, each) for group in value.param_groups for each in group["params"])
    elif _is_a(value, "torch.nn", "Module"):
        yield _MODULE, value
    elif (rank := _rank_of(value)) is not None:
        yield from () if is_inside_an_object else [(rank, value)]
    elif depth and id(value) not in seen and not is_code(value):
        seen.add(id(value))
        is_an_object = is_stateful(value)
        depth = min(depth, 3) if is_an_object else depth
        for part in _some_of(_parts_of(value), 16 if is_inside_an_object else _MOST_PARTS):
            yield from _leaves(part, seen, depth - 1, is_inside_an_object=is_inside_an_object or is_an_object)


def _rank_of(value: Any) -> int | None:
    if type(value) in (int, float):
        return _NUMBER
    if not (isinstance(value, np.ndarray) or _is_a(value, "torch", "Tensor") or _is_a(value, "jax", "Array")):
        return None
    with contextlib.suppress(RuntimeError):  # a nested tensor has no shape, nor has one that is yet to be made
        return _FLOATS if "float" in str(value.dtype) and math.prod(value.shape) > 1 else _OTHER_ARRAY
    return _OTHER_ARRAY


def _parts_of(value: Any) -> Any:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, (list, tuple)):
        return value[:: max(1, math.ceil(len(value) / _MOST_ITEMS))]
    if type(value).__module__.partition(".")[0] in ("flax", "equinox", "optax") and "jax" in sys.modules:
        leaves = sys.modules["jax"].tree_util.tree_leaves(value)
        if not any(leaf is value for leaf in leaves):
            return leaves
    slots = [getattr(value, name, None) for name in getattr(type(value), "__slots__", ())]
    return [*getattr(value, "__dict__", {}).values(), *slots]
