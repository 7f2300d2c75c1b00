"""Tells where a run has forked, and which of the steps in its homes were left behind at each fork."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field

from warmstart.errors import Error
from warmstart.formats.native import folder_index
from warmstart.formats.native.folder_index import INDEX_NAME
from warmstart.series.head import standing_of
from warmstart.series.history import Summary
from warmstart.series.series import Entry, Series


@dataclass(slots=True)
class Branch:
    after_step: int | None  # None: it has no step in common with the run
    time: float | None = None  # at which the run went back there, if it did so on purpose
    left_behind: list[str] = field(default_factory=list)


def head_and_branches(homes: Sequence[Series]) -> tuple[Summary | None, list[Branch]]:
    standings = [standing_of(home) for home in homes]
    history = functools.reduce(operator.or_, [standing.history for standing in standings])
    if (head := history.head) is None:
        return None, []
    branches: dict[int | None, Branch] = {
        fork.after_step: Branch(fork.after_step, fork.time) for fork in head.forks_on_the_way()
    }
    for home, standing in zip(homes, standings):
        aside = [entry for entry in home.set_aside_entries() if ".superseded" in entry.name]
        in_doubt = [entry for entry in home.named() if len(homes) > 1 or entry.step in standing.strays]
        for entry in sorted([*in_doubt, *aside]):
            if (summary := _summary_in(home, entry)) is None:
                continue
            if entry in aside or entry.step in standing.strays or not history.includes(summary):
                fork = summary.last_in_common(head)
                names = branches.setdefault(fork, Branch(fork)).left_behind
                names += [] if entry.name in names else [entry.name]
    return head, sorted(branches.values(), key=lambda branch: -1 if branch.after_step is None else branch.after_step)


def _summary_in(home: Series, entry: Entry) -> Summary | None:
    with contextlib.suppress(OSError, Error):
        manifest = folder_index.read(home.root.child(entry.name).child(INDEX_NAME)).manifest
        return None if manifest is None else Summary.of(entry.step, manifest)
    return None
