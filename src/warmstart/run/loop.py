"""The options that `Run.loop` takes, and the iterator that it returns."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypedDict, TypeVar

from warmstart.core.patterns import Globs
from warmstart.frameworks.pulse import Pulse
from warmstart.runtime import frames
from warmstart.transforms.renaming import Rename

Item = TypeVar("Item")


class RestoreOptions(TypedDict, total=False):
    """They have no defaults here, because a loop acts on whether any was given."""

    strict: bool
    cast: bool
    ignore: Globs
    optional: Globs
    rename: Rename | None


class ResumeOptions(RestoreOptions, total=False):
    step: int | None


@dataclass(slots=True)
class Position:
    """Where a loop is."""

    step: int  # the one that has been yielded, or is to be
    stop: int
    pulse: Pulse  # as that step began
    is_in_a_step: bool = False
    went_back: bool = False  # in this step, which is then not counted
    is_running: bool = False  # a `for` is in it, and has not been left
    has_ended: bool = False
    has_failed: bool = False  # an exception has left it
    was_trained: bool | None = None  # the step in which it was left, if it is known to have been left


class Loop(Iterator[Item]):
    """The steps that are left. Its length is for progress bars: a preemption or the data's end stops it sooner."""

    def __init__(self, steps: Iterator[Item], position: Position, when_left: Callable[[Position], None]) -> None:
        self._steps, self._position, self._when_left = steps, position, when_left

    def __iter__(self) -> Iterator[Item]:
        """Python closes this at a `break` or an exception, whoever may still hold the loop itself."""
        position, entered = self._position, frames.place_of_the_loop()
        try:
            position.is_running, position.has_failed, position.was_trained = True, False, None
            for step in self._steps:  # noqa: UP028  # `yield from` would close the steps too
                yield step
        except GeneratorExit:
            position.has_failed = not frames.is_left_in_order(entered, frames.place_of_the_loop())
            self._when_left(position)
            raise
        finally:
            position.is_running = False

    def __next__(self) -> Item:
        return next(self._steps)

    def __len__(self) -> int:
        position = self._position
        return max(position.stop - position.step - (position.is_in_a_step and not position.went_back), 0)
