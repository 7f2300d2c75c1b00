"""GGUF, llama.cpp's format. The header is read here, because the gguf library needs all of a file on a local disk."""

from __future__ import annotations

import math
import re
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmstart.core.allocation import Bytes
from warmstart.core.bases import DataFile, Extent
from warmstart.core.dtype import BY_NAME
from warmstart.core.index import Index, Quantized
from warmstart.core.limits import MAX_DEPTH, MAX_DIMENSIONS, MAX_TENSORS, round_up
from warmstart.core.source import Source
from warmstart.core.tensor import SWAPPED, Shape, Tensor, checked_shape, dense
from warmstart.core.tree import Node, as_sequence, expect
from warmstart.errors import CorruptError, FormatError, LimitError, UnsupportedError, printable, require, warn
from warmstart.formats.contracts import File
from warmstart.formats.cursor import Cursor

_STRING, _ARRAY = 8, 9
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_DTYPES = {0: "float32", 1: "float16", 24: "int8", 25: "int16", 26: "int32", 27: "int64", 28: "float64", 30: "bfloat16"}
_LEAST_TENSOR_BYTES, _LEAST_VALUE_BYTES = 24, 13  # that one takes in the header
_FLOAT32 = BY_NAME["float32"]
_PART_NAME = re.compile(r"(.*)-\d{5}-of-\d{5}\.gguf")
_CACHED_VALUES = 1 << 17  # dequantized at once, so that the library's temporary arrays stay in the processor's cache


@dataclass(frozen=True, slots=True)
class _TensorRecord:
    name: str
    shape: Shape
    kind: int
    offset_bytes: int


class _Header:
    def __init__(self, source: Source) -> None:
        self._cursor, self._allowance = Cursor(source), source.allowance
        magic, version = self._cursor.take(4), self._cursor.take(4)
        self.order = ">" if version[0] == 0 else "<"
        if magic != b"GGUF":
            raise FormatError(f"{source.name} is not a GGUF file. Fetch it again.")
        if (number := struct.unpack(f"{self.order}I", version)[0]) not in (2, 3):
            raise UnsupportedError(f"it has version {number} of GGUF, and this release reads versions 2 and 3.")
        tensor_count, value_count = self._count(_LEAST_TENSOR_BYTES), self._count(_LEAST_VALUE_BYTES)
        if tensor_count > MAX_TENSORS:
            raise LimitError(f"it lists {tensor_count} tensors; the limit is {MAX_TENSORS}.")
        self._allowance.spend(objects=4 * (tensor_count + value_count))
        self.values = {self._name(): self._value(self._number("I"), 0) for _ in range(value_count)}
        self.entries = [self._entry() for _ in range(tensor_count)]
        self.alignment = expect(self.values.get("general.alignment", 32), int)
        if len(self.values) < value_count or self.alignment <= 0:
            raise FormatError("its metadata has a key twice, or an impossible alignment.")
        self.data_start = round_up(self._cursor.at, self.alignment)

    def _number(self, code: str) -> Any:
        return struct.unpack(self.order + code, self._cursor.take(struct.calcsize(self.order + code)))[0]

    def _count(self, least_item_bytes: int) -> int:
        count: int = self._number("Q")
        if count * least_item_bytes > self._cursor.source.size_bytes:
            raise self._cursor.source.cut_short(count * least_item_bytes)
        return count

    def _strings(self, count: int) -> list[Node]:
        """A vocabulary has hundreds of thousands. Some of its tokens are parts of a character, and stay bytes."""
        take, length_of = self._cursor.take, struct.Struct(f"{self.order}Q").unpack
        strings: list[Node] = []
        for _ in range(count):
            raw = take(length_of(take(8))[0])
            try:
                strings.append(raw.decode())
            except UnicodeDecodeError:
                strings.append(raw)
        return strings

    def _name(self) -> str:
        return self._cursor.take(self._count(1)).decode()

    def _value(self, kind: int, depth: int) -> Node:
        if kind == _STRING:
            return self._strings(1)[0]
        if kind != _ARRAY:
            number: float = self._number(_NUMBERS[kind])
            return number
        if depth > MAX_DEPTH // 2:
            raise RecursionError
        kind, count = self._number("I"), self._count(1)
        self._allowance.spend(objects=4, steps=count)
        if kind in _NUMBERS:
            dtype = np.dtype(self.order + _NUMBERS[kind])
            return as_sequence(np.frombuffer(self._cursor.take(count * dtype.itemsize), dtype).tolist())
        return self._strings(count) if kind == _STRING else [self._value(kind, depth + 1) for _ in range(count)]

    def _entry(self) -> _TensorRecord:
        name, dimensions = self._name(), self._number("I")
        if dimensions > MAX_DIMENSIONS:
            raise LimitError(f"{printable(name)!r} has {dimensions} dimensions; the limit is {MAX_DIMENSIONS}.")
        shape = checked_shape([self._number("Q") for _ in range(dimensions)][::-1], 8)
        return _TensorRecord(name, shape, self._number("I"), self._number("Q"))


class _Dequantized(Source):
    """A quantized tensor's values, as float32."""

    def __init__(self, file: DataFile, start_bytes: int, entry: _TensorRecord) -> None:
        self._library, self._entry = require("gguf", "gguf"), entry
        if entry.kind not in self._library.GGML_QUANT_SIZES:
            raise UnsupportedError(
                f"{printable(entry.name)!r} has the type {entry.kind}, which the gguf library does not know. "
                "Run: pip install --upgrade gguf"
            )
        self.kind = self._library.GGMLQuantizationType(entry.kind)
        self._block_values, self._block_bytes = self._library.GGML_QUANT_SIZES[self.kind]
        if not entry.shape or entry.shape[-1] % self._block_values:
            raise FormatError(f"the rows of {printable(entry.name)!r} are not whole blocks of {self.kind.name}.")
        count = math.prod(entry.shape)
        self.stored = Extent(file, start_bytes, count // self._block_values * self._block_bytes)
        self.name, self.size_bytes = file.source.name, count * _FLOAT32.itemsize

    def is_warm(self, offset_bytes: int, nbytes: int) -> bool:
        stored_bytes = offset_bytes * self.stored.nbytes // self.size_bytes
        return self.stored.file.source.is_warm(self.stored.offset_bytes + stored_bytes, 1)

    def read_into(self, offset_bytes: int, buffer: memoryview) -> None:
        made_bytes = self._block_values * _FLOAT32.itemsize
        first, skipped_bytes = divmod(offset_bytes, made_bytes)
        count = -(-(skipped_bytes + len(buffer)) // made_bytes)
        start_bytes = self.stored.offset_bytes + first * self._block_bytes
        raw = self.stored.file.source.read(start_bytes, count * self._block_bytes)
        blocks = np.frombuffer(raw, np.uint8).reshape(count, self._block_bytes)
        out, step = np.frombuffer(buffer, np.uint8), _CACHED_VALUES // self._block_values
        for at in range(0, count, step):
            made = self._values(blocks[at : at + step])[skipped_bytes:][: len(out)]
            out[: len(made)] = made
            out, skipped_bytes = out[len(made) :], 0

    def _values(self, blocks: Bytes) -> Bytes:
        try:
            with np.errstate(all="ignore"):
                values: NDArray[np.float32] = self._library.dequantize(blocks.reshape(-1), self.kind)
                return values.view(np.uint8)
        except NotImplementedError:
            raise UnsupportedError(
                f"{self.name}: the gguf library cannot dequantize {self.kind.name}, the type of "
                f"{printable(self._entry.name)!r}. Upgrade it, or leave that tensor out with exclude."
            ) from None

    def check_unchanged(self) -> None:
        self.stored.file.source.check_unchanged()


def read_index(file: File) -> Index:
    """Read a file, or all the parts of a split one."""
    parts = [_read_part(file.source)]
    count = expect(parts[0].top_level.get("split.count", 1), int)
    if count > 1:
        found = _PART_NAME.fullmatch(file.base_name)
        if found is None:
            raise FormatError(
                f"it is one of {count} parts. Open it by its path, beside the others, under a name that ends "
                f"as in -00001-of-{count:05}.gguf."
            )
        folder = file.folder("it is split")
        parts = [_read_part(folder.open(f"{found[1]}-{at + 1:05}-of-{count:05}.gguf")) for at in range(count)]
        numbers = [(part.top_level.get("split.no"), part.top_level.get("split.count")) for part in parts]
        names = {name for part in parts for name in part.tensors}
        totals = {sum(len(part.tensors) for part in parts), parts[0].top_level.get("split.tensors.count", len(names))}
        if numbers != [(at, count) for at in range(count)] or totals != {len(names)}:
            raise CorruptError("its parts are not those of one model. Fetch them all again.")
    tree = {key: value for part in parts for key, value in part.top_level.items()}
    tree.update(parts[0].top_level)
    index = Index.of(file.name, "gguf", tree, *parts)
    index.extras = frozenset(key for key, value in tree.items() if type(value) is not Tensor)
    return index


def _read_part(source: Source) -> Index:
    header, file = _Header(source), DataFile(source)
    tree = dict(header.values)
    index = Index(source.name, "gguf", tree, {})
    reach = header.data_start
    for entry in sorted(header.entries, key=lambda entry: entry.offset_bytes):
        start_bytes = header.data_start + entry.offset_bytes
        if entry.kind in _DTYPES:
            dtype = BY_NAME[_DTYPES[entry.kind]]
            stored = Extent(file, start_bytes, math.prod(entry.shape) * dtype.itemsize)
            tensor = dense(stored, dtype, entry.shape)
            tensor.encoding = SWAPPED * (header.order == ">" and dtype.word_bytes > 1)
        elif header.order == ">":
            raise UnsupportedError("it is big-endian and quantized. Convert it with gguf-convert-endian.")
        else:
            values = _Dequantized(file, start_bytes, entry)
            stored = values.stored
            tensor = dense(Extent(DataFile(values), 0, values.size_bytes), _FLOAT32, entry.shape)
            index.quantized[tensor] = Quantized(values.kind.name, stored.nbytes)
        if entry.name in tree or (stored.nbytes and start_bytes < reach):
            raise FormatError(f"{printable(entry.name)!r} is there twice, or overlaps another tensor.")
        if stored.nbytes:
            reach = start_bytes + stored.nbytes
            if reach > source.size_bytes:
                raise source.cut_short(reach)
        tree[entry.name] = index.tensors[entry.name] = tensor
    if (left_bytes := source.size_bytes - round_up(reach, header.alignment)) > 0:
        warn(f"{source.name}: {left_bytes} bytes after its last tensor are not read.")
    index.contents = [lambda: Extent(file, 0, source.size_bytes)]
    return index
