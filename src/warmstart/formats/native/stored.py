"""A file of ours as it is stored, compressed or not: the checksums that between them cover each of its bytes."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from warmstart.core.source import Source
from warmstart.errors import CorruptError, Error
from warmstart.formats import safetensors
from warmstart.formats.native.compressed import Decompressed
from warmstart.formats.native.file import is_compressed, open_file
from warmstart.memory.checksums import block_digest


class Span(NamedTuple):
    offset_bytes: int
    nbytes: int
    digest: int


def spans_of(source: Source, checksum: str) -> list[Span]:
    """Cut the shard that an index vouches for into spans, in order. Anything else in its place is damage."""
    try:
        plain = Decompressed(source) if is_compressed(source) else source
        header = safetensors.read_header(plain)
        opened = open_file(plain, header)
    except Error as error:
        raise CorruptError(str(error)) from error
    if opened.checksum != checksum:
        raise CorruptError(f"{source.name} belongs to another save than its folder's index.")
    if isinstance(plain, Decompressed):
        edges, digests = plain.stored_parts()
        return [Span(start, stop - start, digest) for (start, stop), digest in zip(itertools.pairwise(edges), digests)]
    sums = opened.data.file.sums
    assert sums is not None
    starts = range(sums.start_bytes, sums.stop_bytes, sums.block_bytes)
    blocks = [Span(at, min(sums.block_bytes, sums.stop_bytes - at), digest) for at, digest in zip(starts, sums.digests)]
    return [Span(0, len(header), block_digest(header)), *blocks]
