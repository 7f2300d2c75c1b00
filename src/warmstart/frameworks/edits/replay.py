"""Steps copies of an optimizer's schedulers, to find where a schedule would be had it been made otherwise."""

from __future__ import annotations

import inspect
import itertools
import types
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from warmstart.frameworks.edits.settings import Settings, is_callable_object, is_number, is_tensor, settings_of
from warmstart.frameworks.torch import schedulers as torch_schedulers

# Their values follow from `last_epoch` alone, so the steps before the last need not be taken.
_CLOSED_FORMS = ("LambdaLR", "OneCycleLR", "CyclicLR")
_MEMBERSHIP = ("params", "param_names")


def options_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _MEMBERSHIP}


def is_scheduler(value: Any) -> bool:
    return "optimizer" in getattr(value, "__dict__", ()) and torch_schedulers.is_scheduler(value)


def nested(scheduler: Any, path: str = "", outer: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Yield a scheduler and all that are inside it, each with the prefix for the names of its settings."""
    yield path, scheduler
    outer = (*outer, id(scheduler))
    for name, value in vars(scheduler).items():
        is_list = isinstance(value, (list, tuple)) and len(value) > 0 and is_scheduler(value[0])
        for at, inner in enumerate(value if is_list else [value]):
            if is_scheduler(inner) and id(inner) not in outer:
                yield from nested(inner, f"{path}{name}.{at}." if is_list else f"{path}{name}.", outer)


def progress_of(scheduler: Any) -> Settings:
    """Give the numbers among which is the count of its steps. A ChainedScheduler leaves that to those inside it."""
    counting = next((each for _, each in nested(scheduler) if hasattr(each, "last_epoch")), scheduler)
    names = ("last_epoch", "T_cur") if hasattr(counting, "last_epoch") else vars(counting)
    return {name: value for name in names if is_number(value := getattr(counting, name, None))}


def last_rates(scheduler: Any) -> list[Any]:
    rates = settings_of({"rates": getattr(scheduler, "_last_lr", None)}).get("rates")
    return rates if type(rates) is list else []


def is_on_plateaus(scheduler: Any) -> bool:
    return any("Plateau" in kind.__name__ for kind in type(scheduler).__mro__)


def is_timms(scheduler: Any) -> bool:
    return hasattr(scheduler, "step_update") and hasattr(scheduler, "t_in_epochs") and not is_on_plateaus(scheduler)


def steps_by_itself(scheduler: Any) -> bool:
    """Tell a scheduler whose `step` needs nothing from the job."""
    if is_on_plateaus(scheduler):
        return False
    try:
        inspect.signature(scheduler.step).bind()
    except (AttributeError, TypeError):
        return False
    return True


class _NoOptimizer:
    """Has options and no parameters. To torch's schedulers it looks as if it had stepped, so they do not warn."""

    _opt_called = True

    def __init__(self, groups: list[dict[str, Any]], defaults: dict[str, Any]) -> None:
        self.param_groups, self.defaults = groups, defaults

    def step(self) -> None:
        pass

    step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]


class Schedule:
    """Copies of an optimizer's options and of its schedulers. Nothing that is done to them reaches the originals."""

    def __init__(self, optimizer: Any, schedulers: Sequence[Any]) -> None:
        self.groups: list[dict[str, Any]] = [_copied(options_of(group), {}) for group in optimizer.param_groups]
        self._optimizer = _NoOptimizer(self.groups, getattr(optimizer, "defaults", {}))
        copies: dict[int, Any] = {id(live): own for live, own in zip(optimizer.param_groups, self.groups)}
        copies |= {id(each.optimizer): self._optimizer for outer in schedulers for _, each in nested(outer)}
        self.schedulers = [_copied(each, copies) for each in schedulers]

    def copy(self) -> Schedule:
        return Schedule(self._optimizer, self.schedulers)

    def options(self) -> list[Settings]:
        return [settings_of(group) for group in self.groups]

    def step_together(self, counts: dict[int, float]) -> None:
        """Step schedulers, which are given by their places, in turn. One that has fewer steps has them spread out."""
        if len(counts) == 1:
            self.step_one_by_one(counts)
            return
        most = int(max(counts.values(), default=0))
        for done in range(most):
            for at, count in counts.items():
                if (done + 1) * int(count) // most > done * int(count) // most:
                    self.schedulers[at].step()

    def step_one_by_one(self, counts: dict[int, float]) -> None:
        for at, count in counts.items():
            scheduler, left = self.schedulers[at], int(count)
            if is_timms(scheduler):
                (scheduler.step if scheduler.t_in_epochs else scheduler.step_update)(count)
                continue
            kind = type(scheduler)
            if left > 1 and kind.__name__ in _CLOSED_FORMS and kind.__module__.startswith("torch."):
                scheduler.last_epoch += left - 1
                scheduler._step_count += left - 1
                left = 1
            for _ in range(left):
                scheduler.step()
            if count % 1:  # the job passes it a fraction of an epoch
                scheduler.step(count)

    def count_of(self, at: int, progress: Settings) -> float | None:
        """Tell from its `progress_of` how often a scheduler that steps by itself has done so."""
        start = progress_of(self.schedulers[at])
        if "last_epoch" in start and "last_epoch" in progress:
            return float(progress["last_epoch"] - start["last_epoch"] + progress.get("T_cur", 0) % 1)
        trial = self.copy().schedulers[at]
        trial.step()
        counters = [name for name, value in progress_of(trial).items() if start.get(name) == value - 1]
        return max((progress[name] - start[name] for name in counters if name in progress), default=None)

    def time_of(self, at: int, options: list[Settings], step: int) -> int | None:
        """timm's schedulers are told the time, and keep none. Find one at which this gives the values in `options`."""
        trial = self.copy()
        scheduler = trial.schedulers[at]
        field = scheduler.param_group_field

        def fits(time: int) -> bool:
            trial.step_one_by_one({at: time})
            return all(own[field] == saved[field] for own, saved in zip(trial.groups, options) if field in saved)

        warm = int(getattr(scheduler, "warmup_t", 0))
        length = 2 * (int(max(step, getattr(scheduler, "t_initial", 0))) + warm) + 1
        # Where the rate is flat, many times fit. The run's step is the likeliest, unless the schedule had ended: the
        # run may count batches, and it is the end that a longer schedule goes on from.
        is_over = scheduler.t_in_epochs and hasattr(scheduler, "t_initial") and fits(length)
        likeliest = range(warm, step + 1) if is_over else [step]
        return next(filter(fits, itertools.chain(likeliest, range(length))), None)


def _copied(value: Any, copies: dict[int, Any]) -> Any:
    """Copy all that a step may change. A model, or whatever else a scheduler refers to, is left shared."""
    if id(value) in copies:
        return copies[id(value)]
    if is_tensor(value):
        return value.detach().clone() if value.numel() == 1 else value
    if type(value) in (list, tuple, dict, Counter):
        copies[id(value)] = value  # for as long as it takes, in case it contains itself
        if isinstance(value, dict):
            items: Any = {key: _copied(item, copies) for key, item in value.items()}
        else:
            items = [_copied(item, copies) for item in value]
        del copies[id(value)]
        return type(value)(items)
    if isinstance(value, types.MethodType) and id(value.__self__) in copies:
        return types.MethodType(value.__func__, copies[id(value.__self__)])
    if is_scheduler(value) or is_callable_object(value):
        try:
            twin = copies[id(value)] = object.__new__(type(value))
        except TypeError:  # a compiled function
            return value
        vars(twin).update({name: _copied(item, copies) for name, item in vars(value).items()})
        return twin
    return value
