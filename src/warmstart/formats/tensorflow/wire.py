"""The encodings under a tensor bundle: LevelDB's table, protobuf's fields, and TensorFlow's ordered keys."""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from warmstart.core.source import Source
from warmstart.errors import CorruptError, require
from warmstart.formats.tensorflow import crc32c

WHOLE_AXIS = -1
_FOOTER_BYTES = 48
_MAGIC = struct.pack("<Q", 0xDB4775248B80FB57)
_VARINT, _FIXED64, _COUNTED, _FIXED32 = 0, 1, 2, 5
_FIXED_BYTES = {_FIXED32: 4, _FIXED64: 8}
_BLOCK_TRAILER_BYTES = 5  # one tells its compression, and four are its CRC


def varint(data: bytes, at: int) -> tuple[int, int]:
    """Give a number and the position after it."""
    value = 0
    for count in range(10):
        value |= (data[at + count] & 0x7F) << 7 * count
        if data[at + count] < 0x80:
            return value, at + count + 1
    raise ValueError("a number has no end")


class Message:
    """A protobuf message's fields, by their numbers."""

    def __init__(self, data: bytes) -> None:
        self._fields: dict[int, list[Any]] = defaultdict(list)
        at = 0
        while at < len(data):
            tag, at = varint(data, at)
            field, kind = tag >> 3, tag & 7
            value: int | bytes
            if kind == _VARINT:
                value, at = varint(data, at)
            elif kind == _COUNTED:
                nbytes, at = varint(data, at)
                value = data[at : at + nbytes]
                at += nbytes
            else:
                nbytes = _FIXED_BYTES[kind]
                value = int.from_bytes(data[at : at + nbytes], "little")
                at += nbytes
            self._fields[field].append(value)
        if at > len(data):
            raise ValueError("a field runs past its message")

    def number(self, field: int, default: int = 0) -> int:
        return int.__index__(self._fields[field][-1]) if self._fields[field] else default

    def messages(self, field: int) -> list[Message]:
        return list(map(Message, self._fields[field]))


def is_table(source: Source) -> bool:
    return source.size_bytes >= _FOOTER_BYTES and source.read(source.size_bytes - len(_MAGIC), len(_MAGIC)) == _MAGIC


def read_table(source: Source) -> dict[bytes, bytes]:
    if not is_table(source):
        raise CorruptError("it starts as TensorFlow's index does, but is cut short or damaged. Fetch it again.")
    footer = bytes(source.read(source.size_bytes - _FOOTER_BYTES, _FOOTER_BYTES))
    # First come the offset and size of the block of filters, which a bundle does not use.
    _, at = varint(footer, 0)
    _, at = varint(footer, at)
    return {key: value for _, handle in _block(source, footer[at:]) for key, value in _block(source, handle)}


def _block(source: Source, handle: bytes) -> Iterator[tuple[bytes, bytes]]:
    start_bytes, at = varint(handle, 0)
    nbytes, _ = varint(handle, at)
    data = bytes(source.read(start_bytes, nbytes + _BLOCK_TRAILER_BYTES))
    source.allowance.spend(steps=nbytes)
    if crc32c.unmasked(int.from_bytes(data[-4:], "little")) != crc32c.of(data[:-4]):
        raise CorruptError(f"the block at byte {start_bytes} does not match its CRC. Use another copy.")
    if data[nbytes]:  # older versions compressed the index with Snappy
        source.allowance.spend(steps=varint(data, 0)[0] // 16)
        data = bytes(require("cramjam", "tensorflow").snappy.decompress_raw(data[:nbytes]))
        nbytes = len(data)
    restarts = int.from_bytes(data[nbytes - 4 : nbytes], "little")
    at, key = 0, b""
    while at < nbytes - 4 * (restarts + 1):
        shared_bytes, at = varint(data, at)
        own_bytes, at = varint(data, at)
        value_bytes, at = varint(data, at)
        key = key[:shared_bytes] + data[at : at + own_bytes]
        at += own_bytes
        source.allowance.spend(objects=4, steps=len(key) // 64)
        yield key, data[at : at + value_bytes]
        at += value_bytes


class SliceAxis(NamedTuple):
    """What a slice of a variable takes along one axis."""

    start: int
    length: int  # or WHOLE_AXIS


def slice_key(name: bytes, axes: Sequence[SliceAxis]) -> bytes:
    """Give the key under which a slice of a variable is stored."""
    escaped = b"".join({0: b"\0\xff", 0xFF: b"\xff\0"}.get(byte, bytes([byte])) for byte in name)
    rank = bytes([1, len(axes)]) if axes else b"\0"
    return b"\0" + escaped + b"\0\x01" + rank + b"".join(_ordered(number) for axis in axes for number in axis)


def _ordered(number: int) -> bytes:
    """Leading ones count the bytes, so that keys sort as their numbers do."""
    if number == WHOLE_AXIS:
        return b"\x7f"
    width = number.bit_length() // 7 + 1
    return (((1 << width) - 1) << 7 * width | number).to_bytes(width, "big")
