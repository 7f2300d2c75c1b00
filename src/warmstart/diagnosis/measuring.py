"""Measures each tensor's size, and its change, across a series of checkpoints. Each byte is read once."""

from __future__ import annotations

import contextlib
import itertools
import math
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmstart.core import workers
from warmstart.core.storage import Storage
from warmstart.core.tensor import Tensor
from warmstart.engine import scanning
from warmstart.engine.fill import threads_for
from warmstart.engine.gather import Gatherer
from warmstart.engine.progress import ProgressCounter
from warmstart.engine.reader import Reader
from warmstart.engine.scanning import NotFinite, Slot
from warmstart.errors import CorruptError
from warmstart.memory import staging
from warmstart.memory.numbers import Sample, sum_squares


@dataclass(slots=True)
class Measure:
    """Of the finite values alone, but for the count of the others."""

    squares: float = 0.0
    squared_changes: float | None = None  # None if the checkpoint before has no such tensor
    not_finite: NotFinite = field(default_factory=NotFinite)

    def add(self, other: Measure) -> None:
        self.squares += other.squares
        if other.squared_changes is not None:
            self.squared_changes = (self.squared_changes or 0.0) + other.squared_changes
        if any(other.not_finite):
            self.not_finite = self.not_finite.plus(other.not_finite)


@dataclass(slots=True, eq=False)
class Subject:
    """An open checkpoint, and what is found in it."""

    tensors: dict[str, Tensor]
    reader: Reader
    measures: dict[str, Measure] = field(default_factory=dict)
    damage: CorruptError | None = None  # if set, the measures mean nothing, and nor do the next subject's changes


class _Sweep(NamedTuple):
    slots: list[Slot]
    tensors: list[dict[str, Tensor]]  # what each subject has of them


def measure(subjects: Sequence[Subject], counter: ProgressCounter) -> None:
    """Take one block through all the checkpoints, and then the next. So the earlier values are always at hand."""
    gatherers = [Gatherer(subject.reader) for subject in subjects]
    lock = threading.Lock()

    def take(task: _Sweep, number: int, buffer: Storage) -> None:
        subject, tensors = subjects[number], task.tensors[number]
        earlier = task.tensors[number - 1] if number else {}
        here, there = (0, staging.BLOCK_BYTES) if number % 2 else (staging.BLOCK_BYTES, 0)  # the halves take turns
        slots = [slot for slot in task.slots if slot.name in tensors]
        with _noting_damage(subject):
            scanning.bring(slots, tensors, gatherers[number], buffer, here)
        samples = [
            Sample(tensors[name].dtype, at + here, nbytes, at + there if name in earlier else None)
            for name, _, nbytes, at in slots
        ]
        measures = list(_measures_of(buffer, samples))
        with lock:
            for slot, each in zip(slots, measures):
                subject.measures.setdefault(slot.name, Measure()).add(each)
        counter.advance(sum(slot.nbytes for slot in slots))

    def work(task: _Sweep) -> None:
        with staging.borrowed() as buffer:
            for number in range(len(subjects)):
                take(task, number, buffer)

    threads = max(threads_for(list(each.tensors.values()), each.reader, workers.THREADS) for each in subjects)
    counter.run(work, list(_tasks_of(subjects)), 1 if any(each.reader.is_sequential for each in subjects) else threads)
    for subject in subjects:
        with _noting_damage(subject):
            subject.reader.settle()


@contextlib.contextmanager
def _noting_damage(subject: Subject) -> Iterator[None]:
    try:
        yield
    except CorruptError as error:
        subject.damage = error


def _tasks_of(subjects: Sequence[Subject]) -> Iterator[_Sweep]:
    """A name that changes its shape or dtype is another tensor from there on, and is left for a further round."""
    left = [dict(subject.tensors) for subject in subjects]
    while models := {name: tensor for tensors in left for name, tensor in tensors.items()}:
        taken = [
            {name: tensors.pop(name) for name, tensor in list(tensors.items()) if _are_alike(tensor, models[name])}
            for tensors in left
        ]
        yield from (_Sweep(slots, taken) for slots in scanning.tasks_of(models))


def _are_alike(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and first.dtype == second.dtype


def _measures_of(buffer: Storage, samples: list[Sample]) -> Iterator[Measure]:
    for sample, sums in zip(samples, sum_squares(buffer, samples)):
        if sums is not None and math.isfinite(sums.squares + sums.squared_changes):
            yield Measure(sums.squares, None if sample.earlier_at_bytes is None else sums.squared_changes)
        else:
            yield _measure_with_numpy(buffer, sample)


def _measure_with_numpy(buffer: Storage, sample: Sample) -> Measure:
    dtype, at_bytes, nbytes, earlier_at_bytes = sample
    before = () if earlier_at_bytes is None else scanning.wide_values(buffer, dtype, earlier_at_bytes, nbytes)
    total = Measure()
    with np.errstate(all="ignore"):
        for values, earlier in itertools.zip_longest(scanning.wide_values(buffer, dtype, at_bytes, nbytes), before):
            changes = None if earlier is None else _finite_squares(values - earlier)
            total.add(Measure(_finite_squares(values), changes, scanning.count_not_finite(values)))
    return total


def _finite_squares(values: NDArray[Any]) -> float:
    is_finite = np.isfinite(values)
    parts = (values if is_finite.all() else values[is_finite]).view(np.float64)
    return float(np.square(parts).sum())
