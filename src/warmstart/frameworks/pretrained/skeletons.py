"""Builds a library's model without its weights, to ask it about names, shapes and buffers."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch

from warmstart.core.model_record import Config
from warmstart.errors import LimitError, parsing
from warmstart.frameworks.pretrained.contracts import Library
from warmstart.runtime.empty_parameters import parameters_on_meta
from warmstart.runtime.quiet import without_warnings

_CALLS_FOR_A_TENSOR, _CALLS_BESIDES = 200, 10_000


class _Budget(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """A few bytes of config can ask for a billion layers."""

    def __init__(self, calls: int) -> None:
        super().__init__()
        self._left = calls

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._left -= 1
        if self._left < 0:
            raise LimitError("its config describes a far larger model than its weights are of.")
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def unnoticed() -> Iterator[None]:
    """Let a library make modules without moving the job's random state, or warning it of what it has not done."""
    is_the_jobs_thread = threading.current_thread() is threading.main_thread()  # another would undo the job's draws
    with torch.random.fork_rng(devices=[], enabled=is_the_jobs_thread), without_warnings():
        yield


def skeleton(library: Library, class_name: str, config: Config, file_name: str, tensors: int) -> Any:
    """Give a model that is all on the meta device, or None if the library has no such class."""
    budget = _Budget(_CALLS_BESIDES + _CALLS_FOR_A_TENSOR * tensors)
    with parsing(file_name, "its model's config"), unnoticed(), torch.device("meta"), budget:
        return library.build(class_name, config)


def with_buffers(library: Library, model: Any) -> Any:
    """Give a twin of a live model that has only its parameters on meta, or None if a config is not enough for one."""
    with contextlib.suppress(Exception), unnoticed(), torch.device("cpu"), parameters_on_meta():
        return library.build_again(model)
    return None


def value_in(library: Library, twin: Any, path: list[str], *, is_unstored: bool) -> Any:
    """Give one of a twin's tensors if it has values. A parameter gets them only if its class never stores it."""
    owner = twin
    for key in path[:-1]:
        owner = getattr(owner, key, None)
    if is_unstored and getattr(getattr(owner, path[-1], None), "is_meta", False):
        with unnoticed(), torch.no_grad(), torch.device("cpu"):
            library.initialise(twin, owner)
    value = getattr(owner, path[-1], None)
    return value.detach() if isinstance(value, torch.Tensor) and not value.is_meta else None
