"""Lazy, which stands in a state for a tensor that does not exist yet."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from warmstart.core.bases import Promised
from warmstart.core.dtype import DType, dtype_named
from warmstart.core.storage import Storage
from warmstart.core.tensor import Shape, Tensor, Traits, checked_shape
from warmstart.errors import MismatchError, UnsupportedError, printable
from warmstart.frameworks import arrays
from warmstart.frameworks.arrays import Adapter, Memo


class Lazy:
    """Stands in a state for the tensor that `make()` returns when it is about to be written.

    `dtype` is a torch or NumPy dtype, or a name such as "bfloat16". `shape` is a sequence of sizes. `make` takes no
    argument, and returns a torch, NumPy or JAX array of exactly that dtype and shape. If it returns anything else, or
    raises, the save fails and what was at the target stays.

    `save` calls each `make` in the caller's thread, and holds one result at a time. It calls it twice for a bucket or
    a pipe. A background save, or one with `group`, makes and holds them all before it starts to write.
    """

    def __init__(self, dtype: object, shape: Sequence[int], make: Callable[[], object]) -> None:
        if not callable(make):
            raise TypeError(
                f"make is a function that returns the tensor, such as a lambda, not a {type(make).__name__}"
            )
        if dtype is None:  # which NumPy would take for float64
            raise TypeError("dtype is a torch or NumPy dtype, or a name such as 'bfloat16', not None")
        self._dtype = dtype_named(dtype)
        self._shape = checked_shape(shape, self._dtype.itemsize, ValueError)
        self._make = make
        self._framework = _framework_of(dtype)

    def __repr__(self) -> str:
        return f"Lazy({self._dtype}, {self._shape})"


def _framework_of(dtype: object) -> str:
    """Say which framework the file records. That is settled before any array is there to ask."""
    if isinstance(dtype, str):
        return "torch" if "torch" in sys.modules else "numpy"
    library = type(dtype).__module__.partition(".")[0]
    return library if library in ("torch", "jax") else "numpy"


def _made(lazy: Lazy, name: str) -> Tensor:
    """Call `make`, and view its result if that is what was promised."""
    place = f"the Lazy {printable(name)!r}"
    try:
        value = lazy._make()
    except Exception as error:  # the user's own, which comes out as it is
        if hasattr(error, "add_note"):
            error.add_note(f"warmstart: this came from {place}. Nothing was saved.")
        raise
    if isinstance(value, np.generic):  # as arithmetic on an array of no dimensions gives
        value = np.asarray(value)
    adapter = arrays.for_type(type(value))
    try:
        view = None if adapter is None else adapter.capture(value, {})
    except UnsupportedError as error:
        raise UnsupportedError(f"{place} made a value that cannot be saved ({error}). Nothing was saved.") from None
    if type(view) is not Tensor or type(view.base) is not Storage:
        raise UnsupportedError(
            f"{place} made a {type(value).__name__}, which is not one dense array on one device. Nothing was saved."
        )
    if (view.dtype, view.shape) != (lazy._dtype, lazy._shape):
        raise MismatchError(
            f"{place} was declared as {lazy._dtype} {lazy._shape}, but made {view.dtype} {view.shape}. "
            "Correct the one that is wrong. Nothing was saved."
        )
    view.name = name
    return view


class _Lazies(Adapter):
    """A Lazy can be saved. A restore finds its defect, and so asks for nothing that needs memory."""

    def capture(self, value: Lazy, memo: Memo) -> Tensor:
        nbytes = math.prod(value._shape) * value._dtype.itemsize
        base = memo.setdefault(value, Promised(nbytes, functools.partial(_made, value)))  # so that two names are a tie
        return Tensor(base, value._dtype, value._shape, nbytes, Traits(value._framework))

    def describe(self, value: Lazy) -> tuple[DType, Shape]:
        return value._dtype, value._shape

    def defect(self, value: Lazy) -> str:
        return "value is a Lazy, which has no memory to restore into. Pass its name in `ignore`"

    def locate(self, value: Lazy, src: Tensor, memo: Memo) -> None:
        return None

    def blank_like(self, value: Lazy) -> Lazy:
        return value

    def fill(self, value: Lazy, src: Tensor, memo: Memo) -> NoReturn:
        raise UnsupportedError(f"{printable(src.name)}: the state's {self.defect(value)}.")

    def wrap(self, view: Tensor, memo: Memo) -> Any:
        raise NotImplementedError


ADAPTER = _Lazies()
