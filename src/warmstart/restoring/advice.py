"""What to tell someone whose file does not fit."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass, field

from warmstart.errors import printable
from warmstart.frameworks.plan.plan import Plan
from warmstart.frameworks.plan.records import FillArray, HandOver, NewArray


@dataclass(frozen=True, slots=True)
class Guess:
    """An `at` or a `rename` under which more of the file finds a place, and the plan that it leads to."""

    argument: str
    plan: Plan
    condition: str = ""  # what the user has to know before following it
    rivals: list[str] = field(default_factory=list)  # the other branches that fit as well


@dataclass(frozen=True, slots=True)
class Lookalikes:
    """The names of two tensors without partners, which may be one tensor that was renamed."""

    saved: str
    live: str


@dataclass(frozen=True, slots=True)
class Advice:
    """Each part has been tried on the state, together with those before it."""

    guess: Guess | None = None
    cast: bool = False
    lookalikes: Lookalikes | None = None
    optional: list[str] | None = None


def sentences(plan: Plan, advice: Advice) -> list[str]:
    guess, found = advice.guess, []
    if guess is not None:
        found.append(_about_guess(guess))
    elif not plan.usable_names():
        branch = "`at` to read from a branch of the file, or " if plan.request.takes_at else ""
        found.append(f"Nothing fits. Pass {branch}`rename` to map the file's names.")
    if advice.cast:
        opening = "With it, pass" if guess else "Pass"
        found.append(f"{opening} cast=True to convert to the state's dtypes: without it, a restore never rounds.")
    if advice.lookalikes is not None:
        theirs, ours = printable(advice.lookalikes.saved), printable(advice.lookalikes.live)
        found.append(f"The file's {theirs} may be the state's {ours}. Map all names that have changed with `rename`.")
    if advice.optional is not None:
        opening = (
            "Only if they have not, leave what differs as it is:"
            if advice.lookalikes
            else "To leave what differs as it is,"
        )
        found.append(f"{opening} {'also pass' if guess else 'pass'} optional={as_source(advice.optional)}.")
    if guess is None and plan.request.strict and plan.usable_names() and plan.lasting_findings():
        tensors = {record.name for record in plan.records if isinstance(record, (FillArray, NewArray, HandOver))}
        rest = f"the other {len(tensors)} tensors" if len(tensors) > 1 else "the rest"
        found.append(f"With strict=False, a restore takes {rest} and warns of what differs.")
    return found


def _about_guess(guess: Guess) -> str:
    opening = f"{guess.condition}, pass" if guess.condition else "Pass"
    outcome = f"{len(guess.plan.usable_names())} names fit" if guess.plan.findings else "the file fits"
    rivals = f" So it would with the branch {' or '.join(map(as_source, guess.rivals))}." if guess.rivals else ""
    return f"{opening} {guess.argument}: then {outcome}.{rivals}"


def as_source(value: str | Iterable[str] | dict[str, str]) -> str:
    """Spell names as a Python literal that is safe to print and to paste."""
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False) if value.isprintable() else ascii(value)
    if isinstance(value, dict):
        return "{" + ", ".join(f"{as_source(old)}: {as_source(new)}" for old, new in value.items()) + "}"
    return "[" + ", ".join(map(as_source, value)) + "]"
