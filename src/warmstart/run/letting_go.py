"""Refuses a JAX tree that the program and its Run each keep to themselves.

The Run would then save the first tree for ever, or the program would never see the one that was restored.
"""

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
        self._out_of_reach: Path | None = None  # a restored array that only `run.state` leads to
        self._restored: weakref.ref[Any] | None = None  # that array

    def before_resume(self) -> None:
        self._out_of_reach, self._holder.is_read = None, False
        if "jax" not in sys.modules or not (arrays := self._arrays()):
            return
        held = self._held_paths()
        if not self._holder.is_used:
            branches = {path: [ref for at, ref in arrays if at[: len(path)] == path] for path in held}
            self._held = {path: refs for path, refs in branches.items() if refs}
        filled = {path for path, branch in _branches(self._holder.state, ()) if _shows_a_restore(branch, path in held)}
        unseen = (at for at, _ in arrays if not any(at[:length] in filled for length in range(len(at))))
        self._out_of_reach = next(unseen, None)

    def after_resume(self, *, has_restored: bool) -> None:
        self._resumed = [ref for _, ref in self._arrays()] if self._held else []
        if not has_restored:  # a program may read the state only if there was a step to resume
            self._out_of_reach = None
        self._restored = None if self._out_of_reach is None else dict(self._arrays()).get(self._out_of_reach)

    def check_is_taken_up(self) -> None:
        """Raise if the program has put a tree of its own in the place of a restored one that it has never seen."""
        if self._restored is None or self._out_of_reach is None:
            return
        if self._holder.is_read:
            self._restored = None
        elif self._restored() is None:
            raise Error(
                f"the program has assigned run.state without reading it since the resume, so it trains on without the "
                f"restored {printable(name_of(self._out_of_reach))!r}. JAX's arrays cannot be filled in place. Read "
                "the tree from run.state after the resume. Nothing has been saved since."
            )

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


def _shows_a_restore(branch: Any, is_held: bool) -> bool:
    """Tell whether a restore fills it in place, where the program may see that."""
    if isinstance(branch, (dict, list)):
        return is_held
    is_frozen = getattr(getattr(branch, "__dataclass_params__", None), "frozen", False)
    return not (is_frozen or isinstance(branch, tuple))


def _address(ref: weakref.ref[Any]) -> int | None:
    return None if ref() is None else id(ref())


def _branches(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    yield path, value
    if len(path) < _DEEPEST and isinstance(value, (dict, list, tuple)):
        for key, part in parts_of(value):
            yield from _branches(part, (*path, key))
