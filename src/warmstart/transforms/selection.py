"""Parts of a tree: a branch, the leaves that match patterns, or the tree under other names."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from warmstart.errors import MismatchError, listing, printable
from warmstart.model.tensor import Tensor
from warmstart.model.tree import (
    BRANCHES,
    MAPPINGS,
    SEQUENCES,
    Opaque,
    OptimizerState,
    children,
    has_tensors,
    is_pickled_module,
    join,
    key_text,
    like,
    tensors_in,
)
from warmstart.model.values import LONG_BYTES, WHOLE_VALUES

Rename = Mapping[str, str] | Callable[[str], str | None]

_GONE: Any = object()


def is_leaf(node: Any) -> bool:
    if type(node) is Opaque:
        return node.type_name in WHOLE_VALUES or not has_tensors(node)
    return type(node) not in BRANCHES


def fields(node: Any) -> dict[Any, Any]:
    """Return a branch's children by key. A pickled module gives what its state_dict would hold."""
    if not is_pickled_module(node):
        return dict(children(node))
    hidden = node.state.get("_non_persistent_buffers_set")
    hidden = hidden if isinstance(hidden, (set, frozenset)) else ()
    found = {}
    for slot in ("_parameters", "_buffers", "_modules"):
        for key, child in node.state[slot].items():
            if is_pickled_module(child):
                found.update({join(key_text(key), name): leaf for name, leaf in fields(child).items()})
            elif child is not None and key not in hidden:
                found[key] = child
    return found


def plain_leaves(node: Any, path: str | None = None) -> dict[str, Any]:
    """List, by dotted name, what a tree holds besides tensors. A sequence without tensors is one value."""
    if type(node) is Tensor or (type(node) is Opaque and node.type_name == LONG_BYTES):
        return {}
    if not has_tensors(node) and not (type(node) in MAPPINGS and node):
        return {} if path is None and type(node) in MAPPINGS else {path or "value": node}
    found = {}
    for key, child in fields(node).items():
        found.update(plain_leaves(child, join(path, key)))
    return found


def branch(tree: Any, at: str, file_name: str) -> Any:
    """Return what lies under a dotted path, whether the file nests it or spells it into flat keys."""
    found = _descend(tree, at)
    if found is _GONE:
        raise MismatchError(
            f"{file_name} has no branch {printable(at)!r}. Its top level holds: "
            f"{listing(key_text(key) for key, _ in children(tree)) or 'one value'}. Pass one of those as `at`."
        )
    return found


def _descend(node: Any, path: str) -> Any:
    named = {key_text(key): child for key, child in children(node)}
    if path in named:
        return named[path]
    for name, child in named.items():
        if path.startswith(name + ".") and (found := _descend(child, path[len(name) + 1 :])) is not _GONE:
            return found
    prefix = path + "."
    return {name[len(prefix) :]: child for name, child in named.items() if name.startswith(prefix)} or _GONE


def select(tree: Any, patterns: str | Iterable[str], file_name: str) -> Any:
    """Keep the leaves whose names match. Sequences keep their positions, with None in the gaps."""
    wanted = [patterns] if isinstance(patterns, str) else list(patterns)
    glob = re.compile("|".join(fnmatch.translate(pattern) for pattern in wanted) or "(?!)")
    exact = set(wanted)

    def keep(path: str, leaf: Any) -> bool:
        names = [path, *(tensor.name for tensor in tensors_in(leaf))]
        return any(name in exact or glob.match(name) for name in names)

    kept = _filter(tree, None, keep)
    if kept is _GONE:
        raise MismatchError(
            f"{file_name}: select={wanted!r} matches nothing. Patterns match whole names, as in 'model.*'. "
            f"The names are: {listing(tensor.name for tensor in tensors_in(tree))}."
        )
    return kept


def _filter(node: Any, path: str | None, keep: Callable[[str, Any], bool]) -> Any:
    kind = type(node)
    if is_leaf(node) or (kind is not Opaque and not node):
        return node if keep(path or "", node) else _GONE
    kept = {key: _filter(child, join(path, key), keep) for key, child in children(node)}
    if all(child is _GONE for child in kept.values()):
        return _GONE
    if kind in SEQUENCES:
        return like(node, [None if child is _GONE else child for child in kept.values()])
    whole = all(child is not _GONE for child in kept.values())
    kept = {key: child for key, child in kept.items() if child is not _GONE}
    if kind in MAPPINGS:
        return like(node, kept)
    if whole and sum(1 for _ in tensors_in(kept)) == sum(1 for _ in tensors_in(node)):
        return node
    return Opaque(node.type_name, state=kept)


def renamed(tree: Any, rename: Rename) -> Any:
    """Move tensors to new names. A mapping's key is a whole name or a branch; None from a function drops."""
    new_name = rename if callable(rename) else _by_prefix(rename)
    moved: dict[str, Any] = {}

    def strip(node: Any, path: str | None) -> Any:
        # An optimizer's entries follow their parameters, whatever those are called now.
        if type(node) is OptimizerState or not has_tensors(node):
            return node
        if is_leaf(node):
            old = "tensor" if path is None else path
            new = new_name(old)
            if new == old:
                return node
            if new in moved:
                raise MismatchError(f"rename gives two tensors the name {printable(new)!r}.")
            if new is not None:
                moved[new] = node
            return _GONE
        before = fields(node)
        after = {key: strip(child, join(path, key)) for key, child in before.items()}
        if all(after[key] is child for key, child in before.items()):
            return node
        after = {key: child for key, child in after.items() if child is not _GONE}
        return (like(node, after) if type(node) in MAPPINGS else after) or _GONE

    rest = strip(tree, None)
    if rest is tree:
        return tree
    rest = {} if rest is _GONE else rest
    if clashes := [name for name in moved if type(_descend(rest, name)) is Tensor]:
        raise MismatchError(f"rename gives two tensors the name {listing(clashes)}.")
    return like(rest, {**rest, **moved})


def _by_prefix(mapping: Mapping[str, str]) -> Callable[[str], str]:
    def rename(name: str) -> str:
        if name in mapping:
            return mapping[name]
        for end in reversed([0, *(at + 1 for at, char in enumerate(name) if char == ".")]):
            for old in (name[:end], name[: max(end - 1, 0)]):
                if old in mapping:
                    return ".".join(filter(None, (mapping[old].removesuffix("."), name[end:])))
        return name

    return rename
