"""Tells whether a training step that was left early had trained. It is quick enough to take before every step."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np

from warmstart.frameworks.contents import Contents, Path, is_a
from warmstart.runtime import steps

_MOST_VALUES = 256  # that are taken of a NumPy array


class Pulse:
    """It counts the optimizers' steps, and watches the first and the last of the weights, with their gradients."""

    def __init__(self, state: Any) -> None:
        weights = Contents(state).weights()
        ends = weights[:1] + weights[1:][-1:]
        self._tensors = [weight for _, weight in ends if is_a(weight, "torch", "Tensor")]
        self._paths = [path for path, _ in ends if path is not None]  # what is there may be replaced by a step
        self.take(state)

    def take(self, state: Any) -> None:
        self._marks = self._marks_of(state)
        self._gradients = [_writes_to(tensor.grad) if tensor.is_leaf else None for tensor in self._tensors]

    def has_beaten(self, state: Any) -> bool:
        """Clearing the gradients is no training."""
        if self._marks != self._marks_of(state):
            return True
        now = [tensor.grad if tensor.is_leaf else None for tensor in self._tensors]
        return any(
            each is not None and _writes_to(each) != before and _local(each).to_dense().any()
            for each, before in zip(now, self._gradients)
        )

    def _marks_of(self, state: Any) -> list[object]:
        marks: list[object] = [steps.counts.steps if self._tensors else None, *map(_writes_to, self._tensors)]
        for path in self._paths:
            value = _follow(state, path)
            if type(value) is np.ndarray:
                marks.append(value.flat[:: value.size // _MOST_VALUES + 1].tobytes())
            else:
                marks.append(repr(value) if type(value) in (int, float) else id(value))
        return marks


def _local(tensor: Any) -> Any:
    return getattr(tensor, "_local_tensor", tensor)


def _writes_to(tensor: Any) -> object:
    try:
        return None if tensor is None else (id(tensor), tensor._version)
    except (RuntimeError, ValueError):  # a tensor of inference mode, or one yet to be made
        return None


def _follow(value: Any, path: Path) -> Any:
    """Go as far as the path still leads. It ends early at a library's own container, which a step replaces whole."""
    with contextlib.suppress(AttributeError, LookupError, TypeError):
        for key in path:
            value = value[key] if isinstance(value, dict) or type(key) is int else getattr(value, key)
    return value
