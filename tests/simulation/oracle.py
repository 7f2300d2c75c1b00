"""Knows which step of a run should resume and which may be deleted. It shares no code with the product.

A *turn* is a decision to go on from something other than the head. Turns are numbered as they are made.
"""

from dataclasses import dataclass


@dataclass(eq=False)
class Save:
    number: int  # counts all saves
    step: int
    parent: "Save | None"
    turn: int
    is_finite: bool
    is_unresumed: bool  # its job began without a look at what was there
    possible_turns: frozenset = frozenset()  # until it is on a disk, if its job's turn was not certain

    def line(self):
        return [self, *(self.parent.line() if self.parent else [])]

    def descends_from(self, other):
        lowest = self.step
        for save in self.line():
            if save == other:
                return save.step <= lowest
            lowest = min(lowest, save.step)
        return False

    def may_follow(self, other):
        """A job that never resumed leaves the lower steps that it found in place."""
        root = self.line()[-1]
        return self.descends_from(other) or (root.is_unresumed and other.step < root.step)


def head(saves, turn, point):
    """Give the highest step of a turn, or failing that, the highest that leads up to where the turn was made."""
    live = [save for save in saves if save.turn == turn or (point is not None and point.may_follow(save))]
    return max(live, key=lambda save: (save.step, save.number), default=None)


def may_go(save, saves, last, every, *, by_command=False):
    """Tell whether a policy lets a save go. The command, unlike a Run, also counts the steps of unrelated jobs."""
    first = [each for each in save.line() if each.step == save.step][-1]  # all saves of one step are that step
    later = [each for each in saves if each.step > save.step and (by_command or each.descends_from(first))]
    is_outlived = any(each.is_finite for each in later) or not save.is_finite
    return len(later) >= last and is_outlived and not (every and save.step % every == 0)


def may_resume(snapshot, head, turn, *, is_mirror_away):
    """Tell whether a save that is only in memory may be taken instead of a head, in a run that is at this turn."""
    if max(snapshot.possible_turns, default=snapshot.turn) < turn:
        return False
    if head is None:
        return is_mirror_away or snapshot.parent is None
    return snapshot.step >= head.step and snapshot.descends_from(head)
