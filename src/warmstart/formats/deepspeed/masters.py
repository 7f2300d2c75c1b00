"""Whose the float32 master weights are, in a checkpoint of stage 0, which does not name them.

The module has each weight as its master's value rounded to 16 bits, so the first values of the two tell.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmstart.core.bases import extent_of
from warmstart.core.dtype import DType, to_numpy
from warmstart.core.tensor import Base, Tensor, dense, is_contiguous, span, strides_of
from warmstart.errors import UnsupportedError

_SAMPLED = 4096  # values of each tensor
_MOST_ALIKE = 1000  # weights, since the work grows with the square of their number


def _unplaced() -> UnsupportedError:
    return UnsupportedError(
        "it does not show which parameter each of its float32 master weights belongs to. Open its "
        "mp_rank_00_model_states.pt, which has the weights in 16 bits as `module`, and the masters in `optimizer`."
    )


def _first_values(tensor: Tensor) -> NDArray[Any]:
    """Read the values that come first in row-major order, whatever the strides."""
    kind, count = to_numpy(tensor.dtype), min(_SAMPLED, math.prod(tensor.shape))
    if not count:
        return np.empty(0, kind)
    extent, (start, stop) = extent_of(tensor.base), span(tensor)
    nbytes = count * kind.itemsize if is_contiguous(tensor) else stop - start
    data = bytes(extent.file.source.read(extent.offset_bytes + start, nbytes))
    stored = kind.newbyteorder(">") if tensor.encoding else kind
    if is_contiguous(tensor):
        return np.frombuffer(data, stored).astype(kind)
    view: NDArray[Any] = np.ndarray(tensor.shape, stored, data, tensor.offset - start, strides_of(tensor))
    return view.flat[:count].astype(kind)


def _look(tensor: Tensor, dtypes: Iterable[DType]) -> list[object]:
    """Give a key for each dtype, which is equal for tensors that start alike when they are rounded to it."""
    values = _first_values(tensor)
    with np.errstate(all="ignore"):
        return [(tensor.shape, dtype, values.astype(to_numpy(dtype)).tobytes()) for dtype in dtypes]


def _lookalikes(masters: Sequence[Sequence[Tensor]], weights: Sequence[Tensor]) -> list[list[list[int]]]:
    """For each master of each group, list the positions of the weights that it may have been rounded to."""
    positions: dict[object, list[int]] = {}
    for at, weight in enumerate(weights):
        positions.setdefault(_look(weight, [weight.dtype])[0], []).append(at)
    if any(len(alike) > _MOST_ALIKE for alike in positions.values()):
        raise _unplaced()
    dtypes = {weight.dtype for weight in weights}
    return [
        [sorted(at for key in _look(master, dtypes) for at in positions.get(key, ())) for master in group]
        for group in masters
    ]


def in_flat_groups(masters: Sequence[Tensor], weights: dict[str, Tensor]) -> list[list[str]]:
    """Name the parameters in each flat master. A group's weights are views of one storage, in the same order."""
    sharing: dict[Base, list[str]] = {}
    for name, weight in sorted(weights.items(), key=lambda item: item[1].offset):
        sharing.setdefault(weight.base, []).append(name)
    groups = [names for names in sharing.values() if _lie_end_to_end([weights[name] for name in names])]
    flats = [_as_one([weights[name] for name in names]) for names in groups]
    return [groups[at] for at in _only_fit(_lookalikes([masters], flats)[0])]


def _lie_end_to_end(weights: list[Tensor]) -> bool:
    stops = [weights[0].offset, *(weight.offset + weight.nbytes for weight in weights)]
    return all(
        weight.offset == stop and weight.dtype == weights[0].dtype and is_contiguous(weight)
        for weight, stop in zip(weights, stops)
    )


def _as_one(weights: list[Tensor]) -> Tensor:
    first = weights[0]
    flat = dense(first.base, first.dtype, (sum(math.prod(weight.shape) for weight in weights),), first.offset)
    flat.encoding = first.encoding
    return flat


def one_by_one(masters: Sequence[Sequence[Tensor]], weights: dict[str, Tensor]) -> list[list[str]]:
    """Name the masters of each group.

    Weights can be alike, as those of norms are early on. Their order then decides, if every group follows the model's.
    """
    names, groups = list(weights), _lookalikes(masters, list(weights.values()))
    every = [fits for group in groups for fits in group]
    if any(len(fits) > 1 for fits in every):
        every = _narrowed_by_order(groups)
    found = iter(_only_fit(every))
    return [[names[next(found)] for _ in group] for group in groups]


def _narrowed_by_order(groups: list[list[list[int]]]) -> list[list[int]]:
    """What is settled in one group is no longer open to another, so go round until nothing changes."""
    while True:
        taken = {fits[0] for group in groups for fits in group if len(fits) == 1}
        left = [[[at for at in fits if at not in taken or len(fits) == 1] for fits in group] for group in groups]
        narrowed = list(map(_in_order, left))
        if narrowed == groups:
            return [fits for group in groups for fits in group]
        groups = narrowed


def _in_order(group: list[list[int]]) -> list[list[int]]:
    """Keep for each master the positions that leave room for those before it and those after it."""
    kept, low, high = [], -1.0, math.inf
    for fits in group:
        kept.append([at for at in fits if at > low])
        low = min(kept[-1], default=math.inf)
    for fits in reversed(kept):
        fits[:] = [at for at in fits if at < high]
        high = max(fits, default=-1)
    return kept


def _only_fit(every: list[list[int]]) -> list[int]:
    if any(len(fits) != 1 for fits in every) or len({fits[0] for fits in every}) < len(every):
        raise _unplaced()
    return [fits[0] for fits in every]
