"""Memory for many large tensors at once: all of it on huge pages, and each tensor's part freed on its own.

A huge page is several times cheaper to fault in than its small pages. A mapping for each tensor would have to leave
its tail on small ones, and for most weights the tail is all or much of it.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from warmstart.core.allocation import HUGE_PAGE_BYTES, OWN_MAPPING_BYTES
from warmstart.core.limits import CACHE_LINE_BYTES, round_up
from warmstart.core.platform import tuned
from warmstart.core.storage import Storage, borrow, host_storage

_MAP_FAILED = ctypes.c_void_p(-1).value


@dataclass(frozen=True, slots=True)
class Wanted:
    """Large memory starts `page_offset` bytes into a page, so that a file's pages can be read straight into it."""

    nbytes: int
    page_offset: int = 0
    sparse: bool = False

    @property
    def is_large(self) -> bool:
        return self.nbytes >= OWN_MAPPING_BYTES and not self.sparse

    @property
    def lead_bytes(self) -> int:
        return 0 if self.page_offset % CACHE_LINE_BYTES else self.page_offset

    @property
    def pages_bytes(self) -> int:
        return round_up(self.lead_bytes + self.nbytes, mmap.PAGESIZE)


def host_storages(wanted: Sequence[Wanted]) -> list[Storage]:
    """Return uninitialised storages, each aligned to 64 bytes. Sparse ones are zeroed."""
    total_bytes = sum(each.pages_bytes for each in wanted if each.is_large)
    slab = _map(total_bytes) if total_bytes and tuned() else None
    return [
        slab.take(each) if slab is not None and each.is_large else host_storage(each.nbytes, sparse=each.sparse)
        for each in wanted
    ]


class _Pages:
    """Owns a run of mapped pages. Python's own mappings cannot be unmapped in parts."""

    __array_interface__: dict[str, Any]
    nbytes = 0

    def __init__(self, address: int, nbytes: int) -> None:
        self._unmap = _libc().munmap  # held here, because the module may be gone at exit
        self.address = address
        self.nbytes = nbytes

    def split_off(self, nbytes: int) -> _Pages:
        """Give the first pages an owner of their own. If Ctrl-C comes between the steps they have none, never two."""
        address, rest_bytes = self.address, self.nbytes - nbytes
        self.nbytes = 0
        self.address += nbytes
        self.nbytes = rest_bytes
        return _Pages(address, nbytes)

    def take(self, wanted: Wanted) -> Storage:
        pages = self.split_off(wanted.pages_bytes)
        address = pages.address + wanted.lead_bytes
        pages.__array_interface__ = {
            "version": 3,
            "shape": (wanted.nbytes,),
            "typestr": "|u1",
            "data": (address, False),
        }
        return borrow(np.asarray(pages), address, wanted.nbytes)

    def __del__(self) -> None:
        nbytes, self.nbytes = self.nbytes, 0
        if nbytes:
            self._unmap(self.address, nbytes)


def _map(nbytes: int) -> _Pages | None:
    """None: the system refuses so much in one piece."""
    length = nbytes + HUGE_PAGE_BYTES
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    address = _libc().mmap(None, length, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)
    if address == _MAP_FAILED:
        return None
    slab = _Pages(address, length)
    slab.split_off(-address % HUGE_PAGE_BYTES)
    _libc().madvise(slab.address, nbytes, mmap.MADV_HUGEPAGE)
    return slab


@functools.cache
def _libc() -> Any:
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
    libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
    libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return libc
