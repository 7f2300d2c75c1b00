"""What is known of a step from its index, and how the steps of a run's homes are related.

Each step lists its *legs*, which tell its ancestors from strangers. It also lists the *forks* on the way to it, at
which someone went back on purpose. The time of the last of those is its *turn*. The head of a run is the highest step
of the latest turn. A step of an earlier turn that does not lead up to the latest is left behind, wherever it lies and
whenever it was saved.
"""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec.structs import replace

from warmstart.core.tree import as_mapping
from warmstart.formats.native import folder_index
from warmstart.formats.native.folder import plain_values
from warmstart.formats.native.folder_index import FolderManifest, Fork, Leg

_MOST_FORKS, _MOST_LEGS = 32, 256
_ANY_LEG = 0.0  # stands for the legs that were not recorded, or have been dropped
_UNKNOWN_LEG = -1.0  # the job saved without resuming


class Kinship(enum.Enum):
    FAMILY = enum.auto()
    UNKNOWN = enum.auto()  # a Run neither prunes such a step nor sets it aside
    STRANGER = enum.auto()


class Summary(msgspec.Struct, array_like=True):
    step: int
    fingerprint: str = ""  # empty if the index is lost, damaged or another tool's
    is_own: bool = False  # the series' own tool saved it under this number. No other is ever pruned
    time: float = 0.0
    encoded_metrics: bytes = b""
    forks: list[Fork] = []
    shard_count: int = 0
    nbytes: int = 0
    node_local: bool = False
    began: float = _ANY_LEG
    legs: list[Leg] = []
    new_bytes: int | None = None  # that it shares with no earlier step
    is_delta: bool = False  # it needs the one before it
    not_finite: int | None = None  # the bytes of its tensors that hold NaN or infinity, if that is known
    finished: bool = False
    unranked: list[str] = []
    revision: int = 0
    is_unreadable: bool = False  # the store has failed to give its index, which may be sound
    is_partial: bool = False
    next_step: bytes = b""
    timesheet: bytes = b""

    @classmethod
    def of(cls, step: int, manifest: FolderManifest) -> Summary:
        return cls(
            step,
            folder_index.fingerprint(manifest),
            is_own=manifest.step == step,
            time=manifest.time or 0.0,
            encoded_metrics=bytes(manifest.metrics),
            forks=manifest.forks,
            shard_count=len(manifest.shards),
            nbytes=sum(shard.nbytes for shard in manifest.shards.values()),
            node_local=manifest.node_local,
            began=manifest.began,
            legs=manifest.legs,
            new_bytes=sum(shard.nbytes for shard in manifest.shards.values() if not shard.linked),
            not_finite=manifest.not_finite,
            finished=manifest.finished,
            unranked=manifest.unranked,
            revision=manifest.revision,
            is_partial=manifest.partial,
            next_step=bytes(manifest.next_step),
            timesheet=bytes(manifest.timesheet),
        )

    def metrics(self) -> dict[str, Any]:
        return as_mapping(plain_values(msgspec.Raw(self.encoded_metrics))) if self.encoded_metrics else {}

    def scores(self) -> dict[str, Any]:
        """Give the metrics that are of this step's very weights, which alone may rank it."""
        return {name: value for name, value in self.metrics().items() if name not in self.unranked}

    @property
    def turn(self) -> float:
        return max([fork.time for fork in self.forks], default=0.0)

    @property
    def save(self) -> tuple[int, float]:
        """What tells one save from any other, and orders those of one turn."""
        return self.step, self.time

    def in_turn_of(self, other: Summary) -> Summary:
        """Give this step as the run has come back to it."""
        return self if self.turn >= other.turn else self.gone_back_to(other.forks)

    def gone_back_to(self, forks: list[Fork]) -> Summary:
        """Going back undoes a finish, makes even a partial step one to resume, and is meant to train another way."""
        return replace(self, forks=forks, finished=False, is_partial=False, next_step=b"")

    def kinship(self, other: Summary) -> Kinship:
        """Tell whether one of two steps leads up to the other."""
        if not (self.is_own and other.is_own):
            return Kinship.FAMILY
        earlier, later = sorted((self, other), key=lambda summary: (summary.step, len(summary.legs), summary.time))
        legs = [*later.legs, Leg(later.began, later.step)]
        began = {leg.began for leg in legs if leg.last_step >= earlier.step}
        if earlier.began in began or _ANY_LEG in began:
            return Kinship.FAMILY
        return Kinship.UNKNOWN if _UNKNOWN_LEG in began else Kinship.STRANGER

    def belongs_with(self, head: Summary) -> bool:
        """Tell whether this step may lead up to a head, or has come after it in the same turn or a later one."""
        is_abandoned = self.is_own and self.save > head.save and self.turn < head.turn
        return not is_abandoned and self.kinship(head) is not Kinship.STRANGER

    def last_in_common(self, other: Summary) -> int | None:
        """Give the number of the last step that leads up to both, if any does."""
        ours, theirs = ([*each.legs, Leg(each.began, each.step)] for each in (self, other))
        ends = {leg.began: leg.last_step for leg in theirs if leg.began != _UNKNOWN_LEG}
        return max((min(leg.last_step, ends[leg.began]) for leg in ours if leg.began in ends), default=None)

    def is_related_to(self, other: Summary) -> bool:
        return self.last_in_common(other) is not None

    def forks_on_the_way(self) -> list[Fork]:
        """Leave out the one with which a job that had not resumed began this history."""
        began_unresumed = bool(self.legs) and self.legs[0].began == _UNKNOWN_LEG
        return [fork for fork in self.forks[began_unresumed:] if fork.after_step >= 0]


class History(msgspec.Struct, array_like=True):
    """What some of a run's homes say of its head. `a | b` is what two say together."""

    tips: list[Summary] = []  # the head of each home by itself
    marks: list[Summary] = []  # where each home has recorded a turn. That step need not be there

    def __or__(self, other: History) -> History:
        return History(self.tips + other.tips, self.marks + other.marks)

    @property
    def latest(self) -> Summary:
        """Something that is of the latest turn."""
        return max([*self.tips, *self.marks], key=lambda each: each.turn, default=Summary(-1))

    @property
    def head(self) -> Summary | None:
        tips = [tip.in_turn_of(self.latest) for tip in self.tips if not self.has_left(tip)]
        return max(tips, key=lambda tip: tip.save, default=None)

    def has_left(self, summary: Summary) -> bool:
        """Tell whether a step has been left behind."""
        turn = self.latest.turn
        if not summary.is_own or summary.turn >= turn:
            return False
        return not any(summary.belongs_with(each) for each in [*self.tips, *self.marks] if each.turn == turn)

    def includes(self, summary: Summary) -> bool:
        """Tell whether a step is neither left behind, nor one that the run has gone on without."""
        head = self.head
        is_outrun = head is not None and summary.step <= head.step and summary.kinship(head) is Kinship.STRANGER
        return not is_outrun and not self.has_left(summary)


@dataclass(slots=True)
class Lineage:
    """What the next step is to record of the run's history."""

    head: Summary | None = None  # the step that the state came from, or last went to
    forks: list[Fork] = field(default_factory=list)
    goes_back: bool = True  # the state is not the run's head, so that going on from it is a new turn
    is_own_leg: bool = False  # this job has saved the head
    latest_time: float = 0.0  # of any turn or step that has been seen

    def learn(self, history: History) -> None:
        seen = [time for each in (*history.tips, *history.marks) for time in (each.time, each.turn)]
        self.latest_time = max([self.latest_time, *seen])

    def _forks_after(self, step: int, now: float) -> list[Fork]:
        """A new turn is later than all that are known, even if this machine's clock is behind."""
        self.latest_time = max(now, math.nextafter(self.latest_time, math.inf))
        return [*self.forks, Fork(step, self.latest_time)][-_MOST_FORKS:]

    def turned(self, now: float) -> Summary:
        """Give the step that the state came from, as the head of a new turn."""
        assert self.head is not None
        return replace(self.head.gone_back_to(self._forks_after(self.head.step, now)), is_own=True)

    def describe(self, about: FolderManifest, last_kept: int) -> None:
        """Put in a new step's manifest the history that goes up to `last_kept`."""
        assert about.time is not None
        head = self.head
        if head is not None and head.step == about.step:  # of two saves of one step, the later stands
            about.time = max(about.time, math.nextafter(head.time, math.inf))
        goes_back = self.goes_back or (head is not None and last_kept < head.step)
        about.forks = self._forks_after(last_kept, about.time) if goes_back else self.forks
        if head is not None and self.is_own_leg and not goes_back:
            about.began, about.legs = head.began, head.legs
            return
        legs = [Leg(_UNKNOWN_LEG, last_kept)] if head is None else [*head.legs, Leg(head.began, head.step)]
        legs = [Leg(leg.began, min(leg.last_step, last_kept)) for leg in legs if last_kept >= 0]
        if len(legs) > _MOST_LEGS:  # the oldest become one, which any step up to their end belongs to
            legs[: -_MOST_LEGS + 1] = [Leg(_ANY_LEG, legs[-_MOST_LEGS].last_step)]
        about.began, about.legs = about.time, legs

    def advance(self, head: Summary, *, is_own_leg: bool) -> None:
        self.head, self.forks, self.goes_back, self.is_own_leg = head, head.forks, False, is_own_leg
        self.learn(History([head]))
