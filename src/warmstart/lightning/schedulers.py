"""Schedulers that hold others, as a warm-up holds the schedule that follows it.

The outer one's state has the inner one as an object, which pickle would build anew. We save the inner one's state, and
load that into the live one.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from warmstart.frameworks.python import is_stateful
from warmstart.frameworks.torch.schedulers import is_scheduler
from warmstart.runtime.patches import Method


def state_of(scheduler: Any) -> Any:
    if is_stateful(scheduler):
        return scheduler.state_dict()
    return {name: value for name, value in vars(scheduler).items() if name != "optimizer"}


def _with_live_objects(saved: Any, live: Any) -> Any:
    """Load each object in a live state from its part of the saved one, and put it in that part's place."""
    if isinstance(saved, dict) and (is_stateful(live) or is_scheduler(live)):
        own = state_of(live)
        state = {**own, **_with_live_objects(saved, own)}  # the file has none of its code
        load = live.load_state_dict if is_stateful(live) else vars(live).update
        load(state)
        return live
    if type(saved) is dict and isinstance(live, dict):
        return {key: _with_live_objects(item, live.get(key)) for key, item in saved.items()}
    if type(saved) in (list, tuple) and isinstance(live, (list, tuple)):
        return type(saved)([*map(_with_live_objects, saved, live), *saved[len(live) :]])
    return saved


def restore_for_trainer(_: object, stock: Method, connector: Any) -> None:
    checkpoint = connector._loaded_checkpoint
    if checkpoint:
        live = [config.scheduler.state_dict() for config in connector.trainer.lr_scheduler_configs]
        checkpoint["lr_schedulers"] = _with_live_objects(checkpoint["lr_schedulers"], live)
    stock()


class _StandIn:
    def __init__(self, scheduler: Any) -> None:
        self.scheduler = scheduler

    def state_dict(self) -> Any:
        return self.scheduler.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self.scheduler.load_state_dict(_with_live_objects(state, self.state_dict()))


@contextlib.contextmanager
def standing_in(state: Any) -> Iterator[None]:
    """Surround Fabric's load of a state."""
    parts = state if isinstance(state, dict) else {}
    schedulers = {key: part for key, part in parts.items() if is_scheduler(part) and is_stateful(part)}
    parts.update({key: _StandIn(scheduler) for key, scheduler in schedulers.items()})
    try:
        yield
    finally:
        parts.update(schedulers)
