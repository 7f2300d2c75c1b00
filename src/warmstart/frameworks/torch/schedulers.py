"""Plans a learning-rate scheduler, whose lists have one item for each of its optimizer's groups."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from warmstart.core.tree import Node, NodeMapping, Opaque, as_mapping, as_sequence, is_mapping, is_sequence, join
from warmstart.frameworks.contracts import Walk
from warmstart.frameworks.plan.findings import summary
from warmstart.frameworks.plan.records import CallLoader, Results, Step
from warmstart.frameworks.python import is_code
from warmstart.frameworks.torch import kinds

# Torch's names, and those of mmengine and timm.
_PER_GROUP = frozenset(
    {"base_lrs", "_last_lr", "min_lrs", "max_lrs", "base_momentums", "max_momentums", "lr_lambdas"}
    | {"base_values", "_last_value", "warmup_steps"}
)


@dataclass(frozen=True, slots=True)
class Regrouping:
    saved_count: int
    order: list[int | None]  # the saved group for each live one, or None if it has none

    @property
    def changes_anything(self) -> bool:
        return self.order != list(range(self.saved_count))


def is_scheduler(value: Any) -> bool:
    if not hasattr(getattr(value, "optimizer", None), "param_groups") or hasattr(value, "param_groups"):
        return False
    attributes = getattr(value, "__dict__", {})
    return not _PER_GROUP.isdisjoint(attributes) or any("Scheduler" in kind.__name__ for kind in type(value).__mro__)


def plan_scheduler(walk: Walk, live: Any, node: Node, name: str | None, regroupings: dict[int, Regrouping]) -> None:
    plan, own = walk.plan, live.state_dict()
    saved = node.state if type(node) is Opaque else node
    if (reason := _other_schedule(live, node)) is not None:
        plan.mismatch(name, reason)
        return
    regrouping = regroupings.get(id(kinds.unwrapped(live.optimizer)))
    if regrouping is None and (key := _list_of_another_length(own, saved)) and not plan.ignores(join(name, key)):
        count = len(as_sequence(as_mapping(saved)[key]))
        plan.mismatch(name, f"file has {count} groups, state has {len(own[key])}. Restore its optimizer too")
        return
    state = walk.state_for_loader(live, own, node, name)
    if state is None:
        return
    if regrouping is not None and regrouping.changes_anything:
        state = Regrouped(state, own, regrouping)
    plan.calls.append(CallLoader(name, live, state))


def _other_schedule(live: Any, node: Node) -> str | None:
    """Say how a saved state is that of another scheduler of torch's, or of another sequence of them."""
    saved, kind = node.state if type(node) is Opaque else node, type(live).__name__
    if type(live).__module__ != "torch.optim.lr_scheduler":
        return None
    if not is_mapping(saved) or not _has_the_same_settings(live.state_dict(), saved):
        return f"file has {summary(node)} with other keys than this {kind}'s state"
    phases, saved_phases = getattr(live, "_schedulers", ()), saved.get("_schedulers")
    saved_phases = saved_phases if is_sequence(saved_phases) else ()
    if len(phases) != len(saved_phases):
        return f"file has {len(saved_phases)} schedulers inside it, and this {kind} has {len(phases)}"
    return next(filter(None, map(_other_schedule, phases, saved_phases)), None)


def _has_the_same_settings(own: dict[str, Any], saved: NodeMapping) -> bool:
    """Torch's schedulers take any dict into their attributes. Their settings have public names."""
    settings = {key for key in own if not key.startswith("_")} - {"default_min_lr"}
    saved_settings = {key for key in saved if not str(key).startswith("_")} - {"verbose", "optimizer", "step"}
    return settings <= saved.keys() and saved_settings <= own.keys()


def _list_of_another_length(own: Any, saved: Node) -> str | None:
    if not isinstance(own, dict) or not is_mapping(saved):
        return None
    lists = [key for key in own if key in _PER_GROUP and type(own[key]) is type(saved.get(key)) is list]
    return next((key for key in lists if len(own[key]) != len(as_sequence(saved[key]))), None)


@dataclass(slots=True, eq=False)
class Regrouped(Step):
    """A scheduler's state, with its lists in the order of the live groups. A new group keeps its own items."""

    state: Step
    own: Any
    regrouping: Regrouping

    def value(self, results: Results) -> Any:
        return self._regrouped(self.state.value(results), self.own)

    def _regrouped(self, saved: Any, own: Any) -> Any:
        if type(saved) is list and type(own) is list and len(saved) == len(own):
            return [self._regrouped(theirs, ours) for theirs, ours in zip(saved, own)]
        if type(saved) is not dict or not isinstance(own, dict):
            return saved
        return {key: self._entry(key, item, own.get(key)) for key, item in saved.items()}

    def _entry(self, key: Any, saved: Any, own: Any) -> Any:
        order, saved_count = self.regrouping.order, self.regrouping.saved_count
        is_list = type(saved) is type(own) is list and (len(saved), len(own)) == (saved_count, len(order))
        if not is_list or (key not in _PER_GROUP and saved_count == len(order)):
            return self._regrouped(saved, own)
        return [ours if at is None or is_code(ours) else saved[at] for at, ours in zip(order, own)]
