"""A step's metrics: plain numbers and text, given at the save or noted before or after it.

A note belongs to the weights as they are when it is made, and ranks no others.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from warmstart.core.tensor import NO_TRAITS
from warmstart.core.tree import PLAIN, as_mapping
from warmstart.formats.native import codec
from warmstart.formats.native.folder import plain_values
from warmstart.frameworks.glimpse import Glimpse, glimpse_of
from warmstart.series.history import Summary


class Metrics(msgspec.Struct, array_like=True):
    """One rank's, or the mean of all."""

    encoded: bytes
    unranked: list[str]

    @classmethod
    def of(cls, values: Mapping[str, Any], unranked: Collection[str] = ()) -> Metrics:
        return cls(bytes(codec.encode(plain(values), {}, NO_TRAITS)), sorted(unranked))

    def values(self) -> dict[str, Any]:
        return as_mapping(plain_values(msgspec.Raw(self.encoded)))

    @classmethod
    def mean(cls, of_ranks: Sequence[Metrics]) -> Metrics:
        """Average each number over the ranks that have it. Of anything else, the lowest rank's stands."""
        columns: dict[str, list[Any]] = {}
        for each in of_ranks:
            for name, value in each.values().items():
                columns.setdefault(name, []).append(value)
        means = {
            name: sum(column) / len(column) if all(map(_is_a_number, column)) and len(set(column)) > 1 else column[0]
            for name, column in columns.items()
        }
        return cls.of(means, {name for each in of_ranks for name in each.unranked})


class Score(msgspec.Struct, array_like=True):
    step: int  # whose weights were judged
    metrics: Metrics


class LateNotes(msgspec.Struct, array_like=True):
    """What has been noted of a step since it was saved or resumed."""

    call: int  # that saved or resumed it
    metrics: Metrics


class _Note(NamedTuple):
    value: Any
    weights: Glimpse | None  # None is weights that have gone
    is_placed: bool  # it has gone to the save before it

    def is_of(self, weights: Glimpse) -> bool:
        return self.weights is not None and self.weights.is_like(weights)


class _Saved(NamedTuple):
    step: int
    call: int
    weights: Glimpse
    ranked: Collection[str]


class Notes:
    def __init__(self) -> None:
        self._waiting: dict[str, _Note] = {}  # for the next save
        self._saved: _Saved | None = None  # while the weights may still be that step's
        self._of_the_save: dict[str, _Note] = {}
        self._late: dict[str, Any] = {}
        self._late_call = 0
        self._all_late: tuple[int, dict[str, Any]] = -1, {}  # a step, with all that was noted of it after its save
        self._of_this_step: set[str] = set()
        self._of_the_step_before: Collection[str] | None = None  # None before a run's very first step has ended
        self.dropped: set[str] = set()  # the numbers that the last save was not ranked by

    def start_from(self, step: int, call: int, state: Any, head: Summary | None) -> None:
        self._waiting, self._of_this_step, self._of_the_step_before = {}, set(), () if step else None
        self._saved, self._of_the_save, self._all_late = None, {}, (-1, {})
        if head is not None:
            self.note_save(step, call, Metrics.of(head.metrics(), head.unranked), glimpse_of(state))

    def add(self, metrics: Mapping[str, Any], state: Any) -> None:
        values, weights, saved = _as_they_are_now(metrics), glimpse_of(state), self._saved
        if saved is not None and not saved.weights.is_like(weights):
            saved = self._saved = None
        for name, value in values.items():
            is_late = saved is not None and name not in saved.ranked
            self._waiting[name] = _Note(value, weights, is_late)
            if saved is not None and is_late:
                self._late[name], self._late_call = value, saved.call
                self._all_late[1][name] = value
        self._of_this_step.update(values)

    def take_late(self) -> LateNotes | None:
        late, self._late = self._late, {}
        return LateNotes(self._late_call, Metrics.of(late)) if late else None

    def unsaved(self) -> dict[str, Any]:
        """Give what the disk may yet lack, and a job that goes on from a snapshot will not note again."""
        step, late = self._all_late
        text = {name: note.value for name, note in self._waiting.items() if type(note.value) is str}
        return {"step": step, "late": plain(late), "text": text} if late or text else {}

    def take_back(self, unsaved: Mapping[str, Any], head: Summary | None, call: int) -> None:
        self._waiting |= {name: _Note(value, None, False) for name, value in unsaved.get("text", {}).items()}
        if head is not None and unsaved.get("step") == head.step:
            self._all_late, self._late_call = (head.step, dict(unsaved["late"])), call
            self._late = {name: value for name, value in unsaved["late"].items() if name not in head.scores()}

    def has_moved(self, state: Any) -> bool:
        """Tell whether the weights have changed since the last save or resume."""
        return self._saved is None or not self._saved.weights.is_like(glimpse_of(state))

    def end_step(self, step: int, state: Any, watched: Collection[str]) -> Score | None:
        """Give what this step has noted of some metrics, unless they are noted in every step."""
        before, now = self._of_the_step_before, self._of_this_step
        self._of_the_step_before, self._of_this_step = now, set()
        if self._saved is not None and self._saved.step != step:
            self._saved = None
        rare = [name for name in watched if name in now and before is not None and name not in before]
        if not (notes := {name: self._waiting[name] for name in rare if name in self._waiting}):
            return None
        weights = glimpse_of(state)
        fresh = {name: note for name, note in notes.items() if note.is_of(weights)}
        values = {name: note.value for name, note in (fresh or notes).items()}
        return Score(step if fresh else step - 1, Metrics.of(values))

    def for_a_save(self, state: Any, given: Mapping[str, Any]) -> tuple[Metrics, Glimpse]:
        """A number of other weights only describes the save, and only if it is from the save's own training step."""
        weights, values, unranked = glimpse_of(state), {}, set()
        recent = self._of_this_step or self._of_the_step_before or ()
        self.dropped = set()
        for name, note in self._waiting.items():
            value = plain({name: note.value})[name]
            if name in given or not _is_a_number(value) or note.is_of(weights):
                values[name] = value
            elif not note.is_placed:
                self.dropped.add(name)
                if name in recent:
                    values[name] = value
                    unranked.add(name)
        return Metrics.of({**values, **given}, unranked), weights

    def note_save(self, step: int, call: int, metrics: Metrics, weights: Glimpse) -> None:
        ranked = metrics.values().keys() - {*metrics.unranked}
        self._waiting, self._saved = {}, _Saved(step, call, weights, ranked)
        self._all_late = step, {}
        self._of_the_save = {
            name: _Note(value, weights if name in ranked else None, False) for name, value in metrics.values().items()
        }

    def carry_over(self) -> None:
        """Offer the last save's metrics to another save of the same step."""
        self._waiting = self._of_the_save | self._waiting
        self._of_this_step.update(self._waiting.keys() & {*self._of_the_save, *(self._of_the_step_before or ())})


def _is_a_number(value: Any) -> bool:
    return type(value) in (int, float)


def plain(metrics: Mapping[str, Any]) -> dict[str, Any]:
    values = {}
    for name, value in metrics.items():
        try:
            values[name] = value.item() if hasattr(value, "item") else value
        except (ValueError, RuntimeError):
            values[name] = value
        if not isinstance(name, str) or type(values[name]) not in PLAIN - {bytes, complex}:
            raise TypeError(
                f"metric {name!r} must be one number or a string, under a string name. Put it in the state."
            )
    return values


def _as_they_are_now(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Fix the values as they are now. A tensor on a GPU is copied there, since reading it would stall each step."""
    lazy = {name: value.detach().clone() for name, value in metrics.items() if _is_on_a_torch_device(value)}
    return plain({name: value for name, value in metrics.items() if name not in lazy}) | lazy


def _is_on_a_torch_device(value: Any) -> bool:
    return getattr(value, "is_cpu", True) is False and value.numel() == 1
