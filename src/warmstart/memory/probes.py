"""Looks for NaN and infinity in the pass that hashes a file, with no copy of its data."""

from __future__ import annotations

import array
import bisect
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmstart.core.allocation import address_of
from warmstart.core.dtype import BY_NAME, DType
from warmstart.core.storage import MemoryMoved
from warmstart.memory import core
from warmstart.memory.addresses import NO_FILE

# For each type that has NaN, the bits of a 64-bit word that are all set only in values that are not finite. Where no
# bits tell that, the mark is the one byte that means NaN.
_MARKS = {
    "float8_e3m4": 0x7070_7070_7070_7070,
    "float8_e4m3": 0x7878_7878_7878_7878,
    "float8_e4m3fn": 0x7F7F_7F7F_7F7F_7F7F,
    "float8_e5m2": 0x7C7C_7C7C_7C7C_7C7C,
    "float16": 0x7C00_7C00_7C00_7C00,
    "complex32": 0x7C00_7C00_7C00_7C00,
    "bfloat16": 0x7F80_7F80_7F80_7F80,
    "float32": 0x7F80_0000_7F80_0000,
    "complex64": 0x7F80_0000_7F80_0000,
    "float64": 0x7FF0_0000_0000_0000,
    "complex128": 0x7FF0_0000_0000_0000,
    "float8_e4m3fnuz": 0x80,
    "float8_e4m3b11fnuz": 0x80,
    "float8_e5m2fnuz": 0x80,
    "float8_e8m0fnu": 0xFF,
}
_WORD_BYTES = {mark: BY_NAME[name].word_bytes for name, mark in _MARKS.items()}
_PROBE_BYTES = 16
_CACHED_WORDS = 1 << 16  # looked at at once, so that NumPy's temporary arrays stay in the processor's cache


class Probe:
    """Is shown runs of whole values, from any thread, and remembers whether one was not finite."""

    def __init__(self, dtype: DType) -> None:
        self._record = np.array([_MARKS[dtype.name], 0], np.uint64)  # csrc/core.h's Probe
        self.address = address_of(self._record)

    @staticmethod
    def takes(dtype: DType) -> bool:
        return core.compiled is not None and dtype.name in _MARKS

    @property
    def has_found(self) -> bool:
        return bool(self._record[-1])


class Probes:
    """A probe for each tensor of a file's data. Any thread shows them a run of that data, cut between values."""

    def __init__(self, dtype_names: Sequence[str], offsets: Sequence[int]) -> None:
        """The offsets are where each tensor starts, and where the last one ends."""
        self._offsets, self._marks = offsets, [_MARKS.get(name, 0) for name in dtype_names]
        self._records = np.zeros((len(dtype_names), 2), np.uint64)  # csrc/core.h's Probes
        self._records[:, 0] = self._marks
        self._address = address_of(self._records) if self._marks else 0

    def found(self) -> list[int]:
        """Give the positions of the tensors that were seen to hold NaN or infinity."""
        return list(map(int, np.flatnonzero(self._records[:, 1])))

    def look(self, start_bytes: int, data: memoryview, block_bytes: int = 0) -> Sequence[int]:
        """With `block_bytes`, which needs the core and whole blocks, return the XXH3 of each from the same pass."""
        first = bisect.bisect_right(self._offsets, start_bytes) - 1
        end = bisect.bisect_left(self._offsets, start_bytes + len(data))
        cuts = [0, *[offset - start_bytes for offset in self._offsets[first + 1 : end]], len(data)]
        if core.compiled is None:
            self._look_with_numpy(data, first, cuts)
            return ()
        table = []
        for position, low, high in zip(range(first, end), cuts, cuts[1:]):
            if self._marks[position]:
                table += [low, high - low, self._address + _PROBE_BYTES * position, 0, core.PROBE]
        moves = array.array("Q", table).tobytes()
        if (digests := core.compiled.scatter(NO_FILE, address_of(data), len(data), moves, block_bytes, False)) is None:
            raise MemoryMoved
        return array.array("Q", digests)

    def _look_with_numpy(self, data: memoryview, first: int, cuts: list[int]) -> None:
        """Take neighbours of one type together, since there may be thousands."""
        reach = 0
        for mark, neighbours in itertools.groupby(self._marks[first : first + len(cuts) - 1]):
            low, reach = cuts[reach], reach + len(list(neighbours))
            if not mark:
                continue
            words = np.frombuffer(data[low : cuts[reach]], _word_of(mark))
            for at in range(0, words.size, _CACHED_WORDS):
                if (is_marked := _are_marked(words[at : at + _CACHED_WORDS], mark)).any():
                    places = low + (at + np.flatnonzero(is_marked)) * words.itemsize
                    self._records[first + np.searchsorted(cuts, places, "right") - 1, 1] = 1


def is_all_finite(data: memoryview, dtype: DType) -> bool:
    """Look at one run of values."""
    probes = Probes([dtype.name], [0, len(data)])
    probes.look(0, data)
    return not probes.found()


def are_finite(values: NDArray[Any], dtype: DType) -> bool:
    """Look at an array of any type and any strides, which need not lie in a file."""
    if (mark := _MARKS.get(dtype.name)) is None:
        return values.dtype.kind not in "fc" or bool(np.isfinite(values).all())
    return not _are_marked(values.ravel().view(_word_of(mark)), mark).any()


def _word_of(mark: int) -> str:
    return f"<u{_WORD_BYTES[mark]}"


def _are_marked(words: NDArray[Any], mark: int) -> NDArray[np.bool_]:
    bits = words.dtype.type(mark % 256**words.itemsize)
    return np.asarray((words if mark < 256 else words & bits) == bits)
