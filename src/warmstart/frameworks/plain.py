"""Plain objects: those that are nothing but their attributes, and so can be saved and filled without their own help."""

from __future__ import annotations

import contextlib
import functools
import struct
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from warmstart.core.tree import MAPPINGS, PLAIN, SEQUENCES, Opaque, is_mapping
from warmstart.frameworks.arrays import is_a
from warmstart.frameworks.generators import is_generator

# No attribute can be spelled so. It stands among an object's attributes in a file, if there is anything to note.
NOTES = "warmstart.notes"

_WRITTEN_IN_PYTHON = 1 << 9  # Py_TPFLAGS_HEAPTYPE
_POINTER_BYTES = struct.calcsize("P")
# The standard library's other classes stand for things outside the object: threads, processes, files.
_HARMLESS_MODULES = ("abc", "typing", "collections", "collections.abc", "__main__")

Path = list[Any]  # the keys that lead from an object to something inside it
T = TypeVar("T")


def _cached(function: Callable[[type], T]) -> Callable[[type], T]:
    return functools.lru_cache(maxsize=4096)(function)  # type: ignore[return-value, unused-ignore]


@_cached
def is_plain_class(kind: type) -> bool:
    bases = kind.__mro__[:-1]
    if not bases or not all(base.__flags__ & _WRITTEN_IN_PYTHON for base in bases):
        return False
    if any(_is_standard(base) for base in bases) or hasattr(kind, "__del__") or is_data_loader(kind):
        return False
    # An instance that is larger than its attributes need has fields that only C code sees.
    pointers = len(_slots(kind)) + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    return not kind.__itemsize__ and kind.__basicsize__ <= object.__basicsize__ + pointers * _POINTER_BYTES


def _is_standard(kind: type) -> bool:
    module = str(kind.__module__)
    return module.partition(".")[0] in sys.stdlib_module_names and module not in _HARMLESS_MODULES


def is_data_loader(kind: type) -> bool:
    """Its position is not in its attributes, but in an iterator that it has handed out."""
    return is_a(kind, "torch.utils.data", "DataLoader")


@_cached
def _slots(kind: type) -> dict[str, Any]:
    declared = (vars(base).items() for base in reversed(kind.__mro__) if "__slots__" in vars(base))
    return {name: slot for items in declared for name, slot in items if type(slot) is types.MemberDescriptorType}


def attributes(value: Any) -> dict[str, Any]:
    """List what an object holds, without running a property or a `__getattr__`."""
    kind, found = type(value), {}
    for name, slot in _slots(kind).items():
        with contextlib.suppress(AttributeError):  # it has not been set
            found[name] = slot.__get__(value)
    if kind.__dictoffset__:
        found.update(object.__getattribute__(value, "__dict__"))
    found.pop("__orig_class__", None)  # typing's note on an instance of a generic class
    return found


def can_hold(kind: type, name: object) -> bool:
    return type(name) is str and (bool(kind.__dictoffset__) or name in _slots(kind))


def set_attributes(value: Any, entries: dict[str, Any]) -> Any:
    slots = _slots(type(value))
    for name, item in entries.items():
        if name in slots:
            slots[name].__set__(value, item)
        else:
            object.__getattribute__(value, "__dict__")[name] = item
    return value


def delete_attribute(value: Any, name: str) -> None:
    object.__getattribute__(value, "__dict__").pop(name, None)


def has_class_default(kind: type, name: str) -> bool:
    """Tell whether an instance does without an attribute, as it does without a cached property."""
    return name not in _slots(kind) and any(name in vars(base) for base in kind.__mro__)


class Attributes(dict[str, Any]):
    """The state of an object that is about to be captured. `fields` are those that a dataclass declares."""

    fields: frozenset[str] | None = None


@dataclass(slots=True)
class Notes:
    """What the values of an object's attributes do not tell."""

    beside_fields: list[str]  # a dataclass's other attributes
    stateful: list[str]  # those that held an object with a state_dict, of which a file has only that
    links: list[list[Path]]  # pairs of places that held one and the same mutable value

    def stored(self) -> dict[str, Any]:
        notes = {name: value for name in self.__slots__ if (value := getattr(self, name))}
        return {NOTES: notes} if notes else {}

    @classmethod
    def of(cls, node: object) -> Notes:
        notes = node.state.get(NOTES) if type(node) is Opaque and type(node.state) is dict else None
        lists = [notes.get(name) if is_mapping(notes) else None for name in cls.__slots__]
        beside_fields, stateful, links = (each if type(each) is list else [] for each in lists)
        names: list[Any] = [[name for name in each if type(name) is str] for each in (beside_fields, stateful)]
        pairs: Any = [pair for pair in links if type(pair) is list and len(pair) == 2 and all(map(_is_path, pair))]
        return cls(names[0], names[1], pairs)


def _is_path(path: object) -> bool:
    return type(path) is list and bool(path) and all(type(key) in PLAIN for key in path)


def without_notes(saved: dict[Any, Any]) -> dict[Any, Any]:
    return {name: item for name, item in saved.items() if name != NOTES}


def built(kind: type, node: Opaque) -> Any:
    """Make an instance from a node whose parts have been built. None of the class's code runs."""
    made = set_attributes(object.__new__(kind), without_notes(node.state or {}))
    relink(made, Notes.of(node).links)
    return made


def _inside(value: Any) -> dict[Any, Any]:
    kind = type(value)
    if kind in SEQUENCES:
        return dict(enumerate(value))
    if kind in MAPPINGS:
        return {key: item for key, item in value.items() if type(key) in PLAIN}
    return attributes(value) if _is_followed(kind) else {}


def _is_followed(kind: type) -> bool:
    """An object with a state_dict is never replaced, and what it holds is its own affair."""
    return is_plain_class(kind) and not hasattr(kind, "state_dict")


def _is_mutable(value: Any) -> bool:
    kind = type(value)
    return kind in MAPPINGS or kind in (list, deque, set) or _is_followed(kind) or is_generator(value)


def links_in(root: Any) -> Iterator[list[Path]]:
    """Find the places that hold what another holds too, as a buffer's current episode is also its last one."""
    first_places: dict[int, Path] = {id(root): []}
    waiting: deque[tuple[Path, Any]] = deque([([], root)])
    while waiting:
        path, holder = waiting.popleft()
        for key, item in _inside(holder).items():
            if id(item) in first_places:
                if first_places[id(item)] and type(holder) is not tuple:
                    yield [first_places[id(item)], [*path, key]]
            elif type(item) is tuple:
                waiting.append(([*path, key], item))
            elif type(item) not in PLAIN and _is_mutable(item):
                first_places[id(item)] = [*path, key]
                waiting.append(([*path, key], item))


def relink(root: Any, links: list[list[Path]]) -> None:
    for first, (*way, key) in links:
        with contextlib.suppress(LookupError, TypeError):  # a part has been left out
            item, holder = functools.reduce(_item_of, first, root), functools.reduce(_item_of, way, root)
            if type(_item_of(holder, key)) is not type(item):
                continue
            if _is_followed(type(holder)):
                set_attributes(holder, {key: item})
            else:
                holder[key] = item


def _item_of(holder: Any, key: Any) -> Any:
    if type(holder) in SEQUENCES or (type(holder) in MAPPINGS and key in holder):
        return holder[key]
    return _inside(holder)[key]
