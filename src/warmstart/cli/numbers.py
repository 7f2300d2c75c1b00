"""Statistics and differences of tensors, a block at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from warmstart.cli.view import View

_BLOCK_ELEMENTS = 1 << 23  # read at once
_CACHED_ELEMENTS = 1 << 15  # worked on at once, so that the temporary arrays stay in the processor's cache


def _indexes(shape: tuple[int, ...]) -> Iterator[tuple[Any, ...]]:
    if math.prod(shape) <= _BLOCK_ELEMENTS:
        yield ()
    elif (rows := _BLOCK_ELEMENTS // math.prod(shape[1:])) > 0:
        yield from ((slice(row, row + rows),) for row in range(0, shape[0], rows))
    else:
        yield from ((row, *rest) for row in range(shape[0]) for rest in _indexes(shape[1:]))


def _is_packed(dtype: str) -> bool:
    return dtype.endswith(("_x2", "_packed")) or dtype.startswith("bits")


def _blocks(view: View, name: str) -> Iterator[Any]:
    info = view.tensors[name]
    for index in _indexes(() if _is_packed(info.dtype) else info.shape):
        block = view.read(name, index or None).reshape(-1)
        block = block.astype(block.dtype.newbyteorder("<")) if block.dtype.byteorder == ">" else block
        yield from (block[at : at + _CACHED_ELEMENTS] for at in range(0, block.size, _CACHED_ELEMENTS))


def _is_number(dtype: str) -> bool:
    is_quantized = dtype[:1].isupper()  # as GGUF's Q4_K, which reads as float32
    return is_quantized or (
        dtype.startswith(("float", "bfloat", "int", "uint", "bool", "complex")) and not _is_packed(dtype)
    )


def _wide(block: Any) -> Any:
    return block.astype(np.complex128 if "complex" in block.dtype.name else np.float64)


def statistics(view: View, name: str) -> dict[str, Any] | None:
    """Give min, max and mean of the finite values (of magnitudes, if complex), and count the others."""
    if not _is_number(view.tensors[name].dtype):
        return None
    lows, highs, total, count, nans, infinities = [], [], 0.0, 0, 0, 0
    with np.errstate(all="ignore"):
        for block in _blocks(view, name):
            values = block if block.dtype.kind in "iu" else _wide(block)
            values = np.abs(values) if values.dtype.kind == "c" else values
            nans, infinities = nans + int(np.isnan(values).sum()), infinities + int(np.isinf(values).sum())
            if (finite := values[np.isfinite(values)]).size:
                lows.append(finite.min().item())
                highs.append(finite.max().item())
                total, count = total + float(finite.sum(dtype=np.float64)), count + finite.size
    mean = total / count if count else None
    return {
        "min": min(lows, default=None),
        "max": max(highs, default=None),
        "mean": mean,
        "nan": nans,
        "inf": infinities,
    }


def difference(first: View, second: View, name: str, atol: float, rtol: float) -> dict[str, Any]:
    """Count the elements further apart than atol + rtol * |second|. NaN equals NaN."""
    count, most, most_relative = 0, 0.0, 0.0
    numeric = _is_number(first.tensors[name].dtype) and _is_number(second.tensors[name].dtype)
    with np.errstate(all="ignore"):
        for a, b in zip(_blocks(first, name), _blocks(second, name)):
            if a.dtype == b.dtype and a.tobytes() == b.tobytes():
                continue
            if not numeric:
                raw = [np.frombuffer(each.tobytes(), f"V{each.itemsize}") for each in (a, b)]
                count += int((raw[0] != raw[1]).sum()) if a.dtype == b.dtype else a.size
                continue
            gap, scale = _gaps(a, b)
            count += int(np.count_nonzero(gap > atol + rtol * scale if atol or rtol else gap))
            most = max(most, float(gap.max()))
            most_relative = max(most_relative, float(np.fmax.reduce(gap / scale, initial=0)))
    return {"different": count, "max_abs": most if numeric else None, "max_rel": most_relative if numeric else None}


def _gaps(a: Any, b: Any) -> tuple[Any, Any]:
    """Give each pair's distance, which is infinite if only one is a number, and the finite size of b."""
    y = _wide(b)
    if a.dtype == b.dtype and a.dtype.kind in "iu":  # exact, where float64 would round
        return (np.maximum(a, b).astype(np.uint64) - np.minimum(a, b).astype(np.uint64)).astype(np.float64), np.abs(y)
    x = _wide(a)
    gap, scale = np.abs(x - y), np.abs(y)
    if not np.isfinite(gap.max()):
        gap[np.isnan(gap)] = np.inf
        gap[(x == y) | (np.isnan(x) & np.isnan(y))] = 0
        scale[~np.isfinite(scale)] = 0
    return gap, scale
