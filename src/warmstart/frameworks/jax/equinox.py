"""equinox saves a model's leaves one after another, with no names. The live model tells which is which."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array, tree_util

from warmstart.core import values
from warmstart.core.dtype import to_numpy
from warmstart.core.tensor import Tensor
from warmstart.core.tree import PLAIN, Node, Plain
from warmstart.errors import MismatchError
from warmstart.frameworks.arrays import is_a
from warmstart.frameworks.jax.pytrees import key_of

_NUMBERS = (bool, int, float, complex)


def _is_module(value: Any) -> bool:
    return is_a(type(value), "equinox", "Module")


def named_as(state: Any, saved: Node, file_name: str, read_number: Callable[[Tensor], Plain]) -> Node:
    """Give the saved leaves the places that they have in the state, if that holds a model of equinox's."""
    if not any(map(_is_module, tree_util.tree_leaves(state, is_leaf=_is_module))):
        return saved
    records = list(saved) if type(saved) is list else [saved]
    wanted = sum(map(_is_saved, tree_util.tree_leaves(state)))
    if wanted != len(records):
        raise MismatchError(f"{file_name} has {len(records)} leaves, and this state has {wanted}. Nothing was changed.")
    in_order = iter(records)

    def node_for(live: Any) -> Node:
        if isinstance(live, (*_NUMBERS, np.generic)):
            record = next(in_order)
            return _like(live, record, read_number(record)) if type(record) is Tensor and not record.shape else record
        if _is_saved(live):
            return next(in_order)
        if type(live) in PLAIN:
            return live  # type: ignore[no-any-return]  # it is not in the file, and stays
        pairs, _ = tree_util.tree_flatten_with_path(live, is_leaf=lambda part: part is not live)
        nodes = {key_of(path[0]): node_for(child) for path, child in pairs if not _is_other(child)}
        return list(nodes.values()) if type(live) in (list, tuple) and len(nodes) == len(live) else nodes

    return node_for(state)


def _like(live: Any, record: Tensor, number: Plain) -> Node:
    """Every number is saved as an array, and the state tells whether it was NumPy's or Python's."""
    return values.encode(to_numpy(record.dtype).type(number)) if isinstance(live, np.generic) else number


def _is_saved(leaf: Any) -> bool:
    return isinstance(leaf, (Array, np.ndarray, np.generic, *_NUMBERS))


def _is_other(value: Any) -> bool:
    """Tell a leaf that no file holds, such as an activation function."""
    return type(value) not in PLAIN and not _is_saved(value) and bool(tree_util.all_leaves([value]))
