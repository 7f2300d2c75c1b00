"""Brings the floating tensors of a checkpoint through a staging buffer, a few MiB at a time."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmstart.core import overlap
from warmstart.core.bases import Extent
from warmstart.core.dtype import DType, to_numpy
from warmstart.core.index import Index
from warmstart.core.storage import Storage
from warmstart.core.tensor import Tensor, is_contiguous, view_key
from warmstart.engine.gather import Gatherer, Portion
from warmstart.errors import parsing
from warmstart.memory.addresses import host_memory
from warmstart.memory.staging import BLOCK_BYTES
from warmstart.transforms.encodings import packed_weights

_CACHED_ELEMENTS = 1 << 15  # worked on at once, so that NumPy's temporary arrays stay in the processor's cache


class Slot(NamedTuple):
    """A range of the values of the tensor with this name, and its place in a buffer."""

    name: str
    start_bytes: int
    nbytes: int
    at_bytes: int


class NotFinite(NamedTuple):
    nan: int = 0
    inf: int = 0

    def plus(self, other: NotFinite) -> NotFinite:
        return NotFinite(self.nan + other.nan, self.inf + other.inf)


def floats_of(index: Index, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    bits = packed_weights(tensors.values())
    numbers = {name: each for name, each in tensors.items() if each not in bits}
    floats = {name: each for name, each in numbers.items() if each.dtype.is_floating or each.dtype.is_complex}
    with parsing(index.name, "its tensors"):
        overlap.check_walk(without_ties(floats).values())
    return floats


def without_ties(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Keep only the first name of each view."""
    firsts: dict[object, str] = {}
    return {name: each for name, each in tensors.items() if firsts.setdefault(view_key(each), name) == name}


def tasks_of(tensors: Mapping[str, Tensor]) -> list[list[Slot]]:
    """Cut tensors into tasks of at most a block. A task ends where a block of the file does, so none is read twice."""
    tasks: list[list[Slot]] = []
    used_bytes, last_block = BLOCK_BYTES, ("", 0)
    places = {name: _place_of(tensor) for name, tensor in tensors.items()}
    for name in sorted(tensors, key=places.__getitem__):
        tensor, (file, origin_bytes), start_bytes = tensors[name], places[name], 0
        while start_bytes < tensor.nbytes:
            number, within_bytes = divmod(origin_bytes + start_bytes, BLOCK_BYTES)
            nbytes = min(tensor.nbytes - start_bytes, BLOCK_BYTES - within_bytes)
            nbytes = max(nbytes - nbytes % tensor.dtype.itemsize, tensor.dtype.itemsize)
            if (file, number) != last_block or used_bytes + nbytes > BLOCK_BYTES:
                tasks.append([])
                used_bytes, last_block = 0, (file, number)
            tasks[-1].append(Slot(name, start_bytes, nbytes, used_bytes))
            used_bytes += nbytes
            start_bytes += nbytes
    return tasks


def _place_of(tensor: Tensor) -> tuple[str, int]:
    """Give a tensor's file, and its offset from that file's first block."""
    extent = tensor.base
    if type(extent) is not Extent or not is_contiguous(tensor):
        return "", 0
    origin_bytes = extent.file.sums.start_bytes if extent.file.sums else 0
    return extent.file.source.name, extent.offset_bytes + tensor.offset - origin_bytes


def bring(
    slots: Sequence[Slot], tensors: Mapping[str, Tensor], gatherer: Gatherer, buffer: Storage, shift_bytes: int = 0
) -> None:
    portions = [Portion(tensors[name], start, start + nbytes, at + shift_bytes) for name, start, nbytes, at in slots]
    gatherer.gather(portions, buffer)


def wide_values(buffer: Storage, dtype: DType, at_bytes: int, nbytes: int) -> Iterable[NDArray[Any]]:
    """Yield a run of a buffer as float64 or complex128, in short arrays."""
    values = np.frombuffer(host_memory(buffer, at_bytes, nbytes), to_numpy(dtype))
    if dtype.name == "complex32":  # which NumPy may lack
        values = values.view(np.float16).astype(np.float32).view(np.complex64)
    for part in np.array_split(values, math.ceil(values.size / _CACHED_ELEMENTS)):
        with np.errstate(invalid="ignore"):  # a signalling NaN
            wide = part.astype(np.complex128 if dtype.is_complex else np.float64)
        yield wide


def count_not_finite(values: NDArray[Any]) -> NotFinite:
    if not (count := values.size - int(np.count_nonzero(np.isfinite(values)))):
        return NotFinite()
    nan = int(np.count_nonzero(np.isnan(values)))
    return NotFinite(nan, count - nan)
