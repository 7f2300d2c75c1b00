"""Tells whether a job has the same random selection of samples as the job that saved.

A split that has no seed differs at each start, and a job that resumed on it would train on its validation samples. It
cannot be put back, since its other parts are out of the loader's reach.
"""

from __future__ import annotations

import itertools
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from warmstart.errors import warn
from warmstart.frameworks.arrays import is_a
from warmstart.frameworks.data.columns import Column, rows_in
from warmstart.frameworks.data.parts import attributes_of, is_a_stream, length_of, own_state, reachable
from warmstart.frameworks.data.snapshots import digest
from warmstart.frameworks.plain import is_data_loader

SELECTION_KEY = "warmstart.selection"
_NOTED = "_warmstart_selection"
_PROBES = 16  # so many indices tell two shuffles apart, however long those are
_MOST_COLUMNS = 8
_SECONDS_TO_SEARCH = 3  # for samples that are not where they were
_LEAST_DRAWN_SEED = 2**32  # torch takes 64 random bits if it is given no seed, and people choose smaller ones
_HARM = "A job on another split may train on its validation samples, and validate on samples that it has trained on"


class Selection:
    """A split holds indices, or copies of its samples.

    A program may change either as it trains, so they count both as they were at first and as they are now.
    """

    def __init__(self, datasets: Sequence[Any], samplers: Sequence[Any] = (), *, seed: int | None = None) -> None:
        """`seed` is the `drawn_seed` of the time of the split, if torch has been given another since."""
        datasets = [each for each in datasets if not is_a_stream(each)]
        parts = list(_walk([*datasets, *samplers], stops_at=_may_set_its_samples))
        self._lengths = [length_of(each) for each in datasets]
        self._holders = [part for part in parts if _indices_of(part) is not None]
        self._columns = list(itertools.islice(_columns_in(parts, self._lengths), _MOST_COLUMNS))
        self._first, self._seed = self._now(), seed or drawn_seed()

    @classmethod
    def of(cls, data: Any) -> Selection:
        """Give that of a DataLoader, or of those that a wrapper holds."""
        loaders = [part for part in _walk(data, stops_at=_hides_its_loaders) if is_data_loader(type(part))]
        samplers = [each for loader in loaders for each in (loader.sampler, loader.batch_sampler)]
        return cls([loader.dataset for loader in loaders], samplers)

    def _now(self) -> dict[str, list[str]]:
        indices = {digest(probes) for probes in map(_probes_of, self._holders) if _may_be_drawn(probes)}
        return {"indices": sorted(indices), "samples": [column.now for column in self._columns]}

    def state(self) -> dict[str, Any]:
        """Give the entry to add to a position, if there is a selection."""
        if not any(self._first.values()):
            return {}
        entry = {"lengths": self._lengths, "seed": self._seed, "first": self._first}
        now = self._now()
        return {SELECTION_KEY: entry if now == self._first else entry | {"now": now}}

    def leave_out(self, state: Any) -> None:
        """Pass over the indices and samples that stand in a state, since its restore brings them back."""
        restored = {id(part) for part in _walk(state, stops_at=lambda part: bool(attributes_of(part)))}
        holders = [holder for holder in self._holders if id(_indices_of(holder)) not in restored]
        columns = [column for column in self._columns if id(column.rows) not in restored]
        if len(holders) < len(self._holders) or len(columns) < len(self._columns):
            self._holders, self._columns = holders, columns
            self._first = self._now()

    def misfit(self, position: Any) -> str | None:
        """Say so if the samples are known to be drawn anew from the same pool."""
        if self._has_other_indices(position):
            may_be_torchs = any(map(_may_be_torchs, self._holders))
        elif self._has_shuffled(position, self._unexplained_columns(position)):
            may_be_torchs = any(column.is_a_tensor for column in self._columns)
        else:
            return None
        reason = (
            f"was saved for another split or shuffle of the dataset. {_HARM}. Give what draws it a seed of its own, "
            "such as a `generator` or a `random_state`, and sort any list of files, before you begin a run"
        )
        if not may_be_torchs or not was_unseeded(position):
            return reason
        seeding = f"torch.manual_seed({position[SELECTION_KEY]['seed']:d})"
        return f"{reason}. If `random_split` or `torch.randperm` drew the old one, begin the script with `{seeding}`"

    def differs(self, position: Any) -> bool:
        """Tell whether the samples or their order may be others. Those that were scaled after a split look new."""
        if not self._is_as_long(position):
            return False
        others = self._other_columns(position)
        are_all_others = bool(others) and len(others) == len(self._columns)
        return are_all_others or self._has_other_indices(position) or self._has_shuffled(position, others)

    def load(self, position: Any, *, warns: bool = True) -> None:
        if warns and self.differs(position):
            warn(
                "the data has other samples than the job that saved, or another order, so this is no exact resume. "
                f"{_HARM}. Give what makes, splits or shuffles the dataset a seed of its own."
            )
        if self._is_as_long(position):
            self._first, self._seed = position[SELECTION_KEY]["first"], position[SELECTION_KEY]["seed"]

    def _is_as_long(self, position: Any) -> bool:
        return SELECTION_KEY in position and bool(position[SELECTION_KEY]["lengths"] == self._lengths)

    def _saved_in(self, position: Any, kind: str) -> list[list[str]]:
        """Give the digests of indices or the probes of samples, at first and at the save, if they need comparing."""
        saved = position.get(SELECTION_KEY)
        if saved is None or saved["first"] == self._first or not saved["first"][kind]:
            return []
        return [saved[moment][kind] for moment in ("first", "now") if moment in saved]

    def _has_other_indices(self, position: Any) -> bool:
        saved = self._saved_in(position, "indices")
        if not saved or not self._first["indices"] or not self._is_as_long(position):
            return False
        pairs = itertools.product(saved, [self._first["indices"], self._now()["indices"]])
        return not any(_agree(set(then), set(now)) for then, now in pairs)

    def _saved_probes(self, position: Any) -> list[str]:
        return list(itertools.chain(*self._saved_in(position, "samples")))

    def _other_columns(self, position: Any) -> list[Column]:
        saved = self._saved_probes(position)
        return [column for column in self._columns if saved and column.first not in saved and column.now not in saved]

    def _unexplained_columns(self, position: Any) -> list[Column]:
        """Beside samples that are where they were, a column as long can only be an order of them, or a list aside."""
        others = self._other_columns(position)
        settled = {len(column) for column in self._columns if column not in others and column.identifies_samples}
        return [column for column in others if len(column) not in settled]

    def _has_shuffled(self, position: Any, columns: list[Column]) -> bool:
        saved = self._saved_probes(position)
        return any(column.has_shuffled(saved, _SECONDS_TO_SEARCH / len(columns)) for column in columns)


def note_selection(loader: Any) -> Selection:
    """Keep it with the loader, for an owner that is made anew at each save. Call this before training."""
    if _NOTED not in vars(loader):
        vars(loader)[_NOTED] = Selection.of(loader)
    return noted_selection(loader)


def noted_selection(loader: Any) -> Selection:
    """One that was never noted is empty: it adds nothing to a position, and fits any."""
    selection: Selection = vars(loader).get(_NOTED) or Selection([])
    return selection


def was_unseeded(position: Any) -> bool:
    """Tell whether the job that made a position's selection had left torch without a seed."""
    return SELECTION_KEY in position and position[SELECTION_KEY]["seed"] is not None


def drawn_seed() -> int | None:
    """Give the seed that torch has taken by itself, if it was given none."""
    seed: int = sys.modules["torch"].initial_seed() if "torch" in sys.modules else 0
    return seed if seed >= _LEAST_DRAWN_SEED else None


def _walk(root: Any, stops_at: Callable[[Any], bool]) -> Iterator[Any]:
    """Give what can be reached, apart from those objects and what is within them."""
    left_alone: tuple[str, ...] = ()
    for name, part in reachable(root):
        if f"{name}.".startswith(left_alone):
            continue
        if stops_at(part):
            left_alone += (f"{name}.",)
        else:
            yield part


def _may_set_its_samples(part: Any) -> bool:
    return hasattr(type(part), "set_epoch") or own_state(part) is not None or is_a_stream(part)


def _hides_its_loaders(part: Any) -> bool:
    is_a_loader = is_data_loader(type(part)) or is_a(type(part), "accelerate.data_loader", "DataLoaderAdapter")
    return not is_a_loader and _may_set_its_samples(part)


def _columns_in(parts: list[Any], lengths: list[int | None]) -> Iterator[Column]:
    inner = {length_of(part) for part in parts if is_a(type(part), "torch.utils.data", "Dataset")}
    for part in parts:
        for rows in rows_in(part, {*lengths, *inner}):
            if not (column := Column(rows)).is_constant:
                yield column


def _agree(then: set[str], now: set[str]) -> bool:
    """One may have more than the other, since another sampler or wrapper shows more of what it holds."""
    return bool(then and now) and (then <= now or now <= then)


def _may_be_drawn(probes: list[int]) -> bool:
    """Evenly spaced indices are a range, which the program has chosen."""
    return len({after - before for before, after in itertools.pairwise(probes)}) > 1


def _may_be_torchs(holder: Any) -> bool:
    kind = type(_indices_of(holder))
    return kind is list or is_a(kind, "torch", "Tensor")


def _indices_of(part: Any) -> Any:
    if any(is_a(type(part), "torch.utils.data", name) for name in ("Subset", "SubsetRandomSampler")):
        return getattr(part, "indices", None)
    if is_a(type(part), "datasets", "Dataset") and part._indices is not None:
        return part._indices.column(0)
    return None


def _probes_of(holder: Any) -> list[int]:
    indices = _indices_of(holder)
    try:
        probes = [indices[at] for at in range(0, len(indices), max(len(indices) // _PROBES, 1))]
        return [probe.as_py() if hasattr(probe, "as_py") else operator.index(probe) for probe in probes]
    except TypeError:  # the dataset has keys of another kind
        return []
