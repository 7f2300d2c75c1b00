"""The hyperparameters of a torch optimizer and its schedulers, which only make sense together."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import replace

from warmstart.frameworks.edits import replay
from warmstart.frameworks.edits.contracts import Edit, Occasion
from warmstart.frameworks.edits.records import GroupRecord, OptimizerRecord, SchedulerRecord, paired
from warmstart.frameworks.edits.rescheduling import Rescheduling
from warmstart.frameworks.edits.settings import Plain, Settings, digest, is_same, is_tensor, settings_of
from warmstart.frameworks.plan.records import Keep
from warmstart.frameworks.torch.schedulers import Regrouped, Regrouping

_WRAPPED = ("base_optimizer", "optimizer", "optim")  # as SAM, Lookahead and ZeRO call it
_BOOKKEEPING = ("last_epoch", "_step_count", "_last_lr", "_is_initial", "_get_lr_called_within_step", "verbose")


def layers_of(optimizer: Any) -> list[Any]:
    """List an optimizer, and those that it wraps."""
    layers = [optimizer]
    for outer in layers:
        inner = (getattr(outer, "__dict__", {}).get(name) for name in _WRAPPED)
        layers += [each for each in inner if hasattr(each, "param_groups") and each not in layers][:1]
    return layers


class OptimizerHyperparameters:
    """`name` is the optimizer's, or else a scheduler's if only that is in the state."""

    kind = "optimizer"

    def __init__(
        self, name: str, optimizer: Any, schedulers: dict[str, Any], parameter_names: Callable[[], dict[int, str]]
    ) -> None:
        self.name, self.optimizer, self.schedulers = name, optimizer, schedulers
        self.is_as_made = not _has_stepped(optimizer, schedulers)
        self._parameter_names = parameter_names()
        self._made = replay.Schedule(optimizer, list(schedulers.values()))
        self._own = OptimizerRecord(
            [GroupRecord(self._marks(group), made, {}) for group, made in zip(self._groups, self._made.options())],
            [SchedulerRecord(key, _kind(each), _settings(each), len(self._groups)) for key, each in schedulers.items()],
            settings_of(getattr(optimizer, "defaults", {})).get("lr"),
        )
        self.mark = digest(sorted(group.marks[0] for group in self._own.groups))
        self._in_force: OptimizerRecord | None = None  # that of a restored step, in the order of the live groups

    @property
    def _groups(self) -> list[dict[str, Any]]:
        return list(self.optimizer.param_groups)

    def _marks(self, group: dict[str, Any]) -> list[str]:
        shapes = [() if each.is_nested else tuple(each.size()) for each in group["params"]]
        names = [self._parameter_names.get(id(each), "") for each in group["params"]]
        return [digest(sorted(zip(names, shapes))), digest(min(names, default="")), digest(shapes)]

    def record(self) -> Plain:
        known = self._in_force or (self._own if self.is_as_made else None)
        if known is None:
            return None
        groups = []
        for at, group in enumerate(self._groups):
            first = known.groups[at] if at < len(known.groups) else GroupRecord(self._marks(group), None, {})
            made, now = first.made or {}, settings_of(replay.options_of(group))
            changed = {key: value for key, value in now.items() if key not in made or not is_same(made[key], value)}
            groups.append(GroupRecord(first.marks, first.made, changed))
        schedulers = [
            replace(first, progress=replay.progress_of(live), rates=replay.last_rates(live))
            for first, live in zip(known.schedulers, self.schedulers.values())
        ]
        return msgspec.to_builtins(OptimizerRecord(groups, schedulers, known.default_rate, known.is_inherited))

    def plan(self, saved: Plain, occasion: Occasion) -> Edit:
        if saved is None:
            inherited = replace(self._own, is_inherited=True) if self.is_as_made else None
            return Edit(lambda _: self._adopt(inherited))
        whole = msgspec.convert(saved, OptimizerRecord)
        then = self._in_live_order(whole)
        if not self.is_as_made or self._was_restored(then):
            return Edit(lambda _: self._adopt(then, is_as_made=False))
        has_lost_a_scheduler = sum(bool(each.made) for each in then.schedulers) < len(whole.schedulers)
        rescheduling = Rescheduling(self.name, self._made, self._own, then, occasion, has_lost_a_scheduler)

        def apply(_: Any) -> None:
            is_in_the_state = self.name not in self.schedulers
            rescheduling.apply(self.optimizer, list(self.schedulers.values()), is_restored=is_in_the_state)
            self._adopt(replace(self._own, is_inherited=rescheduling.is_inherited))

        return Edit(apply, rescheduling.changes)

    def _adopt(self, record: OptimizerRecord | None, *, is_as_made: bool = True) -> None:
        self._in_force = record
        self.is_as_made &= is_as_made

    def _in_live_order(self, saved: OptimizerRecord) -> OptimizerRecord:
        """What has no partner in the step gets a record in which nothing was made."""
        own = self._own
        order = paired([group.marks for group in own.groups], [group.marks for group in saved.groups])
        groups = [
            GroupRecord(group.marks, None, {}) if at is None else replace(saved.groups[at], marks=group.marks)
            for group, at in zip(own.groups, order)
        ]
        partners = paired(*([(each.name, each.kind) for each in side.schedulers] for side in (own, saved)))
        schedulers = [
            _regrouped(None if at is None else saved.schedulers[at], scheduler, order)
            for scheduler, at in zip(own.schedulers, partners)
        ]
        return replace(saved, groups=groups, schedulers=schedulers)

    def _was_restored(self, then: OptimizerRecord) -> bool:
        """Plain SGD has no state that would tell. But it was made with the old rate, and has the job's."""
        pairs = [(own.now, saved) for own, saved in zip(self._own.groups, then.groups) if saved.made is not None]
        has_moved = any("lr" in saved.changed for _, saved in pairs)
        is_as_saved = all(is_same(own.get("lr"), saved.now.get("lr")) for own, saved in pairs)
        is_unedited = is_same(self._own.default_rate, then.default_rate)
        return not self.schedulers and has_moved and is_as_saved and is_unedited


def _regrouped(saved: SchedulerRecord | None, own: SchedulerRecord, order: list[int | None]) -> SchedulerRecord:
    if saved is None or saved.kind != own.kind:
        return replace(own, made={})
    known = [at if at is not None and at < saved.group_count else None for at in order]
    made = Regrouped(Keep(saved.made), own.made, Regrouping(saved.group_count, known)).value(None)  # type: ignore[arg-type]
    rates = [saved.rates[at] if at is not None and at < len(saved.rates) else None for at in order]
    return replace(own, made=made, progress=saved.progress, rates=rates)


def _has_stepped(optimizer: Any, schedulers: dict[str, Any]) -> bool:
    if any(replay.progress_of(each).get("last_epoch", 0) > 0 for each in schedulers.values()):
        return True
    states = getattr(layers_of(optimizer)[-1], "state", {}).values()
    return any(_shows_a_step(state) for state in states if isinstance(state, dict))


def _shows_a_step(state: dict[Any, Any]) -> bool:
    """Some optimizers are made with a state: Adagrad with a count of 0, and sparse ones with their masks."""
    if (count := state.get("step")) is not None:
        return bool(count.any() if is_tensor(count) else count)
    return any(is_tensor(item) and item.is_floating_point() for item in state.values())


def _kind(scheduler: Any) -> str:
    return " ".join(type(each).__name__ for _, each in replay.nested(scheduler))


def _settings(scheduler: Any) -> dict[str, Settings]:
    return {
        path: settings_of({name: value for name, value in vars(each).items() if name not in _BOOKKEEPING})
        for path, each in replay.nested(scheduler)
    }
