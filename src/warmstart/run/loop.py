"""The iterator that `Run.loop` returns."""

from __future__ import annotations

from collections.abc import Iterator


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
