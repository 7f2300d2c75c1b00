"""Finds the arguments under which a file would fit a state. None is suggested before it has been tried."""

from __future__ import annotations

import dataclasses
import glob
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from warmstart.core.fields import fields
from warmstart.core.patterns import Patterns
from warmstart.core.tensor import Shape
from warmstart.core.tree import BRANCHES, join, key_text
from warmstart.errors import MismatchError, printable
from warmstart.frameworks import arrays
from warmstart.frameworks.classes import Classes
from warmstart.frameworks.plan.findings import WHOLE_STATE, Difference
from warmstart.frameworks.plan.plan import Plan, RestoreRequest
from warmstart.restoring.advice import Advice, Guess, Lookalikes, as_source
from warmstart.restoring.globs import globs_for
from warmstart.restoring.planning import plan_restore
from warmstart.transforms.renaming import Trail, renamed
from warmstart.transforms.selection import branch

_MOST_BRANCHES = 16
_MOST_PREFIXES = 4
_MOST_VOTERS = 24
_MOST_GLOBS = 16
_MOST_ROUNDS = 3  # to leave out an optimizer may unsettle its scheduler
_GAINS_PER_MISFIT = 4  # a renamed branch convinces only if it gains more names than this for each that it cannot fit
_USUAL_BRANCHES = ("model", "state_dict", "model_state_dict", "module")


@dataclass(frozen=True, slots=True)
class _Trial:
    """The plan that results if a prefix of the file's names is replaced."""

    old: str
    new: str
    plan: Plan
    usable_count: int


class Adviser:
    def __init__(self, state: Any, known: Classes) -> None:
        self._state, self._known = state, known

    def advise(self, plan: Plan, *, may_guess: bool) -> Advice:
        guess = self._guess(plan) if may_guess else None
        plan = plan if guess is None else guess.plan
        cast = any(finding.dtypes for finding in plan.findings)
        return Advice(guess, cast, _lookalikes(plan), self._optional(plan, cast))

    def _plan(self, request: RestoreRequest) -> Plan | None:
        try:
            return plan_restore(self._state, request, self._known)
        except Exception:  # a wrong guess may upset a hook, which is no news to the caller
            return None

    def _guess(self, plan: Plan) -> Guess | None:
        count = len(plan.usable_names())
        as_at = plan.request.takes_at and not count
        tried = (self._try(plan.request, old, new, as_at) for old, new in dict.fromkeys(_candidates(plan, count)))
        trials = [trial for trial in tried if trial is not None and _is_convincing(trial, count)]
        trials.sort(key=lambda trial: (-trial.usable_count, trial.old not in _USUAL_BRANCHES))
        if not trials:
            return None
        best, *others = trials
        equals = [trial for trial in others if trial.usable_count == best.usable_count]
        rivals = [trial.old for trial in equals if best.new == trial.new or best.old == trial.old]
        if not best.new and not count:
            at, rename = as_source(best.plan.request.at or ""), as_source({best.old: ""})
            argument = f"at={at}" if as_at else f"rename={rename}"
            return Guess(argument, best.plan, rivals=rivals)
        if rivals:
            return None
        condition = f"If {printable(best.old)} is now called {printable(best.new)}" if best.old and best.new else ""
        return Guess(f"rename={as_source({best.old: best.new})}", best.plan, condition)

    def _try(self, request: RestoreRequest, old: str, new: str, as_at: bool) -> _Trial | None:
        trail, at = Trail(), request.at
        try:
            if as_at and not new:
                tree, at = branch(request.tree, old, request.file_name), join(request.at or None, old)
            else:
                tree = renamed(request.tree, {old: new}, trail)
        except MismatchError:  # the new name is taken
            return None
        plan = self._plan(dataclasses.replace(request, tree=tree, at=at, origins=trail.origins))
        return None if plan is None else _Trial(old, new, plan, len(plan.usable_names()))

    def _optional(self, plan: Plan, cast: bool) -> list[str] | None:
        """Find globs with which a strict restore goes ahead, and loses nothing that fits."""
        request, usable = plan.request, plan.usable_names()
        left = [finding.name for finding in plan.lasting_findings()]
        if not left or not usable:
            return None
        for _ in range(_MOST_ROUNDS):
            if WHOLE_STATE in left:
                return None
            is_left = Patterns(map(glob.escape, left)).cover
            spared = {name for name in usable if not is_left(name)}
            old_names = {old for new, old in request.origins.items() if not is_left(new)}
            globs = [*request.optional.globs, *globs_for(left, spared | old_names)]
            if len(globs) > len(request.optional.globs) + _MOST_GLOBS:
                return None
            tried = self._plan(dataclasses.replace(request, cast=cast or request.cast, optional=Patterns(globs)))
            if tried is None:
                return None
            if not tried.findings:
                return globs if spared and spared <= tried.usable_names() else None
            left += [finding.name for finding in tried.findings]
        return None


def _is_convincing(trial: _Trial, count_before: int) -> bool:
    """A branch is not taken for another because a few of their tensors happen to be alike."""
    gained = trial.usable_count - count_before
    if not count_before and not (trial.old and trial.new):
        return gained > 0
    is_in_branch = Patterns(glob.escape(trial.new) or "*").cover
    lasting = trial.plan.lasting_findings()
    misfits = [each for each in lasting if each.difference is not Difference.UNEXPECTED and is_in_branch(each.name)]
    return gained > _GAINS_PER_MISFIT * len(misfits)


@dataclass(frozen=True, slots=True)
class _Loose:
    """A tensor that has no partner on the other side."""

    name: str
    shape: Shape | None

    @property
    def last(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def owner(self) -> str:
        return self.name.rpartition(".")[0]


def _loose_tensors(plan: Plan) -> tuple[list[_Loose], list[_Loose]]:
    """List those of the file, and those of the state."""
    unsettled = {finding.name for finding in plan.findings}
    theirs = [_Loose(name, tensor.shape) for tensor, name in plan.strays.items() if name in unsettled]
    ours = []
    for pairing in plan.pairings:
        adapter = arrays.for_type(type(pairing.live))
        if pairing.saved is None and pairing.name in unsettled and adapter is not None:
            _, shape = adapter.describe(pairing.live) or (None, None)
            ours.append(_Loose(pairing.name, shape))
    return theirs, ours


def _candidates(plan: Plan, usable_count: int) -> Iterator[tuple[str, str]]:
    """Yield a prefix of the file's names, with the one that the state may have in its place."""
    theirs, ours = _loose_tensors(plan)
    voters = ours[:: max(1, len(ours) // _MOST_VOTERS)]
    votes = Counter(
        _prefixes(saved.name, live.name)
        for live in voters
        for saved in theirs
        if live.shape in (None, saved.shape) and saved.last == live.last
    )
    yield from (prefixes for prefixes, _ in votes.most_common(_MOST_PREFIXES))
    if not usable_count:
        branches = [key for key, node in fields(plan.request.tree).items() if type(node) in BRANCHES]
        yield from ((key_text(key), "") for key in branches[:_MOST_BRANCHES])


def _prefixes(theirs: str, ours: str) -> tuple[str, str]:
    """Take away the parts with which two names both end."""
    old, new = theirs.split("."), ours.split(".")
    while old and new and old[-1] == new[-1]:
        del old[-1], new[-1]
    return ".".join(old), ".".join(new)


def _lookalikes(plan: Plan) -> Lookalikes | None:
    """Find a tensor that may only have been renamed, which `optional` would leave untrained."""
    theirs, ours = _loose_tensors(plan)
    for part in ("owner", "last"):
        firsts = {(getattr(saved, part), saved.shape): saved.name for saved in reversed(theirs)}
        for live in ours:
            if (key := (getattr(live, part), live.shape)) in firsts:
                return Lookalikes(firsts[key], live.name)
    return None
