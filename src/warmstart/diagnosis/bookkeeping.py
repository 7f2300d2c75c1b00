"""Tells the tensors that keep a score, a setting or a limit, and so may rightly be infinite, from weights."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

from warmstart.core.index import Index
from warmstart.core.tensor import Tensor, view_key
from warmstart.core.tree import Node, children, is_mapping
from warmstart.transforms.counters import MOMENTS, is_setting

_SCORE = re.compile(r"(.*_)?(best|worst|kth|lowest|highest)(_.*)?")
_TABLE_OF_SCORES = re.compile(r"best(_scores|_metrics|_values|_losses)?")
_LIMIT = re.compile(r"(?:.*_)?(min|max)(?:imum)?(?:_.*)?")
_RATE = re.compile(r"(.*_)?(lr|learning_rate)")
_EITHER = frozenset({math.inf, -math.inf})


def is_score_or_setting(infinities: frozenset[float] | None) -> bool:
    """Tell from a tensor's rightful infinities. A limit has only one."""
    return infinities == _EITHER


def rightful_infinities(index: Index) -> dict[object, frozenset[float]]:
    """Give the infinities that each tensor of bookkeeping may hold, by its `view_key`."""
    found = {view_key(tensor): signs for name, tensor in index.tensors.items() if (signs := _by_name(name, tensor))}
    return found | {view_key(tensor): _EITHER for tensor in _numbers_of_callbacks(index.tree)}


def _by_name(name: str, tensor: Tensor) -> frozenset[float]:
    *_, parent, last = ["", "", *(part for part in name.split(".") if not part.isdecimal())]
    if tensor.traits.parameter or last in MOMENTS or _RATE.fullmatch(last):
        return frozenset()
    is_score = _SCORE.fullmatch(last) or (not tensor.shape and _TABLE_OF_SCORES.fullmatch(parent))
    if math.prod(tensor.shape) == 1 and (is_score or is_setting(name)):
        return _EITHER
    if limit := _LIMIT.fullmatch(last):
        # A minimum of nothing is infinity. One of minus infinity has seen an overflow.
        return frozenset({math.inf if limit[1] == "min" else -math.inf})
    return frozenset()


def _numbers_of_callbacks(tree: Node) -> Iterator[Tensor]:
    """Yield what Lightning's callbacks keep beside any weights, which lie deeper."""
    for _, state in children(tree.get("callbacks")) if is_mapping(tree) else ():
        yield from (item for _, item in children(state) if type(item) is Tensor and not item.shape)
