"""Torch's storages: what their types are called, and the views that its files take of them."""

from __future__ import annotations

from typing import Any

from warmstart.core.dtype import BY_NAME, QUANTIZED_DTYPES, DType
from warmstart.core.storage import borrow
from warmstart.core.tensor import SWAPPED, Base, Tensor, Traits, checked_view
from warmstart.core.tree import Node, as_ints, expect
from warmstart.errors import FormatError, UnsupportedError, printable
from warmstart.formats.pickles.graph import Global

STORAGE_TYPES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "ComplexDouble": "complex128",
    "ComplexFloat": "complex64",
    "QInt8": "qint8",
    "QUInt8": "quint8",
    "QInt32": "qint32",
    "QUInt4x2": "quint4x2",
    "QUInt2x4": "quint2x4",
    "Untyped": "uint8",
    "_Untyped": "uint8",
}


def element_name(storage_type: Any) -> str:
    name = storage_type.name if type(storage_type) is Global else ""
    short = name.rpartition(".")[2].removesuffix("Storage")
    if not name.startswith("torch.") or short not in STORAGE_TYPES:
        raise UnsupportedError(f"it has a storage of the unknown type {printable(name)!r}. Upgrade warmstart.")
    return STORAGE_TYPES[short]


def element_of(storage_type: Any) -> DType:
    name = element_name(storage_type)
    return BY_NAME[QUANTIZED_DTYPES.get(name, name)]


def storage(base: Base, dtype: DType, count: int, device: object, swapped: bool = False, start: int = 0) -> Tensor:
    """Stand for a storage as a flat tensor, which is also what it is when a file holds one bare."""
    flat = checked_view(base, dtype, (count,), None, start)
    flat.traits, flat.encoding = Traits("torch", str(device)), SWAPPED * swapped
    return flat


def view(flat: Node, offset: Node, shape: Node, strides: Node, dtype: DType | None = None) -> Tensor:
    if type(flat) is not Tensor or flat.strides:
        raise FormatError("its pickle builds a tensor on something that is not a storage.")
    steps = as_ints(strides)
    if steps and min(steps) < 0:
        raise FormatError("its pickle has a tensor with a negative stride.")
    room = borrow(None, None, flat.nbytes)
    tensor = checked_view(room, dtype or flat.dtype, as_ints(shape), steps, expect(offset, int))
    tensor.base, tensor.traits = flat.base, flat.traits
    tensor.offset += flat.offset
    tensor.encoding = flat.encoding if tensor.dtype.word_bytes > 1 else 0
    return tensor
