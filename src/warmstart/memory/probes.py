"""Looks for NaN and infinity in the pass that hashes a file, with no copy of its data."""

from __future__ import annotations

import array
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
        self._offsets = np.array(offsets, np.int64)
        self._records = np.zeros((len(dtype_names), 2), np.int64)  # csrc/core.h's Probes
        self._records[:, 0] = [_MARKS.get(name, 0) for name in dtype_names]
        self._positions = np.flatnonzero((self._records[:, 0] != 0) & (np.diff(self._offsets) > 0))
        starts, self._stops = self._offsets[self._positions], self._offsets[self._positions + 1]
        self._moves = np.zeros((len(starts), 5), np.int64)
        self._moves[:, 0], self._moves[:, 1], self._moves[:, 4] = starts, self._stops - starts, core.PROBE
        self._moves[:, 2] = address_of(self._records) + self._records.strides[0] * self._positions
        self._starts = starts

    def found(self) -> list[int]:
        """Give the positions of the tensors that were seen to hold NaN or infinity."""
        return list(map(int, np.flatnonzero(self._records[:, 1])))

    def look(self, start_bytes: int, data: memoryview, block_bytes: int = 0) -> Sequence[int]:
        """With `block_bytes`, which needs the core and whole blocks, return the XXH3 of each from the same pass."""
        stop_bytes = start_bytes + len(data)
        first, end = int(self._stops.searchsorted(start_bytes, "right")), int(self._starts.searchsorted(stop_bytes))
        if core.compiled is None:
            self._look_with_numpy(start_bytes, data, self._positions[first:end])
            return ()
        moves = self._moves[first:end].copy()
        if first < end:
            lead_bytes = max(start_bytes - int(self._starts[first]), 0)
            moves[:, 0] -= start_bytes
            moves[0, 0] += lead_bytes
            moves[0, 1] -= lead_bytes
            moves[-1, 1] -= max(int(self._stops[end - 1]) - stop_bytes, 0)
        digests = core.compiled.scatter(NO_FILE, address_of(data), len(data), moves.tobytes(), block_bytes, False)
        if digests is None:
            raise MemoryMoved
        return array.array("Q", digests)

    def _look_with_numpy(self, start_bytes: int, data: memoryview, positions: NDArray[np.intp]) -> None:
        """Take neighbours of one type together, since there may be thousands."""
        marks = self._records[positions, 0]
        edges = np.flatnonzero((np.diff(positions) > 1) | (np.diff(marks) != 0)) + 1
        for run in np.split(positions, edges) if positions.size else ():
            mark, low = int(self._records[run[0], 0]), max(int(self._offsets[run[0]]), start_bytes)
            words = np.frombuffer(data[low - start_bytes : self._offsets[run[-1] + 1] - start_bytes], _word_of(mark))
            for at in range(0, words.size, _CACHED_WORDS):
                if (is_marked := _are_marked(words[at : at + _CACHED_WORDS], mark)).any():
                    places = low + (at + np.flatnonzero(is_marked)) * words.itemsize
                    self._records[self._offsets.searchsorted(places, "right") - 1, 1] = 1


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
