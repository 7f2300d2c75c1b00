"""How each layer's norm moves across a series of checkpoints, where it jumps, and where it stops being finite.

It follows rank 0's values, no integers, and of a trainer's checkpoint only the weights. Infinities that a tensor has
from the first step on, as a mask does, are listed and not flagged.
"""

from __future__ import annotations

import contextlib
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from warmstart.core.index import Index
from warmstart.core.tensor import view_key
from warmstart.diagnosis.bookkeeping import is_score_or_setting, rightful_infinities
from warmstart.diagnosis.layers import Layer, layers_of
from warmstart.diagnosis.measuring import Measure, Subject, measure
from warmstart.engine import scanning
from warmstart.engine.progress import Progress, ProgressCounter
from warmstart.engine.reader import Reader
from warmstart.engine.scanning import NotFinite
from warmstart.errors import CorruptError, MismatchError, warn
from warmstart.series.opening import Opened
from warmstart.transforms.counters import is_counter
from warmstart.transforms.stage import Transform

JUMP_FACTOR = 5  # times a layer's usual change
GREAT_FACTOR = 100  # which no hard batch or new learning rate explains
_SIZES = (JUMP_FACTOR, 25, GREAT_FACTOR)  # of jumps. The first of each size is named
_REMEMBERED = 5  # changes, whose median is the usual one
_MOST_OPEN = 16  # checkpoints


class Point(NamedTuple):
    """One checkpoint of a series."""

    step: int
    source: str


class Jump(NamedTuple):
    step: int
    layer: str
    factor: float


@dataclass(slots=True)
class Trace:
    """A layer's figures, with one for each step. None is a step that has no such figure."""

    norms: list[float | None] = field(default_factory=list)
    changes: list[float | None] = field(default_factory=list)  # since the step before, as a share of its norm
    jumps: list[Jump] = field(default_factory=list)
    first_not_finite: int | None = None


@dataclass(slots=True)
class History:
    steps: list[int] = field(default_factory=list)
    layers: dict[str, Trace] = field(default_factory=dict)
    first_jumps: list[Jump] = field(default_factory=list)  # of the first step with any, the likeliest cause first
    later_jumps: list[Jump] = field(default_factory=list)  # of weights, that a lesser first jump must not hide
    first_not_finite: int | None = None
    not_finite: dict[str, NotFinite] = field(default_factory=dict)  # the tensors at that step
    always_infinite: list[str] = field(default_factory=list)  # tensors that have infinities from the start, as masks do
    damaged: dict[int, str] = field(default_factory=dict)  # steps that are left out, and why


@dataclass(slots=True)
class _StepMeasures:
    """What is known of one step."""

    point: Point
    measures: dict[str, Measure]
    layers: dict[str, Layer]
    limits: set[str]  # such as a running minimum, which is infinite whenever it starts anew


class Narrowing(NamedTuple):
    at: str | None = None
    select: list[str] | None = None
    exclude: list[str] | None = None
    depth: int | None = None


def history_of(points: Sequence[Point], options: Narrowing, progress: Progress | None) -> History:
    history = History()
    surveys = _Surveyor(points, options, progress, history.damaged).survey()
    history.steps = [survey.point.step for survey in surveys]
    members: dict[str, dict[str, None]] = {}
    optimizers: set[str] = set()
    for survey in surveys:
        for name, layer in survey.layers.items():
            members.setdefault(layer.name, {})[name] = None
            optimizers.update([layer.name] if layer.is_optimizer else [])
    if surveys and not members and not history.damaged:
        raise MismatchError("these checkpoints have no floating tensors to follow. Run inspect to see the names.")
    news = list(_new_faults(surveys, history.always_infinite))
    for layer_name in sorted(members, key=optimizers.__contains__):
        history.layers[layer_name] = _trace_of(layer_name, list(members[layer_name]), surveys, news)
    for step, faults in zip(history.steps, news):
        if faults:
            history.first_not_finite, history.not_finite = step, faults
            break
    jumps = [jump for trace in history.layers.values() for jump in trace.jumps]
    earliest = next((step for step in history.steps if any(jump.step == step for jump in jumps)), None)
    at_first = [jump for jump in jumps if jump.step == earliest]
    history.first_jumps = sorted(at_first, key=lambda jump: (jump.layer in optimizers, -jump.factor))
    history.later_jumps = _later_jumps([jump for jump in jumps if jump.layer not in optimizers], history.first_jumps)
    return history


def _later_jumps(of_weights: list[Jump], first_jumps: list[Jump]) -> list[Jump]:
    """Choose the first jump of each size, and the first great jump of each layer.

    The greatest alone would not do: once a run diverges, it is in any layer at all.
    """
    in_order = sorted(of_weights, key=lambda jump: (jump.step, -jump.factor))
    chosen = {next((jump for jump in in_order if jump.factor >= size), None) for size in _SIZES}
    chosen.update({jump.layer: jump for jump in reversed(in_order) if jump.factor >= GREAT_FACTOR}.values())
    return [jump for jump in in_order if jump in chosen and jump not in first_jumps[:1]]


class _Surveyor:
    """Keeps a few steps open at a time. Each batch starts with the last sound step of the one before."""

    def __init__(
        self, points: Sequence[Point], options: Narrowing, progress: Progress | None, damaged: dict[int, str]
    ) -> None:
        self._points, self._options, self._damaged = list(points), options, damaged
        self._counter = ProgressCounter(progress)
        self._has_warned_of_ranks = False

    def survey(self) -> list[_StepMeasures]:
        done: list[_StepMeasures] = []
        while len(done) < len(self._points):
            first = max(len(done) - 1, 0)
            if (batch := self._measure(self._points[first : first + _MOST_OPEN])) is not None:
                done += batch[len(done) - first :]
            elif done and done[-1].point not in self._points:
                done.pop()
        self._counter.finish()
        return done

    def _measure(self, points: list[Point]) -> list[_StepMeasures] | None:
        """None: a step has been left out, so the batch is to be done again."""
        surveys, subjects = [], []
        with contextlib.ExitStack() as held:
            for point in points:
                try:
                    subject, survey = self._subject_of(point, held.enter_context(Opened(point.source)))
                except CorruptError as error:
                    self._leave_out(point, error)
                    return None
                except FileNotFoundError:
                    warn(f"step {point.step} is left out, because it has been removed meanwhile.")
                    self._leave_out(point, None)
                    return None
                subjects.append(subject)
                surveys.append(survey)
            step_bytes = sum(each.nbytes for subject in subjects for each in subject.tensors.values()) / len(points)
            count = len(self._points)
            self._counter.total_bytes = round(step_bytes * (count + max(count - 2, 0) // (_MOST_OPEN - 1)))
            measure(subjects, self._counter)
        for point, subject in zip(points, subjects):
            if subject.damage is not None:
                self._leave_out(point, subject.damage)
        return None if any(subject.damage for subject in subjects) else surveys

    def _subject_of(self, point: Point, index: Index) -> tuple[Subject, _StepMeasures]:
        if index.details.per_rank_state and not self._has_warned_of_ranks:
            self._has_warned_of_ranks = True
            warn(f"where the ranks of {index.name} saved different values under one name, this follows rank 0's.")
        at, select, exclude, depth = self._options
        tree, tensors = Transform(at, select, exclude).apply(index.tree, index.tensors, index.name)
        floats = scanning.without_ties(scanning.floats_of(index, tensors))
        floats = {name: each for name, each in floats.items() if each.nbytes and not is_counter(name, each)}
        rightful = rightful_infinities(index)
        floats = {name: each for name, each in floats.items() if not is_score_or_setting(rightful.get(view_key(each)))}
        limits = {name for name, each in floats.items() if view_key(each) in rightful}
        subject, layers = Subject(floats, Reader(index)), layers_of(tree, depth)
        return subject, _StepMeasures(point, subject.measures, {name: layers[floats[name]] for name in floats}, limits)

    def _leave_out(self, point: Point, damage: CorruptError | None) -> None:
        self._points.remove(point)
        if damage is not None:
            self._damaged[point.step] = str(damage)


def _new_faults(surveys: list[_StepMeasures], always_infinite: list[str]) -> Iterator[dict[str, NotFinite]]:
    """Yield each step's tensors that hold a NaN, or more infinities than they had at the first step."""
    at_first: dict[str, int] = {}
    for first in surveys[:1]:  # an optimizer has no masks
        at_first = {
            name: first.measures[name].not_finite.inf for name, each in first.layers.items() if not each.is_optimizer
        }
    always_infinite += [name for name, count in at_first.items() if count and name not in surveys[0].limits]
    for survey in surveys:
        counts = {name: survey.measures[name].not_finite for name in survey.layers}
        counts |= {name: counts[name]._replace(inf=0) for name in survey.limits}
        yield {name: count for name, count in counts.items() if count.nan or count.inf > at_first.get(name, 0)}


def _trace_of(layer: str, names: list[str], surveys: list[_StepMeasures], news: list[dict[str, NotFinite]]) -> Trace:
    trace = Trace()
    moves: list[_Change] = []
    for number, (survey, faults) in enumerate(zip(surveys, news)):
        step, measures = survey.point.step, {name: survey.measures[name] for name in names if name in survey.measures}
        if found := [faults[name] for name in names if name in faults]:
            figure = math.nan if any(count.nan for count in found) else math.inf
            trace.norms.append(figure)
            trace.changes.append(figure if number else None)
            trace.first_not_finite = step if trace.first_not_finite is None else trace.first_not_finite
            continue
        trace.norms.append(math.sqrt(sum(each.squares for each in measures.values())) if measures else None)
        changes = {name: each.squared_changes for name, each in measures.items() if each.squared_changes is not None}
        if not changes or any(name in news[number - 1] for name in changes):
            trace.changes.append(None)
            continue
        before = surveys[number - 1]
        move = _Change(math.sqrt(sum(changes.values())), max(abs(step - before.point.step), 1))
        norm_before = math.sqrt(sum(before.measures[name].squares for name in changes))
        trace.changes.append(move.distance / norm_before if norm_before else None if move.distance else 0.0)
        if (factor := _surprise(move, moves, norm_before)) >= JUMP_FACTOR:
            trace.jumps.append(Jump(step, layer, factor))
        moves.append(move)
    return trace


class _Change(NamedTuple):
    distance: float
    steps: int


def _surprise(move: _Change, earlier: list[_Change], norm_before: float) -> float:
    """Give a move as a multiple of the usual one. A layer that has never moved has only its own norm to go by."""
    recent = [each for each in earlier if each.distance][-_REMEMBERED:]
    usual = [each.distance * max(1, move.steps / each.steps) for each in recent]
    yardstick = statistics.median(usual) if usual else norm_before
    return move.distance / yardstick if yardstick else 0.0
