"""Tells whether `due` may take a snapshot in a loop of the user's own.

Such a loop may bring its state up to date only once it is told to save. A snapshot would then have the number of one
step, and some of the values of an earlier one.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from warmstart.core.tree import PLAIN
from warmstart.errors import printable
from warmstart.frameworks.contents import Path, name_of
from warmstart.frameworks.glimpse import Glimpse, glimpse_of
from warmstart.frameworks.pulse import Pulse

_COUNTERS = {"step", "steps", "global_step", "iter", "iter_num", "iteration"}
_DEEPEST, _MOST_ITEMS = 3, 256


class _Look(NamedTuple):
    step: int
    parts: dict[Path, object]
    weights: Glimpse
    pulse: Pulse

    @classmethod
    def at(cls, step: int, state: Any) -> _Look:
        return cls(step, dict(_parts_of(state, ())), glimpse_of(state), Pulse(state))


class OwnLoop:
    def __init__(self) -> None:
        self._kept: _Look | None = None  # as the state was last resumed, saved or copied
        self._at_due: _Look | None = None
        self.late_part = ""  # one that changed between `due` and the last `save`

    def note_kept(self, step: int, state: Any) -> None:
        self._kept, self._at_due = _Look.at(step, state), None

    def note_due_save(self, step: int, state: Any) -> None:
        self._at_due = _Look.at(step, state)

    def note_save(self, step: int, state: Any) -> None:
        before, now = self._at_due, _Look.at(step, state)
        if before is not None and before.step == step:
            changed = [path for path in now.parts if now.parts[path] != before.parts.get(path)]
            has_other_weights = not before.weights.is_like(now.weights)
            self.late_part = _told(changed[0]) if changed else "the weights" if has_other_weights else ""
        self._kept, self._at_due = now, None

    def doubt(self, step: int, state: Any) -> str:
        """Say what suggests that the state is not that of this step, if anything does."""
        if self.late_part:
            return f"the program changes {self.late_part} between `due` and `save`"
        before, now = self._kept, _Look.at(step, state)
        if before is not None and before.step != step:
            for path, mark in now.parts.items():
                if (
                    path
                    and path[-1] in _COUNTERS
                    and mark == before.parts.get(path)
                    and str(mark).lstrip("-").isdecimal()
                ):
                    return f"{_told(path)} stands still"
            if before.weights.is_like(now.weights) and not before.pulse.has_beaten(state):
                return "the state's weights stand still"
        self._kept = now
        return ""


def _told(path: Path) -> str:
    return f"the state's {printable(name_of(path))!r}" if path else "the state"


def _parts_of(value: Any, path: Path) -> Iterator[tuple[Path, object]]:
    """Give plain values as text, and anything else by its identity."""
    if isinstance(value, (dict, list, tuple)) and len(path) < _DEEPEST:
        yield path, (len(value),)
        for key, part in itertools.islice(value.items() if isinstance(value, dict) else enumerate(value), _MOST_ITEMS):
            yield from _parts_of(part, (*path, key))
    else:
        yield path, repr(value) if type(value) in PLAIN else (type(value), id(value))
