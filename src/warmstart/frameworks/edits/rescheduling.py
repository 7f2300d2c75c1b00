"""Works out what edits make of a restored optimizer and its schedulers.

Two copies of the schedule are stepped as far as the job had come: one with the step's settings, and one with the
script's. Where they differ, the second is taken. Where the step differs from the first, the job has had a hand in it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from warmstart.errors import printable
from warmstart.frameworks.edits import replay, settings
from warmstart.frameworks.edits.contracts import CannotTakeEffect, Occasion
from warmstart.frameworks.edits.records import OptimizerRecord
from warmstart.frameworks.edits.replay import Schedule
from warmstart.frameworks.edits.settings import Plain, Settings, edited, is_number, is_same, settings_of, shaped_like

_ROUNDING = 1e-6  # a rate may be a float32 tensor
# Any other option that the job has changed is the optimizer's own count or estimate, and stays.
_SET_BY_HAND = ("weight_decay", "momentum", "betas", "eps", "dampening", "alpha", "initial_lr")
_ON_THE_DEVICE = ("fused", "capturable")  # with these, torch wants its counters beside the parameters

Stepping = Callable[[Schedule], None]


class _Change(NamedTuple):
    """An option or a setting that the script makes differently."""

    at: int  # the place of its group or its scheduler
    path: str  # to the scheduler inside that one
    key: str
    old: Plain
    new: Plain
    name: str

    @property
    def is_opaque(self) -> bool:
        return settings.is_opaque([self.old, self.new])

    def lines(self) -> Iterator[str]:
        return settings.changes(self.name, self.old, self.new)


@dataclass(slots=True)
class _Outcome:
    old: Schedule
    new: Schedule
    options: list[Settings]  # that each group is to be given
    is_explained: bool  # the old schedule came to the step's rates


class Rescheduling:
    """Making one changes nothing. `own` describes `made`, and `then` is the step's record in the same order."""

    def __init__(
        self,
        name: str,
        made: Schedule,
        own: OptimizerRecord,
        then: OptimizerRecord,
        occasion: Occasion,
        has_lost_a_scheduler: bool,
    ) -> None:
        self._name, self._made, self._own, self._then, self._occasion = name, made, own, then, occasion
        self._has_lost_a_scheduler = has_lost_a_scheduler
        self._now = [group.now for group in then.groups]
        known = {at: each.name for at, each in enumerate(then.schedulers) if each.made}
        self._restored = [at for at, key in known.items() if not occasion.ignores(key)]  # the schedulers' places
        self._counts: dict[int, float] = {}  # of the schedulers that are stepped
        self._outcome: _Outcome | None = None
        self.is_inherited = then.is_inherited
        self._options, self._settings = list(self._edited_options()), list(self._edited_settings())
        self.changes = list(dict.fromkeys(line for each in self._options + self._settings for line in each.lines()))
        if has_lost_a_scheduler:
            others = [each.name for each in then.schedulers if not each.made]
            self.changes += [f"{printable(other)} is another scheduler" for other in others]
            self.changes += [] if others else [f"{printable(name)} has lost a scheduler"]
        if not self.changes:
            return
        self._check()
        self._outcome = self._chosen_outcome()
        rates = [
            (now["lr"], new["lr"])
            for at, (now, new) in enumerate(zip(self._now, self._outcome.options))
            if "lr" in new and not occasion.ignores(f"{name}.param_groups.{at}.lr")
        ]
        self.is_inherited &= not rates
        for old, new in dict.fromkeys(rates):
            self.changes.append(printable(f"{name}: the rate goes on from {new!r}, and not from {old!r}"))

    def _edited_options(self) -> Iterator[_Change]:
        for at, (then, own) in enumerate(zip(self._then.groups, self._own.groups)):
            old, new = then.made or {}, own.made or {}
            for key in edited(old, new):
                yield _Change(at, "", key, old[key], new[key], f"{self._name}.param_groups.{at}.{key}")

    def _edited_settings(self) -> Iterator[_Change]:
        for at, (then, own) in enumerate(zip(self._then.schedulers, self._own.schedulers)):
            for path, new in own.made.items():
                old = then.made.get(path, {})
                for key in edited(old, new):
                    yield _Change(at, path, key, old[key], new[key], f"{own.name}.{path}{key}")

    def _check(self) -> None:
        has_state = self._occasion.step > 0 and not self._occasion.ignores(f"{self._name}.state")
        for change in self._options if has_state else ():
            if reason := _obstacle(change, self._now[change.at]):
                raise CannotTakeEffect(f"{next(change.lines())}, but {reason}")
        for change in self._settings:
            has_a_best = change.at in self._restored and self._then.schedulers[change.at].progress.get("last_epoch")
            if change.key == "mode" and has_a_best and replay.is_on_plateaus(_scheduler_of(change, self._made)):
                raise CannotTakeEffect(f"{next(change.lines())}, but its best value so far was chosen the other way")

    def _old_schedule(self) -> Schedule:
        """A function cannot be made again from its record, so this has the script's."""
        old = self._made.copy()
        targets = [(old.groups[change.at], change) for change in self._options]
        targets += [(vars(_scheduler_of(change, old)), change) for change in self._settings]
        for values, change in targets:
            if not change.is_opaque:
                values[change.key] = shaped_like(values[change.key], change.old)
        return old

    @property
    def _touches_the_schedule(self) -> bool:
        return bool(self._settings) or any(change.key.endswith(("lr", "momentum", "betas")) for change in self._options)

    def _chosen_outcome(self) -> _Outcome:
        try:
            old = self._old_schedule()
            if self._touches_the_schedule:
                self._counts = {at: count for at in self._restored if (count := self._count(old, at)) is not None}
            outcomes = [self._outcome_of(old.copy(), stepping) for stepping in self._steppings()]
        except Exception as error:  # the scheduler's own, as for a schedule that now ends before this step
            raise CannotTakeEffect(
                f"{self.changes[0]}, but that schedule cannot be stepped as far as the job has come ({error})"
            ) from error
        first, *others = [each for each in outcomes if each.is_explained] or outcomes
        for other in others:
            for one, two, now in zip(first.options, other.options, self._now):
                if not _is_close(one.get("lr", now.get("lr")), two.get("lr", now.get("lr"))):
                    raise CannotTakeEffect(
                        f"{self.changes[0]}, but the rate then depends on the order in which {printable(self._name)}'s "
                        "schedulers were stepped, which is not known"
                    )
        return first

    def _count(self, old: Schedule, at: int) -> float | None:
        if replay.is_timms(old.schedulers[at]):
            return old.time_of(at, self._now, self._occasion.step)
        if replay.steps_by_itself(old.schedulers[at]):
            return old.count_of(at, self._then.schedulers[at].progress)
        return None

    def _steppings(self) -> list[Stepping]:
        """Several schedulers may have been stepped side by side, or one may have taken over from another."""
        forth, back = self._counts, dict(reversed(self._counts.items()))
        steppings: list[Stepping] = [
            lambda schedule: schedule.step_together(forth),
            lambda schedule: schedule.step_together(back),
            lambda schedule: schedule.step_one_by_one(forth),
            lambda schedule: schedule.step_one_by_one(back),
        ]
        return steppings if len(forth) > 1 else steppings[:1]

    def _outcome_of(self, old: Schedule, stepping: Stepping) -> _Outcome:
        new = self._made.copy()
        stepping(old)
        stepping(new)
        options: list[Settings] = []
        is_explained = True
        for at, (before, after, now) in enumerate(zip(old.options(), new.options(), self._now)):
            if self._then.groups[at].made is None:
                options.append({})
                continue
            is_explained &= _is_close(before.get("lr"), now.get("lr"))
            taken = [key for key in edited(before, after) if key in _SET_BY_HAND or is_same(before[key], now.get(key))]
            wanted = {key: after[key] for key in taken if not settings.is_opaque(after[key])}
            if "lr" in after and "lr" in now:
                wanted["lr"] = self._rate(at, before, after)
            options.append({key: value for key, value in wanted.items() if not is_same(value, now.get(key))})
        return _Outcome(old, new, options, is_explained)

    def _rate(self, at: int, before: Settings, after: Settings) -> Plain:
        """A rate that the job has changed, by hand or on a plateau, keeps its proportion to the schedule's."""
        now = self._now[at]["lr"]
        old, new = self._scheduled_rates(at, before, after)
        if not all(map(is_number, (now, old, new))):
            return now if is_same(old, new) else new
        is_written_in = new == now and not self._restored  # the script now starts from what the job had come to
        if old == new:
            rate = now
        elif self._then.is_inherited or is_written_in or not old or _is_close(now, old):
            rate = new
        else:
            rate = new * (now / old)
        has_new_floors = any(change.key == "min_lrs" for change in self._settings)
        return max([rate, *(min(floor, new) for floor in self._floors(at) if floor <= now or has_new_floors)])

    def _scheduled_rates(self, at: int, before: Settings, after: Settings) -> tuple[Plain, Plain]:
        """Give a group's rate under the step's settings and under the script's, had the job never touched it.

        Where the first cannot be known, the job is taken to have left it alone.
        """
        now = self._now[at]["lr"]
        has_a_fresh_scheduler = len(self._restored) < len(self._own.schedulers)
        if self._has_lost_a_scheduler or (has_a_fresh_scheduler and self._touches_the_schedule):
            return now, after["lr"]
        if self._counts and any(change.is_opaque for change in self._settings):
            last_set = self._then.schedulers[next(iter(self._counts))].rates[at]
            return last_set if len(self._counts) == 1 and is_number(last_set) else now, after["lr"]
        if self._restored and not self._counts and "initial_lr" in edited(before, after):
            return before["initial_lr"], after["initial_lr"]  # since `lr` may be the first of a warm-up
        return before["lr"], after["lr"]

    def _floors(self, at: int) -> Iterator[float]:
        for scheduler in (each for outer in self._made.schedulers for _, each in replay.nested(outer)):
            if replay.is_on_plateaus(scheduler) and at < len(getattr(scheduler, "min_lrs", ())):
                yield float(scheduler.min_lrs[at])

    def apply(self, optimizer: Any, schedulers: list[Any], *, is_restored: bool) -> None:
        """Call this after the restore. An option that did not come from the step, as with `ignore`, is left alone."""
        if (outcome := self._outcome) is None:
            return
        up_to_date = [each for each in schedulers if replay.last_rates(each) == _rates(optimizer)]
        for group, options, now in zip(optimizer.param_groups, outcome.options, self._now):
            live = settings_of(replay.options_of(group))
            for key, value in options.items():
                if not is_restored or is_same(live.get(key), now.get(key)):
                    group[key] = shaped_like(group.get(key), value)
            if any(map(options.get, _ON_THE_DEVICE)):
                _move_counters(optimizer, group)
        for at in self._restored:
            if is_same(replay.progress_of(schedulers[at]), self._then.schedulers[at].progress):
                self._apply_to_scheduler(at, schedulers[at], outcome)
        for each in up_to_date:
            each._last_lr = shaped_like(each._last_lr, _rates(optimizer))

    def _apply_to_scheduler(self, at: int, scheduler: Any, outcome: _Outcome) -> None:
        copies = (replay.nested(each.schedulers[at]) for each in (outcome.old, outcome.new))
        for (path, live), (_, old), (_, new) in zip(replay.nested(scheduler), *copies):
            then, made = self._then.schedulers[at].made.get(path, {}), self._own.schedulers[at].made.get(path, {})
            before, after = settings_of(vars(old)), settings_of(vars(new))
            is_replaced = at in self._counts and self._then.is_inherited and not self.is_inherited
            for key in after if is_replaced else {*edited(then, made), *edited(before, after)}:
                vars(live)[key] = _in_place(vars(live).get(key), vars(new)[key], then.get(key), made.get(key))


def _scheduler_of(change: _Change, schedule: Schedule) -> Any:
    return dict(replay.nested(schedule.schedulers[change.at]))[change.path]


def _obstacle(change: _Change, options: Settings) -> str | None:
    """Say why an optimizer's state cannot go on under another value of an option."""
    key, is_rmsprop = change.key, "centered" in options
    if (key in ("amsgrad", "centered") or (key == "momentum" and is_rmsprop)) and change.new and not change.old:
        return "that needs a running value which the optimizer has not been keeping"
    if key == "initial_accumulator_value" or (key == "lr" and "step_sizes" in options):
        return "the optimizer used that only for its first step"
    if key == "history_size":
        return "the optimizer's history has the old length"
    return None


def _in_place(live: Any, new: Any, then: Plain, made: Plain) -> Any:
    """The script's callable objects stay where they are, and keep what they have counted."""
    if settings.is_callable_object(live) and type(live) is type(new) and type(then) is type(made) is dict:
        own = settings_of(vars(new))
        numbers = {key.partition(".")[0] for key in edited(then, made)}
        others = {key for key in own if not is_number(own[key])} if settings.DIGEST in numbers else set()
        vars(live).update({key: vars(new)[key] for key in own if key in numbers | others})
        return live
    if all(type(each) is list and len(each) == len(live) for each in (live, new, then, made)):
        return list(map(_in_place, live, new, then, made))
    return new


def _rates(optimizer: Any) -> list[Plain]:
    return [settings_of({"lr": group.get("lr")}).get("lr") for group in optimizer.param_groups]


def _is_close(one: Plain, other: Plain) -> bool:
    return math.isclose(one, other, rel_tol=_ROUNDING) if is_number(one) and is_number(other) else is_same(one, other)


def _move_counters(optimizer: Any, group: dict[str, Any]) -> None:
    for parameter in group["params"]:
        state = getattr(optimizer, "state", {}).get(parameter, {})
        state.update({key: item.to(parameter.device) for key, item in state.items() if settings.is_tensor(item)})
