"""Makes the plan for a restore, and looks for the argument that would help when it does not fit."""

from __future__ import annotations

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Iterator
from typing import Any

from warmstart.errors import printable
from warmstart.model.fields import fields
from warmstart.model.tree import BRANCHES, join, key_text
from warmstart.plan.findings import Difference, Finding
from warmstart.plan.plan import Plan, Request
from warmstart.plan.report import Guess, as_source, usable_names
from warmstart.state import aliases
from warmstart.state.classes import Classes
from warmstart.state.walk import StateWalk
from warmstart.transforms.renaming import renamed
from warmstart.transforms.selection import branch

_MOST_BRANCHES = 16
_MOST_PREFIXES = 3
_MOST_NAMES = 24
_MOST_NAMESAKES = 2000


def plan_restore(state: Any, request: Request, known: Classes) -> Plan:
    """Walk the state, and again if the end of the first walk showed something that its start needed to know."""
    barred: dict[str, Finding] = {}
    while True:
        plan = Plan(request, barred)
        walk = StateWalk(plan, known)
        classes_before = len(known.known)
        walk.run(state)
        contested = aliases.conflicts(plan)
        has_learnt = walk.lacked_a_class and len(known.known) > classes_before
        if contested.keys() <= barred.keys() and not has_learnt:
            return plan
        barred = {**barred, **contested}


def better_guess(state: Any, plan: Plan, known: Classes) -> Guess | None:
    """Find an `at` or a `rename` under which more of the file fits the state."""
    best, best_count = None, len(usable_names(plan))
    nothing_fits = best_count == 0
    for old, new in dict.fromkeys(_candidates(plan, nothing_fits)):
        with contextlib.suppress(Exception):  # a wrong guess may upset a hook, which is no news to the caller
            guess = _try(state, plan.request, known, old, new, as_at=plan.request.takes_at and nothing_fits and not new)
            count = len(usable_names(guess.plan))
            if count > best_count or (best is not None and count == best_count and _is_closer(guess, best)):
                best, best_count = guess, count
    return best


def _is_closer(guess: Guess, other: Guess) -> bool:
    return len(guess.plan.findings) < len(other.plan.findings)


def _try(state: Any, request: Request, known: Classes, old: str, new: str, *, as_at: bool) -> Guess:
    if as_at:
        at = join(request.at or None, old)
        narrowed = dataclasses.replace(request, tree=branch(request.tree, old, request.file_name), at=at)
        return Guess(f"at={as_source(at)}", plan_restore(state, narrowed, known))
    moved = dataclasses.replace(request, tree=renamed(request.tree, {old: new}))
    condition = f"If {printable(old)} is now called {printable(new)}" if old and new else ""
    return Guess(f"rename={as_source({old: new})}", plan_restore(state, moved, known), condition)


def _candidates(plan: Plan, nothing_fits: bool) -> Iterator[tuple[str, str]]:
    """Yield a prefix of the file's names, with the one that the state may have in its place."""
    names = {difference: list[str]() for difference in Difference}
    for finding in plan.findings:
        if not finding.is_echo:
            names[finding.difference].append(finding.name)
    namesakes: dict[str, list[str]] = {}
    for name in names[Difference.UNEXPECTED]:
        namesakes.setdefault(name.rpartition(".")[2], []).append(name)
    votes = Counter(
        _prefixes(theirs, ours)
        for ours in names[Difference.MISSING][:_MOST_NAMES]
        for theirs in namesakes.get(ours.rpartition(".")[2], ())[:_MOST_NAMESAKES]
    )
    yield from (prefixes for prefixes, _ in votes.most_common(_MOST_PREFIXES))
    if nothing_fits:
        branches = [key for key, node in fields(plan.request.tree).items() if type(node) in BRANCHES]
        yield from ((key_text(key), "") for key in branches[:_MOST_BRANCHES])


def _prefixes(theirs: str, ours: str) -> tuple[str, str]:
    """Take away the parts with which two names both end."""
    old, new = theirs.split("."), ours.split(".")
    while old and new and old[-1] == new[-1]:
        del old[-1], new[-1]
    return ".".join(old), ".".join(new)
