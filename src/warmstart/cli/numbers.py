"""Statistics and differences of tensors, a block at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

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


@dataclass(slots=True)
class Gap:
    """A figure is NaN if only one side has a NaN somewhere, and infinite if the two differ in an infinity."""

    different: int = 0  # elements
    max_abs: float | None = None  # None where the values are not numbers
    max_rel: float | None = None
    rel_l2: float | None = None  # the norm of the change, as a share of the first side's


def larger(first: float, second: float) -> float:
    """Unlike `max`, give NaN if either is."""
    return float(np.maximum(first, second))


def difference(first: View, second: View, name: str, atol: float, rtol: float) -> Gap:
    """Count the elements further apart than atol + rtol * |second|. NaN equals NaN."""
    pairs = zip(_blocks(first, name), _blocks(second, name))
    if not _is_number(first.tensors[name].dtype) or not _is_number(second.tensors[name].dtype):
        return Gap(sum(_count_unequal(a, b) for a, b in pairs))
    count, most, most_relative, distance = 0, 0.0, 0.0, 0.0
    with np.errstate(all="ignore"):
        for a, b in pairs:
            if a.dtype == b.dtype and a.tobytes() == b.tobytes():
                continue
            gap, scale = _gaps(a, b)
            count += int(np.count_nonzero(~(gap <= atol + rtol * scale)))
            most = larger(most, gap.max())
            most_relative = larger(most_relative, np.divide(gap, scale, out=gap.copy(), where=gap != 0).max())
            distance = _joined_norm(distance, gap)
        norm = 0.0
        for block in _blocks(first, name) if 0 < distance < math.inf else ():  # only what has changed is read again
            sizes = np.abs(_wide(block))
            norm = _joined_norm(norm, sizes[np.isfinite(sizes)])
        rel_l2 = float(np.divide(distance, norm)) if distance else 0.0
    return Gap(count, most, most_relative, rel_l2)


def _joined_norm(norm: float, sizes: NDArray[np.float64]) -> float:
    """Add values to a norm. They are scaled first, because their squares could overflow."""
    if not 0 < (largest := larger(norm, sizes.max(initial=0))) < math.inf:
        return largest
    return largest * math.sqrt((norm / largest) ** 2 + float(np.square(sizes / largest).sum()))


def _count_unequal(a: NDArray[Any], b: NDArray[Any]) -> int:
    if a.dtype != b.dtype:
        return a.size
    first, second = (np.frombuffer(each.tobytes(), f"V{each.itemsize}") for each in (a, b))
    return int((first != second).sum())


def _gaps(a: Any, b: Any) -> tuple[Any, Any]:
    """Give each pair's distance, which is NaN if only one of them is, and the finite size of b."""
    y = _wide(b)
    if a.dtype == b.dtype and a.dtype.kind in "iu":  # exact, where float64 would round
        return (np.maximum(a, b).astype(np.uint64) - np.minimum(a, b).astype(np.uint64)).astype(np.float64), np.abs(y)
    x = _wide(a)
    gap, scale = np.abs(x - y), np.abs(y)
    if not np.isfinite(gap.max()):
        gap[(x == y) | (np.isnan(x) & np.isnan(y))] = 0
        scale[~np.isfinite(scale)] = 0
    return gap, scale
