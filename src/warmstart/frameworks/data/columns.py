"""Recognizes the samples that a dataset holds in an array, a list or a table, without running the dataset's code."""

from __future__ import annotations

import dataclasses
import time
from collections import Counter
from pathlib import PurePath
from typing import Any

import numpy as np

from warmstart.core.tree import PLAIN
from warmstart.frameworks.arrays import is_a
from warmstart.frameworks.data.parts import attributes_of
from warmstart.frameworks.data.snapshots import digest

_PROBES = 32
_FEWEST_ROWS = 8
_MOST_VALUES, _MOST_FIELDS, _DEEPEST = 512, 8, 3  # of a row, that are looked at
_LARGEST_ARROW_ROW = 2**20  # bytes. Such a row can only be read whole


class Column:
    """Its probes are one string: its length, and a digest for each of some evenly spaced rows."""

    def __init__(self, rows: Any) -> None:
        self.rows = rows
        self.first = self._probe()

    def __len__(self) -> int:
        return _count_of(self.rows)

    @property
    def now(self) -> str:
        """A save asks for this, so it must not wait for a device or a disk."""
        is_writable = isinstance(self.rows, np.ndarray) and self.rows.flags.writeable
        may_change = is_writable or type(self.rows) is list or (self.is_a_tensor and self.rows.is_cpu)
        return self._probe() if may_change else self.first

    @property
    def is_constant(self) -> bool:
        return len(set(self.first.split()[1:])) <= 1

    @property
    def identifies_samples(self) -> bool:
        """Labels do not, since they repeat. Nor do integers, which may only number the places."""
        digests = self.first.split()[1:]
        is_numbering = len(self) > 0 and _is_an_integer(_glance_at(self._row_at(0), _DEEPEST))
        return len(set(digests)) == len(digests) and not is_numbering

    @property
    def is_a_tensor(self) -> bool:
        return is_a(type(self.rows), "torch", "Tensor")

    def _probe(self) -> str:
        return " ".join([str(len(self)), *map(self._digest_at, _probed_places(len(self)))])

    def _row_at(self, place: int) -> Any:
        if _is_sparse(self.rows):
            stored = slice(*self.rows.indptr[place : place + 2])
            return [self.rows.indices[stored], self.rows.data[stored]]
        return self.rows.iloc[place] if _is_of_pandas(self.rows) else self.rows[place]

    def _digest_at(self, place: int) -> str:
        return digest(_glance_at(self._row_at(place), _DEEPEST))[:8]

    def has_shuffled(self, saved: list[str], seconds: float) -> bool:
        """Tell whether rows of a saved column are at other places here, as far as can be read in that time.

        Other data has none of them, or only as many as chance gives.
        """
        candidates = [(int(count), digests) for count, *digests in map(str.split, saved)]
        candidates = [(count, digests) for count, digests in candidates if _is_about(count, len(self))]
        if not candidates:
            return False
        places, chance = self._read(seconds)
        for count, digests in candidates:
            found = [(then, places[each]) for then, each in zip(_probed_places(count), digests) if each in places]
            moved = sum(then != now for then, now in found)
            if moved >= 2 + 4 * chance * len(digests) and not _is_an_edit(found):
                return True
        return False

    def _read(self, seconds: float) -> tuple[dict[str, int], float]:
        """Give the place of each row that comes only once, and about the share of rows that repeat another."""
        digests, deadline = [], time.monotonic() + seconds
        for place in range(len(self)):
            digests.append(self._digest_at(place))
            if time.monotonic() > deadline:
                break
        counts = Counter(digests)
        repeats = len(digests) - len(counts) + 1  # few rows may have none by luck
        return {each: place for place, each in enumerate(digests) if counts[each] == 1}, repeats / len(digests)


def _is_about(then: int, now: int) -> bool:
    """Tell two lengths that one random mask could have given."""
    return (then - now) ** 2 <= 25 * min(then, now)


def _probed_places(count: int) -> range:
    return range(0, count, max(count // _PROBES, 1))[:_PROBES]


def _is_an_edit(found: list[tuple[int, int]]) -> bool:
    """Rows that were added or taken out push the others one way, and leave them in order. So does a sliding window."""
    places, shifts = [now for _, now in found], [now - then for then, now in found]
    return places == sorted(places) and shifts in (sorted(shifts), sorted(shifts, reverse=True))


def rows_in(part: Any, lengths: set[int | None]) -> list[Any]:
    """Give what a part of a dataset has of samples, where a dataset has one of these lengths."""
    if is_a(type(part), "datasets", "Dataset"):
        columns = [*([] if part._indices is None else part._indices.columns), *part.data.columns]
        return [each for each in columns if len(each) >= _FEWEST_ROWS and _has_small_rows(each.chunk(0))]
    is_a_table = (_is_an_array(part) and part.ndim > 0) or _is_of_pandas(part) or _is_sparse(part)
    count = _count_of(part) if is_a_table or type(part) in (list, tuple, dict) else 0
    if count not in lengths or count < _FEWEST_ROWS:
        return []
    return [tuple(part) if type(part) is dict else part]


def _count_of(rows: Any) -> int:
    return int(rows.shape[0]) if _is_sparse(rows) else len(rows)


def _is_sparse(value: Any) -> bool:
    return is_a(type(value), "scipy.sparse", "csr_matrix") or is_a(type(value), "scipy.sparse", "csr_array")


def _is_an_integer(row: Any) -> bool:
    return isinstance(row, (int, np.integer)) or (_is_an_array(row) and len(row) == 1 and "int" in str(row.dtype))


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
    """Give a record of any kind as a list, and a path as text."""
    if is_a(type(row), "pyarrow", "Scalar"):
        row = row.as_py()
    if _is_of_pandas(row) or (type(row) is np.ndarray and row.dtype.hasobject):
        return row.tolist()
    if isinstance(row, dict):
        return list(row.values())
    if isinstance(row, (PurePath, np.str_)):
        return str(row)
    if dataclasses.is_dataclass(row):  # which may have slots
        return [getattr(row, field.name, None) for field in dataclasses.fields(row)]
    return row if _is_an_array(row) else list(attributes_of(row).values()) or row
