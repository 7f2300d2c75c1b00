"""Rules for the standard library's types. A rule that returns None leaves its call Opaque."""

from __future__ import annotations

import datetime as dt
import decimal
import fractions
import pathlib
import uuid
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any

from warmstart.core import values
from warmstart.core.limits import MAX_DEPTH
from warmstart.core.tree import FACTORIES, Node, Opaque, as_mapping, expect, has_tensors
from warmstart.errors import FormatError
from warmstart.formats.pickles.graph import Global, PickledCall
from warmstart.formats.pickles.rebuild import Rebuilder, Rule

_PYTHON_2_TYPES = {"long": "int", "unicode": "str"}
_GETATTR = Global("builtins.getattr")


def raw_bytes(raw: Any) -> bytes:
    """Take bytes from any of the forms that Python 2 and the five protocols give them."""
    if type(raw) is PickledCall and type(raw.callee) is Global:
        if raw.callee.name in ("_codecs.encode", "builtins.bytearray", "builtins.bytes"):
            return raw_bytes(raw.args[0]) if raw.args else b""
    elif isinstance(raw, (bytes, bytearray)):
        return raw if type(raw) is bytes else bytes(raw)
    elif type(raw) is str:
        return raw.encode("latin-1")
    raise FormatError("its pickle has something else where bytes should be.")


def _mapping(rebuilder: Rebuilder, call: PickledCall) -> dict[Node, Node]:
    pairs = call.pairs
    if call.args and type(call.args[0]) is PickledCall:
        pairs = call.args[0].pairs + pairs
    elif call.args and type(call.args[0]) is list:  # Python 2's OrderedDict
        pairs = [part for pair in call.args[0] for part in (pair[0], pair[1])] + pairs
    return rebuilder.items(pairs)


def _ordered_dict(rebuilder: Rebuilder, call: PickledCall) -> Node:
    made = OrderedDict(_mapping(rebuilder, call))
    state = rebuilder.value(call.state)
    if type(state) is dict and state.get("_metadata") is not None and not has_tensors([state["_metadata"]]):
        vars(made)["_metadata"] = state["_metadata"]
    return made


def _default_dict(rebuilder: Rebuilder, call: PickledCall) -> Node:
    name = call.args[0].name if call.args and type(call.args[0]) is Global else ""
    module, _, short = name.partition(".")
    factory = None
    if module in ("builtins", "collections"):
        factory = FACTORIES.get(_PYTHON_2_TYPES.get(short, short))
    return defaultdict(factory, rebuilder.items(call.pairs))


def _elements(call: PickledCall) -> list[Any]:
    return [*(call.args[0] if call.args and type(call.args[0]) in (list, tuple) else ()), *call.elements]


def _set(kind: type) -> Rule:
    def rule(rebuilder: Rebuilder, call: PickledCall) -> Node:
        members = [rebuilder.value(raw) for raw in _elements(call)]
        return members if has_tensors(members) else kind(rebuilder.keys(_elements(call)))

    return rule


def _deque(rebuilder: Rebuilder, call: PickledCall) -> Node:
    return deque([rebuilder.value(raw) for raw in _elements(call)], call.args[1] if len(call.args) > 1 else None)


def _reconstructor(rebuilder: Rebuilder, call: PickledCall) -> Node:
    """Protocols 0 and 1 make an object through this helper, from its class and its built-in base's value."""
    name, base = rebuilder.callee(PickledCall(call.args[0], ())), call.args[2]
    if name in RULES and base is None:
        return RULES[name](rebuilder, PickledCall(call.args[0], (), call.state, call.pairs, call.elements))
    if type(base) is PickledCall and base.pairs:
        return rebuilder.opaque(PickledCall(call.callee, (), call.state, base.pairs), name)
    if type(base) is list:
        return rebuilder.opaque(PickledCall(call.callee, (), call.state, elements=base), name)
    if base is None:
        return rebuilder.opaque(call, name, ())
    return rebuilder.opaque(call, name, base if type(base) is tuple else (base,))


def _standard(build: Callable[..., Any]) -> Rule:
    """Build the real value from plain arguments, and store it as any other of its type is stored."""

    def rule(rebuilder: Rebuilder, call: PickledCall) -> Node:
        return values.encode(build(*[rebuilder.value(arg) for arg in call.args]))

    return rule


def _named(name: str) -> Rule:
    return lambda rebuilder, call: rebuilder.opaque(call, name)


def _moment(kind: type) -> Rule:
    def rule(rebuilder: Rebuilder, call: PickledCall) -> Node:
        node = values.encode(kind(raw_bytes(call.args[0])))
        assert node is not None
        if len(call.args) > 1:
            zone = rebuilder.value(call.args[1])
            if zone is not None and expect(zone, Opaque).type_name not in ("datetime.timezone", "zoneinfo.ZoneInfo"):
                return Opaque(f"{node.type_name} with a foreign zone", (node.args[0], zone))
            node.args = (node.args[0], zone, node.args[2])
        return node

    return rule


def _path(name: str, kind: type) -> Rule:
    return lambda rebuilder, call: Opaque(f"pathlib.{name}", (str(kind(*map(rebuilder.value, call.args))),))


def _dotted_name(raw: Any) -> str | None:
    """Name a global, or what getattr would find in one. That is how protocols before 4 name a class in a class."""
    parts: list[str] = []
    while type(raw) is PickledCall and raw.callee == _GETATTR and len(raw.args) == 2 and len(parts) < MAX_DEPTH:
        raw, part = raw.args
        if type(part) is not str:
            return None
        parts.insert(0, part)
    return ".".join([raw.name, *parts]) if type(raw) is Global else None


def _member(rebuilder: Rebuilder, call: PickledCall) -> Node:
    """Python 3.11.0 to 3.11.4 pickle an enum's member as getattr(its class, its name). Keep it by name, as we do."""
    if len(call.args) != 2 or type(call.args[1]) is not str or (owner := _dotted_name(call.args[0])) is None:
        return None
    rebuilder.spend(len(owner) // 64)
    return Opaque(owner, state=rebuilder.value(call.args[1]))


def _indirect(rebuilder: Rebuilder, call: PickledCall) -> Node:
    """A ZoneInfo is pickled as a call of getattr(ZoneInfo, '_unpickle')."""
    maker = call.callee
    if type(maker) is PickledCall and maker.args == (Global("zoneinfo.ZoneInfo"), "_unpickle"):
        return Opaque("zoneinfo.ZoneInfo", (rebuilder.value(call.args[0]),))
    name = _dotted_name(maker)  # what is called is a class or a method, and so no enum's member
    return None if name is None else rebuilder.opaque(call, name)


def _fraction(*parts: Any) -> fractions.Fraction:
    top, _, bottom = "/".join(map(str, parts)).partition("/")
    return fractions.Fraction(int(top), int(bottom or 1))


RULES: dict[str, Rule] = {
    "builtins.dict": _mapping,
    "builtins.list": lambda rebuilder, call: [rebuilder.value(raw) for raw in _elements(call)],
    "builtins.set": _set(set),
    "builtins.frozenset": _set(frozenset),
    "builtins.complex": lambda rebuilder, call: complex(*map(float, call.args)),
    "builtins.bytes": lambda rebuilder, call: rebuilder.value(raw_bytes(call)),
    "builtins.bytearray": lambda rebuilder, call: rebuilder.value(bytearray(raw_bytes(call))),
    "builtins.range": _standard(range),
    "builtins.xrange": _standard(range),
    "builtins.slice": _named("slice"),
    "builtins.getattr": _member,
    "callable": _indirect,
    "_codecs.encode": lambda rebuilder, call: (
        rebuilder.value(raw_bytes(call)) if rebuilder.value(call.args[1]) in ("latin1", "latin-1") else None
    ),
    "copyreg._reconstructor": _reconstructor,
    "copyreg.__newobj__": lambda rebuilder, call: rebuilder.opaque(
        call, rebuilder.callee(PickledCall(call.args[0], ())), call.args[1:]
    ),
    "collections.OrderedDict": _ordered_dict,
    "collections.Counter": lambda rebuilder, call: expect(Counter(_mapping(rebuilder, call)), dict),
    "collections.defaultdict": _default_dict,
    "collections.deque": _deque,
    "datetime.datetime": _moment(dt.datetime),
    "datetime.date": _moment(dt.date),
    "datetime.time": _moment(dt.time),
    "decimal.Decimal": _standard(lambda text: decimal.Decimal(str(text))),
    "fractions.Fraction": _standard(_fraction),
    "uuid.UUID": lambda rebuilder, call: values.encode(
        uuid.UUID(int=expect(as_mapping(rebuilder.value(call.state))["int"], int))
    ),
    "random.Random": lambda rebuilder, call: Opaque("random.Random", (rebuilder.value(call.state),)),
}
for _module in ("pathlib", "pathlib._local"):
    for _name in ("PosixPath", "PurePosixPath", "WindowsPath", "PureWindowsPath"):
        RULES[f"{_module}.{_name}"] = _path(
            _name, pathlib.PurePosixPath if "Posix" in _name else pathlib.PureWindowsPath
        )
