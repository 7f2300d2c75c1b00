"""The options that `Run.loop` takes, and the iterator that it returns."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypedDict

from warmstart.core.patterns import Globs
from warmstart.transforms.renaming import Rename


class ResumeOptions(TypedDict, total=False):
    """The arguments of `Run.resume`. They have no defaults here, because a loop acts on whether any was given."""

    step: int | None
    strict: bool
    cast: bool
    ignore: Globs
    rename: Rename | None


class Loop(Iterator[int]):
    """The steps that are left. Its length is for progress bars: a preemption ends it sooner."""

    def __init__(self, steps: Iterator[int], count: int) -> None:
        self._steps, self._count = steps, max(count, 0)

    def __next__(self) -> int:
        step = next(self._steps)
        self._count -= 1
        return step

    def __len__(self) -> int:
        return self._count
