"""The core's arithmetic on flat arrays in host memory. Where it has no answer, the caller works one out with NumPy."""

from __future__ import annotations

import array
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from warmstart.core.allocation import address_of
from warmstart.core.dtype import DType, from_numpy
from warmstart.core.storage import Storage
from warmstart.memory import core
from warmstart.memory.addresses import address_in

_TERM, _SUMS = struct.Struct("QQd"), struct.Struct("dd")


class Sample(NamedTuple):
    """A run of values in a buffer, and where as many earlier values of that dtype lie in it, if any do."""

    dtype: DType
    at_bytes: int
    nbytes: int
    earlier_at_bytes: int | None = None


class Sums(NamedTuple):
    squares: float
    squared_changes: float  # since the earlier values


def weighted_sum(out: NDArray[Any], terms: Sequence[NDArray[Any]], weights: Sequence[float]) -> bool:
    """Add arrays up in float64, and round by way of float32. False: the core cannot."""
    elements = [core.ELEMENTS.get(from_numpy(each.dtype).name, 0) for each in (out, *terms)]
    if core.compiled is None or not all(elements):
        return False
    if any(each.shape != (out.size,) or not each.flags.c_contiguous for each in (out, *terms)):
        raise ValueError("a sum is of flat arrays of one length")
    table = b"".join(map(_TERM.pack, map(address_of, terms), elements[1:], weights))
    core.compiled.weighted_sum(table, address_of(out), elements[0], out.size)
    return True


def sum_squares(buffer: Storage, samples: Sequence[Sample]) -> list[Sums | None]:
    """Give each sample's sums, or None where the core cannot."""
    if core.compiled is None:
        return [None] * len(samples)
    table = array.array("Q")
    for dtype, at_bytes, nbytes, earlier_at_bytes in samples:
        if dtype.name in core.ELEMENTS:
            address = address_in(buffer, at_bytes, nbytes)
            earlier = 0 if earlier_at_bytes is None else address_in(buffer, earlier_at_bytes, nbytes)
            table.extend([address, earlier, core.ELEMENTS[dtype.name], nbytes // dtype.itemsize])
    answers = _SUMS.iter_unpack(core.compiled.sum_squares(table.tobytes()))
    return [Sums(*next(answers)) if sample.dtype.name in core.ELEMENTS else None for sample in samples]
