"""One adapter for each library's arrays. A library is imported only once its arrays are met or asked for."""

from __future__ import annotations

import abc
import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from warmstart.errors import require
from warmstart.model.dtype import DType
from warmstart.model.storage import Storage
from warmstart.model.tensor import Job, Shape, Tensor
from warmstart.model.tree import Opaque

Filling = tuple[list[Job], Callable[[], Any]]  # reads to do, and what gives the value afterwards
Memo = dict[Any, Any]  # one operation's storages, so that views of one buffer share one


class Adapter(abc.ABC):
    @abc.abstractmethod
    def capture(self, value: Any, memo: Memo) -> Tensor | Opaque:
        """View a value without copying it. An Opaque holds further live values."""

    @abc.abstractmethod
    def describe(self, value: Any) -> tuple[DType, Shape] | None:
        """Give the dtype and shape that a file must match, or None if the value is not one dense array."""

    @abc.abstractmethod
    def fill(self, value: Any, src: Tensor, memo: Memo) -> Filling:
        """Prepare to read src into value, or into its replacement if it cannot be written."""

    @abc.abstractmethod
    def wrap(self, view: Tensor, memo: Memo) -> Any:
        """Make an array over a view's memory."""

    def accepts(self, dtype: DType) -> bool:
        return True

    def can_view(self, view: Tensor) -> bool:
        """Tell whether an array can have these strides."""
        return True

    def maker(self, like: Tensor) -> Callable[[], tuple[Any, int]] | None:
        """Give a function that makes small row-major host arrays like this, with their addresses, quickly."""
        return None

    def overwrite(self, value: Any, loaded: Any) -> Any:
        """Put a loaded value in the place of one that is not dense, and return whichever holds it."""
        return loaded


_LIBRARIES = {"torch": "torch", "jax": "jax", "opencl": "pyopencl"}
_MODULES = {"torch": "torch.arrays", "jax": "jax.arrays"}


@functools.cache
def named(name: str) -> Adapter:
    if name in _LIBRARIES:
        require(_LIBRARIES[name], name)
    adapter: Adapter = importlib.import_module(f"warmstart.frameworks.{_MODULES.get(name, name)}").ADAPTER
    return adapter


@functools.cache
def is_installed(library: str) -> bool:
    return sys.modules.get(library) is not None or importlib.util.find_spec(library) is not None


def is_a(kind: type, module: str, name: str) -> bool:
    """Test against a class without importing its library: no instance exists before it is imported."""
    base = getattr(sys.modules.get(module), name, None)
    return base is not None and issubclass(kind, base)


def _find(kind: type) -> Adapter | None:
    if issubclass(kind, np.ndarray):
        return named("numpy")
    if kind is Tensor or issubclass(kind, Storage):
        return named("views")
    if is_a(kind, "torch", "Tensor"):
        return named("torch")
    if is_a(kind, "pyopencl.array", "Array"):
        return named("opencl")
    if kind.__module__.startswith("jax") and kind.__name__ in ("ArrayImpl", "PRNGKeyArray", "ShapeDtypeStruct"):
        return named("jax")
    return None


for_type: Callable[[type], Adapter | None] = functools.lru_cache(maxsize=1024)(_find)
