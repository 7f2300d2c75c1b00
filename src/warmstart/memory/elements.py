"""Copies between strided views in host memory."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmstart.core.tensor import CONJUGATED, NEGATED, SWAPPED, Tensor
from warmstart.memory.addresses import host_memory

_RAW = {1: "u1", 2: "u2", 4: "u4", 8: "u8"}


def raw_array(tensor: Tensor) -> NDArray[Any]:
    """View the elements as uninterpreted words. The caller keeps the storage alive."""
    itemsize = tensor.dtype.itemsize
    kind = _RAW.get(itemsize, f"V{itemsize}")
    return np.ndarray(tensor.shape, kind, host_memory(tensor.storage), tensor.offset, tensor.strides)


def copy_elements(src: Tensor, dst: Tensor) -> None:
    """Give dst the values of src, whatever their strides and encodings."""
    if not src.nbytes:
        return
    values = raw_array(src)
    if src.encoding != dst.encoding:
        values = np.array(values, order="C")
        word_bytes = src.dtype.word_bytes
        words = values.reshape(-1).view(_RAW[word_bytes])
        if src.encoding & SWAPPED:
            words.byteswap(inplace=True)
        sign, flips = words.dtype.type(1 << 8 * word_bytes - 1), src.encoding ^ dst.encoding
        if flips & NEGATED:
            words ^= sign
        if flips & CONJUGATED:
            words[1::2] ^= sign
        if dst.encoding & SWAPPED:
            words.byteswap(inplace=True)
    np.copyto(raw_array(dst), values)
