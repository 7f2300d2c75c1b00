"""Recognizes the samples that a dataset holds in an array, a list or a table, without running the dataset's code."""

from __future__ import annotations

import time
from pathlib import PurePath
from typing import Any

import numpy as np

from warmstart.core.tree import PLAIN
from warmstart.frameworks.arrays import is_a
from warmstart.frameworks.data.snapshots import digest

_PROBES = 32
_FEWEST_ROWS = 8
_MOST_VALUES, _MOST_FIELDS, _DEEPEST = 512, 8, 3  # of a row, that are looked at
_LARGEST_ARROW_ROW = 2**20  # bytes. Such a row can only be read whole


class Column:
    """Its probes are one string: its length, and a digest for each of some evenly spaced rows."""

    def __init__(self, rows: Any) -> None:
        self._rows = rows
        self.first = self._probe()

    @property
    def now(self) -> str:
        """A save asks for this, so it must not wait for a device or a disk."""
        rows = self._rows
        is_writable = isinstance(rows, np.ndarray) and rows.flags.writeable
        may_change = is_writable or type(rows) is list or (self.is_a_tensor and rows.is_cpu)
        return self._probe() if may_change else self.first

    @property
    def is_constant(self) -> bool:
        return len(set(self.first.split()[1:])) <= 1

    @property
    def is_a_tensor(self) -> bool:
        return is_a(type(self._rows), "torch", "Tensor")

    def _places(self) -> range:
        count = len(self._rows)
        return range(0, count, max(count // _PROBES, 1))[:_PROBES]

    def _probe(self) -> str:
        return " ".join([str(len(self._rows)), *map(self._digest_at, self._places())])

    def _digest_at(self, place: int) -> str:
        rows = self._rows.iloc if _is_of_pandas(self._rows) else self._rows
        return digest(_glance_at(rows[place], _DEEPEST))[:8]

    def has_shuffled(self, saved: list[str], seconds: float) -> bool:
        """Tell whether rows of a saved column are at other places here, as far as can be read in that time.

        Other data has none of them, or only as many as chance gives. A window that has slid has them all equally far.
        """
        length = str(len(self._rows))
        candidates = [digests for count, *digests in map(str.split, saved) if count == length]
        if not candidates:
            return False
        places, chance = self._read(seconds)
        for digests in candidates:
            gone = {each: place for each, place in zip(digests, self._places()) if each != self._digest_at(place)}
            shifts = [places[each] - place for each, place in gone.items() if each in places]
            if len(set(shifts)) > 1 and len(shifts) >= 2 + 4 * chance * len(gone):
                return True
        return False

    def _read(self, seconds: float) -> tuple[dict[str, int], float]:
        """Give the place of each row's digest, and the share of rows that repeat an earlier one."""
        places: dict[str, int] = {}
        repeats, deadline = 0, time.monotonic() + seconds
        for place in range(len(self._rows)):
            each = self._digest_at(place)
            repeats += each in places
            places[each] = place
            if time.monotonic() > deadline:
                break
        return places, (repeats + 1) / (repeats + len(places))  # few rows may have no repeat by luck


def rows_in(part: Any, lengths: set[int | None]) -> list[Any]:
    """Give what a part of a dataset has of samples, where a dataset has one of these lengths."""
    if is_a(type(part), "datasets", "Dataset"):
        return [each for each in part.data.columns if len(each) >= _FEWEST_ROWS and _has_small_rows(each.chunk(0))]
    has_rows = type(part) in (list, tuple) or (_is_an_array(part) and part.ndim > 0) or _is_of_pandas(part)
    return [part] if has_rows and len(part) in lengths and len(part) >= _FEWEST_ROWS else []


def _has_small_rows(chunk: Any) -> bool:
    return bool(chunk.nbytes <= len(chunk) * _LARGEST_ARROW_ROW)


def _is_an_array(value: Any) -> bool:
    if is_a(type(value), "torch", "Tensor"):
        is_dense = type(value).__name__ == "Tensor" and str(value.layout) == "torch.strided"
        return is_dense and not value.is_nested and not value.is_meta
    return type(value) in (np.ndarray, np.memmap)


def _is_of_pandas(value: Any) -> bool:
    return is_a(type(value), "pandas", "DataFrame") or is_a(type(value), "pandas", "Series")


def _glance_at(row: Any, depth: int) -> Any:
    """Give enough of a row to tell it from others. An image's edge is often blank, so its middle counts too."""
    row = _as_python(row)
    if _is_an_array(row):
        flat = row.reshape(-1)
        return flat if len(flat) <= _MOST_VALUES else [flat[:_MOST_VALUES], flat[len(flat) // 2 :][:_MOST_VALUES]]
    if type(row) is str and row.startswith("/"):  # the files may be in another folder on another machine
        return row.rpartition("/")[2]
    if not isinstance(row, (list, tuple)):
        return row
    if len(row) > _MOST_FIELDS and type(row[0]) in PLAIN - {str}:
        return row[:_MOST_VALUES]
    return [_glance_at(field, depth - 1) for field in row[:_MOST_FIELDS]] if depth else None


def _as_python(row: Any) -> Any:
    if is_a(type(row), "pyarrow", "Scalar"):
        row = row.as_py()
    if _is_of_pandas(row) or (type(row) is np.ndarray and row.dtype.hasobject):
        return row.tolist()
    if isinstance(row, dict):
        return list(row.values())
    return str(row) if isinstance(row, (PurePath, np.str_)) else row
