"""What a restore must see to when a checkpoint or the job has several ranks."""

from __future__ import annotations

from typing import Any

from warmstart.core.index import Index, warn_of_other_ranks
from warmstart.errors import warn
from warmstart.frameworks.plan.plan import Plan
from warmstart.ranks.coordinator import SOLO, Coordinator


def warn_of_ranks(index: Index, coordinator: Coordinator) -> None:
    if coordinator is SOLO:
        warn_of_other_ranks(index)
    elif index.details.per_rank_state and index.details.ranks != coordinator.size:
        saved = index.details.ranks
        warn(
            f"{index.name} was saved by {saved} ranks and is restored on {coordinator.size}. Rank r gets the "
            f"per-rank state (random state, data position) of saved rank r % {saved}, so the job will not "
            "repeat exactly."
        )


def note_dropped_ranks(plan: Plan, state: Any, index: Index, coordinator: Coordinator) -> None:
    """The place for findings about what differs by rank, on another number of ranks."""


def check_replicas(plan: Plan, state: Any, index: Index, coordinator: Coordinator) -> None:
    """The place to refuse a restore that would leave a model's replicas unequal."""
