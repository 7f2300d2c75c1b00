"""Keeps a cast or a mean that is being written from turning a finite value into infinity."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmstart.core.bases import Kernel
from warmstart.core.dtype import BY_NAME, DType, from_numpy, limits_of, to_numpy
from warmstart.errors import MismatchError, printable
from warmstart.memory.probes import is_all_finite

_SATURATING, _SATURATES_ABOVE = "float8_e4m3fn", 464  # it has no infinity. Up to here, values round to its largest
_TYPES_OF_MASKS = ("float16", "bfloat16", "float32", "float64")


@functools.cache
def largest(dtype: DType) -> float:
    return float(limits_of(to_numpy(dtype)).max)


@dataclass(frozen=True, slots=True)
class InRange:
    """A kernel that raises where another would overflow. A type's least value is a mask, and becomes the new least."""

    kernel: Kernel
    name: str

    def __call__(self, out: NDArray[Any], *inputs: NDArray[Any]) -> None:
        self.kernel(out, *inputs)
        dtype = from_numpy(out.dtype)
        if not dtype.is_floating or (dtype.name != _SATURATING and is_all_finite(out.view(np.uint8).data, dtype)):
            return
        exact = np.empty(out.shape, np.float64)
        self.kernel(exact, *inputs)
        fits = np.abs(exact) <= _SATURATES_ABOVE if dtype.name == _SATURATING else np.isfinite(out.astype(np.float64))
        is_lost = np.isfinite(exact) & ~fits
        is_mask = is_lost & np.isin(exact, [-largest(BY_NAME[name]) for name in _TYPES_OF_MASKS])
        out[is_mask] = -largest(dtype)
        if (lost := exact[is_lost & ~is_mask]).size:
            raise MismatchError(
                f"{printable(self.name)} holds {lost[0]:.6g}, and {dtype} reaches only {largest(dtype):.6g}. Choose a "
                "dtype with a wider range, such as bfloat16 in place of float16. Nothing was written."
            )
