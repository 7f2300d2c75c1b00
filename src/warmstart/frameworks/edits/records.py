"""What a step keeps of an optimizer and its schedulers, and how that is paired with the live ones."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import msgspec

from warmstart.frameworks.edits.settings import Settings

Marks = Sequence[Hashable]


class GroupRecord(msgspec.Struct):
    marks: list[str]  # by which the group is known again, the surest first
    made: Settings | None  # None if the job added the group
    changed: Settings  # the options that have other values by now

    @property
    def now(self) -> Settings:
        return {**(self.made or {}), **self.changed}


class SchedulerRecord(msgspec.Struct):
    name: str
    kind: str  # its class, and those of the schedulers inside it
    made: dict[str, Settings]  # for it and for each inside it
    group_count: int  # when it was made
    progress: Settings = {}
    rates: list[Any] = []  # that it last gave the groups


class OptimizerRecord(msgspec.Struct):
    groups: list[GroupRecord]
    schedulers: list[SchedulerRecord]
    default_rate: Any = None
    is_inherited: bool = False  # the values came from a step with no record, so they need not follow from `made`


def paired(live: Sequence[Marks], saved: Sequence[Marks], *, by_order: bool = True) -> list[int | None]:
    """Give the place of each live thing's saved partner. Each has marks, and the first that only two share decides.

    With `by_order`, the rest go in order if they are as many on both sides.
    """
    order: list[int | None] = [None] * len(live)
    open_live, open_saved = dict(enumerate(live)), dict(enumerate(saved))
    for rank in range(min(map(len, [*live, *saved]), default=0)):
        ours = Counter(marks[rank] for marks in open_live.values())
        theirs = Counter(marks[rank] for marks in open_saved.values())
        places = {marks[rank]: at for at, marks in open_saved.items()}
        for at, marks in list(open_live.items()):
            if ours[marks[rank]] == theirs[marks[rank]] == 1:
                order[at] = places[marks[rank]]
                del open_live[at], open_saved[places[marks[rank]]]
    if by_order and len(open_live) == len(open_saved):
        for at, partner in zip(open_live, open_saved):
            order[at] = partner
    return order
