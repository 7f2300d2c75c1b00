"""Chooses, from the first start's steps, where the checkpoint is made and where the comparison ends."""

from __future__ import annotations

import math
from collections.abc import Sequence

from warmstart.checking.records import Chance, Mark, Window

_STEPS_BEFORE, _STEPS_AFTER, _UPDATES_AFTER = 3, 8, 2
_SLOW_S = 30.0  # after this long on either side of the save, fewer steps will do
_LONGEST_PERIOD = 50  # of a script's saves, that is waited for
_MOST_IDLE_STEPS, _LEAST_IDLE_STEPS = 20_000, 40


def chance_of(number: int, steps_done: int) -> Chance:
    """Rate the script's `number`th save. Epochs and accumulations mostly take a multiple of 2, 3 or 5 steps."""
    return Chance.BEST if math.gcd(number, 30) == 1 and steps_done >= _STEPS_BEFORE else Chance.OWN


def is_within_reach(period: int, steps: int | None) -> bool:
    return period <= _LONGEST_PERIOD if steps is None else period < steps


def is_hopeless(idle_steps: int, idle_s: float) -> bool:
    """Tell whether to give up waiting for the weights to change."""
    return idle_steps >= _MOST_IDLE_STEPS or (idle_steps >= _LEAST_IDLE_STEPS and idle_s >= _SLOW_S)


def ideal(marks: Sequence[Mark]) -> Window | None:
    """Give the first window in which all that has changed at all has done so before the save."""
    moved = next((at for at, mark in enumerate(marks) if mark.has_moved), len(marks))
    woken = max((at for at, mark in enumerate(marks) if mark.has_woken), default=0)
    for at in range(max(moved, woken), len(marks)):
        save = marks[at]
        if save.chance is Chance.BEST or (save.chance is Chance.OWN and save.elapsed_s >= _SLOW_S):
            return _window_from(save, marks[at + 1 :])
    return None


def _window_from(save: Mark, later: Sequence[Mark]) -> Window | None:
    updates = 0
    for mark in later:
        updates += mark.has_moved
        steps = max(mark.index - save.index, mark.step - save.step)
        is_slow = mark.elapsed_s - save.elapsed_s >= _SLOW_S
        if (updates >= _UPDATES_AFTER and steps >= _STEPS_AFTER) or (updates and is_slow):
            return Window(save.index, save.step, mark.index)
    return None


def widest(marks: Sequence[Mark]) -> Window | None:
    """Give a window that takes in all the steps, with its save near the middle of the training."""
    updates = [mark.index for mark in marks if mark.has_moved]
    if not updates:
        return None
    woken = max((mark.index for mark in marks if mark.has_woken), default=0)
    middle = (updates[0] - 1 + updates[-1]) / 2

    def merit(mark: Mark) -> tuple[object, ...]:
        has_room = mark.index < updates[-_UPDATES_AFTER:][0]
        is_own, is_trained = mark.chance >= Chance.OWN, mark.index >= updates[0]
        return is_trained, is_own, mark.index >= woken, has_room, mark.chance, -abs(mark.index - middle)

    save = max((mark for mark in marks if mark.chance and mark.index < updates[-1]), key=merit, default=None)
    return None if save is None else Window(save.index, save.step, marks[-1].index)
