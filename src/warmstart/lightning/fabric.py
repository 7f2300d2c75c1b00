"""Stands in for Fabric's `save` and `load`. A state that has an optimizer is a job's, and carries its random state."""

from __future__ import annotations

from typing import Any

import torch

from warmstart.frameworks.rng import RandomState
from warmstart.lightning import schedulers
from warmstart.lightning.contents import RANDOM
from warmstart.lightning.writer import PluginWriter
from warmstart.runtime.patches import Method


def _is_a_jobs(state: Any) -> bool:
    return isinstance(state, dict) and any(isinstance(part, torch.optim.Optimizer) for part in state.values())


def save(writer: PluginWriter, stock: Method, _: Any, path: Any, state: Any, *args: Any, **kwargs: Any) -> None:
    if _is_a_jobs(state):
        state = {**state, RANDOM: writer.ranks.gather(RandomState().state_dict())}
    stock(path, state, *args, **kwargs)


def load(writer: PluginWriter, stock: Method, fabric: Any, path: Any, state: Any = None, *args: Any, **kw: Any) -> Any:
    with schedulers.standing_in(state):
        rest = stock(path, state, *args, **kw)
    saved = rest.pop(RANDOM, None) if isinstance(rest, dict) else None
    if saved is not None and _is_a_jobs(state):
        writer.ranks.restore_random(saved, fabric.global_rank)
    return rest
