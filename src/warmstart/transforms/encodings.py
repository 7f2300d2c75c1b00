"""Finds the quantized weights of a flat state_dict, whose parts are tensors side by side with no class to tell."""

from __future__ import annotations

import re
from collections.abc import Iterable

from warmstart.core.patterns import parents
from warmstart.core.tensor import Tensor

_PACKED_MARK = ".quant_state.bitsandbytes__"
_CODES = re.compile(r"weight|qweight|weight_packed")
_SCALES = re.compile(r"(weight_|input_)?(scales?|scale_inv|scale_2|global_scale|zero_point)|q?zeros|SCB")


def packed_parts(tensors: Iterable[Tensor]) -> set[Tensor]:
    """Give bitsandbytes' 4-bit weights and their tables. A weight may have a floating dtype, and still is only bits."""
    every = list(tensors)
    owners = {tensor.name.partition(_PACKED_MARK)[0] for tensor in every if _PACKED_MARK in tensor.name}
    if not owners:
        return set()
    return {tensor for tensor in every if not owners.isdisjoint([tensor.name, *parents(tensor.name)])}


def packed_weights(tensors: Iterable[Tensor]) -> set[Tensor]:
    """Give only the 4-bit weights, and not their tables of scales, which are numbers."""
    return {tensor for tensor in packed_parts(tensors) if tensor.shape[1:] == (1,)}


def scaled_parts(tensors: Iterable[Tensor]) -> set[Tensor]:
    """Give the integer or 8-bit weights that have scales beside them, as fp8 and GPTQ models do, and those scales."""
    codes: dict[str, list[Tensor]] = {}
    scales: dict[str, list[Tensor]] = {}
    for tensor in tensors:
        module, _, last = tensor.name.rpartition(".")
        if _CODES.fullmatch(last) and (tensor.dtype.itemsize == 1 or not tensor.dtype.is_floating):
            codes.setdefault(module, []).append(tensor)
        elif _SCALES.fullmatch(last):
            scales.setdefault(module, []).append(tensor)
    return {tensor for module in codes.keys() & scales.keys() for tensor in (*codes[module], *scales[module])}
