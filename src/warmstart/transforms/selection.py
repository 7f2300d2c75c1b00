"""Parts of a tree: a branch, the leaves that match patterns, or those that do not."""

from __future__ import annotations

from collections.abc import Callable

from warmstart.core.fields import has_fields, is_leaf, plain_leaves, with_fields
from warmstart.core.patterns import Patterns
from warmstart.core.tree import Node, Opaque, children, is_mapping, is_sequence, join, key_text, like, tensors_in
from warmstart.errors import MismatchError, listing, printable

_GONE = Opaque("gone")  # known by its identity

# Given a node and its name: True keeps all of it, False drops all of it, and None looks inside.
_Judge = Callable[[str, Node], bool | None]


def branch(tree: Node, at: str, file_name: str) -> Node:
    """Return what lies under a dotted path, whether the file nests it or spells it into flat keys."""
    found = _descend(tree, at)
    if found is _GONE:
        raise MismatchError(
            f"{file_name} has no branch {printable(at)!r}. Its top level holds: "
            f"{listing(key_text(key) for key, _ in children(tree)) or 'one value'}. Pass one of those as `at`."
        )
    return found


def _descend(node: Node, path: str) -> Node:
    named = {key_text(key): child for key, child in children(node)}
    if path in named:
        return named[path]
    for name, child in named.items():
        if path.startswith(name + ".") and (found := _descend(child, path[len(name) + 1 :])) is not _GONE:
            return found
    prefix = path + "."
    return {name[len(prefix) :]: child for name, child in named.items() if name.startswith(prefix)} or _GONE


def select(tree: Node, patterns: Patterns, file_name: str) -> Node:
    """Keep the leaves whose whole names match. Sequences keep their positions, with None in the gaps."""

    def verdict(name: str, node: Node) -> bool | None:
        if not _is_one_value(node):
            return None
        if patterns.match(name) or any(patterns.match(tensor.name) for tensor in tensors_in(node)):
            return True
        return None if has_fields(node) else False

    kept = _filter(tree, None, verdict)
    if kept is _GONE:
        raise MismatchError(
            f"{file_name}: select={patterns.globs!r} matches nothing. Patterns match whole names, as in 'model.*'. "
            f"The names are: {listing(tensor.name for tensor in tensors_in(tree))}."
        )
    return kept


def exclude(tree: Node, patterns: Patterns, file_name: str) -> Node:
    """Drop the leaves and branches whose names match."""

    def verdict(name: str, node: Node) -> bool | None:
        if name and patterns.cover(name):
            return False
        if has_fields(node):
            return None
        return not any(patterns.match(tensor.name) for tensor in tensors_in(node))

    kept = _filter(tree, None, verdict)
    if kept is _GONE:
        raise MismatchError(f"{file_name}: exclude={patterns.globs!r} leaves nothing.")
    return kept


def idle_patterns(tree: Node, patterns: Patterns) -> list[str]:
    """List the patterns that `exclude` would drop nothing for."""
    names = [*(tensor.name for tensor in tensors_in(tree)), *plain_leaves(tree)]
    return [glob for glob in patterns.globs if not any(map(Patterns(glob).cover, names))]


def _is_one_value(node: Node) -> bool:
    return is_leaf(node) or (type(node) is not Opaque and not node)


def _filter(node: Node, path: str | None, verdict: _Judge) -> Node:
    if (keep := verdict(path or "", node)) is not None:
        return node if keep else _GONE
    before = dict(children(node))
    after = {key: _filter(child, join(path, key), verdict) for key, child in before.items()}
    if all(after[key] is child for key, child in before.items()):
        return node
    if all(child is _GONE for child in after.values()):
        return _GONE
    if is_sequence(node):
        return like(node, [None if child is _GONE else child for child in after.values()])
    kept = {key: child for key, child in after.items() if child is not _GONE}
    if type(node) is not Opaque or is_mapping(node.items):
        return with_fields(node, kept)
    return Opaque(node.type_name, state=kept)
