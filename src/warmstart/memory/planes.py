"""Splits words into planes, one for each of their bytes, and joins them again."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from warmstart.core.allocation import Bytes, address_of
from warmstart.memory import core


def split(words: Bytes, planes: Sequence[Bytes]) -> None:
    if _transposed(False, words, planes):
        return
    width = len(planes)
    for byte, plane in enumerate(planes):
        # Narrowing words that start at this byte is vectorised; a strided copy of single bytes is not.
        np.copyto(plane[:-1], words[byte : byte - width].view(f"<u{width}"), casting="unsafe")
        plane[-1] = words[byte - width]


def join(words: Bytes, planes: Sequence[Bytes]) -> None:
    if _transposed(True, words, planes):
        return
    if len(planes) == 1:
        words[:] = planes[0]
    while len(planes) > 1:  # join neighbours into words of twice the width
        joined = []
        for low, high in zip(planes[::2], planes[1::2]):
            kind = f"<u{2 * low.itemsize}"
            wider = words.view(kind) if len(planes) == 2 else np.empty(len(low), kind)
            np.copyto(wider, high)
            wider *= 1 << 8 * low.itemsize
            wider |= low
            joined.append(wider)
        planes = joined


def _transposed(joining: bool, words: Bytes, planes: Sequence[Bytes]) -> bool:
    """Have the core do it, if there is one."""
    count = planes[0].nbytes
    if words.nbytes != count * len(planes) or any(plane.nbytes != count for plane in planes):
        raise ValueError(f"{words.nbytes} bytes are not {len(planes)} planes of {count}")
    if core.compiled is not None:
        core.compiled.transpose(joining, address_of(words), count, *map(address_of, planes))
    return core.compiled is not None
