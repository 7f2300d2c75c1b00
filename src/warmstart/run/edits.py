"""Makes a script's edits win over the hyperparameters that a step has saved.

A saved value cannot tell an edit from progress: a rate of 0.01 may be what a schedule has made of 0.1. So a step also
records the hyperparameters as its script made them, and a restore compares those with what this script has made.

The saved values win where there is nothing to compare: in a checkpoint without a record of the script's, for an
optimizer or a group that the job made along the way, and for an object that has already stepped or been restored. An
edit that cannot take effect needs a new run, with the step as its `start_from` and the object in `ignore`.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from warmstart import log
from warmstart.core.index import Index
from warmstart.core.patterns import Patterns
from warmstart.errors import MismatchError
from warmstart.frameworks.contents import Contents
from warmstart.frameworks.edits.contracts import CannotTakeEffect, Edit, Hyperparameters, Occasion
from warmstart.frameworks.edits.finding import Holder, holders_in, optimizers_in
from warmstart.frameworks.edits.records import paired
from warmstart.frameworks.edits.settings import Plain
from warmstart.ranks.coordinator import Coordinator
from warmstart.restoring.restore import Options

_MOST_LISTED = 20

# What any Run has saved or restored. Plain SGD, or an early stopper, has no state that would show that.
_used: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class _Noted(NamedTuple):
    holder: Holder | None  # None unless it is an optimizer, which a restore never replaces
    values: Hyperparameters


class Edits:
    """A Run's hyperparameters, by the names of the objects that have them."""

    def __init__(self, ranks: Coordinator) -> None:
        self._ranks = ranks
        self._noted: dict[str, _Noted] = {}
        self._is_marked = False
        self.changes: list[str] = []  # that the last restore was given, on any rank

    def note(self, state: Any, *, again: bool) -> None:
        """Take the hyperparameters of each object that is new, or `again` of all that are still as they were made."""
        before, self._noted = self._noted, {}
        for name, holder in holders_in(state).items():
            known = before.get(name)
            if known is not None and known.holder is not None and not holder.is_same_as(known.holder):
                known = None
            if known is None or again:
                values = holder.note()
                values.is_as_made &= not any(id(part) in _used for part in holder.parts)
                if known is None or values.is_as_made:
                    known = _Noted(holder if values.kind == "optimizer" else None, values)
            self._noted[name] = known

    def record(self, state: Any) -> dict[str, Plain]:
        """An optimizer or a scheduler that the job has put in another's place has no record."""
        if not self._is_marked:
            self._mark_as_used(holders_in(state))
        has_optimizers = any(noted.holder for noted in self._noted.values())
        live = dict(optimizers_in(state, Contents(state))) if has_optimizers else {}
        entries = {}
        for name, (holder, values) in self._noted.items():
            if (holder is None or holder.is_same_as(live.get(name))) and (record := values.record()) is not None:
                entries[name] = {"kind": values.kind, "mark": values.mark, "values": record}
        return entries

    def _mark_as_used(self, holders: dict[str, Holder]) -> None:
        self._is_marked = True
        for part in (part for holder in holders.values() for part in holder.parts):
            with contextlib.suppress(TypeError):  # a tuple of optax's, which has its own count
                _used[id(part)] = part

    @contextlib.contextmanager
    def restoring(self, state: Callable[[], Any], saved: Plain, index: Index, options: Options) -> Iterator[None]:
        """Surround a restore, on every rank. `saved` is the step's record, if it has one."""
        source, step = index.name, index.details.step or 0
        with self._ranks.stage():
            self.note(state(), again=False)
            edits = self._planned(saved or {}, source, Occasion(step, Patterns(options.ignore).cover), options)
        yield
        with self._ranks.stage():
            restored = holders_in(state())
            for name, edit in edits.items():
                if name in restored:
                    edit.apply(restored[name].parts[0])
            self._mark_as_used(restored)
        lines = self._ranks.gather([line for edit in edits.values() for line in edit.changes], list[str])
        self.changes = self._ranks.broadcast(lambda: _shortened([line for each in lines for line in each]), list[str])
        if self.changes and self._ranks.is_first:
            listed = "".join(f"\n  {line}" for line in self.changes)
            log.logger.warning("the script has been edited since %s, and these edits take effect:%s", source, listed)

    def _planned(self, saved: dict[str, Plain], source: str, occasion: Occasion, options: Options) -> dict[str, Edit]:
        entries, edits = list(saved.values()), {}
        order = paired(
            [(name, noted.values.mark) for name, noted in self._noted.items()],
            [(name, entry["mark"]) for name, entry in saved.items()],
            by_order=options.rename is not None,
        )
        for (name, (_, values)), at in zip(self._noted.items(), order):
            record = entries[at]["values"] if at is not None and entries[at]["kind"] == values.kind else None
            try:
                edits[name] = values.plan(record, occasion)
            except CannotTakeEffect as obstacle:
                raise MismatchError(
                    f"{source} cannot go on with an edit of the script (nothing was changed):\n  {obstacle}.\n"
                    "Take the edit back, or begin a new run with this step as its `start_from`, and name in `ignore` "
                    "the optimizer or the scheduler that is to start afresh."
                ) from obstacle.__cause__
        return edits


def _shortened(lines: list[str]) -> list[str]:
    lines = list(dict.fromkeys(lines))
    if len(lines) > _MOST_LISTED:
        lines[_MOST_LISTED:] = [f"and {len(lines) - _MOST_LISTED} more"]
    return lines
