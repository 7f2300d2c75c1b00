"""Plans a torch optimizer: each parameter's state goes to that parameter, whatever has become of the groups."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from warmstart.core.fields import SavedOptimizer, beside_the_state, is_optimizer_state, mended_optimizer
from warmstart.core.tree import Node
from warmstart.errors import printable
from warmstart.frameworks.contracts import Walk
from warmstart.frameworks.plan.findings import summary
from warmstart.frameworks.torch import kinds, optimizer_kinds
from warmstart.frameworks.torch.optimizer_matching import Match, Matcher, Model, distinct_keys
from warmstart.frameworks.torch.optimizer_state import StatePlanner
from warmstart.frameworks.torch.schedulers import Regrouping

_REORDERED = (
    "file knows its parameters only by position, and the model's are now in another order. Give the optimizer its "
    "parameters in the order of the saved model"
)


class OptimizerPlanner:
    """Plans the optimizers of one restore, once all its modules have been planned."""

    def __init__(self, walk: Walk) -> None:
        self._walk = walk
        self.regroupings: dict[int, Regrouping] = {}  # by the id of the optimizer

    @cached_property
    def model(self) -> Model:
        return Model(self._walk.plan)

    def plan(self, optimizer: Any, saved: Node, name: str | None) -> None:
        plan = self._walk.plan
        if not is_optimizer_state(mended := mended_optimizer(saved)):
            plan.mismatch(name, f"file has {summary(saved)}, which is not an optimizer's state and param_groups")
            return
        if other := optimizer_kinds.other_kind(optimizer, mended):
            plan.mismatch(
                name, f"file has the state of {printable(other)}, state has {kinds.optimizer_kind(optimizer)}"
            )
            return
        self._walk.find_classes(optimizer, saved)
        node = _with_every_parameter(mended, optimizer)
        match = Matcher(optimizer, node, self.model).match()
        if (what := _kept_by_position(optimizer, node)) and not _is_in_saved_order(match, node):
            plan.mismatch(name, f"{what}, so its parameters must come in the saved order")
            return
        if match.is_in_doubt and (node["state"] or len(node["param_groups"]) > 1):
            if plan.request.keeps_order:
                plan.mismatch(name, _REORDERED)
                return
            plan.warnings.append(f"{printable(name)} was matched by position: the file does not name its parameters.")
        order = [None if group.is_regrouped else group.saved for group in match.groups]
        regrouping = Regrouping(len(node["param_groups"]), order)
        self.regroupings[id(optimizer)] = regrouping
        plan.calls.append(StatePlanner(self._walk, optimizer, node, name).call(match))


def _with_every_parameter(node: SavedOptimizer, optimizer: Any) -> SavedOptimizer:
    """LibTorch before 1.5 has no options, and lists only the parameters that have state."""
    groups = node["param_groups"]
    if not groups or groups[0].keys() != {"params"} or not optimizer.defaults:
        return node
    if any(type(key) is str for key in groups[0]["params"]):
        return node
    count = max(len(groups[0]["params"]), len(optimizer.param_groups[0]["params"]))
    return {**node, "param_groups": [{"params": list(range(count))}, *groups[1:]]}


def _kept_by_position(optimizer: Any, node: SavedOptimizer) -> str | None:
    """Say what in a saved state knows its parameters only by their order."""
    if kinds.torch_class(optimizer) == "LBFGS":
        return "LBFGS keeps one flat history"
    beside = [key for key, item in beside_the_state(node).items() if kinds.is_positional(item)]
    if beside and not kinds.is_standard_optimizer(optimizer):
        return f"its {printable(beside[0])!r} knows the parameters by position"
    return None


def _is_in_saved_order(match: Match, node: SavedOptimizer) -> bool:
    live = [[each.key for each in group.parameters] for group in match.groups]
    return live == [distinct_keys(group) for group in node["param_groups"]]
