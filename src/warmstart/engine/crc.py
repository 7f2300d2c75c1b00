"""Checks the one CRC of a zip member, or of a TensorFlow tensor, from pieces that were read in any order."""

from __future__ import annotations

import threading
from typing import NamedTuple

from zlib_ng import zlib_ng

from warmstart.core.bases import CrcKind, DamagedRange, Extent
from warmstart.core.dtype import UINT8
from warmstart.core.tensor import Tensor, dense

_ZIPS = CrcKind(zlib_ng.crc32, zlib_ng.crc32_combine)


class _CrcPart(NamedTuple):
    start_bytes: int  # in its member
    nbytes: int
    crc: int


class CrcLedger:
    """One operation's pieces. Another thread may add a member to `sound` at any time, and it is then skipped."""

    def __init__(self, sound: set[Extent]) -> None:
        self._pieces: dict[Extent, list[_CrcPart]] = {}
        self._sound = sound
        self._lock = threading.Lock()

    def add(self, extent: Extent, offset_bytes: int, data: memoryview) -> None:
        if extent not in self._sound:
            crc = (extent.file.crc or _ZIPS).of(data)
            with self._lock:
                self._pieces.setdefault(extent, []).append(_CrcPart(offset_bytes - extent.offset_bytes, len(data), crc))

    def gaps(self) -> list[Tensor]:
        """Drop the pieces that overlap others, and return the ranges that are then missing."""
        missing = []
        with self._lock:
            for extent, pieces in self._pieces.items():
                chain, reach = [], 0
                for piece in [*sorted(pieces), _CrcPart(extent.nbytes, 0, 0)]:
                    if piece.start_bytes > reach:
                        missing.append(dense(extent, UINT8, (piece.start_bytes - reach,), reach))
                    if piece.start_bytes >= reach:
                        chain.append(piece)
                        reach = piece.start_bytes + piece.nbytes
                pieces[:] = chain[:-1]
        return missing

    def check(self) -> None:
        with self._lock:
            read, self._pieces = self._pieces, {}
        for extent, pieces in read.items():
            if extent in self._sound:
                continue
            total = 0
            for _, nbytes, crc in sorted(pieces):
                total = (extent.file.crc or _ZIPS).combine(total, crc, nbytes)
            if total != extent.crc32:
                raise DamagedRange(extent.file.source, extent.offset_bytes, extent.offset_bytes + extent.nbytes)
            self._sound.add(extent)
