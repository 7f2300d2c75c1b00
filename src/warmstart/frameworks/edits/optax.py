"""The hyperparameters that optax's `inject_hyperparams` moves into an optimizer's state. Its others are code."""

from __future__ import annotations

import sys
from typing import Any

from warmstart.frameworks.edits.objects import NamedHyperparameters
from warmstart.frameworks.edits.settings import Plain, Settings, is_number


def _is_injected(value: Any) -> bool:
    return type(value).__module__.startswith("optax.") and type(getattr(value, "hyperparams", None)) is dict


def injected_states(state: Any) -> dict[str, Any]:
    if "optax" not in sys.modules:
        return {}
    try:
        pairs, _ = sys.modules["jax"].tree_util.tree_flatten_with_path(state, is_leaf=_is_injected)
    except (TypeError, ValueError):  # it has keys that cannot be sorted, so it is no tree of JAX's
        return {}
    return {".".join(str(key).strip(".[]'") for key in path): leaf for path, leaf in pairs if _is_injected(leaf)}


def _number(value: Any) -> Plain:
    """An array may only stand for one, or have been given away to a jitted function."""
    if not hasattr(value, "is_deleted") or value.is_deleted() or value.shape or not value.is_fully_replicated:
        return value if is_number(value) else None
    return value.item()


class InjectedHyperparameters(NamedHyperparameters):
    kind = "optax"

    def __init__(self, name: str, state: Any) -> None:
        scheduled = getattr(state, "hyperparams_states", {})  # which are worked out anew in each step
        numbers = {key: _number(value) for key, value in state.hyperparams.items() if key not in scheduled}
        made: Settings = {key: number for key, number in numbers.items() if number is not None}
        super().__init__(name, self.kind, made, is_as_made=_number(state.count) == 0)

    def _set(self, restored: Any, key: str, old: Plain, new: Plain) -> None:
        """As with torch, a rate that the job has changed keeps its proportion."""
        live = restored.hyperparams[key]
        now = _number(live)
        if key == "learning_rate" and old and now is not None and now != new:
            new *= now / old
        restored.hyperparams[key] = new if is_number(live) else sys.modules["jax"].numpy.full_like(live, new)
