"""CRC-32C. Its library lacks a way to join the CRCs of pieces, which the engine reads in any order."""

from __future__ import annotations

import functools

import numpy as np

from warmstart.core.bases import CrcKind
from warmstart.errors import require

_POLYNOMIAL = 0x82F63B78  # reflected, as are all the numbers here
_ONE = 1 << 31
_MASK_DELTA = 0xA282EAD8


def of(data: bytes | bytearray | memoryview) -> int:
    return int(require("google_crc32c", "tensorflow").value(np.frombuffer(data, np.uint8)))


def unmasked(stored: int) -> int:
    """TensorFlow rotates and shifts each CRC that it stores."""
    rotated = (stored - _MASK_DELTA) & 0xFFFFFFFF
    return (rotated >> 17 | rotated << 15) & 0xFFFFFFFF


def _product(first: int, second: int) -> int:
    product = 0
    while first:
        if first & _ONE:
            product ^= second
        first = first << 1 & 0xFFFFFFFF
        second = second >> 1 ^ (_POLYNOMIAL if second & 1 else 0)
    return product


@functools.lru_cache(maxsize=4096)
def _shift_by(nbytes: int) -> int:
    """Give x to the power of the number of bits."""
    if nbytes < 2:
        return _ONE >> 8 * nbytes
    half = _shift_by(nbytes // 2)
    return _product(_product(half, half), _shift_by(nbytes % 2))


def combine(first: int, second: int, second_bytes: int) -> int:
    return _product(first, _shift_by(second_bytes)) ^ second if first else second


KIND = CrcKind(of, combine)
