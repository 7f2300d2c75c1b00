"""What is known of a step from its index, and which steps a run has left behind by going back.

In one folder such steps are set aside at once. Another home hears of it later or never, so each step of a run with a
mirror lists the forks that led to it.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from warmstart.formats.native import folder_index
from warmstart.formats.native.folder import plain_values
from warmstart.formats.native.folder_index import FolderManifest, Fork
from warmstart.keep import Policy

_MOST_FORKS = 32


class Summary(msgspec.Struct, array_like=True):
    step: int
    fingerprint: str = ""  # empty if the index is lost, damaged or another tool's
    is_own: bool = False  # a Run saved it under this number. No other step is ever pruned
    time: float = 0.0
    encoded_metrics: bytes = b""
    forks: list[Fork] = []
    shard_count: int = 0
    nbytes: int = 0
    node_local: bool = False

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
        )

    def metrics(self) -> dict[str, Any]:
        return dict(plain_values(msgspec.Raw(self.encoded_metrics))) if self.encoded_metrics else {}

    def is_left_behind(self, forks: Iterable[Fork]) -> bool:
        return self.is_own and any(
            self.step > fork.after_step and self.time <= fork.time and fork not in self.forks for fork in forks
        )


def forks_of(summaries: Iterable[Summary]) -> set[Fork]:
    return {fork for summary in summaries for fork in summary.forks}


class Ledger:
    """A run's own steps, in the form that policies take."""

    def __init__(self, summaries: Iterable[Summary] = ()) -> None:
        self.summaries: dict[int, Summary] = {}
        self._metrics: dict[int, dict[str, Any]] = {}
        self._times: dict[int, float] = {}
        for summary in summaries:
            self.add(summary)

    def add(self, summary: Summary) -> None:
        self.drop(summary.step)
        if summary.is_own:
            self.summaries[summary.step] = summary
            self._metrics[summary.step] = summary.metrics()
            self._times[summary.step] = summary.time

    def drop(self, step: int) -> None:
        for table in (self.summaries, self._metrics, self._times):
            table.pop(step, None)

    def kept_by(self, policy: Policy | None) -> set[int]:
        return set(self.summaries) if policy is None else policy.kept(self._metrics, self._times)

    def winners_of(self, policy: Policy) -> set[int]:
        return policy._winners(self._metrics, self._times)


@dataclass(slots=True)
class Lineage:
    """The forks so far, and how far the run has got in any of its homes."""

    forks: set[Fork] = field(default_factory=set)
    highest_step: int = -1
    latest_time: float = 0.0

    def learn(self, newest: Collection[Summary]) -> None:
        """Take in the newest step of each home."""
        self.forks |= forks_of(newest)
        for summary in newest:
            if not summary.is_left_behind(self.forks):
                self.highest_step = max(self.highest_step, summary.step)
                self.latest_time = max(self.latest_time, summary.time)

    def forks_for(self, last_kept: int) -> list[Fork]:
        """Give the forks of a new step, whose history goes up to this one."""
        new = {Fork(last_kept, self.latest_time)} if self.highest_step > last_kept else set()
        return sorted(self.forks | new, key=lambda fork: (fork.time, fork.after_step))[-_MOST_FORKS:]

    def advance(self, step: int, manifest: FolderManifest) -> None:
        self.forks, self.highest_step = set(manifest.forks), step
        self.latest_time = max(self.latest_time, manifest.time or 0.0)
