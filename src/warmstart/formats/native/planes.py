"""Lossless compression of one frame: each byte of a word is its own plane, and zstd runs on those that gain."""

from __future__ import annotations

import struct
import threading
from typing import Any

import numpy as np
import zstandard

from warmstart.model.memory import Bytes

_SAMPLE_WORDS = 1024
_WORTHWHILE = 0.97
_local = threading.local()


def _compressor() -> Any:
    if not hasattr(_local, "compressor"):
        # Exponents are skewed but not repetitive. A tiny match table leaves the work to the entropy coder.
        options = zstandard.ZstdCompressionParameters(
            strategy=zstandard.STRATEGY_FAST,
            window_log=17,
            hash_log=6,
            chain_log=6,
            search_log=1,
            min_match=7,
        )
        _local.compressor = zstandard.ZstdCompressor(compression_params=options)
    return _local.compressor


def most_stored_bytes(nbytes: int) -> int:
    return nbytes + 1 + 4 * 8


def encode(frame: Bytes, width: int, out: Bytes) -> int:
    """Write the frame's stored form to out, and return its length."""
    width = width if len(frame) % width == 0 else 1
    count, compress = len(frame) // width, _compressor().compress
    words = frame.view(f"<u{width}")
    sample = frame.reshape(count, width)[:: max(1, count // _SAMPLE_WORDS)]
    lengths, at = [], 1 + 4 * width
    for byte in range(width):
        plane = out[at : at + count]
        # Narrowing casts are vectorised; a strided copy of single bytes is not.
        np.copyto(plane, words >> (8 * byte) if byte else words, casting="unsafe")
        length = count
        if len(compress(sample[:, byte].tobytes())) < _WORTHWHILE * len(sample):
            packed = compress(plane)
            if len(packed) < _WORTHWHILE * count:
                length = len(packed)
                plane[:length] = np.frombuffer(packed, np.uint8)
        lengths.append(length)
        at += length
    struct.pack_into(f"<B{width}I", out.data, 0, width, *lengths)
    return at


def decode(stored: memoryview, frame: Bytes) -> None:
    """Fill frame from its stored form."""
    width = stored[0]
    if width not in (1, 2, 4, 8) or len(frame) % width:
        raise ValueError(f"a frame has planes of width {width}")
    count, at = len(frame) // width, 1 + 4 * width
    planes = []
    for length in struct.unpack_from(f"<{width}I", stored, 1):
        plane = stored[at : at + length]
        planes.append(np.frombuffer(plane if length == count else inflate(plane, count), np.uint8, count))
        at += length
    words = frame.view(f"<u{width}")
    np.copyto(words, planes.pop())
    for low in reversed(planes):
        words <<= 8
        words |= low


def deflate(data: bytes | bytearray | memoryview) -> bytes:
    return zstandard.ZstdCompressor(level=3).compress(data)


def inflate(stored: memoryview, nbytes: int) -> bytes:
    if zstandard.frame_content_size(stored) != nbytes:
        raise ValueError("a compressed plane declares the wrong size")
    if not hasattr(_local, "decompressor"):
        _local.decompressor = zstandard.ZstdDecompressor()
    data: bytes = _local.decompressor.decompress(stored)
    return data
