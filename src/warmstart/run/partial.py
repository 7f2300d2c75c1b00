"""Decides whether a loop that was left early ends in a partial step, and under which number."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

from warmstart.errors import Error
from warmstart.frameworks.glimpse import are_finite
from warmstart.ranks.coordinator import Coordinator
from warmstart.run.loop import Position


class _Leaving(NamedTuple):
    step: int
    was_trained: bool
    has_news: bool
    is_finite: bool


def partial_step(
    position: Position, state: Any, has_moved: bool, last_saved: int | None, ranks: Coordinator
) -> int | None:
    """Every rank must have left at one step, with finite weights. A rank that has failed does not come."""
    was_trained = position.pulse.has_beaten(state) if position.was_trained is None else position.was_trained
    own = _Leaving(position.step, was_trained, has_moved and (was_trained or position.step > 0), are_finite(state))
    with contextlib.suppress(Error), ranks.together("save of a loop that was left early"):
        views = ranks.gather(own, _Leaving)
        return ranks.broadcast(lambda: _number_for(views, last_saved), int | None)
    return None


def _number_for(views: list[_Leaving], last_saved: int | None) -> int | None:
    is_sound = len({view.step for view in views}) == 1 and all(view.is_finite for view in views)
    if not is_sound or not any(view.has_news for view in views):
        return None
    return max(views[0].step + any(view.was_trained for view in views), 0 if last_saved is None else last_saved + 1)
