"""Refuses a JAX tree whose updates the program keeps to itself, so that a Run would save the first one for ever."""

from __future__ import annotations

import sys
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Any

from warmstart.errors import Error, printable
from warmstart.frameworks.contents import Contents, Kind, Path, is_a, name_of, parts_of
from warmstart.run.holder import Holder

_DEEPEST = 3


class LettingGo:
    """Weights that stand still prove nothing, as in a warm-up. The program must also have dropped what it had held."""

    def __init__(self, holder: Holder) -> None:
        self._holder = holder
        self._held: dict[Path, list[weakref.ref[Any]]] = {}  # before the resume, each with the arrays that it had
        self._resumed: list[weakref.ref[Any]] = []

    def before_resume(self) -> None:
        if "jax" in sys.modules and not self._holder.is_used and (arrays := self._arrays()):
            branches = {path: [ref for at, ref in arrays if at[: len(path)] == path] for path in self._held_paths()}
            self._held = {path: refs for path, refs in branches.items() if refs}

    def after_resume(self) -> None:
        self._resumed = [ref for _, ref in self._arrays()] if self._held else []

    def check(self, *, is_saving: bool) -> None:
        """Until a save, a program that holds the state itself may yet put its tree there."""
        if not self._held:
            return
        now = [ref for _, ref in self._arrays()]
        if self._holder.is_used or list(map(_address, now)) != list(map(_address, self._resumed)):
            self._held = {}
            return
        held, alive = self._held_paths(), {None, *map(_address, now)}
        for path, arrays in self._held.items() if is_saving or () not in held else ():
            is_within_reach = any(path[:length] in held for length in range(bool(path), len(path) + 1))
            if not is_within_reach and alive.issuperset(map(_address, arrays)):
                what = f"the state's {printable(name_of(path))!r}" if path else "the state"
                raise Error(
                    f"the program has let go of {what}, and has never used run.state, so every step would hold the "
                    "untrained arrays. JAX makes new ones at each update. Read the tree from run.state after the "
                    "resume, and assign each new one, as in run.state = update(run.state)."
                )

    def _arrays(self) -> list[tuple[Path, weakref.ref[Any]]]:
        floats = Contents(self._holder.state).parts[Kind.FLOATS]
        return [(path, weakref.ref(array)) for path, array in floats if is_a(array, "jax", "Array")]

    def _held_paths(self) -> set[Path]:
        """Find the branches to which there are more references than the state's own."""
        unheld_state = [object()]  # whose count of references the others are measured against
        branches = [*_branches(self._holder.state, ()), ((), unheld_state[0])]
        inner = Counter(id(branch) for _, branch in branches)  # each is also held once by this list
        *counts, unheld = [sys.getrefcount(branch) - 2 * inner[id(branch)] for _, branch in branches]
        return {path for (path, _), count in zip(branches, counts) if count > unheld}


def _address(ref: weakref.ref[Any]) -> int | None:
    return None if ref() is None else id(ref())


def _branches(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    yield path, value
    if len(path) < _DEEPEST and isinstance(value, (dict, list, tuple)):
        for key, part in parts_of(value):
            yield from _branches(part, (*path, key))
