"""Flax's msgpack. Its containers are followed here, because msgpack's libraries would bring every array into memory."""

from __future__ import annotations

import msgspec
import numpy as np

from warmstart.core import dtype as dtypes
from warmstart.core import pieces, values
from warmstart.core.bases import DataFile, Extent
from warmstart.core.index import Index
from warmstart.core.limits import MAX_DEPTH
from warmstart.core.source import Source
from warmstart.core.tensor import Tensor, checked_shape, dense
from warmstart.core.tree import PLAIN, Node, Opaque, as_ints, as_mapping, as_sequence, expect
from warmstart.errors import FormatError, LimitError, printable
from warmstart.formats.cursor import Cursor
from warmstart.formats.torch import legacy

# By a value's first byte: how many bytes follow it, or how many give its length.
_FIXED_BYTES = {0xC0: 0, 0xC2: 0, 0xC3: 0, 0xCA: 4, 0xCB: 8, **{0xCC + at: 1 << at % 4 for at in range(8)}}
_FIXED_EXTENSION_BYTES = {0xD4 + at: 1 << at for at in range(5)}
_BINARY = {0xC4: 1, 0xC5: 2, 0xC6: 4}
_EXTENSION = {0xC7: 1, 0xC8: 2, 0xC9: 4}
_TEXT = {0xD9: 1, 0xDA: 2, 0xDB: 4}
_LIST = {0xDC: 2, 0xDD: 4}
_MAP = {0xDE: 2, 0xDF: 4}

# A small value has itself or its length in its first byte. Each kind has a range of those, which ends as below.
_SMALL_INT_STOP, _SMALL_MAP_STOP, _SMALL_LIST_STOP, _SMALL_TEXT_STOP = 0x80, 0x90, 0xA0, 0xC0
_NEGATIVE_INT_START = 0xE0
_LIST_OF_THREE = b"\x93"

_ARRAY, _COMPLEX, _SCALAR, _TUPLE = 1, 2, 3, 4  # Flax's extensions, and the one that Orbax adds
_CHUNKED = "__msgpack_chunked_array__"


def read(source: Source) -> Index:
    parser = _Parser(source)
    index = Index.of(source.name, "flax", parser.value(0))
    legacy.note_end(source, parser.cursor.at)
    index.contents = [lambda: Extent(parser.file, 0, parser.cursor.at)]
    index.has_text_keys = True
    return index


class _Parser:
    def __init__(self, source: Source) -> None:
        self.cursor, self.file, self._allowance = Cursor(source), DataFile(source), source.allowance

    def _length(self, width: int) -> int:
        return int.from_bytes(self.cursor.take(width), "big")

    def value(self, depth: int) -> Node:
        if depth > MAX_DEPTH:
            raise LimitError(f"its tree is more than {MAX_DEPTH} levels deep.")
        self._allowance.spend(steps=2)
        first = self.cursor.take(1)
        code = first[0]
        if code < _SMALL_INT_STOP or code >= _NEGATIVE_INT_START or code in _FIXED_BYTES:
            scalar: Node = msgspec.msgpack.decode(first + self.cursor.take(_FIXED_BYTES.get(code, 0)))
            return scalar
        if _SMALL_LIST_STOP <= code < _SMALL_TEXT_STOP or code in _TEXT:
            nbytes = self._length(_TEXT[code]) if code in _TEXT else code & 0x1F
            return self.cursor.take(nbytes).decode()
        if code in _BINARY:
            return self.cursor.take(self._length(_BINARY[code]))
        self._allowance.spend(objects=1)
        if code < _SMALL_MAP_STOP or code in _MAP:
            count = self._length(_MAP[code]) if code in _MAP else code & 0x0F
            return self._map(count, depth + 1)
        if code < _SMALL_LIST_STOP or code in _LIST:
            count = self._length(_LIST[code]) if code in _LIST else code & 0x0F
            return [self.value(depth + 1) for _ in range(count)]
        nbytes = _FIXED_EXTENSION_BYTES.get(code) or self._length(_EXTENSION[code])
        return self._extension(nbytes, depth + 1)

    def _map(self, count: int, depth: int) -> Node:
        items = {}
        for _ in range(count):
            key = self.value(depth)
            if type(key) not in PLAIN - {complex}:
                raise FormatError("it has a map whose key is not a plain value.")
            items[key] = self.value(depth)
        if _CHUNKED not in items:
            return items
        numbered = (as_mapping(items[part]) for part in ("shape", "chunks"))
        shape, chunks = ([each[str(at)] for at in range(len(each))] for each in numbered)
        return pieces.from_runs("an array", checked_shape(as_ints(shape), 16), [expect(run, Tensor) for run in chunks])

    def _extension(self, nbytes: int, depth: int) -> Node:
        kind = self.cursor.take(1)[0]
        stop_bytes = self.cursor.at + nbytes
        value: Node
        if kind == _ARRAY:
            value = self._array(depth)
        elif kind == _SCALAR:
            tensor = self._array(depth)
            self.cursor.at -= tensor.nbytes
            value = values.encode(np.frombuffer(self.cursor.take(tensor.nbytes), dtypes.to_numpy(tensor.dtype))[0])
        elif kind == _COMPLEX:
            value = complex(*[expect(part, float) for part in as_sequence(self.value(depth))])
        elif kind == _TUPLE:
            value = tuple(as_sequence(self.value(depth)))
        else:
            value = Opaque("msgpack.ExtType", (kind, self.cursor.take(nbytes)))
        if self.cursor.at != stop_bytes:
            raise FormatError(f"the value that ends at byte {stop_bytes} has another length than it declares.")
        return value

    def _array(self, depth: int) -> Tensor:
        """An array is a list of its shape, its dtype's name and its bytes."""
        if self.cursor.take(1) != _LIST_OF_THREE:
            raise FormatError(f"it has something other than an array at byte {self.cursor.at - 1}.")
        shape, name = as_ints(self.value(depth)), self.value(depth)
        nbytes = self._length(_BINARY[self.cursor.take(1)[0]])
        dtype = dtypes.from_json(name if type(name) is str else expect(name, bytes).decode())
        tensor = dense(Extent(self.file, self.cursor.at, nbytes), dtype, checked_shape(shape, dtype.itemsize))
        if tensor.nbytes != nbytes:
            raise FormatError(f"an array has {nbytes} bytes, which is not {printable(name)} {tensor.shape}.")
        self.cursor.skip(nbytes)
        tensor.traits = pieces.NUMPY
        return tensor
