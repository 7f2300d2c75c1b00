"""Allocates host memory, and finds where a buffer lies."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmstart.core.limits import CACHE_LINE_BYTES, MIB, PAGE_BYTES, round_up
from warmstart.core.platform import tuned

Bytes = NDArray[np.uint8]

HUGE_PAGE_BYTES = 2 * MIB
OWN_MAPPING_BYTES = MIB  # from here up, memory goes back to the system the moment it is dropped
_MADV_WIPEONFORK = 18
_MAP_NORESERVE = 0x4000


def address_of(buffer: Any) -> int:
    """Return where a contiguous buffer starts."""
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(buffer))
    except (TypeError, ValueError, BufferError):  # read-only, empty, or of a dtype that buffers lack
        array = buffer if isinstance(buffer, np.ndarray) else np.frombuffer(buffer, np.uint8)
        return int(array.ctypes.data)


def allocate(nbytes: int, *, sparse: bool = False, scratch: bool = False) -> Bytes:
    """Return uninitialised memory aligned to 64 bytes, on huge pages if it is large.

    Sparse memory is zeroed and costs only the pages that are touched. Scratch memory is aligned for
    direct I/O and is not shared with forked children, so a fork never makes us copy it.
    """
    if (nbytes >= OWN_MAPPING_BYTES or scratch) and tuned():
        with contextlib.suppress(OSError):  # out of mappings, which the heap does not need
            return _map(nbytes, sparse, scratch)
    alignment = PAGE_BYTES if scratch else CACHE_LINE_BYTES
    padded = (np.zeros if sparse else np.empty)(nbytes + alignment, np.uint8)
    start = -address_of(padded) % alignment
    return padded[start : start + nbytes]


def _map(nbytes: int, sparse: bool, scratch: bool) -> Bytes:
    # The tail stays on small pages: a huge one would waste up to 2 MiB for each tensor.
    huge_bytes = 0 if sparse else nbytes - nbytes % HUGE_PAGE_BYTES
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | (_MAP_NORESERVE if sparse else 0)
    length = round_up(nbytes + 1, PAGE_BYTES) + (HUGE_PAGE_BYTES if huge_bytes else 0)
    mapping = mmap.mmap(-1, length, flags=flags)
    start = -address_of(mapping) % HUGE_PAGE_BYTES if huge_bytes else 0
    if huge_bytes:
        with contextlib.suppress(OSError, AttributeError):
            mapping.madvise(mmap.MADV_HUGEPAGE, start, huge_bytes)
    if scratch:
        with contextlib.suppress(OSError):
            mapping.madvise(_MADV_WIPEONFORK)
    return np.frombuffer(mapping, np.uint8, nbytes, start)
