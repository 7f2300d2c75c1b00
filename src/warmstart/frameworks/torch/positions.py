"""Finds what keeps one tensor for each parameter by position, as most averages do, when the model has changed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import torch

from warmstart.core.tensor import Shape, Tensor
from warmstart.core.tree import Node, children, tensors_in
from warmstart.frameworks.plan.plan import Pairing, Plan
from warmstart.frameworks.torch.optimizer_matching import Model

OUT_OF_STEP = (
    "has tensors that it knows only by the parameters' positions, and the model's have changed in number or order"
)


def out_of_step(plan: Plan, model: Model, module_names: list[str | None], holders: dict[str, Node]) -> list[str]:
    """Name the holders that have a list of tensors like the saved parameters of a module that has changed."""
    prefixes = [f"{name}." if name else "" for name in module_names]
    modules = [_Parameters(plan, model, (prefix,)) for prefix in prefixes]
    if not any(module.have_changed for module in modules):
        return []
    together = _Parameters(plan, model, tuple(prefixes))

    def is_out_of_step(shapes: Counter[Shape]) -> bool:
        owners = [module for module in modules if shapes == module.shapes]
        owners = owners or [module for module in modules if shapes <= module.shapes]
        return any(module.have_changed for module in owners) if owners else shapes <= together.shapes

    return [name for name, node in holders.items() if any(map(is_out_of_step, _numbered_shapes(node)))]


class _Parameters:
    """The parameters under some prefixes, as the file has them."""

    def __init__(self, plan: Plan, model: Model, prefixes: tuple[str, ...]) -> None:
        # A tied parameter has several names, and counts once.
        tied = ([each for each in names if each.name.startswith(prefixes)] for names in model.pairings.values())
        named = [names for names in tied if names]
        kept: list[Pairing] = [names[0] for names in named if isinstance(names[0].live, torch.nn.Parameter)]
        gone = [tensor for tensor, name in plan.strays.items() if name.startswith(prefixes) and tensor.shape]
        saved = [each.saved for names in named for each in names[:1] if each.saved is not None]
        self.shapes = Counter(tensor.shape for tensor in (*saved, *gone))
        is_new = any(
            isinstance(names[0].live, torch.nn.Parameter) and all(each.saved is None for each in names)
            for names in named
        )
        in_live_order = sorted(kept, key=lambda pairing: model.live_order[id(pairing)])
        places = [model.file_order.get(each.saved, 0) for each in in_live_order if each.saved is not None]
        self.have_changed = is_new or bool(gone) or (plan.request.keeps_order and places != sorted(places))


def _numbered_shapes(node: Node) -> Iterator[Counter[Shape]]:
    """Yield the shapes in each collection that knows several tensors by numbers. Of each item, the largest counts."""
    numbered = [list(tensors_in(child)) for key, child in children(node) if type(key) is not str]
    largest = [max(tensors, key=lambda tensor: tensor.nbytes) for tensors in numbered if tensors]
    if len(largest) > 1:
        yield Counter(tensor.shape for tensor in largest)
    for _, child in children(node):
        if type(child) is not Tensor:
            yield from _numbered_shapes(child)
