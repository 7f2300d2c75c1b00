"""Writes strided tensors on devices, which copy only runs of bytes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from msgspec.structs import replace

from warmstart.core.storage import host_storage
from warmstart.core.tensor import Tensor, distinct, is_dense, span
from warmstart.devices import registry


@contextlib.contextmanager
def on_host(dst: Tensor) -> Iterator[Tensor]:
    """Give a host view to fill in dst's place, and send it to the device afterwards."""
    if dst.storage.address is not None:
        yield dst
        return
    start, stop = span(dst)
    staged = host_storage(stop - start)
    if not is_dense(distinct(dst)):  # its gaps are someone else's bytes
        registry.transfer(dst.storage, start, staged, 0, staged.nbytes)
    yield replace(dst, base=staged, offset=dst.offset - start)
    registry.transfer(staged, 0, dst.storage, start, staged.nbytes)
