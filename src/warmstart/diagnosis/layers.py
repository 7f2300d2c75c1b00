"""Says which layer each tensor counts towards."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from warmstart.core.fields import is_optimizer_state
from warmstart.core.tensor import Tensor
from warmstart.core.tree import Node, children, join, tensors_in

_OPTAX_MOMENTS = ("mu", "nu", "trace")  # each is a tree like the model's, in a numbered link of a chain


class Layer(NamedTuple):
    name: str
    is_optimizer: bool = False


def layers_of(tree: Node, depth: int | None) -> dict[Tensor, Layer]:
    """With a `depth`, a layer is that many parts of a name. Otherwise it is a numbered block, or else a module.

    Without one, each kind of moment of a torch optimizer is one layer.
    """
    moments = dict(_moments_in(tree, None))
    layers = {}
    for tensor in tensors_in(tree):
        parts = tensor.name.split(".")
        is_optimizer = tensor in moments or any(_is_link(parts, at) for at in range(len(parts)))
        name = ".".join(parts[:depth]) if depth else moments.get(tensor) or _block_of(parts)
        layers[tensor] = Layer(name, is_optimizer)
    return layers


def _block_of(parts: list[str]) -> str:
    numbered = [at for at, part in enumerate(parts) if part.isdecimal() and not _is_link(parts, at)]
    return ".".join(parts[: numbered[-1] + 1] if numbered else parts[:-1] or parts)


def _is_link(parts: list[str], at: int) -> bool:
    return parts[at].isdecimal() and at + 2 < len(parts) and parts[at + 1] in _OPTAX_MOMENTS


def _moments_in(node: Node, path: str | None) -> Iterator[tuple[Tensor, str]]:
    if not is_optimizer_state(node):
        for key, child in children(node):
            yield from _moments_in(child, join(path, key))
        return
    for entry in node["state"].values():
        for key, moment in children(entry):
            yield from ((tensor, join(join(path, "state.*"), key)) for tensor in tensors_in(moment))
