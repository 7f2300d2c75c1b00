"""A tree as its user thinks of it: which nodes are one value, and what the parts of the others are called."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from warmstart.core.tensor import Tensor
from warmstart.core.tree import (
    BRANCHES,
    MAPPINGS,
    SEQUENCES,
    Node,
    Opaque,
    children,
    has_tensors,
    is_pickled_module,
    join,
    key_text,
    like,
)
from warmstart.core.values import LONG_BYTES, is_whole

# A flat file's metadata says this if its tensors include the plain attributes of modules.
WHOLE_MODULE = {"converted_from": "whole module"}
# And this if it was converted from a format that turns every key into text.
TEXT_KEYS = {"converted_keys": "text"}


def is_leaf(node: Node) -> bool:
    """Tell whether a node has no tensors that can be taken out of it one by one."""
    if type(node) is Opaque:
        return is_whole(node) or not has_tensors(node)
    return type(node) not in BRANCHES


def has_fields(node: Node) -> bool:
    """Tell whether a node has parts with names of their own. A sequence without tensors is one value."""
    kind = type(node)
    if kind is Opaque and is_whole(node):
        return False
    if kind is Opaque and (type(node.state) in MAPPINGS or type(node.items) in MAPPINGS):
        return bool(node.state or node.items or has_tensors(node))
    return bool(node) if kind in MAPPINGS else kind in BRANCHES and has_tensors(node)


def fields(node: Node) -> dict[Any, Node]:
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


def with_fields(node: Node, entries: dict[Any, Node]) -> Node:
    """Return a branch of node's kind that holds these entries, or a dict where that kind cannot."""
    if type(node) in MAPPINGS:
        return like(node, entries)
    if type(node) in SEQUENCES and entries.keys() == set(range(len(entries))):
        return like(node, [entries[at] for at in range(len(entries))])
    if type(node) is not Opaque or is_pickled_module(node):
        return entries
    if type(node.items) in MAPPINGS:
        return Opaque(node.type_name, items=entries)
    return Opaque(node.type_name, state=entries)


def leaves(node: Node, path: str | None) -> Iterator[tuple[str | None, Node]]:
    """Yield each value under a node, with its dotted name. An optimizer's state is one value."""
    if has_fields(node) and not is_optimizer_state(node):
        for key, child in fields(node).items():
            yield from leaves(child, join(path, key))
    else:
        yield path, node


def plain_leaves(node: Node, path: str | None = None) -> dict[str, Any]:
    """List, by dotted name, what a tree holds besides tensors. A sequence without tensors is one value."""
    if type(node) is Tensor or (type(node) is Opaque and node.type_name == LONG_BYTES):
        return {}
    if not has_tensors(node) and not (type(node) in MAPPINGS and node):
        return {} if path is None and type(node) in MAPPINGS else {path or "value": node}
    found = {}
    for key, child in fields(node).items():
        found.update(plain_leaves(child, join(path, key)))
    return found


def has_whole_module(node: Node) -> bool:
    """Tell whether a tree holds a pickled or TorchScript module, which has its attributes beside its state."""
    if is_pickled_module(node) or (type(node) is dict and type(node.get("training")) is bool and has_tensors(node)):
        return True
    return any(has_whole_module(child) for _, child in children(node) if type(child) in BRANCHES)


def is_optimizer_state(node: Node) -> bool:
    """Tell whether a node has the layout of a torch optimizer's state_dict, whoever saved it."""
    return (
        type(node) in MAPPINGS
        and type(node.get("state")) in MAPPINGS
        and type(node.get("param_groups")) in SEQUENCES
        and all(
            type(group) in MAPPINGS
            and type(group.get("params")) in SEQUENCES
            and all(type(key) in (int, str) for key in group["params"])
            for group in node["param_groups"]
        )
    )


def optimizers_in(node: Node) -> Iterator[Node]:
    if is_optimizer_state(node):
        yield node
        return
    for _, child in children(node):
        if type(child) is not Tensor:
            yield from optimizers_in(child)


def mended_optimizer(node: Node) -> Node:
    """DCP drops an optimizer's empty `state`, and turns the numbers in a full one into text. Undo both."""
    if type(node) is not dict or "param_groups" not in node or not is_optimizer_state(whole := {"state": {}, **node}):
        return node
    numbers = {str(key): key for group in whole["param_groups"] for key in group["params"]}
    return {**whole, "state": {numbers.get(key, key): entry for key, entry in whole["state"].items()}}


def rekey_optimizer(node: Node, new_keys: dict[Any, Any]) -> None:
    """Change, in place, the keys by which an optimizer's state refers to its parameters."""
    for group in node["param_groups"]:
        group["params"] = [new_keys.get(key, key) for key in group["params"]]
    node["state"] = {new_keys.get(key, key): entry for key, entry in node["state"].items()}
