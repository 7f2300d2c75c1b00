"""Gives a digest for each name in a state, of just what a save would store, and for each global generator."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import xxhash

from warmstart.checking.records import ARRAY, INEXACT, OTHER
from warmstart.core.bases import Promised, Sharded
from warmstart.core.tensor import Tensor
from warmstart.core.tree import BRANCHES, PLAIN, Node, children, is_sequence, join, key_text
from warmstart.engine.digests import digest_of
from warmstart.engine.gather import Gatherer
from warmstart.errors import UnsupportedError
from warmstart.frameworks.data.cursor import VERSION_KEY
from warmstart.frameworks.rng import RandomState
from warmstart.saving.capture import capture

_LONGEST_LIST = 64  # whose items are named one by one. A longer one may be a replay buffer


def short(text: object) -> str:
    return xxhash.xxh3_64_hexdigest(text if isinstance(text, bytes) else ascii(text).encode())


def of_state(state: Any) -> dict[str, str]:
    """Give none for a state that cannot be saved just now, as when its arrays have been donated. A save says so."""
    try:
        tree = capture(state, takes_lazy=True).tree
    except UnsupportedError:
        return {}
    return dict(_leaves(None, tree, Gatherer()))


def of_parts(parts: dict[str, Any]) -> dict[str, str]:
    """A trainer saves by itself what we cannot, so that is passed over."""
    return {name: digest for key, part in parts.items() for name, digest in of_state({key: part}).items()}


def of_generators() -> dict[str, str]:
    return {name: short(of_state(state)) for name, state in RandomState().state_dict().items()}


def _leaves(name: str | None, node: Node, gatherer: Gatherer) -> Iterator[tuple[str, str]]:
    shown = (name or "the state").encode(errors="backslashreplace").decode()
    if type(node) is Tensor:
        yield shown, ARRAY + _of_tensor(node, gatherer)
    elif is_sequence(node) and len(node) > _LONGEST_LIST and PLAIN.issuperset(map(type, node)):
        yield shown, OTHER + short(list(node))
    elif is_sequence(node) and len(node) > _LONGEST_LIST:
        yield shown, ARRAY + short([list(_leaves(None, item, gatherer)) for item in node])
    elif type(node) in BRANCHES:
        is_a_position = type(node) is dict and VERSION_KEY in node  # whose place may be marked in several ways
        for key, child in children(node):
            yield from () if is_a_position and key == "place" else _leaves(join(name, key), child, gatherer)
    elif isinstance(node, (set, frozenset)):
        yield shown, OTHER + short(sorted(map(key_text, node)))
    else:
        yield shown, (INEXACT if type(node) in (float, str) else OTHER) + short(key_text(node))


def _of_tensor(tensor: Tensor, gatherer: Gatherer) -> str:
    """Of a sharded one, each rank looks at its own pieces."""
    if type(base := tensor.base) is Promised:
        return _of_tensor(base.make(tensor.name), gatherer)
    if type(base) is Sharded:
        return short([digest_of(base.values(number), gatherer) for number in range(len(base.boxes))])
    return digest_of(tensor, gatherer)[:16]
