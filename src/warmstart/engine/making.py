"""Makes a state's Promised tensors.

The functions that make them are the user's. So they run one at a time in the caller's thread, whose device and autocast
they expect. And a result is written or copied before the next is made, because that may reuse its memory.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from warmstart.core.bases import Promised
from warmstart.core.dtype import UINT8
from warmstart.core.storage import Storage
from warmstart.core.tensor import Tensor, dense
from warmstart.engine.gather import Gatherer, Portion, Stretch


def make_now(tensors: Iterable[Tensor]) -> None:
    """Give each of these tensors that is promised a copy of its values, in host memory."""
    copies: dict[Promised, Storage] = {}
    for tensor in tensors:
        if type(promised := tensor.base) is Promised:
            if promised not in copies:
                copies[promised] = Gatherer().copy_of(promised.make(tensor.name), 0, tensor.nbytes)
            tensor.base = copies[promised]


def in_waves(blocks: Iterable[Stretch]) -> Iterator[list[Stretch]]:
    """Regroup a file's blocks into waves, in which made values stand for promised ones. One such tensor is held.

    The caller finishes each wave before it asks for the next, and keeps no part of it.
    """
    wave: list[Stretch] = []
    promised: Promised | None = None
    made: Tensor | None = None
    for block in blocks:
        ready: list[Portion] = []
        for portion in block.portions:
            base = portion.tensor.base
            if type(base) is not Promised:
                ready.append(portion)
                continue
            if base is not promised or made is None:
                yield wave
                wave.clear()
                ready = [_copied(each) if each.tensor is made else each for each in ready]
                made = None  # or memory would hold two
                promised, made = base, base.make(portion.tensor.name)
            ready.append(Portion(made, portion.start_bytes, portion.stop_bytes, portion.at_bytes))
        wave.append(block._replace(portions=ready))
    yield wave


def _copied(portion: Portion) -> Portion:
    nbytes = portion.stop_bytes - portion.start_bytes
    copy = Gatherer().copy_of(portion.tensor, portion.start_bytes, portion.stop_bytes)
    return Portion(dense(copy, UINT8, (nbytes,)), 0, nbytes, portion.at_bytes)
