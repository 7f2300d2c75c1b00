"""What a Run asks of each kind of object that has hyperparameters."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from warmstart.frameworks.edits.settings import Plain


class CannotTakeEffect(Exception):
    """An edit does not fit what the job has done so far. The text says which, and why."""


@dataclass(frozen=True, slots=True)
class Occasion:
    """The restore that an edit is planned for."""

    step: int
    ignores: Callable[[str], bool]


@dataclass(slots=True)
class Edit:
    """What is to be done to one object once it has been restored."""

    apply: Callable[[Any], None]  # takes the restored object, which may be a new one
    changes: list[str] = field(default_factory=list)  # such as "optim: lr was 0.1, is 0.01"


class Hyperparameters(Protocol):
    """Those of one object, as the script made them."""

    kind: str
    mark: str  # by which it is known again if its name in the state changes
    is_as_made: bool  # otherwise it had stepped or been restored when it was first seen, and shows no edit

    def record(self) -> Plain:
        """Give what a step keeps, or None if nothing is known."""

    def plan(self, saved: Plain, occasion: Occasion) -> Edit:
        """Compare with a step's record, which is None if it has none. Change nothing, or raise CannotTakeEffect."""
