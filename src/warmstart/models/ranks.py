"""Keeps one rank's weights from being written as the model's."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator

from warmstart.core.bases import Sharded
from warmstart.core.fields import is_optimizer_state, optimizers_in, plain_leaves
from warmstart.core.index import Index
from warmstart.core.tensor import Tensor
from warmstart.core.tree import Node, children, is_mapping, tensors_in
from warmstart.errors import MismatchError, listing, warn

_A_PARAMETER = re.compile(r"(.*[._])?(weight|bias|kernel|embedding)")
_A_STATISTIC = re.compile(r"(.*\.)?(running_mean|running_var|num_batches_tracked)")  # DDP itself goes by rank 0's


def by_rank(index: Index) -> dict[str, Tensor | None]:
    """Name what the ranks did not all save alike. A plain value has None."""
    if index.of_rank is None:
        return {name: index.tensors.get(name) for name in index.names_by_rank}
    found: dict[str, Tensor | None] = {
        name: each for name, each in index.tensors.items() if type(each.base) is Sharded and each.base.ranks is not None
    }
    if index.details.per_rank_state:
        values = plain_leaves(index.tree)
        for rank in range(1, index.details.ranks or 1):
            other = index.of_rank(rank)
            found.update({name: each for name, each in other.tensors.items() if each.base in other.own_bases})
            found.update(
                {name: None for name, each in plain_leaves(other.tree).items() if repr(each) != repr(values.get(name))}
            )
    return found


def weights_by_rank(index: Index, differing: dict[str, Tensor | None], *, is_a_model: bool) -> list[str]:
    """Of those names, give the ones that training has made. What `is_a_model` has no other arrays of floats."""
    optimizers = list(optimizers_in(index.tree))
    trained = {key for node in optimizers for group in node["param_groups"] for key in group["params"]}
    has_names = any(key in index.tensors for key in trained)
    of_optimizers = {each.name for node in optimizers for each in tensors_in(node["state"])}
    of_modules = {each.name for each in _in_modules(index.tree)}

    def is_a_weight(name: str, tensor: Tensor) -> bool:
        if name in trained or name in of_optimizers or tensor.traits.parameter or _A_PARAMETER.fullmatch(name):
            return True
        is_a_buffer = has_names or _A_STATISTIC.fullmatch(name) or not tensor.dtype.is_floating
        return (is_a_model or name in of_modules) and not is_a_buffer

    return [name for name, tensor in differing.items() if tensor is not None and is_a_weight(name, tensor)]


def _in_modules(node: Node) -> Iterator[Tensor]:
    if is_mapping(node) and hasattr(node, "_metadata"):
        yield from tensors_in(node)
    elif not is_optimizer_state(node):
        for _, child in children(node):
            yield from _in_modules(child)


def check_ranks(index: Index, is_taken: Callable[[str], bool], *, is_a_model: bool) -> None:
    """Refuse to take weights that differ by rank, and tell of anything else that does."""
    differing = {name: each for name, each in by_rank(index).items() if is_taken(name)}
    saved = f"{index.name} was saved by {index.details.ranks or 'several'} ranks"
    if weights := weights_by_rank(index, differing, is_a_model=is_a_model):
        raise MismatchError(
            f"{saved} that had different values for {listing(weights)}, and one file would hold only rank 0's. "
            "Take a part that they share with `at` or `exclude`, or restore it on as many ranks and gather those "
            "there. `warmstart cp` copies all of it. Nothing was written."
        )
    if differing:
        warn(f"{saved}, which differ in {listing(differing)}. This takes rank 0's.")
