"""A tensor bundle: `prefix.index` describes the tensors, whose bytes lie in `prefix.data-00000-of-00001`."""

from __future__ import annotations

import math
import struct

import numpy as np

from warmstart.core import pieces
from warmstart.core.bases import DataFile, Extent
from warmstart.core.dtype import BY_NAME
from warmstart.core.index import FindExtent, Index
from warmstart.core.tensor import SWAPPED, Shape, Tensor, checked_shape, dense
from warmstart.core.tree import Node, Opaque
from warmstart.errors import CorruptError, FormatError, UnsupportedError, printable
from warmstart.formats.contracts import File
from warmstart.formats.tensorflow import crc32c, wire
from warmstart.formats.tensorflow.wire import WHOLE_AXIS, Message, SliceAxis

# The numbers of the fields in the header and in an entry.
_SHARD_COUNT, _ENDIANNESS = 1, 2
_DTYPE, _SHAPE, _SHARD, _OFFSET, _SIZE, _CRC, _SLICES = range(1, 8)
# And those in a shape, in one of its dimensions, in a slice, and in one of its axes.
_DIMENSIONS = 2
_DIMENSION_SIZE = 1
_AXES = 1
_START, _LENGTH = 1, 2

_STRING = 7
_DTYPES = {
    1: "float32",
    2: "float64",
    3: "int32",
    4: "uint8",
    5: "int16",
    6: "int8",
    8: "complex64",
    9: "int64",
    10: "bool",
    14: "bfloat16",
    17: "uint16",
    18: "complex128",
    19: "float16",
    22: "uint32",
    23: "uint64",
    11: "int8",
    12: "uint8",
    13: "int32",
    15: "int16",
    16: "uint16",  # quantized, with no scale of their own
    24: "float8_e5m2",
    25: "float8_e4m3fn",
    26: "float8_e4m3fnuz",
    27: "float8_e4m3b11fnuz",
    28: "float8_e5m2fnuz",
}
_VARIANT = 21
_OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"


def read_index(file: File) -> Index:
    table = wire.read_table(file.source)
    bundle = _Bundle(file, table)
    tree = {key.decode(): bundle.value(key) for key in table if key and not key.startswith(b"\0")}
    index = Index.of(file.name, "tensorflow", tree)
    index.contents, index.checksummed, index.extras = bundle.contents, True, frozenset([_OBJECT_GRAPH])
    return index


def _shape_of(entry: Message) -> Shape:
    dimensions = [each for shape in entry.messages(_SHAPE) for each in shape.messages(_DIMENSIONS)]
    return checked_shape([each.number(_DIMENSION_SIZE) for each in dimensions], 16)


class _Bundle:
    def __init__(self, file: File, table: dict[bytes, bytes]) -> None:
        header = Message(table[b""])
        self._table, self._shard_count = table, header.number(_SHARD_COUNT)
        self._is_big_endian = bool(header.number(_ENDIANNESS))
        self._folder = file.folder("its tensors are in other files")
        self._prefix = file.base_name.removesuffix(".index")
        self._allowance = file.source.allowance
        self._shards: dict[int, DataFile] = {}
        self.contents: list[FindExtent] = []

    def value(self, key: bytes) -> Node:
        entry, name = Message(self._table[key]), key.decode(errors="replace")
        kind = entry.number(_DTYPE)
        if slices := entry.messages(_SLICES):
            return self._joined(key, _shape_of(entry), slices)
        if kind == _STRING:
            return self._strings(name, entry)
        if kind == _VARIANT:
            return Opaque("tensorflow.variant", (self._bytes(self._extent(entry)),))
        return self._tensor(name, entry)

    def _extent(self, entry: Message) -> Extent:
        shard = entry.number(_SHARD)
        if shard not in self._shards:
            source = self._folder.open(f"{self._prefix}.data-{shard:05}-of-{self._shard_count:05}")
            self._shards[shard] = DataFile(source, crc=crc32c.KIND)
        file, start_bytes, nbytes = self._shards[shard], entry.number(_OFFSET), entry.number(_SIZE)
        if start_bytes + nbytes > file.source.size_bytes:
            raise file.source.cut_short(start_bytes + nbytes)
        return Extent(file, start_bytes, nbytes, crc32c.unmasked(entry.number(_CRC)))

    def _bytes(self, extent: Extent) -> bytes:
        extent.file.source.allowance.spend(steps=extent.nbytes)
        return bytes(extent.file.source.read(extent.offset_bytes, extent.nbytes))

    def _tensor(self, name: str, entry: Message) -> Tensor:
        if (kind := entry.number(_DTYPE)) not in _DTYPES:
            raise UnsupportedError(
                f"{printable(name)!r} has TensorFlow's dtype {kind}, which this release cannot read."
            )
        extent = self._extent(entry)
        tensor = dense(extent, BY_NAME[_DTYPES[kind]], _shape_of(entry))
        if tensor.nbytes != extent.nbytes:
            raise FormatError(f"{printable(name)!r} has {extent.nbytes} bytes, which is not {tensor.shape}.")
        tensor.traits = pieces.NUMPY
        tensor.encoding = SWAPPED * (self._is_big_endian and tensor.dtype.word_bytes > 1)
        self.contents.append(lambda: extent)
        return tensor

    def _joined(self, key: bytes, shape: Shape, slices: list[Message]) -> Tensor:
        name, parts = key.decode(), []
        self._allowance.spend(objects=4 * len(slices))
        for each in slices:
            axes = [SliceAxis(axis.number(_START), axis.number(_LENGTH, WHOLE_AXIS)) for axis in each.messages(_AXES)]
            entry = self._table.get(wire.slice_key(key, axes))
            if entry is None:
                raise CorruptError(f"a slice of {printable(name)!r} is missing. Use another copy.")
            parts.append(pieces.PlacedTensor(tuple(axis.start for axis in axes), self._tensor(name, Message(entry))))
        return pieces.joined(name, shape, parts)

    def _strings(self, name: str, entry: Message) -> Node:
        """First come their lengths, then a CRC of those, then their bytes. The CRCs take a length as 32 bits."""
        extent, shape = self._extent(entry), _shape_of(entry)
        data, lengths, at = self._bytes(extent), [], 0
        self._allowance.spend(objects=math.prod(size or 1 for size in shape[:-1]))
        for _ in range(math.prod(shape)):
            length, at = wire.varint(data, at)
            lengths.append(length & 0xFFFFFFFF)
        if crc32c.of(struct.pack(f"<{len(lengths)}I", *lengths) + data[at:]) != extent.crc32:
            raise CorruptError(f"{printable(name)!r} does not match its CRC. Use another copy.")
        strings, at = np.empty(len(lengths), object), at + 4
        for number, length in enumerate(lengths):
            strings[number] = data[at : at + length]
            at += length
        nested: Node = strings.reshape(shape).tolist()
        return nested
