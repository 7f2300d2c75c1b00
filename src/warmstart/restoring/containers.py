"""Plans a live container or record: which of the file's keys go to which of its own."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Collection, Iterator
from typing import Any, Protocol, TypeGuard

from warmstart.core import values
from warmstart.core.fields import fields
from warmstart.core.tensor import Tensor
from warmstart.core.tree import BRANCHES, PLAIN, Node, NodeMapping, Opaque, has_tensors, is_mapping, is_sequence, join
from warmstart.errors import printable
from warmstart.frameworks import arrays, classes, plain, python, table
from warmstart.frameworks.classes import Classes
from warmstart.frameworks.contracts import Parts, Scope, Walk
from warmstart.frameworks.plan.findings import summary
from warmstart.frameworks.plan.matching import align
from warmstart.frameworks.plan.plan import Pairing
from warmstart.frameworks.plan.records import Entries, Items, Keep, LoadValue, Step
from warmstart.restoring import objects
from warmstart.restoring.steps import KeyedEntries, KeyedEntry, Refill, ValuesOf
from warmstart.saving.capture import capture_key

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,30}")


class ContainerWalk(Walk, Protocol):
    """What planning a container asks of the walk, beyond what a library may."""

    classes: Classes

    def has_arrays(self, value: Any) -> bool:
        """Tell whether anything in a live value is filled in place."""

    def load_new(self, node: Node, name: str | None, scope: Scope) -> Step | None:
        """As `load`, but a plain object's arrays go back to the devices that they were saved from."""


def plan_parts(walk: ContainerWalk, parts: Parts, node: Node, name: str | None, scope: Scope) -> Step | None:
    """Return None if the container is left as it is."""
    live, node = parts.live, parts.as_its_own(node)
    has_arrays = walk.has_arrays(live) and not scope.in_object  # only then do its keys have to be the file's
    if type(node) not in BRANCHES or (type(node) is Opaque and values.is_whole(node)):
        if (has_arrays or name is None) and not scope.lenient:
            walk.plan.mismatch(name, f"file has {summary(node)}, state has {type(live).__name__}")
            return None
        return _replaced(walk, node, name, scope)
    if parts.is_sequence:
        return _sequence(walk, parts, node, name, scope)
    is_dict = isinstance(parts, python.DictParts)
    has_keys = is_mapping(node.items if type(node) is Opaque else node)
    if is_dict and not (has_keys or has_arrays or name is None or _is_pickled_object(walk, node)):
        return _replaced(walk, node, name, scope)
    if scope.pickled and is_dict and objects.is_pickled(node, live):
        node = objects.as_state_dict(node, live, None, walk.classes) or node
    saved = _saved_fields(node, parts)
    if plain.NOTES in saved and type(parts) is python.AttributeParts:  # the other attributes are planned apart
        beside_fields = set(plain.Notes.of(node).beside_fields) - parts.fields.keys()
        saved = {key: item for key, item in plain.without_notes(saved).items() if key not in beside_fields}
    if walk.plan.request.has_text_keys:
        saved = _with_live_keys(saved, parts.fields)
    if type(parts) is python.AttributeParts:  # a pickle of a dataclass also has what __post_init__ has set
        parts.fields.update({key: item for key, item in getattr(live, "__dict__", {}).items() if key in saved})
    # The keys of a dict of plain values are data, like its values.
    keys_are_names = has_arrays or (is_dict and (name is None or has_tensors(node)))
    if parts.has_fixed_keys or (keys_are_names and parts.fields and not (scope.lenient or scope.in_object)):
        contents = exact_entries(walk, parts.fields, saved, name, scope, parts.spare_keys)
    else:
        contents = _open_entries(walk, parts.fields, saved, name, scope)
    metadata = walk.plan.add(LoadValue(None, vars(node)["_metadata"])) if hasattr(node, "_metadata") else None
    return Refill(parts, contents, scope.in_place, metadata)


def _is_pickled_object(walk: ContainerWalk, node: Node) -> bool:
    return type(node) is Opaque and type(node.state) is dict and walk.classes.obstacle(node) is not None


def _replaced(walk: ContainerWalk, node: Node, name: str | None, scope: Scope) -> Step | None:
    return None if walk.plan.ignores(name, node) else walk.load_new(node, name, scope)


def _saved_fields(node: Node, parts: Parts) -> dict[Any, Node]:
    """A pickle has a named tuple's fields, and those of a dataclass with slots, by position."""
    if type(node) is Opaque and parts.has_fixed_keys and not node.items:
        by_position = node.state if type(node.state) is list else node.args
        if by_position:
            names = [*parts.fields, *range(len(parts.fields), len(by_position))]
            return dict(zip(names, by_position))
    return fields(node)


def _with_live_keys(saved: dict[Any, Node], live: dict[Any, Any]) -> dict[Any, Node]:
    """Turn text back into the keys that the state has. Where those are all integers, so are the ones that it lacks."""
    own = {str(key): capture_key(key) for key in live}
    if live and set(map(type, live)) == {int}:
        own.update({key: int(key) for key in saved if type(key) is str and _INTEGER.fullmatch(key)})
    return {own.get(key, key) if key not in live else key: item for key, item in saved.items()}


def exact_entries(
    walk: ContainerWalk,
    live: dict[Any, Any],
    saved: dict[Any, Node],
    path: str | None,
    scope: Scope,
    spare_keys: Collection[Any] = (),
) -> Step:
    """Plan entries whose keys must be the file's."""
    steps: dict[Any, Step] = {}
    if live.keys() == saved.keys() and set(map(type, live)) == {str}:  # the common case, with nothing to align
        prefix = "" if path is None else f"{path}."
        for key, value in live.items():
            steps[key] = walk.visit(value, saved[key], prefix + key, scope)
        return Entries(steps)
    keys = {capture_key(key): key for key in live}
    matched, left = align({key: _is_branch(live[own]) for key, own in keys.items()}, saved)
    for key, node in matched.items():  # not a comprehension, whose frame would count at each of 200 levels
        steps[keys[key]] = walk.visit(live[keys[key]], node, join(path, key), scope)
    absent = [key for key in keys if key not in matched]
    # An array that is tied to one in the file needs no entry of its own.
    tied = {arrays.identity(live[own]) for own in steps} - {None} if absent else set()
    for key in absent:
        value = live[keys[key]]
        steps[keys[key]] = walk.keep(value, scope)
        if arrays.identity(value) not in tied and key not in spare_keys:
            _note_missing(walk, value, join(path, key))
    for key, node in left.items():
        walk.plan.unexpected(join(path, key), node)
    return Entries({own: steps[own] for own in live})


def _open_entries(
    walk: ContainerWalk, live: dict[Any, Any], saved: dict[Any, Node], path: str | None, scope: Scope
) -> Step:
    """Plan entries whose keys are data too: the file's take their place."""
    plan = walk.plan
    keys = {capture_key(key): key for key in live}
    entries: list[KeyedEntry] = []
    for key, node in saved.items():
        name = join(path, key)
        if key in keys:
            entries.append(KeyedEntry(Keep(keys[key]), walk.visit(live[keys[key]], node, name, scope)))
        elif walk.can_build(key, name) and (step := _new_entry(walk, node, name, scope)) is not None:
            new_key = Keep(key) if type(key) in PLAIN else plan.add(LoadValue(None, key))
            entries.append(KeyedEntry(new_key, step))
    for key, own in keys.items():
        if key in saved:
            continue
        name, value = join(path, key), live[own]
        if python.is_code(value):
            entries.append(KeyedEntry(Keep(own), walk.keep(value, scope)))
        elif not plan.request.strict or plan.needs_no_partner(name):
            entries.append(KeyedEntry(Keep(own), walk.keep(value, scope)))
            plan.missing(name)
        elif scope.lenient and arrays.for_type(type(value)) is not None:
            plan.warnings.append(f"the file has no {printable(name)}, so its object's loader is not given one.")
    return KeyedEntries(entries)


def _new_entry(walk: ContainerWalk, node: Node, name: str, scope: Scope) -> Step | None:
    if walk.plan.ignores_any and type(node) is dict and not walk.plan.ignores(name):
        return _open_entries(walk, {}, node, name, scope)  # `ignore` may name a part of it
    return _replaced(walk, node, name, scope)


def _sequence(walk: ContainerWalk, parts: Parts, node: Node, name: str | None, scope: Scope) -> Step | None:
    plan, has_arrays = walk.plan, walk.has_arrays(parts.live)
    if type(node) is Opaque and type(node.items) is list and not node.state:  # a ListConfig, or a subclass of list
        node = node.items
    has_text_keys = plan.request.has_text_keys
    if has_text_keys and not has_arrays and _is_numbered(node):
        node = [node[str(at)] for at in range(len(node))]
    if not is_sequence(node):
        if not has_arrays or scope.in_object:
            return _replaced(walk, node, name, scope)
        by_name = exact_entries(walk, parts.fields, fields(node), name, scope)
        return Refill(parts, ValuesOf(by_name), scope.in_place)
    saved, own = list(node), list(parts.fields.values())
    if not has_text_keys and _is_only_data(walk, parts, saved, scope) and walk.can_build(saved, None):
        loaded = _replaced(walk, saved, name, scope)
        return loaded and Refill(parts, loaded, scope.in_place)
    if plan.ignores(name) and not has_arrays:
        return None
    if name is not None and not (scope.lenient or scope.in_object) and all(type(item) is Tensor for item in saved):
        plan.collections[name] = saved
        if plan.is_barred(name):
            return None
    steps: list[Step] = []
    for at, (value, item) in enumerate(zip(own, saved)):
        steps.append(walk.visit(value, item, join(name, at), scope))
    if has_arrays and not (scope.lenient or scope.in_object):
        for at in range(len(steps), len(saved)):
            plan.unexpected(join(name, at), saved[at])
        for at in range(len(steps), len(own)):
            _note_missing(walk, own[at], join(name, at))
            steps.append(walk.keep(own[at], scope))
    else:  # its length is data too
        more = (_replaced(walk, saved[at], join(name, at), scope) for at in range(len(steps), len(saved)))
        steps += filter(None, more)
    return Refill(parts, Items(steps), scope.in_place)


def _is_only_data(walk: ContainerWalk, parts: Parts, saved: list[Node], scope: Scope) -> bool:
    """Tell whether a sequence takes new items, and not new values for the items that it has."""
    if scope.in_object and type(parts.live) is deque:  # its items have moved, and may be views of anyone's data
        return True
    if len(saved) == len(parts.fields) and any(map(objects.can_become, parts.fields.values())):
        return False
    return not walk.has_arrays(parts.live)


def _is_numbered(node: Node) -> TypeGuard[NodeMapping]:
    """Tell a dict whose keys are "0", "1" and so on, which is how a format with only text keys stores a list."""
    return type(node) is dict and node.keys() == set(map(str, range(len(node))))


def _is_branch(value: Any) -> bool:
    return type(value) not in PLAIN and arrays.for_type(type(value)) is None


def _note_missing(walk: ContainerWalk, value: Any, path: str) -> None:
    for name, leaf in _live_leaves(walk, value, path):
        if arrays.for_type(type(leaf)) is not None:
            walk.plan.pairings.append(Pairing(name, leaf, None))
        holds_nothing = python.is_code(leaf) or (isinstance(leaf, tuple) and not leaf)  # such as optax's EmptyState
        if not holds_nothing:
            walk.plan.missing(name)


def _live_leaves(walk: ContainerWalk, value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Yield each value under a live one, named as a file would name it."""
    entries: dict[Any, Any] = {}
    if python.has_state(value):
        entries = next(filter(None, (framework.named_tensors(value) for framework in table.imported())), {})
    elif is_sequence(value):
        entries = dict(enumerate(value)) if walk.has_arrays(value) else {}
    elif _is_branch(value) and (parts := classes.split(value)) is not None:
        entries = parts.fields
    if not entries:
        yield path, value
    for key, child in entries.items():
        yield from _live_leaves(walk, child, join(path, capture_key(key)))
