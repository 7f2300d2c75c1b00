"""Turns a pickle's graph into a tree, by a short table of our own. Everything else becomes Opaque."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from warmstart.core.allowance import check_keys
from warmstart.core.dtype import BY_NAME, QUANTIZED_DTYPES
from warmstart.core.limits import MAX_DEPTH
from warmstart.core.tensor import Tensor
from warmstart.core.tree import CYCLE, PLAIN, Node, Opaque, has_tensors, map_tensors
from warmstart.errors import FormatError, LimitError
from warmstart.formats.pickles.graph import Global, OldString, Persistent, Pickle, PickledCall

Rule = Callable[["Rebuilder", PickledCall], Node]

_FEW_KEYS = 100
_DILL_CLASSES = tuple(Global(f"dill._dill.{name}") for name in ("_create_type", "_create_namedtuple"))


class _Built(msgspec.Struct, gc=False):
    """A part that has been built once, and what each repeat of it will take."""

    node: Node
    cost: int
    height: int


class Rebuilder:
    """A part that the pickle shares is repeated in the tree, within a budget set by the pickle's own size."""

    def __init__(
        self, name: str, pickle: Pickle, rules: Mapping[str, Rule], persistent: Callable[[Rebuilder, Any], Node]
    ) -> None:
        self.name, self._pickle, self._rules, self._persistent = name, pickle, rules, persistent
        self.allowance = pickle.allowance
        self._budget = 100_000 + 8 * pickle.opcodes + pickle.stop_bytes // 8
        self._open: set[int] = set()
        self._done: dict[int, _Built] = {}
        self._deepest = 0
        self.shared: dict[Any, Any] = {}  # for rules that must give equal inputs one result

    def tree(self) -> Node:
        return self.value(self._pickle.graph)

    def spend(self, cost: int) -> None:
        self._budget -= cost
        if self._budget < 0:
            raise LimitError(
                "its pickle repeats shared references so often that the tree would be far larger than the file. "
                "If you trust it, load it with its own library and save the state_dict."
            )

    def value(self, raw: Any) -> Node:
        kind = type(raw)
        if kind in PLAIN or kind is OldString:
            size = 0
            if kind in (str, bytes, OldString):
                size = len(raw)
            elif kind is int:
                size = raw.bit_length() // 8
            self.spend(1 + size // 64)
            plain: Node = raw.text() if kind is OldString else raw
            return plain
        if kind is bytearray:
            return Opaque("bytearray", (self.value(bytes(raw)),))
        if kind is Global:
            self.spend(1 + len(raw.name) // 64)
            return _global(raw.name)
        key, depth = id(raw), len(self._open)
        if key in self._open:
            self.spend(1)
            return Opaque(CYCLE)
        if key in self._done:
            built = self._done[key]
            self.spend(built.cost)
            self.allowance.spend(steps=built.cost // 2)
            self._reach(depth + built.height)
            return map_tensors(built.node, replace)
        before, outer = self._budget, self._deepest
        self._deepest = depth
        self.spend(1)
        self._reach(depth + 1)
        self._open.add(key)
        if kind is tuple or kind is list:
            made: Node = kind([self.value(item) for item in raw])
        elif kind is Persistent:
            made = self._persistent(self, raw.key)
        else:
            rule = self._rules.get(self.callee(raw))
            made = rule(self, raw) if rule is not None else None
            made = self.opaque(raw) if made is None else made
        self._open.discard(key)
        self._done[key] = _Built(made, before - self._budget, self._deepest - depth)
        self._deepest = max(outer, self._deepest)
        return made

    def _reach(self, depth: int) -> None:
        self._deepest = max(self._deepest, depth)
        if depth > MAX_DEPTH:
            raise LimitError(f"its pickle is more than {MAX_DEPTH} levels deep.")

    def callee(self, call: PickledCall) -> str:
        """Name what a call would run. Old torch files wrap a module's class in a persistent id."""
        callee = call.callee
        if type(callee) is Persistent and type(callee.key) is tuple:
            callee = next((part for part in callee.key if type(part) is Global), None)
        if type(callee) is PickledCall and callee.callee in _DILL_CLASSES:
            return _dill_class(callee)
        return callee.name if type(callee) is Global else "callable"

    def key(self, raw: Any) -> Node:
        made = self.value(raw)
        if type(made) is Tensor or has_tensors(made) or not _is_hashable(made):
            # An optimizer pickled whole keys its state by parameter. Its values are still worth having.
            self.shared["keys"] = number = self.shared.get("keys", -1) + 1
            return f"<key {number}>"
        return made

    def items(self, pairs: list[Any]) -> dict[Node, Node]:
        if len(pairs) % 2:
            raise FormatError("its pickle has a key without a value.")
        return {key: self.value(item) for key, item in zip(self.keys(pairs[::2]), pairs[1::2])}

    def keys(self, raws: list[Any]) -> list[Node]:
        keys = [self.key(raw) for raw in raws]
        if len(keys) > _FEW_KEYS:
            check_keys(keys)
        return keys

    def opaque(self, call: PickledCall, name: str | None = None, args: tuple[Any, ...] | None = None) -> Node:
        name = name or self.callee(call)
        self.spend(len(name) // 64)
        if name == "callable":  # it has no name, so what is called is kept with its arguments
            args = (call.callee, *call.args)
        elif args is None:
            args = call.args
        state = self.value(call.state)
        if type(state) is tuple and len(state) == 2 and state[0] is None and type(state[1]) is dict:
            state = state[1]  # a class with __slots__
        if name.startswith("__torch__.") and type(state) is dict:
            return state  # a TorchScript object is nothing but its attributes
        items: Node = None
        if call.pairs:
            items = self.items(call.pairs)
        elif call.elements:
            items = [self.value(item) for item in call.elements]
        return Opaque(name, tuple([self.value(arg) for arg in args]), state, items)


def _dill_class(maker: PickledCall) -> str:
    """Name a class that dill has stored whole, with its code, where pickle would only name it."""
    name = next((arg for arg in maker.args if type(arg) is str), "class")
    return f"__main__.{name}"


def _is_hashable(value: Node) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def _global(name: str) -> Opaque:
    module, _, short = name.partition(".")
    if module == "torch" and (short in BY_NAME or short in QUANTIZED_DTYPES):
        return Opaque("torch.dtype", (short,))
    if module == "torch" and short.startswith(("per_tensor_", "per_channel_")):
        return Opaque("torch.qscheme", (short,))
    return Opaque("Ellipsis" if name == "builtins.Ellipsis" else f"global {name}")
