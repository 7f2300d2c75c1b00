"""Refuses an optimizer or a scheduler that drives a Run's model, and that no resume would bring back."""

from __future__ import annotations

import contextlib
import inspect
import weakref
from collections.abc import Iterator
from typing import Any

from warmstart.core.fields import is_optimizer_state
from warmstart.errors import Error, printable
from warmstart.frameworks.contents import Contents, Kind, is_a, kind_of, parts_of
from warmstart.frameworks.contracts import Carried
from warmstart.frameworks.python import is_code
from warmstart.run.holder import Holder
from warmstart.runtime import steps
from warmstart.runtime.forking import on_fork
from warmstart.saving.capture import holder_of_state

_DEEPEST = 8


class Outsiders:
    """One Run's watch, from its resume to the end of its loop."""

    def __init__(self, holder: Holder, run_name: str) -> None:
        self.holder, self._run_name = holder, run_name
        self._is_training = False
        self._fresh: weakref.WeakSet[Any] = weakref.WeakSet()  # made within this step, and may not outlive it
        # A scheduler that is made between the resume and the first step may have been told how far the run is.
        self._made_after_resume: weakref.WeakSet[Any] = weakref.WeakSet()
        self._saved_epochs: list[int] = []
        _open.add(self)

    def start(self) -> None:
        self._is_training = False
        _open.add(self)
        _watching.add(self)
        _cleared.clear()
        _held.clear()

    def pause(self) -> None:
        _watching.discard(self)

    def close(self) -> None:
        self.pause()
        _open.discard(self)

    def begin_step(self) -> None:
        self._is_training = True
        if self._fresh:
            self._fresh.clear()

    def epochs(self) -> list[int]:
        """Say for a save how far the schedulers are that the script makes after its resume."""
        return [int(getattr(each, "last_epoch", 0)) for each in self._made_after_resume]

    def expect(self, epochs: list[int]) -> None:
        self._saved_epochs = epochs

    def _note_made(self, made: Any) -> None:
        self._fresh.add(made)
        if not self._is_training and kind_of(made) is Kind.SCHEDULER:
            self._made_after_resume.add(made)

    def _judge(self, driver: Any, optimizer: Any) -> None:
        """`driver` is that optimizer, or a scheduler of it."""
        if driver in _held or (weight := self._weight_trained_by(optimizer)) is None:
            return
        if any(each._has(driver) for each in _open):
            return
        if driver in self._made_after_resume and driver.last_epoch >= min(self._saved_epochs, default=0):
            return
        noun = "optimizer" if driver is optimizer else "scheduler"
        remedy = f"Put it in the state, as in {{'model': model, {noun!r}: {noun}}}"
        if driver is optimizer and _has_a_state_dict(self.holder.state):
            remedy = "Put the optimizer itself in the state, in place of its state_dict(), which is only a copy"
        raise Error(
            f"the {noun} {printable(type(driver).__name__)} drives {printable(weight)}, but is not in the state of "
            f"{self._run_name}, so a resume would start it afresh. {remedy}. If it is left out on purpose, pass it or "
            f"its class to the Run in leave_out=[...]."
        )

    def _weight_trained_by(self, optimizer: Any) -> str | None:
        from warmstart.frameworks.torch.tensors import identity

        trained = {identity(each) for group in optimizer.param_groups for each in group["params"] if each.requires_grad}
        parameters = Contents(self.holder.state).parameters()
        return next((name or "the state" for name, each in parameters.items() if identity(each) in trained), None)

    def _has(self, driver: Any) -> bool:
        holder = self.holder
        left_out = [*holder.left_out, *filter(holder.leaves_out, _cleared)]  # each with those that it wraps
        _held.update(_drivers_in([holder.state, left_out], _DEEPEST, set()))
        return driver in _held or any(_asks(each, driver) for each in Contents(holder.state).values(Kind.OBJECT))


def _drivers_in(value: Any, depth: int, seen: set[int]) -> Iterator[Any]:
    """A module does not save the optimizer that it holds unless it has code for that, and nor does a scheduler."""
    if inspect.ismethod(value):
        value = value.__self__
    kind = kind_of(value)
    if not depth or id(value) in seen or kind in (Kind.FLOATS, Kind.ARRAY, Kind.NUMBER) or is_code(value):
        return
    if kind in (Kind.OPTIMIZER, Kind.SCHEDULER):
        yield value
    seen.add(id(value))
    parts = [part for _, part in parts_of(value)]
    if kind is Kind.MODULE and all(_is_torchs(value, name) for name in ("state_dict", "get_extra_state")):
        parts = list(value.children())
    elif kind is Kind.SCHEDULER:
        parts = [part for part in parts if not is_a(part, "torch.optim", "Optimizer")]
    for part in parts:
        yield from _drivers_in(part, depth - 1, seen)


def _is_torchs(module: Any, method: str) -> bool:
    return str(getattr(getattr(module, method), "__module__", "")).startswith("torch.")


class _Asked(BaseException):
    """Ends a state_dict as soon as it has shown what it holds."""


def _asks(stateful: Any, driver: Any) -> bool:
    """Tell whether an object's state_dict calls another's, which it may know only as a global variable."""

    def state_dict(*args: Any, **kwargs: Any) -> None:
        raise _Asked

    if "state_dict" in vars(driver):
        return False
    vars(driver)["state_dict"] = state_dict
    try:
        with contextlib.suppress(Exception):
            if not isinstance(holder_of_state(stateful), Carried):
                stateful.state_dict()
    except _Asked:
        return True
    finally:
        del vars(driver)["state_dict"]
    return False


def _has_a_state_dict(state: Any) -> bool:
    return any(is_optimizer_state(each) for each in [state, *(part for _, part in parts_of(state))])


_open: weakref.WeakSet[Outsiders] = weakref.WeakSet()
_watching: weakref.WeakSet[Outsiders] = weakref.WeakSet()
_cleared: weakref.WeakSet[Any] = weakref.WeakSet()  # the drivers that every watch has judged
_held: weakref.WeakSet[Any] = weakref.WeakSet()  # those that have been found in a state, or are left out


def _judge_all(driver: Any, optimizer: Any) -> None:
    watches = list(_watching)
    if any(driver in watch._fresh for watch in watches):
        return
    _cleared.add(driver)  # first, since a state_dict may take a step of its own
    try:
        for watch in watches:
            watch._judge(driver, optimizer)
    except Error:
        _cleared.discard(driver)
        raise


def _after_optimizer(optimizer: Any) -> None:
    """Plain SGD has nothing to bring back, and a step at a rate of zero only warms up."""
    if optimizer in _cleared or not _watching or not getattr(optimizer, "state", None):
        return
    has_memory = any(each is not None for state in optimizer.state.values() for _, each in parts_of(state))
    if has_memory and any(group.get("lr", 1) != 0 for group in optimizer.param_groups):
        _judge_all(optimizer, optimizer)


def _before_scheduler(scheduler: Any) -> None:
    """Even plain SGD has a rate to bring back once a scheduler sets it."""
    optimizer = getattr(scheduler, "optimizer", None)
    if scheduler in _cleared or not _watching or not hasattr(optimizer, "param_groups"):
        return
    _judge_all(scheduler, optimizer)
    if scheduler in _cleared and not any(scheduler in watch._made_after_resume for watch in _watching):
        _judge_all(optimizer, optimizer)


def _when_made(made: Any) -> None:
    for watch in list(_watching):
        watch._note_made(made)


steps.after_optimizer.append(_after_optimizer)
steps.before_scheduler.append(_before_scheduler)
steps.when_made.append(_when_made)
on_fork(after_in_child=_watching.clear)
