"""Tells whether a loader has the same random selection of samples as the job that saved.

A split that has no seed differs at each start, and a job that resumed on it would train on its validation samples. It
cannot be put back, since its other parts are out of the loader's reach.
"""

from __future__ import annotations

import itertools
import operator
import sys
from collections.abc import Iterator
from typing import Any

from warmstart.frameworks.arrays import is_a
from warmstart.frameworks.data.parts import is_a_stream, own_state, reachable
from warmstart.frameworks.data.snapshots import digest

SELECTION_KEY = "warmstart.selection"
_PROBES = 16  # so many indices tell two shuffles apart, however long those are
_LEAST_DRAWN_SEED = 2**32  # torch takes 64 random bits if it is given no seed, and people choose smaller ones


class Selection:
    """A program may change its indices as it trains, so they count both as they were at first and as they are now."""

    def __init__(self, loader: Any) -> None:
        self._holders = list(_holders_in(loader))
        self._first = self._digests()
        self._seed = _drawn_seed() if self._first else None

    def _digests(self) -> list[str]:
        return sorted({digest(probes) for probes in map(_probes_of, self._holders) if _may_be_drawn(probes)})

    def state(self) -> dict[str, Any]:
        """Give the entry to add to a position, if there is a selection."""
        return (
            {SELECTION_KEY: {"first": self._first, "now": self._digests(), "seed": self._seed}} if self._first else {}
        )

    def misfit(self, position: Any) -> str | None:
        saved = position.get(SELECTION_KEY)
        if saved is None or not self._first:
            return None
        pairs = itertools.product([saved["first"], saved["now"]], [self._first, self._digests()])
        if any(_agree(set(then), set(now)) for then, now in pairs):
            return None
        reason = (
            "was saved for another split or shuffle of the dataset, as when that has no seed. With the new one, the "
            "job may train on its validation samples, and validate on samples that it has trained on"
        )
        if saved["seed"] is None or not any(map(_may_be_torchs, self._holders)):
            return reason
        seeding = f"torch.manual_seed({saved['seed']:d})"
        return f"{reason}. If `random_split` or `torch.randperm` drew the old one, begin the script with `{seeding}`"

    def load(self, position: Any) -> None:
        if self._first and (saved := position.get(SELECTION_KEY)) is not None:
            self._first, self._seed = saved["first"], saved["seed"]


def was_unseeded(position: Any) -> bool:
    """Tell whether the job that made a position's selection had left torch without a seed."""
    return SELECTION_KEY in position and position[SELECTION_KEY]["seed"] is not None


def _agree(then: set[str], now: set[str]) -> bool:
    """One may have more than the other, since another sampler or wrapper shows more of what it holds."""
    return bool(then and now) and (then <= now or now <= then)


def _may_be_drawn(probes: list[int]) -> bool:
    """Evenly spaced indices are a range, which the program has chosen."""
    return len({after - before for before, after in itertools.pairwise(probes)}) > 1


def _may_be_torchs(holder: Any) -> bool:
    kind = type(_indices_of(holder))
    return kind is list or is_a(kind, "torch", "Tensor")


def _drawn_seed() -> int | None:
    seed: int = sys.modules["torch"].initial_seed()
    return seed if seed >= _LEAST_DRAWN_SEED else None


def _holders_in(loader: Any) -> Iterator[Any]:
    """What has a state or is told its epoch may set its indices by itself, so nothing within it counts."""
    loader = getattr(loader, "base_dataloader", loader)  # of accelerate's wrapper
    if not is_a(type(loader), "torch.utils.data", "DataLoader") or is_a_stream(loader.dataset):
        return
    for root in (loader.dataset, loader.sampler, loader.batch_sampler):
        left_alone: tuple[str, ...] = ()
        for name, part in reachable(root):
            if f"{name}.".startswith(left_alone):
                continue
            if hasattr(type(part), "set_epoch") or own_state(part) is not None:
                left_alone += (f"{name}.",)
            elif _indices_of(part) is not None:
                yield part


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
