"""The user's own classes: registered ones, those of a live state, and the records that its objects held.

No other class is ever built from a file.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any, TypeVar

from warmstart.core import values
from warmstart.core.tree import BRANCHES, MAPPINGS, PLAIN, Node, Opaque
from warmstart.errors import listing, printable
from warmstart.frameworks import arrays, plain, program, python, table
from warmstart.frameworks.contracts import Decoder, Parts
from warmstart.frameworks.python import short_name, type_name

T = TypeVar("T")

ENCODERS: dict[type, Callable[[Any], Opaque]] = {}
DECODERS: dict[str, Decoder] = {}
_registered: dict[str, type] = {}


def register_type(
    cls: type[T],
    name: str | None = None,
    encode: Callable[[T], Any] | None = None,
    decode: Callable[[Any], T] | None = None,
) -> type[T]:
    """Let instances of a class stand in a state, and come back from `load` as that class.

    `cls` is the class. `name` is all that files hold of it: by default its module and qualified name, so give one if
    the class may move. `encode` turns an instance into any state, and `decode` turns that state back into an instance.
    A dataclass, named tuple, enum, config, tensor subclass or plain object needs neither function. Returns `cls`, so
    that this can be a class's decorator.

    Raises ValueError if `name` is that of a built-in type or of another registered class, and TypeError if only one of
    the two functions is given, or neither for a class that needs them.
    """
    label = name or type_name(cls)
    if label in values.DECODERS or label in values.TORCH_VALUES or label in values.WHOLE_VALUES:
        raise ValueError(f"{label!r} is the name of a built-in type. Choose another.")
    if (holder := type_name(_registered.get(label, cls))) != type_name(cls):
        raise ValueError(f"{label!r} is already registered for {holder}. Choose another name.")
    if encode is not None and decode is not None:
        ENCODERS[cls] = lambda value: Opaque(label, state=encode(value))
        DECODERS[label] = lambda node: decode(node.state)
    elif encode is None and decode is None and _is_only_plain(cls):
        for each in (label, type_name(cls)):  # a file may be from before the class was registered
            DECODERS[values.OBJECT_PREFIX + each] = functools.partial(plain.built, cls)
    elif encode is not None or decode is not None or (decoder := decoder_for(cls)) is None:
        raise TypeError(f"{type_name(cls)} needs both an encode and a decode function")
    elif hasattr(cls, "__tensor_flatten__"):  # it is stored as any other subclass is, under its own name
        _registered[type_name(cls)] = cls
    else:
        ENCODERS[cls] = lambda value: dataclasses.replace(encode_own(value) or Opaque(""), type_name=label)
        DECODERS[label] = decoder
    _registered[label] = cls
    return cls


def label_of(kind: type) -> str:
    return next((label for label, each in reversed(_registered.items()) if each is kind), type_name(kind))


def _is_only_plain(kind: type) -> bool:
    is_stateful = hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict")
    is_stateful |= all(hasattr(kind, name) for name in ("__next__", "get_state", "set_state"))
    return plain.is_plain_class(kind) and not is_stateful and decoder_for(kind) is None


def is_plain_object(value: Any) -> bool:
    """Tell an object that is saved as its attributes, because nothing else says how to save it."""
    kind = type(value)
    if not plain.is_plain_class(kind) or kind in ENCODERS or arrays.for_type(kind) is not None:
        return False
    return not (isinstance(value, enum.Enum) or python.has_state(value) or python.is_code(value) or split(value))


def split(value: Any) -> Parts | None:
    """Take apart a mapping, a record or a library's container."""
    if (parts := python.split_first(value)) is not None:
        return parts
    for framework in table.imported():
        if (parts := framework.split(value)) is not None:
            return parts
    return python.split_last(value)


def encode_own(value: Any) -> Opaque | None:
    name = type_name(type(value))
    if isinstance(value, enum.Enum):
        return Opaque(name, (value.value,)) if type(value.value) in PLAIN else Opaque(name, state=value.name)
    parts = split(value)
    if type(parts) is python.AttributeParts and dataclasses.is_dataclass(value):
        state = plain.Attributes(parts.fields)
        state.update({key: item for key, item in plain.attributes(value).items() if key not in state})
        state.fields = frozenset(parts.fields)
        return Opaque(name, state=state)
    if parts is None and is_plain_object(value):
        return Opaque(values.OBJECT_PREFIX + label_of(type(value)), state=plain.Attributes(plain.attributes(value)))
    if parts is None or (type(parts) is python.DictParts and not python.is_only_items(value)):
        return None
    return parts.encoded(name)


def decoder_for(kind: Any) -> Decoder | None:
    """Build instances from our nodes or from a pickle's, which holds the same things in other places."""
    if issubclass(kind, enum.Enum):
        return lambda node: kind(*node.args) if node.args else kind[node.state]
    if python.is_named_tuple(kind):
        return lambda node: kind(*node.args, **(node.state or {}))
    for framework in table.imported():
        if (decoder := framework.decoder_for(kind)) is not None:
            return decoder
    if dataclasses.is_dataclass(kind):
        return lambda node: python.with_attributes(object.__new__(kind), _dataclass_fields(kind, node))  # type: ignore[arg-type]
    if issubclass(kind, dict) and kind not in MAPPINGS:
        return lambda node: kind(node.items or {})
    return None


def _dataclass_fields(kind: Any, node: Opaque) -> dict[str, Any]:
    names = [field.name for field in dataclasses.fields(kind)]
    saved = dict(zip(names, node.state)) if type(node.state) is list else node.state or {}  # a list, with __slots__
    names += [name for name in plain.Notes.of(node).beside_fields if plain.can_hold(kind, name)]
    return {name: value for name, value in saved.items() if name in names}


def _change_since_saved(kind: Any, node: Opaque) -> str | None:
    """Say how a class has changed, if it can no longer hold a saved instance."""
    if values.is_object(node):
        strangers = [name for name in plain.without_notes(node.state) if not plain.can_hold(kind, name)]
        return f"has no place for {listing(map(str, strangers))} now" if strangers else None
    if issubclass(kind, enum.Enum):
        try:
            kind(*node.args) if node.args else kind[node.state]
        except (KeyError, TypeError, ValueError):
            return "has no such member now"
        return None
    if type(node.state) is str and not hasattr(kind, "__setstate__"):  # a pickle's name for one of its methods
        return "is named only for one of its attributes"
    if python.is_named_tuple(kind):
        needed = allowed = set(kind._fields)
        saved = {*kind._fields[: len(node.args)], *range(len(allowed), len(node.args)), *(node.state or ())}
    elif dataclasses.is_dataclass(kind) and type(node.state) is dict:
        needed = {field.name for field in dataclasses.fields(kind) if field.init}
        allowed, saved = {field.name for field in dataclasses.fields(kind)}, set(node.state) - {plain.NOTES}
        allowed.update(plain.Notes.of(node).beside_fields)
    elif isinstance(getattr(kind, "model_fields", None), dict) and type(node.state) is dict:
        needed, saved = set(kind.model_fields), set(node.state)
        allowed = saved if kind.model_config.get("extra") == "allow" else {*needed, *kind.__private_attributes__}
    else:
        return None
    changed = sorted(map(str, (needed - saved) | (saved - allowed)))
    return f"has other fields now ({listing(changed)})" if changed else None


def _objects_in(node: Node) -> Iterator[Opaque]:
    parts: Iterable[Node] = ()
    if type(node) is Opaque:
        yield node
        parts = [node.args, node.state, node.items]
    elif isinstance(node, dict):
        parts = [*node, *node.values()]
    elif isinstance(node, (list, tuple, deque, set, frozenset)):
        parts = node
    for part in parts:
        if type(part) in BRANCHES or isinstance(part, (set, frozenset)):
            yield from _objects_in(part)


class Classes:
    """The classes that one operation may build."""

    def __init__(self) -> None:
        self.known: dict[str, type] = {}
        self._seen: set[type] = set()

    def learn(self, kind: type) -> None:
        if kind not in self._seen:
            self._seen.add(kind)
            if decoder_for(kind) is not None:
                # A script's classes live in __main__ on one day and in a module on the next.
                self.known[type_name(kind)] = self.known[kind.__name__] = kind

    def learn_plain(self, kind: type) -> None:
        self.known[values.OBJECT_PREFIX + type_name(kind)] = self.known[values.OBJECT_PREFIX + kind.__name__] = kind

    def find_in_program(self, node: Node, owner: type) -> None:
        """Learn the classes in a node that are still unknown, if the program has them and they are only data."""
        examples = {each.type_name: each for each in _objects_in(node)}
        lacking = [each for name, each in examples.items() if name not in DECODERS and self.decoder(each) is None]
        lacking = [each for each in lacking if not each.type_name.startswith(python.CODE_PREFIX)]
        found = program.classes_named([values.class_name(each) for each in lacking], owner) if lacking else {}
        for example in lacking:
            kind = found.get(values.class_name(example))
            if kind is not None and values.is_object(example) == (decoder_for(kind) is None):
                self.known[example.type_name] = kind

    @cached_property
    def _trusted(self) -> dict[str, type]:
        return {name: kind for framework in table.imported() for name, kind in framework.trusted_classes().items()}

    def _class_of(self, node: Opaque, in_subclass: bool) -> type | None:
        name = values.class_name(node)
        if values.is_object(node):
            kind = self.known.get(node.type_name) or self.known.get(values.OBJECT_PREFIX + short_name(name))
            return kind if type(node.state) is dict else None
        kind = self.known.get(name) or self.known.get(short_name(name))
        if kind is None and (in_subclass or values.is_subclass(node)):
            kind = _registered.get(name) or self._trusted.get(name)
        if kind is None or values.is_subclass(node) != hasattr(kind, "__torch_dispatch__"):
            return None
        return kind

    def decoder(self, node: Opaque, in_subclass: bool = False) -> Decoder | None:
        """Find how to build a node that is not of a registered type."""
        if (decoder := table.builtin_decoder(node)) is not None:
            return decoder
        kind = self._class_of(node, in_subclass)
        if kind is None:
            return None
        return functools.partial(plain.built, kind) if values.is_object(node) else decoder_for(kind)

    def obstacle(self, node: Node, in_subclass: bool = False) -> str | None:
        """Say why some object in a node would stay an Opaque, if one would."""
        parts: Iterable[Node]
        if type(node) is Opaque:
            if (reason := self._own_obstacle(node, in_subclass)) is not None:
                return reason
            parts, in_subclass = [node.args, node.state, node.items], in_subclass or values.is_subclass(node)
        elif isinstance(node, dict):
            parts = [*node, *node.values()]
        elif isinstance(node, (list, tuple, deque, set, frozenset)):
            parts = node
        else:
            return None
        reasons = (self.obstacle(part, in_subclass) for part in parts if type(part) not in PLAIN)
        return next(filter(None, reasons), None)

    def _own_obstacle(self, node: Opaque, in_subclass: bool) -> str | None:
        name = printable(values.class_name(node))
        if stateful := plain.Notes.of(node).stateful:
            return f"file has a {name} whose {listing(stateful)} only a live one can take. Make one before the restore"
        if node.type_name in DECODERS and not values.is_subclass(node):
            return None
        if node.type_name.startswith(python.CODE_PREFIX):
            return f"file names {name.removeprefix(python.CODE_PREFIX)}, which is code, and the state has none here"
        if self.decoder(node, in_subclass) is None:
            return (
                f"file has a {name}, and nothing here can be filled from it. Put one in the state, or teach it "
                "with warmstart.register_type"
            )
        kind = self._class_of(node, in_subclass)
        change = None if kind is None else _change_since_saved(kind, node)
        return None if change is None else f"file has a {name}, and that class {change}"
