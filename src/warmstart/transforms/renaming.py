"""A tree under other names. A branch whose parts all move together moves as it is, with its kind and its values."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from warmstart.core.fields import fields, has_fields, is_optimizer_state, leaves, plain_leaves, with_fields
from warmstart.core.patterns import WRAPPERS, parents
from warmstart.core.tree import Node, NodeMapping, OptimizerState, has_tensors, is_mapping, key_text, like, tensors_in
from warmstart.errors import MismatchError, printable

Rename = Mapping[str, str] | Callable[[str], str | None]

_ROOT = ""
_WRAPPERS = (*WRAPPERS, "module")


@dataclass(slots=True)
class _Relocation:
    """Where a node goes. `parts` is empty if it goes there as it is."""

    node: Node
    target: str | None  # None drops it
    parts: dict[Any, _Relocation] = field(default_factory=dict)


@dataclass(slots=True)
class Trail:
    """What a renaming has done."""

    origins: dict[str, str] = field(default_factory=dict)  # the old name of each leaf that has a new one
    values: dict[str, str | None] = field(default_factory=dict)  # the new name of each that is no tensor, by its old


def renamed(tree: Node, rename: Rename, trail: Trail | None = None) -> Node:
    """Return the tree with its leaves and branches under their new names. None from a function drops one."""
    renamer = _Renamer(rename, tree, trail or Trail())
    if not has_fields(tree) or type(tree) is OptimizerState:
        if is_mapping(tree) or not has_tensors(tree):
            return tree
        name = renamer.new_name("tensor")
        return tree if name == "tensor" else {} if name is None else {name: tree}
    move = renamer.plan_branch(tree, _ROOT)
    return {} if move.target is None else _carry_out(move, [])


def _join(prefix: str, key: str) -> str:
    return f"{prefix}.{key}" if prefix and key else prefix or key


def _without_tail(name: str | None, tail: str) -> str | None:
    """Give the branch in which a name ends with this tail."""
    if name == tail:
        return _ROOT
    return name[: -len(tail) - 1] if name is not None and name.endswith("." + tail) else None


class _Renamer:
    def __init__(self, rename: Rename, tree: Node, trail: Trail) -> None:
        self._is_function = callable(rename)
        self.new_name = rename if callable(rename) else _by_prefix(rename, tree)
        self._trail = trail
        self._taken: dict[str, bool] = {}  # each leaf's new name, and whether it had another before

    def plan_branch(self, node: Node, path: str) -> _Relocation:
        parts = {key: self._plan(child, _join(path, key_text(key))) for key, child in fields(node).items()}
        if parts and all(part.target is None for part in parts.values()):
            return _Relocation(node, None)
        homes = Counter([_without_tail(part.target, key_text(key)) for key, part in parts.items()])
        votes = [home for home, _ in homes.most_common() if home is not None]
        if path == _ROOT or path in votes:
            target = path
        else:
            target = votes[0] if votes else path if self._is_function else self.new_name(path) or _ROOT
        is_intact = homes.keys() <= {target} and not any(part.parts for part in parts.values())
        return _Relocation(node, target, {} if is_intact else parts)

    def _plan(self, node: Node, path: str) -> _Relocation:
        if has_fields(node) and not self._moves_whole(node):
            return self.plan_branch(node, path)
        is_tensor = has_tensors(node) and not is_optimizer_state(node)
        target = self.new_name(path) if is_tensor else self._name_of_value(node, path)
        if target is not None and target != path:
            self._trail.origins[target] = path
        if target != path and not is_tensor:
            self._trail.values[path] = target
        if target is not None and not has_fields(node):
            if target in self._taken and (self._taken[target] or target != path):
                raise _clash(target)
            self._taken[target] = target != path
        return _Relocation(node, target)

    def _moves_whole(self, node: Node) -> bool:
        """A function that was written for tensors must not meet a scheduler's `gamma` or an optimizer's `betas`."""
        if type(node) is OptimizerState:  # its entries follow their parameters, whatever those are called now
            return True
        return self._is_function and (is_optimizer_state(node) or not has_tensors(node))

    def _name_of_value(self, node: Node, path: str) -> str | None:
        """Ask about a first part too, because a function may know a branch only as the start of longer names."""
        if self._is_function and has_fields(node):
            first = key_text(next(iter(fields(node)), ""))
            answer = self._ask(_join(path, first))
            home = _without_tail(answer, first)
            if home not in (None, path):
                return home
            if answer is None and self._ask(path) == path:
                return None
        return self._ask(path)

    def _ask(self, name: str) -> str | None:
        try:
            return self.new_name(name)
        except LookupError:  # a table of the tensors' names
            return name


def _by_prefix(mapping: Mapping[str, str], tree: Node) -> Callable[[str], str | None]:
    """A key that the file does not have as it is spelled is looked for under wrappers too."""
    table = {old.removesuffix("."): new for old, new in mapping.items()}
    names = [name for name, _ in leaves(tree, None) if name]
    may_be_wrapped = any("mod" in name for name in names)
    spelled = {prefix for name in names for prefix in (name, *parents(name))} if may_be_wrapped else table.keys()
    unwrapped_table = {old: new for old, new in table.items() if old and old not in spelled}

    def rename(name: str) -> str | None:
        if unwrapped_table:
            parts = name.split(".")
            wrappers = [(at, part) for at, part in enumerate(parts[:-1]) if part in _WRAPPERS]
            bare = ".".join([part for part in parts[:-1] if part not in _WRAPPERS] + parts[-1:])
            if wrappers and (new := _look_up(bare, unwrapped_table)) != bare:
                return new and _with_wrappers(new, wrappers)
        return _look_up(name, table)

    return rename


def idle_keys(tree: Node, mapping: Mapping[str, str]) -> list[str]:
    """List the keys that are no name or branch of a tree, with its wrappers or without."""
    names = [*(tensor.name for tensor in tensors_in(tree)), *plain_leaves(tree)]
    names += [".".join(part for part in name.split(".") if part not in _WRAPPERS) for name in names]
    known = {_ROOT, *names, *(parent for name in names for parent in parents(name))}
    return [old for old in mapping if old.removesuffix(".") not in known]


def _look_up(name: str, table: Mapping[str, str]) -> str | None:
    for old in (name, *reversed(parents(name)), _ROOT):
        if old in table:
            rest = name[len(old) :].removeprefix(".") if old else name
            return None if table[old] is None else _join(table[old].removesuffix("."), rest)
    return name


def _with_wrappers(name: str, wrappers: list[tuple[int, str]]) -> str:
    parts = name.split(".")
    for at, wrapper in wrappers:
        parts.insert(min(at, len(parts) - 1), wrapper)
    return ".".join(parts)


def _clash(name: str) -> MismatchError:
    return MismatchError(
        f"rename gives two tensors or values the name {printable(name)!r}. Give one of them another name."
    )


def _carry_out(move: _Relocation, leaving: list[tuple[str, Node]]) -> Node:
    """Build a node anew. The parts that belong outside it are added to `leaving`, with their new names."""
    if not move.parts:
        return move.node
    home = move.target or _ROOT
    branch = _Branch(move.node, home, {})
    for part in move.parts.values():
        if part.target is None:
            continue
        arriving: list[tuple[str, Node]] = []
        node = _carry_out(part, arriving)
        if not part.parts or has_fields(node):  # unless everything has left it
            arriving.insert(0, (part.target, node))
        for name, value in arriving:
            if home == _ROOT or name == home or name.startswith(home + "."):
                branch.put(name[len(home) + 1 :] if home else name, value)
            else:
                leaving.append((name, value))
    return branch.finish()


class _Branch:
    """A branch that is being put together from entries with dotted names."""

    def __init__(self, node: Node, name: str, entries: NodeMapping) -> None:
        self._node, self._name = node, name
        self._entries: dict[Any, Node | _Branch] = dict(entries)
        self._keys = {key_text(key): key for key in fields(node)}
        self._newcomers: list[str] = []
        self._replacement: list[Node] = []  # a value that has taken the branch's own name

    def put(self, name: str, node: Node) -> None:
        key = self._keys.get(name, name)
        if name == _ROOT and name not in self._keys:
            self._merge(node)
        elif key in self._entries:
            self._open(key)._merge(node)
        else:
            self._entries[key] = node
            if name not in self._keys:
                self._newcomers.append(name)

    def _merge(self, node: Node) -> None:
        if not _takes_entries(node):
            self._replacement.append(node)
            return
        if not self._entries and is_mapping(node) and hasattr(node, "_metadata"):
            self._node = like(node, {})
        for key, child in fields(node).items():
            self._keys.setdefault(key_text(key), key)
            self.put(key_text(key), child)

    def _open(self, key: Any) -> _Branch:
        entry = self._entries[key]
        if not isinstance(entry, _Branch):
            if not _takes_entries(entry):
                raise _clash(_join(self._name, key_text(key)))
            entry = self._entries[key] = _Branch(entry, _join(self._name, key_text(key)), fields(entry))
        return entry

    def finish(self) -> Node:
        if self._replacement:
            if self._entries or len(self._replacement) > 1:
                raise _clash(self._name)
            return self._replacement[0]
        for name in self._newcomers:  # a dotted name goes inside the branch that it starts with, if that is here
            for parent in reversed(parents(name)):
                owner = self._entries.get(key := self._keys.get(parent, parent))
                if isinstance(owner, _Branch) or _takes_entries(owner):
                    self._open(key).put(name[len(parent) + 1 :], _finished(self._entries.pop(name)))
                    break
        return with_fields(self._node, {key: _finished(entry) for key, entry in self._entries.items()})


def _takes_entries(node: Node) -> bool:
    return type(node) is not OptimizerState and (is_mapping(node) or has_fields(node))


def _finished(entry: Node | _Branch) -> Node:
    return entry.finish() if isinstance(entry, _Branch) else entry
