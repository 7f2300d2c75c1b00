"""Walks a live state beside a file's tree, and plans how each part is filled."""

from __future__ import annotations

import enum
import functools
from collections import OrderedDict, deque
from collections.abc import Iterable
from typing import Any

import numpy as np

from warmstart.errors import LimitError, UnsupportedError, printable
from warmstart.frameworks import arrays
from warmstart.frameworks.generators import is_generator, set_generator
from warmstart.model import values
from warmstart.model.fields import fields
from warmstart.model.limits import MAX_DEPTH
from warmstart.model.tensor import Tensor
from warmstart.model.tree import BRANCHES, MAPPINGS, PLAIN, SEQUENCES, Opaque, has_tensors, join
from warmstart.plan.matching import align
from warmstart.plan.plan import Later, Plan, summary
from warmstart.state import classes, stateful
from warmstart.state.capture import capture_key
from warmstart.state.objects import detached, regrouped, same_kind
from warmstart.state.stateful import Stage

_MOST_GUESSES = 16


def plan_restore(state: Any, tree: Any, name: str, strict: bool, at: str | None) -> tuple[Plan, Later]:
    """Raise every mismatch in one error, unless the caller allowed them."""
    plan, result = _match(state, tree, name, strict, at)
    if plan.problems and strict:
        raise plan.mismatch(" ".join(plan.remedies()) or _where_to_look(state, tree, at))
    return plan, result


def _match(state: Any, tree: Any, name: str, strict: bool, at: str | None) -> tuple[Plan, Later]:
    plan = Plan(name, strict)
    result = _Walk(plan).visit(state, tree, at, root=True)
    for check in plan.checks:
        check()
    return plan, result


def _where_to_look(state: Any, tree: Any, at: str | None) -> str:
    """Name a branch at the top of the file that the state would take as it is, if there is one."""
    for key, node in list(fields(tree).items())[:_MOST_GUESSES]:
        if type(node) in BRANCHES and has_tensors(node) and not _match(state, node, "", True, None)[0].problems:
            return f"Pass at={printable(join(at, key))!r}: that branch of the file fits."
    return "Pass `at` to read from a branch of the file, or `rename` to map its names."


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return [*value, *value.values()]
    if type(value) in SEQUENCES or type(value) in (set, frozenset):
        return value  # type: ignore[no-any-return]
    if type(value) is Opaque:
        return [value.args, value.state, value.items]
    record = classes.split(value)
    return record[0].values() if record else ()


class _Walk:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._holds: dict[int, tuple[Any, bool]] = {}
        self._open: set[int] = set()
        self._inside_object = False  # an object's own load_state_dict decides which keys it needs

    def _holds_live(self, value: Any) -> bool:
        """Tell whether anything in value is filled in place, and learn its classes on the way."""
        kind = type(value)
        if kind in PLAIN or kind in classes.ENCODERS:
            return False
        if arrays.for_type(kind) or stateful.is_stateful(value) or is_generator(value):
            return True
        if id(value) not in self._holds:
            if id(value) in self._open:
                raise UnsupportedError("the state contains itself. A state cannot have a cycle.")
            if len(self._open) > MAX_DEPTH:
                raise LimitError(f"the state is more than {MAX_DEPTH} levels deep.")
            self._open.add(id(value))
            self._plan.learn(kind)
            self._holds[id(value)] = value, any([self._holds_live(part) for part in _parts(value)])  # noqa: C419
            self._open.discard(id(value))
        return self._holds[id(value)][1]

    def visit(self, live: Any, node: Any, path: str | None, *, root: bool = False) -> Later:
        plan, kind = self._plan, type(live)
        if kind in PLAIN or kind in classes.ENCODERS:
            return plan.fresh(node)
        if (adapter := arrays.for_type(kind)) is not None:
            return self._array(adapter, live, node, path)
        if stateful.is_stateful(live):
            return self._stateful(live, node, path)
        holds = self._holds_live(live)
        record = None if kind in BRANCHES or isinstance(live, enum.Enum) else classes.split(live)
        if record is None and not isinstance(live, dict) and kind not in SEQUENCES and not (kind is Opaque and holds):
            return self._value(live, node)
        if type(node) not in BRANCHES or (type(node) is Opaque and node.type_name in values.WHOLE_VALUES):
            if (holds or root) and not self._inside_object:
                plan.problem(path, f"file has {summary(node)}, state has {kind.__name__}")
                return lambda: live
            return plan.fresh(node)
        if kind in SEQUENCES:
            return self._sequence(live, node, path, holds)
        if kind is Opaque:
            own = fields(live)
            filled = self._entries(own, fields(node), path, exact=True)
            return lambda: (filled(), live)[1]
        if record is not None:
            own, rebuild = record
            saved = dict(zip(own, node.args)) if type(node) is Opaque and node.args else fields(node)
            loose = kind.__name__.endswith("Namespace") and not holds
            entries = self._entries(own, saved, path, exact=not loose)
            if loose:
                return lambda: rebuild(entries())
            return lambda: rebuild({**own, **{key: item for key, item in entries().items() if key in own}})
        if not holds and not root and type(node) not in MAPPINGS:
            return plan.fresh(node)
        exact = bool(live) and (holds or root or has_tensors(node)) and not self._inside_object
        return functools.partial(self._refill, live, node, self._entries(live, fields(node), path, exact=exact))

    def _array(self, adapter: arrays.Adapter, live: Any, node: Any, path: str | None) -> Later:
        plan, described = self._plan, adapter.describe(live)
        if type(node) is Opaque and node.type_name == values.PRNG_KEY and adapter is arrays.named("jax"):
            node = node.state["data"]
        if described is None:
            if type(node) is not Opaque or (saved := fields(node).get("shape")) is None or saved == tuple(live.shape):
                loaded = plan.fresh(node, "torch" if arrays.is_a(type(live), "torch", "Tensor") else None)
                return lambda: adapter.overwrite(live, loaded())
            plan.problem(path, f"file has {saved}, state has {tuple(live.shape)}")
            return lambda: live
        if type(node) is Tensor:
            plan.receivers.append((node.name, live))
        same = type(node) is Tensor and (node.dtype, node.shape) == described
        lenient = type(node) is not Tensor or 0 in described[1] or not plan.strict
        if self._inside_object and lenient and not same:
            return plan.fresh(node)
        return plan.fill(live, node) if plan.fits(live, node, path) else lambda: live

    def _entries(self, live: dict[Any, Any], saved: dict[Any, Any], path: str | None, *, exact: bool) -> Later:
        """Plan a mapping's values. Unless exact, its keys are data too, and the file's replace them."""
        plan = self._plan
        keys = {capture_key(key): key for key in live}
        if exact:
            is_branch = {key: _is_branch(live[own]) for key, own in keys.items()}
            matched, left = align(is_branch, saved)
        else:
            matched, left = {key: node for key, node in saved.items() if key in keys}, {}
        results = {key: self.visit(live[keys[key]], node, join(path, key)) for key, node in matched.items()}
        if not exact:
            results = {key: results.get(key) or plan.fresh(node) for key, node in saved.items()}
            kept = {} if plan.strict else live
            return lambda: {
                **kept,
                **{keys[key] if key in keys else plan.builder().build(key): later() for key, later in results.items()},
            }
        missing = [key for key in keys if key not in matched]
        # A tensor that is tied to one in the file needs no entry of its own.
        tied = {_memory_of(live[keys[key]]) for key in matched} - {None} if missing else set()
        for key in missing:
            if _memory_of(live[keys[key]]) not in tied:
                plan.problem(join(path, key), "is in the state, but not in the file")
        for key, node in left.items():
            plan.unexpected(join(path, key), node)
        return lambda: {**live, **{keys[key]: later() for key, later in results.items()}}

    def _refill(self, live: dict[Any, Any], node: Any, entries: Later) -> Any:
        restored = entries()
        if list(restored) != list(live):
            live.clear()
        for key, item in restored.items():
            live[key] = item
        if type(live) is OrderedDict and hasattr(node, "_metadata"):
            live._metadata = self._plan.builder().build(node._metadata)  # type: ignore[attr-defined]
        return live

    def _sequence(self, live: Any, node: Any, path: str | None, holds: bool) -> Later:
        plan = self._plan
        items: Later
        if type(node) not in SEQUENCES:
            if not holds:
                return plan.fresh(node)
            entries = self._entries(dict(enumerate(live)), fields(node), path, exact=True)
            items = lambda: list(entries().values())  # noqa: E731
        elif not holds:
            items = plan.fresh(list(node))
        else:
            results = [self.visit(own, saved, join(path, at)) for at, (own, saved) in enumerate(zip(live, node))]
            if self._inside_object:
                results += map(plan.fresh, list(node)[len(live) :])
            elif len(live) != len(node):
                plan.problem(path, f"file has {len(node)} items, state has {len(live)}")
            rest = [] if self._inside_object else list(live)[len(node) :]
            items = lambda: [later() for later in results] + rest  # noqa: E731

        def refill() -> Any:
            restored = items()
            if type(live) is tuple:
                return tuple(restored)
            if type(live) is deque and live.maxlen is not None and live.maxlen < len(restored):
                return deque(restored, getattr(node, "maxlen", None))
            live.clear()
            live.extend(restored)
            return live

        return refill

    def _value(self, live: Any, node: Any) -> Later:
        loaded = self._plan.fresh(node)

        def assign() -> Any:
            value = loaded()
            if type(value) is not type(live):
                return value
            if isinstance(live, (set, bytearray)):
                live.clear()
                (live.update if isinstance(live, set) else live.extend)(value)
            elif not is_generator(live) or not set_generator(live, value):
                return value
            return live

        return assign

    def _stateful(self, live: Any, node: Any, path: str | None) -> Later:
        plan = self._plan
        carried = stateful.as_carried(live)
        if stateful.is_module(live) or stateful.is_optimizer(live) or carried is not None:
            if type(node) not in BRANCHES or (carried is not None and not carried.fits(fields(node))):
                plan.problem(path, f"file has {summary(node)}, which is not the state of this {type(live).__name__}")
            elif carried is not None:
                loaded = plan.fresh(node)
                plan.at_the_end(carried.stage, lambda: carried.load_state_dict(loaded()))
            elif stateful.is_module(live):
                from warmstart.frameworks.torch.modules import plan_module

                plan_module(plan, live, node, path, self._holds_live)
            else:
                from warmstart.frameworks.torch.optimizers import plan_optimizer

                plan.checks.append(lambda: plan_optimizer(plan, live, node, path))
            return lambda: live
        own = detached(live.state_dict())
        if isinstance(own, dict) and own and not same_kind(own, node, live):
            plan.problem(path, f"file has {summary(node)} with other keys than this {type(live).__name__}'s state")
            return lambda: live
        outer, self._inside_object = self._inside_object, True
        state = self.visit(own, node, path)
        self._inside_object = outer

        def load() -> None:
            order = plan.group_orders.get(id(getattr(live, "optimizer", None)))
            live.load_state_dict(state() if order is None else regrouped(state(), order))

        plan.at_the_end(Stage.OBJECTS, load)
        return lambda: live


def _is_branch(value: Any) -> bool:
    return type(value) not in PLAIN and arrays.for_type(type(value)) is None


def _memory_of(value: Any) -> object:
    if arrays.is_a(type(value), "torch", "Tensor"):
        from warmstart.frameworks.torch.arrays import identity

        return identity(value)
    return id(value) if isinstance(value, np.ndarray) else None
