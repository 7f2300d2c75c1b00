"""Hears of the steps of every torch optimizer and scheduler in the process, for as long as a user of ours needs that.

Compiled code is not heard, since a hook in it would break its graph.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from warmstart.runtime import patches
from warmstart.runtime.instances import with_subclasses


@dataclass(slots=True)
class Counts:
    steps: int = 0  # of any optimizer
    clearings: int = 0  # calls of any optimizer's or module's zero_grad, since the first user came


counts = Counts()
when_made: list[Callable[[Any], None]] = []  # are given each new optimizer and scheduler
after_optimizer: list[Callable[[Any], None]] = []
before_scheduler: list[Callable[[Any], None]] = []  # unless it is told its epoch, and so needs no state
_users: set[Hashable] = set()
_hooks: list[Any] = []


def listen(user: Hashable) -> None:
    """It does nothing until torch has been imported, and can be called again."""
    if (optim := sys.modules.get("torch.optim.optimizer")) is None or user in _users:
        return
    _users.add(user)
    if not _hooks:
        counts.clearings = 0
        _hooks.append(optim.register_optimizer_step_post_hook(_after_step))
    for owner in (optim.Optimizer, sys.modules["torch.nn"].Module):
        patches.apply(user, owner, "zero_grad", _counting)
    patches.apply(user, optim.Optimizer, "__init__", _announcing)
    for kind in with_subclasses(sys.modules["torch.optim.lr_scheduler"].LRScheduler):
        if "step" in vars(kind):
            patches.apply(user, kind, "step", _telling)
        if "__init__" in vars(kind):
            patches.apply(user, kind, "__init__", _announcing)


def stop(user: Hashable) -> None:
    _users.discard(user)
    patches.undo(user)
    while _hooks and not _users:
        _hooks.pop().remove()


def _is_compiling() -> bool:
    return bool(sys.modules["torch"].compiler.is_compiling())


def _after_step(optimizer: Any, args: object, kwargs: object) -> None:
    if not _is_compiling():
        counts.steps += 1
        for listener in after_optimizer:
            listener(optimizer)


def _counting(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def zero_grad(*args: Any, **kwargs: Any) -> Any:
        if not _is_compiling():
            counts.clearings += 1
        return stock(*args, **kwargs)

    return zero_grad


def _announcing(stock: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(stock)
    def __init__(made: Any, /, *args: Any, **kwargs: Any) -> None:
        for listener in when_made:
            listener(made)
        stock(made, *args, **kwargs)

    return __init__


def _telling(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def step(scheduler: Any, /, *args: Any, **kwargs: Any) -> Any:
        epoch = kwargs.get("epoch", args[0] if args and not hasattr(scheduler, "patience") else None)
        if epoch is None and not _is_compiling():
            for listener in before_scheduler:
                listener(scheduler)
        return stock(scheduler, *args, **kwargs)

    return step
