"""Element types, independent of any framework."""

from __future__ import annotations

import functools
import importlib
import re
from typing import Any

import msgspec
import numpy as np

from warmstart.errors import FormatError, UnsupportedError, printable

_TYPE_STRING = re.compile(r"[<>|=]?[biufcmMOSUV][0-9]*(\[([1-9][0-9]*)?[a-zA-Z]+\])?")


class DType(msgspec.Struct, frozen=True, cache_hash=True):
    name: str
    itemsize: int
    code: str | None = None  # its name in safetensors, if it has one
    word_bytes: int = 1  # the unit that byte order applies to
    packed_bits: int = 0  # bits in each value, where several values share a byte
    descr: str | None = None  # NumPy's description as JSON, for types outside the table

    def __str__(self) -> str:
        return self.name

    @property
    def is_floating(self) -> bool:
        return self.name.startswith(("float", "bfloat")) and not self.packed_bits

    @property
    def is_complex(self) -> bool:
        return "complex" in self.name and self.descr is None


def _table() -> list[DType]:
    table = [DType("bool", 1, "BOOL"), DType("bfloat16", 2, "BF16", 2), DType("bits16", 2, None, 2)]
    for size in (1, 2, 4, 8):
        table.append(DType(f"int{8 * size}", size, f"I{8 * size}", size))
        table.append(DType(f"uint{8 * size}", size, f"U{8 * size}", size))
    table += [DType(f"float{8 * size}", size, f"F{8 * size}", size) for size in (2, 4, 8)]
    table += [
        DType("complex32", 4, None, 2),
        DType("complex64", 8, "C64", 4),
        DType("complex128", 16, None, 8),
        DType("float8_e4m3fn", 1, "F8_E4M3"),
        DType("float8_e5m2", 1, "F8_E5M2"),
        DType("float8_e4m3fnuz", 1, "F8_E4M3FNUZ"),
        DType("float8_e5m2fnuz", 1, "F8_E5M2FNUZ"),
        DType("float8_e8m0fnu", 1, "F8_E8M0"),
        DType("float4_e2m1fn_x2", 1, "F4", packed_bits=4),
        DType("float6_e2m3fn_packed", 1, "F6_E2M3", packed_bits=6),
        DType("float6_e3m2fn_packed", 1, "F6_E3M2", packed_bits=6),
    ]
    one_byte = ["float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz", "float4_e2m1fn", "float6_e2m3fn"]
    one_byte += ["float6_e3m2fn", "bits8", "bits1x8", "bits2x4", "bits4x2"]
    one_byte += [f"{sign}int{bits}" for sign in ("", "u") for bits in range(1, 8)]
    return table + [DType(name, 1) for name in one_byte]


BY_NAME = {dtype.name: dtype for dtype in _table()}
BY_CODE = {dtype.code: dtype for dtype in BY_NAME.values() if dtype.code}
UINT8 = BY_NAME["uint8"]
# Torch's quantized types, and the integers that hold them.
QUANTIZED_DTYPES = {"qint8": "int8", "quint8": "uint8", "qint32": "int32", "quint4x2": "uint8", "quint2x4": "uint8"}


def dtype_named(name: object) -> DType:
    """Accept a name, a NumPy dtype or a torch dtype."""
    if isinstance(name, DType):
        return name
    known = BY_NAME.get(str(name).removeprefix("torch."))
    if known is not None:
        return known
    try:
        return from_numpy(np.dtype(name))  # type: ignore[call-overload]
    except TypeError:
        raise UnsupportedError(f"{printable(name)} is not a dtype. Use a name like float32.") from None


@functools.lru_cache(maxsize=1024)
def from_numpy(dtype: np.dtype[Any]) -> DType:
    """Describe a NumPy dtype. Numbers and times lose their byte order; other types are raw bytes."""
    if dtype.hasobject:
        raise UnsupportedError(f"dtype {printable(dtype)} holds Python objects, which have no bytes to store")
    if dtype.names is None and dtype.name in BY_NAME:
        return BY_NAME[dtype.name]
    if dtype.kind in "mM":
        dtype = dtype.newbyteorder("<")
    descr = np.lib.format.dtype_to_descr(dtype)
    if dtype.subdtype or np.lib.format.descr_to_dtype(descr) != dtype:
        raise UnsupportedError(f"dtype {printable(dtype)} has no portable description")
    word_bytes = 8 if dtype.kind in "mM" else 1
    return DType(str(dtype), dtype.itemsize, None, word_bytes, 0, msgspec.json.encode(descr).decode())


def is_big_endian(dtype: np.dtype[Any]) -> bool:
    return dtype.byteorder == ">" and from_numpy(dtype).word_bytes > 1


@functools.lru_cache(maxsize=1024)
def to_numpy(dtype: DType) -> np.dtype[Any]:
    """Return NumPy's type, or unsigned integers of the same width where it has none."""
    if dtype.descr is not None:
        return from_descr(msgspec.json.decode(dtype.descr))
    scalar = getattr(np, dtype.name, None) or getattr(importlib.import_module("ml_dtypes"), dtype.name, None)
    return np.dtype(scalar or f"u{dtype.itemsize}")


def limits_of(dtype: np.dtype[Any]) -> Any:
    """Give a floating type's `finfo`. ml_dtypes can take over a second to import, so only its own types do that."""
    return (np if dtype.type.__module__ == "numpy" else importlib.import_module("ml_dtypes")).finfo(dtype)


def to_json(dtype: DType) -> object:
    return dtype.name if dtype.descr is None else {"numpy": msgspec.json.decode(dtype.descr)}


def from_json(value: Any) -> DType:
    if not isinstance(value, str):
        return from_numpy(from_descr(value["numpy"]))
    if value not in BY_NAME:
        raise UnsupportedError(f"dtype {printable(value)} is unknown to this release. Upgrade warmstart.")
    return BY_NAME[value]


def from_descr(descr: Any) -> np.dtype[Any]:
    """Read a file's description of a dtype. NumPy's own parser takes far more, and crashes on a unit of 0."""

    def with_tuples(part: Any) -> Any:
        if isinstance(part, str):
            if not _TYPE_STRING.fullmatch(part):
                raise FormatError(f"it has the unknown NumPy dtype {printable(part)!r}.")
            return part
        return [
            (name if isinstance(name, str) else tuple(name), with_tuples(kind), *map(tuple, shape))
            for name, kind, *shape in part
        ]

    return np.lib.format.descr_to_dtype(with_tuples(descr))
