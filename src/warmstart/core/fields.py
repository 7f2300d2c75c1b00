"""A tree as its user thinks of it: which nodes are one value, and what the parts of the others are called."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, TypedDict, TypeGuard, cast

from warmstart.core.tensor import Tensor
from warmstart.core.tree import (
    BRANCHES,
    Node,
    NodeMapping,
    Opaque,
    children,
    has_tensors,
    is_mapping,
    is_pickled_module,
    is_sequence,
    join,
    key_text,
    like,
)
from warmstart.core.values import LONG_BYTES, is_whole

# A flat file's metadata says this if its tensors include the plain attributes of modules.
WHOLE_MODULE = {"converted_from": "whole module"}
# And this if it was converted from a format that turns every key into text.
TEXT_KEYS = {"converted_keys": "text"}


class SavedOptimizer(TypedDict):
    """A mapping with the layout of a torch optimizer's state_dict. It may have other keys too."""

    state: NodeMapping
    param_groups: list[dict[Any, Any]]  # each has its options, and its parameters' keys as "params"


def is_leaf(node: Node) -> bool:
    """Tell whether a node has no tensors that can be taken out of it one by one."""
    if type(node) is Opaque:
        return is_whole(node) or not has_tensors(node)
    return type(node) not in BRANCHES


def has_fields(node: Node) -> bool:
    """Tell whether a node has parts with names of their own. A sequence without tensors is one value."""
    if type(node) is Opaque and is_whole(node):
        return False
    if type(node) is Opaque and (is_mapping(node.state) or is_mapping(node.items)):
        return bool(node.state or node.items or has_tensors(node))
    return bool(node) if is_mapping(node) else type(node) in BRANCHES and has_tensors(node)


def fields(node: Node) -> dict[Any, Node]:
    """Return a branch's children by key. A pickled module gives what its state_dict would hold."""
    if not is_pickled_module(node):
        return dict(children(node))
    hidden = node.state.get("_non_persistent_buffers_set")
    hidden = hidden if isinstance(hidden, (set, frozenset)) else ()
    found: NodeMapping = {}
    for slot in ("_parameters", "_buffers", "_modules"):
        for key, child in node.state[slot].items():
            if is_pickled_module(child):
                found.update({join(key_text(key), name): leaf for name, leaf in fields(child).items()})
            elif child is not None and key not in hidden:
                found[key] = child
    return found


def with_fields(node: Node, entries: dict[Any, Node]) -> Node:
    """Return a branch of node's kind that holds these entries, or a dict where that kind cannot."""
    if is_mapping(node):
        return like(node, entries)
    if is_sequence(node) and entries.keys() == set(range(len(entries))):
        return like(node, [entries[at] for at in range(len(entries))])
    if type(node) is not Opaque or is_pickled_module(node):
        return entries
    if is_mapping(node.items):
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
    if not has_tensors(node) and not (is_mapping(node) and node):
        return {} if path is None and is_mapping(node) else {path or "value": node}
    found = {}
    for key, child in fields(node).items():
        found.update(plain_leaves(child, join(path, key)))
    return found


def has_whole_module(node: Node) -> bool:
    """Tell whether a tree holds a pickled or TorchScript module, which has its attributes beside its state."""
    if is_pickled_module(node) or (type(node) is dict and type(node.get("training")) is bool and has_tensors(node)):
        return True
    return any(has_whole_module(child) for _, child in children(node) if type(child) in BRANCHES)


def is_optimizer_state(node: Node) -> TypeGuard[SavedOptimizer]:
    """Tell whether a node has the layout of a torch optimizer's state_dict, whoever saved it."""
    if not (is_mapping(node) and is_mapping(node.get("state")) and is_sequence(groups := node.get("param_groups"))):
        return False
    keys = [group.get("params") if is_mapping(group) else None for group in groups]
    return all(is_sequence(each) and set(map(type, each)) <= {int, str} for each in keys)


def beside_the_state(node: SavedOptimizer) -> NodeMapping:
    """Give the entries that only some optimizers have."""
    return {key: cast(Node, item) for key, item in node.items() if key not in ("state", "param_groups")}


def optimizers_in(node: Node) -> Iterator[SavedOptimizer]:
    if is_optimizer_state(node):
        yield node
        return
    for _, child in children(node):
        if type(child) is not Tensor:
            yield from optimizers_in(child)


def mended_optimizer(node: Node) -> Node:
    """DCP drops an optimizer's empty `state`, and turns the numbers in a full one into text. Undo both."""
    if type(node) is not dict or "param_groups" not in node:
        return node
    whole: NodeMapping = {"state": {}, **node}
    if not is_optimizer_state(saved := whole):
        return node
    numbers = {str(key): key for group in saved["param_groups"] for key in group["params"]}
    return {**whole, "state": {numbers.get(key, key): entry for key, entry in saved["state"].items()}}


def rekey_optimizer(node: SavedOptimizer, new_keys: dict[Any, Any]) -> None:
    """Change, in place, the keys by which an optimizer's state refers to its parameters."""
    for group in node["param_groups"]:
        group["params"] = [new_keys.get(key, key) for key in group["params"]]
    node["state"] = {new_keys.get(key, key): entry for key, entry in node["state"].items()}
