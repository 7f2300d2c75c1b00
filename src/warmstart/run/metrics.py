"""A step's metrics: plain numbers and text, given at the save or noted ahead of it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from warmstart.core.tree import PLAIN


def plain(metrics: Mapping[str, Any]) -> dict[str, Any]:
    values = {}
    for name, value in metrics.items():
        try:
            values[name] = value.item() if hasattr(value, "item") else value
        except (ValueError, RuntimeError):
            values[name] = value
        if not isinstance(name, str) or type(values[name]) not in PLAIN - {bytes, complex}:
            raise TypeError(
                f"metric {name!r} must be one number or a string, under a string name. Put it in the state."
            )
    return values


def noted(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Fix the values as they are now. A tensor on a GPU is copied there, since reading it would stall each step."""
    lazy = {name: value.detach().clone() for name, value in metrics.items() if _is_on_a_torch_device(value)}
    return plain({name: value for name, value in metrics.items() if name not in lazy}) | lazy


def _is_on_a_torch_device(value: Any) -> bool:
    return getattr(value, "is_cpu", True) is False and value.numel() == 1
