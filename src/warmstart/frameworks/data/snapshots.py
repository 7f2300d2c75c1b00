"""Copies and digests of values that their owner goes on changing."""

from __future__ import annotations

import pickle
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import xxhash

from warmstart.core.tree import PLAIN
from warmstart.frameworks.arrays import is_a

_DEEPEST = 8


class Snapshot:
    """A value as it was. The pickle only passes between a job and its workers, and is never stored."""

    def __init__(self, value: Any) -> None:
        self.data: bytes = value.data if type(value) is Snapshot else pickle.dumps(value, pickle.HIGHEST_PROTOCOL)


def thawed(value: Any) -> Any:
    """Give a copy of a snapshot's value in its place, also within plain dicts and lists."""
    if type(value) is Snapshot:
        return pickle.loads(value.data)
    if type(value) is dict:
        return {key: thawed(item) for key, item in value.items()}
    return [thawed(item) for item in value] if type(value) is list and value and type(value[0]) is dict else value


def digest(value: Any) -> str:
    """Stand for the plain values and host arrays in a value. Other objects count by their class alone."""
    hasher = xxhash.xxh3_64()
    _add(hasher, value, _DEEPEST)
    return hasher.hexdigest()


def _add(hasher: Any, value: Any, depth: int) -> None:
    if is_a(type(value), "torch", "Tensor"):
        value = _on_the_host(value)
    if type(value) in PLAIN:
        hasher.update(ascii(value).encode())
    elif isinstance(value, (np.ndarray, np.generic)) and not value.dtype.hasobject:
        hasher.update(value.tobytes())
    elif isinstance(value, (list, tuple, deque)) and PLAIN.issuperset(map(type, value)):
        hasher.update(ascii(list(value)).encode())
    elif depth and isinstance(value, (Mapping, list, tuple, deque)):
        for part in value.values() if isinstance(value, Mapping) else value:
            _add(hasher, part, depth - 1)
    else:
        hasher.update(type(value).__name__.encode())


def _on_the_host(tensor: Any) -> Any:
    try:
        return tensor.numpy(force=True)
    except (TypeError, RuntimeError):  # NumPy has no such dtype or layout
        return None
