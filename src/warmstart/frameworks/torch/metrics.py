"""What torchmetrics' metrics have counted, which their state_dict leaves out unless it was made persistent.

It can be imported without torch.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterator
from typing import Any

from warmstart.core.fields import fields
from warmstart.core.tensor import Tensor
from warmstart.core.tree import Node, is_mapping, join, like
from warmstart.errors import printable
from warmstart.frameworks.arrays import is_a
from warmstart.frameworks.contracts import Carried, Walk
from warmstart.frameworks.plan.findings import WHOLE_STATE
from warmstart.frameworks.plan.records import CallLoader, Entries
from warmstart.frameworks.torch.kinds import is_module

# What Metric, MinMaxMetric and Running count in attributes that they do not declare as states.
_UNDECLARED = ("_update_count", "min_val", "max_val", "_num_vals_seen")


def _is_metric(module: Any) -> bool:
    return is_a(type(module), "torchmetrics", "Metric")


def _is_tensor(value: Any) -> bool:
    return is_a(type(value), "torch", "Tensor")


def is_only_metrics(module: Any) -> bool:
    """Tell a metric or a collection of them. A model's entries stay those of its state_dict, whatever it holds."""
    if "torchmetrics" not in sys.modules or not is_module(module):
        return False
    parts = list(module.children())
    return _is_metric(module) or (bool(parts) and not module._parameters and all(map(is_only_metrics, parts)))


class Counts(Carried):
    """The counts of the metrics among some named modules, under the names that they would have in a state_dict."""

    def __init__(self, modules: dict[str, Any]) -> None:
        self._metrics = {path: each for path, each in modules.items() if _is_metric(each)}

    def places(self) -> Iterator[tuple[str, Any, str]]:
        for path, metric in self._metrics.items():
            declared = [key for key in metric._defaults if not metric._persistent[key]]
            undeclared = [key for key in _UNDECLARED if key in vars(metric) and key not in metric._defaults]
            yield from ((join(path or None, key), metric, key) for key in (*declared, *undeclared))

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(metric, key) for name, metric, key in self.places()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, metric, key in self.places():
            if name in state:
                setattr(metric, key, _own_copy(state[name], metric))
        for metric in self._metrics.values():
            metric._computed = None


def _own_copy(value: Any, metric: Any) -> Any:
    """A collection's metrics may have shared their states. A new one updates each, and would count a batch twice."""
    if _is_tensor(value):
        return value.detach().to(metric.device, copy=True)
    if type(value) is list and not metric.compute_on_cpu:
        return [item.detach().to(metric.device) if _is_tensor(item) else item for item in value]
    return copy.copy(value)


def plan_counts(walk: Walk, module: Any, node: Node, name: str | None) -> Node:
    """Plan the counts in a file's node for a module, and return the rest of the node."""
    plan, counts, saved, steps = walk.plan, Counts(dict(module.named_modules())), fields(node), {}
    has_counts = any(key in saved for key, _, _ in counts.places())
    for key, metric, attribute in counts.places():
        path = join(name, key)
        if key not in saved and has_counts and attribute not in _UNDECLARED:
            plan.missing(path)
        elif key in saved and (shape := _other_shape(metric, attribute, saved[key])):
            plan.mismatch(path, shape)
        elif key in saved and not plan.ignores(path) and (step := walk.load(saved[key], path, "torch")):
            steps[key] = step
    if not has_counts and not plan.ignores(name) and any(key not in _UNDECLARED for _, _, key in counts.places()):
        plan.warnings.append(f"the file has no counts for {printable(name or WHOLE_STATE)}, so it keeps its own.")
    plan.calls.append(CallLoader(name, counts, Entries(steps)))
    own = counts.state_dict()
    rest = {key: item for key, item in saved.items() if key not in own}
    return node if not has_counts else like(node, rest) if is_mapping(node) else rest


def _other_shape(metric: Any, key: str, node: Node) -> str | None:
    """A state may take its shape from the first batch. A sum that starts with several elements keeps them."""
    default, reduction = metric._defaults.get(key), metric._reductions.get(key)
    is_fixed = _is_tensor(default) and default.numel() > 1
    if is_fixed and getattr(reduction, "__name__", "") == "dim_zero_sum" and type(node) is Tensor:
        return None if node.shape == default.shape else f"file has {node.shape}, state has {tuple(default.shape)}"
    return None
