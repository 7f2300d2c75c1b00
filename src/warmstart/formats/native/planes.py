"""Lossless compression of one frame: each byte of a word is its own plane, and zstd runs on those that gain."""

from __future__ import annotations

import struct
import threading
from typing import Any

import numpy as np
import zstandard

from warmstart.core.allocation import Bytes
from warmstart.memory.planes import split

_SAMPLE_WORDS = 2048
_WORTHWHILE = 0.97
_local = threading.local()


def _compressor() -> Any:
    if not hasattr(_local, "compressor"):
        # Exponents are skewed but not repetitive. A tiny match table leaves the work to the entropy coder.
        options = zstandard.ZstdCompressionParameters(
            strategy=zstandard.STRATEGY_FAST, window_log=17, hash_log=6, chain_log=6, search_log=1, min_match=7
        )
        _local.compressor = zstandard.ZstdCompressor(compression_params=options)
    return _local.compressor


def most_stored_bytes(nbytes: int) -> int:
    return nbytes + 1 + 4 * 8


def promising(frame: Bytes, width: int) -> list[bool]:
    """Tell from a sample which planes are worth compressing. The low bytes of a weight are noise."""
    count = len(frame) // width
    sample = frame[: count * width].reshape(count, width)[:: max(1, count // _SAMPLE_WORDS)]
    return [len(_compressor().compress(plane.tobytes())) < _WORTHWHILE * len(plane) for plane in sample.T]


def encode(frame: Bytes, worthwhile: list[bool], out: Bytes) -> int:
    """Write the frame's stored form to out, with one plane for each flag, and return its length."""
    worthwhile = worthwhile if len(frame) % len(worthwhile) == 0 else [True]
    width = len(worthwhile)
    count, at = len(frame) // width, 1 + 4 * width
    lengths: list[int] = []
    planes = [out[at + byte * count :][:count] for byte in range(width)]
    split(frame, planes)
    for plane, wanted in zip(planes, worthwhile):
        length = count
        if wanted and len(packed := _compressor().compress(plane)) < _WORTHWHILE * count:
            length = len(packed)
            out.data[at : at + length] = packed
        elif sum(lengths) < len(lengths) * count:  # an earlier plane has shrunk
            out[at : at + length] = plane
        lengths.append(length)
        at += length
    struct.pack_into(f"<B{width}I", out.data, 0, width, *lengths)
    return at


def decode(stored: memoryview, spare: Bytes) -> list[Bytes]:
    """Give the planes of a frame as long as `spare`. Compressed ones are unpacked there, and the others stay put."""
    width = stored[0]
    if width not in (1, 2, 4, 8) or len(spare) % width:
        raise ValueError(f"a frame has planes of width {width}")
    count, at = len(spare) // width, 1 + 4 * width
    planes = []
    for length, place in zip(struct.unpack_from(f"<{width}I", stored, 1), spare.reshape(width, count)):
        if length == count:
            planes.append(np.frombuffer(stored, np.uint8, count, at))
        else:
            inflate(stored[at : at + length], place.data)
            planes.append(place)
        at += length
    return planes


def deflate(data: bytes | bytearray | memoryview) -> bytes:
    return zstandard.ZstdCompressor(level=3).compress(data)


def inflate(stored: memoryview, out: memoryview) -> None:
    if not hasattr(_local, "decompressor"):
        _local.decompressor = zstandard.ZstdDecompressor()
    if zstandard.frame_content_size(stored) != len(out):
        raise ValueError("a compressed plane declares the wrong size")
    if _local.decompressor.stream_reader(stored).readinto(out) != len(out):
        raise ValueError("a compressed plane is cut short")
