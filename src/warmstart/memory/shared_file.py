"""Maps a file in Linux's shared memory, on huge pages where the kernel has them.

With small pages, each new process would spend half as long on its page tables as on the copy.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
from typing import Any

import numpy as np

from warmstart.core.allocation import HUGE_PAGE_BYTES, address_of
from warmstart.core.storage import Storage, borrow

_MAP_FIXED, _MADV_REMOVE, _MADV_POPULATE_WRITE, _MADV_COLLAPSE = 0x10, 9, 23, 25


@functools.cache
def _libc() -> Any:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_ssize_t
    libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
    libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return libc


def mapped(descriptor: int, nbytes: int, *, writes: bool = False) -> Storage:
    """A huge page needs a round address, so the file is laid over part of a larger mapping, and goes with that."""
    room = mmap.mmap(-1, nbytes + HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    start = -address_of(room) % HUGE_PAGE_BYTES
    address, protection = address_of(room) + start, mmap.PROT_READ | (mmap.PROT_WRITE if writes else 0)
    if nbytes and _libc().mmap(address, nbytes, protection, mmap.MAP_SHARED | _MAP_FIXED, descriptor, 0) == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return borrow(np.frombuffer(room, np.uint8, nbytes, start), address, nbytes)


def resized(descriptor: int, nbytes: int) -> Storage:
    """Keep the bytes that still fit. Every page is there afterwards, so that no write can end in SIGBUS."""
    status = os.fstat(descriptor)
    whole_bytes = min(status.st_size, 512 * status.st_blocks)
    os.ftruncate(descriptor, nbytes)
    try:
        storage = mapped(descriptor, nbytes, writes=True)
        for at_bytes in range(whole_bytes - whole_bytes % HUGE_PAGE_BYTES, nbytes, HUGE_PAGE_BYTES):
            os.posix_fallocate(descriptor, at_bytes, 1)  # the kernel makes no huge page of a mere hole
        _advise(storage, _MADV_COLLAPSE, nbytes - nbytes % HUGE_PAGE_BYTES)
        os.posix_fallocate(descriptor, 0, nbytes)
    except OSError:
        with contextlib.suppress(OSError):
            os.ftruncate(descriptor, min(status.st_size, nbytes))
        raise
    _advise(storage, _MADV_POPULATE_WRITE, nbytes)
    return storage


def give_up_pages(storage: Storage) -> None:
    """Free them now, though a forked worker may still have the file mapped."""
    _advise(storage, _MADV_REMOVE, storage.nbytes)


def _advise(storage: Storage, advice: int, nbytes: int) -> None:
    """An older kernel refuses some advice, which only costs time."""
    _libc().madvise(storage.address, nbytes, advice)
