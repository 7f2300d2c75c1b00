"""A glimpse of a state's weights, which tells later whether training has moved them. It waits for no device."""

from __future__ import annotations

import contextlib
import math
import sys
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from warmstart.frameworks.contents import Contents, is_a, some_of

_MOST_SAMPLED = 16
_EAGER_DEVICES = ("cpu", "cuda", "mps", "xpu")
_TORCH_VALUES, _NUMPY_VALUES = 2**10, 2**12  # that are taken of each array
_HASHED_BYTES = 2**22  # of NumPy's arrays, which count no writes, this much is looked at whole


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
    glimpse, tensors, room_bytes = Glimpse([], [], []), [], _HASHED_BYTES
    for _, each in Contents(state).weights():
        if isinstance(each, np.ndarray):
            is_whole = each.nbytes <= room_bytes
            room_bytes -= each.nbytes if is_whole else 0
            values = each if is_whole else each[spread(each.shape, _NUMPY_VALUES)]
            glimpse._facts.append(xxhash.xxh3_64_intdigest(values.tobytes()))
        elif is_a(each, "torch", "Tensor"):
            tensors.append(each)
        elif is_a(each, "jax", "Array"):
            glimpse._immutable.append(weakref.ref(each))
        else:
            glimpse._facts.append(repr(each))
    _add_tensors(glimpse, tensors)
    return glimpse


def _add_tensors(glimpse: Glimpse, tensors: list[Any]) -> None:
    """Torch counts most writes, and a sample shows those that go through `.data` or a fused kernel."""
    sampled = {id(each) for each in some_of(tensors, _MOST_SAMPLED)}
    for tensor in tensors:
        sample = sample_of(tensor) if id(tensor) in sampled else None
        if sample is not None:
            glimpse._samples.append(sample.view(sys.modules["torch"].uint8))  # in which NaN equals itself
        if sample is None or tensor.numel() > _TORCH_VALUES:
            with contextlib.suppress(RuntimeError, ValueError):  # a tensor of inference mode, or one yet to be made
                glimpse._facts.append(tensor._version)


def sample_of(tensor: Any) -> Any:
    """Copy some of a torch tensor's values, on its device. None: that cannot be done."""
    torch = sys.modules["torch"]
    plain = getattr(tensor, "_local_tensor", tensor)
    if type(plain) not in (torch.Tensor, torch.nn.Parameter) or plain.layout != torch.strided:
        return None
    if plain.device.type not in _EAGER_DEVICES or plain.is_quantized or plain.is_nested:
        return None
    if not plain.untyped_storage().nbytes():  # it has been freed, as FSDP does
        return None
    with contextlib.suppress(RuntimeError):  # torch cannot copy every dtype
        values = plain.detach()[spread(plain.shape, _TORCH_VALUES)].clone(memory_format=torch.contiguous_format)
        return values.reshape(-1)
    return None


def spread(shape: Sequence[int], most: int) -> tuple[slice, ...]:
    if math.prod(shape) <= most:
        return tuple(slice(None) for _ in shape)
    along_each = most ** (1 / sum(size > 1 for size in shape))
    return tuple(slice(None, None, math.ceil(size / along_each)) for size in shape)


def are_finite(state: Any) -> bool:
    """Read all of this rank's weights."""
    return all(_is_finite(each) for _, each in Contents(state).weights())


def _is_finite(weight: Any) -> bool:
    if is_a(weight, "torch", "Tensor"):
        with contextlib.suppress(RuntimeError, TypeError, ValueError):  # torch cannot test every kind
            return bool(getattr(weight, "_local_tensor", weight).isfinite().all())
    elif is_a(weight, "jax", "Array") and weight.is_deleted():  # it has been donated to an update
        return False
    elif "float" in str(getattr(weight, "dtype", type(weight).__name__)):
        parts = [shard.data for shard in weight.addressable_shards] if is_a(weight, "jax", "Array") else [weight]
        with contextlib.suppress(TypeError):  # records
            return all(np.isfinite(np.asarray(part)).all() for part in parts)
    return True
