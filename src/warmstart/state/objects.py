"""What restoring any other stateful object, such as a scheduler, needs to know of its state_dict."""

from __future__ import annotations

from collections import deque
from typing import Any

from warmstart.model.tree import MAPPINGS, SEQUENCES, has_tensors
from warmstart.state.capture import capture_key

_PER_GROUP = ("base_lrs", "_last_lr", "min_lrs", "max_lrs", "base_momentums", "max_momentums", "lr_lambdas")


def same_kind(own: dict[Any, Any], node: Any, live: Any) -> bool:
    if type(node) not in MAPPINGS:
        return False
    if type(live).__module__ == "torch.optim.lr_scheduler":
        # A scheduler takes any dict into its attributes. Its settings have public names.
        settings = {key for key in own if not key.startswith("_")} - {"default_min_lr"}
        return settings <= node.keys() and {key for key in node if not str(key).startswith("_")} <= {*own, "verbose"}
    return not node or any(capture_key(key) in node for key in own) or not has_tensors(node)


def detached(state: Any) -> Any:
    """Copy a state_dict's containers, which may be the object's own: only its load_state_dict changes those."""
    if isinstance(state, dict):
        copy = state.copy()
        for key, item in state.items():
            copy[key] = detached(item)
        return copy
    if type(state) in SEQUENCES:
        items = [detached(item) for item in state]
        return deque(items, state.maxlen) if type(state) is deque else type(state)(items)
    return set(state) if type(state) is set else state


def regrouped(state: Any, order: list[int]) -> Any:
    """Put a scheduler's per-group lists in the order that the live optimizer has its groups."""
    if type(state) is list:
        return [regrouped(item, order) for item in state]
    if type(state) is not dict:
        return state
    return {
        key: [item[at] for at in order] if key in _PER_GROUP and len(item) == len(order) else regrouped(item, order)
        for key, item in state.items()
    }
