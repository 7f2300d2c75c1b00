"""Standard Python and NumPy values, to and from the Opaque nodes that stand for them in a tree."""

from __future__ import annotations

import argparse
import datetime as dt
import decimal
import fractions
import pathlib
import random
import types
import uuid
import zoneinfo
from collections.abc import Callable
from typing import Any, TypeGuard

import numpy as np

from warmstart.core import dtype as dtypes
from warmstart.core.tree import Opaque
from warmstart.errors import UnsupportedError

# These stand for one value, so a selection takes all of their tensors or none.
SPARSE, QUANTIZED, LONG_BYTES, PRNG_KEY = "torch.sparse", "torch.quantized", "bytes", "jax.random.key"
SUBCLASS = "torch.subclass"
WHOLE_VALUES = frozenset({SPARSE, QUANTIZED, SUBCLASS, LONG_BYTES, PRNG_KEY})
TORCH_VALUES = frozenset(
    {SPARSE, QUANTIZED}
    | {
        f"torch.{name}"
        for name in ("dtype", "layout", "memory_format", "qscheme", "device", "Size", "Generator", "TorchVersion")
    }
)
_PICKLED_SUBCLASS = ("torch.dtype", "torch.layout")
OBJECT_PREFIX = "object "  # starts the type name of a plain object that we saved as its attributes
OBJECT_ARRAY = "numpy.object_array"
BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


def is_subclass(node: object) -> TypeGuard[Opaque]:
    """Tell a tensor that wraps other tensors, in our form or as torch.save pickles it."""
    if type(node) is not Opaque:
        return False
    if len(node.args) != 7:
        return node.type_name == SUBCLASS
    dtype, _, _, _, layout, _, _ = node.args
    return type(dtype) is type(layout) is Opaque and (dtype.type_name, layout.type_name) == _PICKLED_SUBCLASS


def class_name(node: Opaque) -> str:
    """Name the class of the object that a node stands for."""
    is_ours = node.type_name == SUBCLASS and type(node.state) is dict
    return str(node.state.get("class")) if is_ours else node.type_name.removeprefix(OBJECT_PREFIX)


def is_object(node: Opaque) -> bool:
    return node.type_name.startswith(OBJECT_PREFIX)


def is_whole(node: Opaque) -> bool:
    return node.type_name in WHOLE_VALUES or is_subclass(node)


def encode(value: Any) -> Opaque | None:
    """Return the node for a standard value, or None. The node's parts may need encoding in turn."""
    kind = type(value)
    if kind in _SIMPLE:
        name, parts = _SIMPLE[kind]
        return Opaque(name, tuple(parts(value)))
    if isinstance(value, pathlib.PurePath) and kind.__module__.startswith("pathlib"):
        return Opaque(f"pathlib.{kind.__name__}", (str(value),))
    if kind is argparse.Namespace or kind is types.SimpleNamespace:
        return Opaque(f"{kind.__module__}.{kind.__name__}", state=dict(vars(value)))
    if isinstance(value, np.generic):
        array = np.asarray(value)
        return Opaque("numpy.scalar", (_dtype_text(array.dtype), array.tobytes()))
    if isinstance(value, np.dtype):
        return Opaque("numpy.dtype", (_dtype_text(value),))
    if kind.__module__.startswith("numpy.random"):
        return _encode_generator(value)
    return None


def _dtype_text(dtype: np.dtype[Any]) -> object:
    if dtypes.is_big_endian(dtype) or dtype.kind == "O":
        return dtype.str
    return dtypes.to_json(dtypes.from_numpy(dtype))


def _dtype_from(text: Any) -> np.dtype[Any]:
    if isinstance(text, str) and text[0] in ">|":
        return dtypes.from_descr(text)
    return dtypes.to_numpy(dtypes.from_json(text))


def _scalar(text: Any, data: bytes) -> Any:
    dtype = _dtype_from(text)
    return np.frombuffer(data, dtype, 1).copy()[0] if dtype.itemsize else dtype.type()


def without_arrays(state: Any) -> Any:
    """Turn a generator's small arrays into lists, so that they do not count as a checkpoint's tensors."""
    if isinstance(state, dict):
        return {key: without_arrays(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, (np.ndarray, np.generic)) else state


def _encode_generator(value: Any) -> Opaque | None:
    if type(value) is np.random.RandomState:
        return Opaque("numpy.random.RandomState", (without_arrays(value.get_state(legacy=False)),))
    bits = value.bit_generator if type(value) is np.random.Generator else value
    if type(bits).__name__ not in BIT_GENERATORS:
        return None
    seeds = bits.seed_seq  # what spawn() draws from
    seed_state = without_arrays(seeds.state) if isinstance(seeds, np.random.SeedSequence) else None
    name = "numpy.random.BitGenerator" if bits is value else "numpy.random.Generator"
    return Opaque(name, (without_arrays(bits.state), seed_state))


def checked_generator_state(state: dict[str, Any]) -> dict[str, Any]:
    if state["bit_generator"] not in BIT_GENERATORS:
        raise ValueError("unknown bit generator")
    # NumPy trusts these positions, and would read outside its tables.
    if not (0 <= state["state"].get("pos", 0) <= 624 and 0 <= state.get("buffer_pos", 0) <= 4):
        raise ValueError("a generator's position is out of range")
    return state


def _bit_generator(state: dict[str, Any], seed_state: dict[str, Any] | None = None) -> Any:
    checked_generator_state(state)
    if seed_state and seed_state["pool_size"] > 1024:
        raise ValueError("a generator's seed pool is too large")
    seeds = np.random.SeedSequence(**seed_state) if seed_state else 0
    bits = getattr(np.random, state["bit_generator"])(seeds)
    bits.state = state
    return bits


def _random_state(state: dict[str, Any]) -> Any:
    made = np.random.RandomState(_bit_generator(state))
    made.set_state(state)
    return made


def _random(state: Any) -> random.Random:
    made = random.Random(0)
    made.setstate(state)
    return made


def _zone(key: str) -> zoneinfo.ZoneInfo:
    try:
        return zoneinfo.ZoneInfo(key)
    except (zoneinfo.ZoneInfoNotFoundError, OSError):
        raise UnsupportedError(f"time zone {key!r} is unknown here. Run: pip install tzdata") from None


def _object_array(shape: tuple[int, ...], items: list[Any], strings: bool = False) -> Any:
    array = np.empty(len(items), np.dtypes.StringDType() if strings else object)
    for at, item in enumerate(items):
        array[at] = item
    return array.reshape(shape)


def _moment(value: Any) -> tuple[Any, ...]:
    return value.replace(tzinfo=None).isoformat(), value.tzinfo, value.fold


def _moment_from(kind: Any) -> Callable[..., Any]:
    return lambda text, zone, fold: kind.fromisoformat(text).replace(tzinfo=zone, fold=fold)


def _path_from(native: type, pure: type) -> Callable[[str], Any]:
    return native if isinstance(pathlib.Path(), native) else pure


def _namespace(kind: type) -> Callable[[Opaque], Any]:
    def build(node: Opaque) -> Any:
        made = kind()
        vars(made).update(node.state or {})
        return made

    return build


_SIMPLE: dict[type, tuple[str, Callable[[Any], Any]]] = {
    range: ("range", lambda value: (value.start, value.stop, value.step)),
    slice: ("slice", lambda value: (value.start, value.stop, value.step)),
    bytearray: ("bytearray", lambda value: (bytes(value),)),
    type(...): ("Ellipsis", lambda value: ()),
    dt.datetime: ("datetime.datetime", _moment),
    dt.time: ("datetime.time", _moment),
    dt.date: ("datetime.date", lambda value: (value.isoformat(),)),
    dt.timedelta: ("datetime.timedelta", lambda value: (value.days, value.seconds, value.microseconds)),
    dt.timezone: ("datetime.timezone", lambda value: value.__getinitargs__()),
    zoneinfo.ZoneInfo: ("zoneinfo.ZoneInfo", lambda value: (value.key,)),
    decimal.Decimal: ("decimal.Decimal", lambda value: (str(value),)),
    fractions.Fraction: ("fractions.Fraction", lambda value: (value.numerator, value.denominator)),
    uuid.UUID: ("uuid.UUID", lambda value: (str(value),)),
    random.Random: ("random.Random", lambda value: (value.getstate(),)),
}

_FROM_ARGS: dict[str, Callable[..., Any]] = {
    "range": range,
    "slice": slice,
    "bytearray": lambda data: bytearray(memoryview(data)),
    "Ellipsis": lambda: ...,
    "datetime.datetime": _moment_from(dt.datetime),
    "datetime.time": _moment_from(dt.time),
    "datetime.date": dt.date.fromisoformat,
    "datetime.timedelta": dt.timedelta,
    "datetime.timezone": dt.timezone,
    "zoneinfo.ZoneInfo": _zone,
    "decimal.Decimal": lambda text: decimal.Decimal(str(text)),
    "fractions.Fraction": lambda top, bottom: fractions.Fraction(top, int(bottom)),
    "uuid.UUID": uuid.UUID,
    "random.Random": _random,
    "pathlib.PosixPath": _path_from(pathlib.PosixPath, pathlib.PurePosixPath),
    "pathlib.WindowsPath": _path_from(pathlib.WindowsPath, pathlib.PureWindowsPath),
    "pathlib.PurePosixPath": pathlib.PurePosixPath,
    "pathlib.PureWindowsPath": pathlib.PureWindowsPath,
    "numpy.scalar": _scalar,
    "numpy.dtype": _dtype_from,
    "numpy.random.RandomState": _random_state,
    "numpy.random.BitGenerator": _bit_generator,
    "numpy.random.Generator": lambda *parts: np.random.Generator(_bit_generator(*parts)),
    OBJECT_ARRAY: _object_array,
    LONG_BYTES: lambda array: np.asarray(array).tobytes(),
}


def from_args(build: Callable[..., Any]) -> Callable[[Opaque], Any]:
    return lambda node: build(*node.args)


DECODERS: dict[str, Callable[[Opaque], Any]] = {
    **{name: from_args(build) for name, build in _FROM_ARGS.items()},
    "argparse.Namespace": _namespace(argparse.Namespace),
    "types.SimpleNamespace": _namespace(types.SimpleNamespace),
}
