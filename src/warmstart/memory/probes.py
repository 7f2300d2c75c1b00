"""Has the core look for NaN and infinity in the pass that hashes a file, with no copy of its data."""

from __future__ import annotations

import numpy as np

from warmstart.core.allocation import address_of
from warmstart.core.dtype import DType
from warmstart.memory import core

# The exponents' bits in a 64-bit word of each type that marks NaN and infinity as IEEE 754 does.
_EXPONENTS = {
    "float8_e5m2": 0x7C7C_7C7C_7C7C_7C7C,
    "float16": 0x7C00_7C00_7C00_7C00,
    "bfloat16": 0x7F80_7F80_7F80_7F80,
    "float32": 0x7F80_0000_7F80_0000,
    "complex64": 0x7F80_0000_7F80_0000,
    "float64": 0x7FF0_0000_0000_0000,
    "complex128": 0x7FF0_0000_0000_0000,
}


class Probe:
    """Is shown runs of whole values, from any thread, and remembers whether one was not finite."""

    def __init__(self, dtype: DType) -> None:
        self._record = np.array([_EXPONENTS[dtype.name], 0], np.uint64)  # csrc/core.h's Probe
        self.address = address_of(self._record)

    @staticmethod
    def takes(dtype: DType) -> bool:
        return core.compiled is not None and dtype.name in _EXPONENTS

    @property
    def has_found(self) -> bool:
        return bool(self._record[-1])
