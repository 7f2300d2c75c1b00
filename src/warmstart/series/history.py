"""What is known of a step from its index, and how the steps of a run's homes are related.

In one folder a step that does not lead up to the newest is set aside at once. Another home hears of that later or
never, and may have steps that the run went on without. So each step lists its legs, which tell its ancestors from
strangers, and its forks, which tell of steps that were left behind on purpose and must never be resumed.
"""

from __future__ import annotations

import enum
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from warmstart.core.tree import as_mapping
from warmstart.formats.native import folder_index
from warmstart.formats.native.folder import plain_values
from warmstart.formats.native.folder_index import FolderManifest, Fork, Leg
from warmstart.keep import Policy

_MOST_FORKS, _MOST_LEGS = 32, 256
_ANY_LEG = 0.0  # stands for the legs that were not recorded, or have been dropped
_UNKNOWN_LEG = -1.0  # the job saved without resuming, in an empty folder


class Kinship(enum.Enum):
    FAMILY = enum.auto()
    UNKNOWN = enum.auto()  # such a step is neither pruned nor set aside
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
        )

    def metrics(self) -> dict[str, Any]:
        return as_mapping(plain_values(msgspec.Raw(self.encoded_metrics))) if self.encoded_metrics else {}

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

    def is_left_behind(self, forks: Iterable[Fork]) -> bool:
        return self.is_own and any(
            self.step > fork.after_step and self.time <= fork.time and fork not in self.forks for fork in forks
        )


def forks_of(summaries: Iterable[Summary]) -> set[Fork]:
    return {fork for summary in summaries for fork in summary.forks}


def head_of(summaries: Collection[Summary]) -> Summary | None:
    """Give the step that a resume would try first."""
    forks = forks_of(summaries)
    live = [summary for summary in summaries if not summary.is_left_behind(forks)]
    return max(live, key=lambda summary: (summary.step, summary.time), default=None)


class Ledger:
    """A series' own steps, in the form that policies take."""

    def __init__(self, summaries: Iterable[Summary] = ()) -> None:
        self.summaries: dict[int, Summary] = {}
        self._metrics: dict[int, dict[str, Any]] = {}
        self._times: dict[int, float] = {}
        self._has_deltas = False
        for summary in summaries:
            self.add(summary)

    def add(self, summary: Summary) -> None:
        self.drop(summary.step)
        if summary.is_own:
            self.summaries[summary.step] = summary
            self._metrics[summary.step] = summary.metrics()
            self._times[summary.step] = summary.time
            self._has_deltas |= summary.is_delta

    def drop(self, step: int) -> None:
        for table in (self.summaries, self._metrics, self._times):
            table.pop(step, None)

    def kept_by(self, policy: Policy | None) -> set[int]:
        return set(self.summaries) if policy is None else policy.kept(self._metrics, self._times)

    def unwanted(self, policy: Policy | None, spared: Collection[int]) -> list[int]:
        """Give the steps to remove, in an order in which each that is left can be read at any moment."""
        unwanted = self.summaries.keys() - self.kept_by(policy) - set(spared)
        if not self._has_deltas:
            return sorted(unwanted)
        is_a_base, newest_first = False, []
        for step in sorted(self.summaries, reverse=True):
            if is_a_base or step not in unwanted:
                is_a_base = self.summaries[step].is_delta
            else:
                newest_first.append(step)
        return newest_first

    def winners_of(self, policy: Policy) -> set[int]:
        return policy._winners(self._metrics, self._times)


@dataclass(slots=True)
class Lineage:
    """What the next step is to record of the run's history."""

    head: Summary | None = None  # the step that the state came from, or last went to
    is_own_leg: bool = False  # this job has saved the head
    forks: set[Fork] = field(default_factory=set)
    highest_step: int = -1  # in any home
    latest_time: float = 0.0

    def learn(self, newest: Collection[Summary]) -> None:
        """Take in the newest step of each home."""
        self.forks |= forks_of(newest)
        for summary in newest:
            if not summary.is_left_behind(self.forks):
                self.highest_step = max(self.highest_step, summary.step)
                self.latest_time = max(self.latest_time, summary.time)

    def describe(self, about: FolderManifest, last_kept: int) -> None:
        """Put in a new step's manifest the history that goes up to `last_kept`."""
        assert about.time is not None
        new = {Fork(last_kept, self.latest_time)} if self.highest_step > last_kept else set()
        about.forks = sorted(self.forks | new, key=lambda fork: (fork.time, fork.after_step))[-_MOST_FORKS:]
        head = self.head
        if head is not None and self.is_own_leg and last_kept >= head.step:
            about.began, about.legs = head.began, head.legs
            return
        legs = [Leg(_UNKNOWN_LEG, last_kept)] if head is None else [*head.legs, Leg(head.began, head.step)]
        legs = [Leg(leg.began, min(leg.last_step, last_kept)) for leg in legs if last_kept >= 0]
        if len(legs) > _MOST_LEGS:  # the oldest become one, which any step up to their end belongs to
            legs[: -_MOST_LEGS + 1] = [Leg(_ANY_LEG, legs[-_MOST_LEGS].last_step)]
        about.began, about.legs = about.time, legs

    def advance(self, head: Summary) -> None:
        self.head, self.is_own_leg = head, True
        self.forks, self.highest_step = set(head.forks), head.step
        self.latest_time = max(self.latest_time, head.time)
