"""Tells torch's modules and optimizers from other objects. It can be imported without torch."""

from __future__ import annotations

from typing import Any

from warmstart.core.fields import is_optimizer_state
from warmstart.core.tensor import Tensor
from warmstart.core.tree import Node, NodeMapping, as_mapping, children, has_tensors
from warmstart.frameworks.arrays import is_a
from warmstart.frameworks.contracts import Captured

_METHODS = ("state_dict", "load_state_dict")
# accelerate's wrappers pass both methods on to the object in this attribute.
_WRAPPERS = {"accelerate.optimizer": "optimizer", "accelerate.scheduler": "scheduler"}


def _homes(value: Any) -> set[str | None]:
    """Name the modules that define an object's two methods."""
    return {getattr(getattr(value, method, None), "__module__", None) for method in _METHODS}


def unwrapped(value: Any) -> Any:
    for home, attribute in _WRAPPERS.items():
        if _homes(value) == {home}:
            return unwrapped(getattr(value, attribute))
    return value


def is_module(value: Any) -> bool:
    return is_a(type(value), "torch.nn", "Module")


def is_standard_optimizer(value: Any) -> bool:
    """Tell an optimizer that saves and loads with torch's own methods."""
    is_optimizer = is_a(type(value), "torch.optim", "Optimizer")
    return is_optimizer and _homes(value) == {"torch.optim.optimizer"} and not vars(value).keys() & _METHODS


def is_laid_out_as(optimizer: Any, state: Any) -> bool:
    """Tell whether a state_dict lists an object's parameters as torch's would, and keeps nothing else by position."""
    groups = getattr(optimizer, "param_groups", None)
    if type(groups) is not list or not _has_only_parameters(state):
        return False
    return [len(group["params"]) for group in groups] == [len(group["params"]) for group in state["param_groups"]]


def _has_only_parameters(state: Any) -> bool:
    if not is_optimizer_state(state):
        return False
    keys = {key for group in state["param_groups"] for key in group["params"]}
    return all(key in keys or (type(key) is str and not is_positional(item)) for key, item in state["state"].items())


def is_positional(node: Node) -> bool:
    """Tell whether a saved state has tensors that it knows only by their numbers, as it may know parameters."""
    numbered = [child for key, child in children(node) if type(key) is not str and has_tensors(child)]
    return len(numbered) > 1 or any(is_positional(child) for _, child in children(node))


def is_custom_optimizer(value: Any, node: Node) -> bool:
    """Tell an optimizer, or a wrapper of one, that has methods of its own for a state in torch's layout."""
    return hasattr(value, "param_groups") and _has_only_parameters(node) and is_laid_out_as(value, value.state_dict())


def torch_class(optimizer: Any) -> str | None:
    """Name the optimizer of torch's that this one is, or is derived from."""
    names = (kind.__name__ for kind in type(optimizer).__mro__ if kind.__module__.startswith("torch.optim."))
    return next((name for name in names if name != "Optimizer"), None)


def optimizer_kind(optimizer: Any) -> str:
    return torch_class(optimizer) or type(optimizer).__name__


def standard_optimizers(captured: Captured) -> list[tuple[Any, NodeMapping]]:
    return [(value, as_mapping(node)) for value, node in captured.objects if is_standard_optimizer(value)]


def trained_parameters(captured: Captured) -> list[Any]:
    groups = [group for optimizer, _ in standard_optimizers(captured) for group in optimizer.param_groups]
    return [parameter for group in groups for parameter in group["params"]]


def torch_tensors(captured: Captured) -> list[tuple[Any, Tensor]]:
    return [(value, tensor) for value, tensor in captured.live if is_a(type(value), "torch", "Tensor")]
