"""A checkpoint that has been compressed whole: by gzip, zstd, xz or bzip2, or by joblib with zlib or lzma."""

from __future__ import annotations

import bz2
import lzma
from collections.abc import Callable, Iterator
from typing import IO, Any

import zstandard
from zlib_ng import gzip_ng, zlib_ng

from warmstart.core.index import Index
from warmstart.core.limits import KIB, MIB
from warmstart.core.source import Source
from warmstart.errors import CorruptError, printable
from warmstart.formats.contracts import File
from warmstart.stores.views import buffered

_ZLIB_MAGIC = b"\x78"
_LARGEST_WINDOW_BYTES = 1 << 31  # of `zstd --long=31`
_ZSTD_STEP_BYTES = 4 * KIB  # zstd takes no limit on its output, and this much gives at most 128 MiB


def read_index(file: File) -> Index:
    plain = file.opener.unpack(file.name, unpacked(file.source), file.source)
    index = file.opener.read_file(plain, file.place)
    index.details.compressed = True
    return index


def unpacked(source: Source) -> Iterator[bytes]:
    """Yield all that a compressed file holds, in any number of streams, and check what checksums it has."""
    stream = buffered(source)
    magic = bytes(source.read(0, 2))
    unpacker = _UNPACKERS.get(magic, _zlib if magic.startswith(_ZLIB_MAGIC) else _zstd)
    try:
        yield from unpacker(stream)
    except (EOFError, OSError, lzma.LZMAError, zstandard.ZstdError, zlib_ng.error) as error:  # type: ignore[misc]
        if isinstance(error, OSError) and error.errno is not None:
            raise
        raise CorruptError(
            f"{source.name} does not unpack: it is cut short or damaged ({printable(error)}). Fetch it again."
        ) from None


def _through(open_stream: Callable[[IO[bytes]], Any]) -> Callable[[IO[bytes]], Iterator[bytes]]:
    def chunks(stream: IO[bytes]) -> Iterator[bytes]:
        with open_stream(stream) as plain:
            while chunk := plain.read(MIB):
                yield chunk

    return chunks


def _zlib(stream: IO[bytes]) -> Iterator[bytes]:
    inflater = zlib_ng.decompressobj()
    while not inflater.eof:
        packed = inflater.unconsumed_tail or stream.read(MIB)
        chunk = inflater.decompress(packed, MIB)
        if not packed and not chunk:
            raise EOFError("its stream has no end")
        yield chunk


def _zstd(stream: IO[bytes]) -> Iterator[bytes]:
    """The library's file object takes a stream that is cut short for a whole one, so frames are followed here."""
    decompressor = zstandard.ZstdDecompressor(max_window_size=_LARGEST_WINDOW_BYTES)
    frame, is_whole = decompressor.decompressobj(), True
    packed = stream.read(_ZSTD_STEP_BYTES)
    while packed:
        yield frame.decompress(packed)
        is_whole, packed = frame.eof, frame.unused_data or stream.read(_ZSTD_STEP_BYTES)
        if is_whole:
            frame = decompressor.decompressobj()
    if not is_whole:
        raise EOFError("its last frame has no end")


_UNPACKERS = {
    b"\x1f\x8b": _through(gzip_ng.open),
    b"BZ": _through(bz2.open),
    b"\xfd7": _through(lzma.open),  # xz
    b"\x5d\0": _through(lzma.open),  # the older .lzma
}
