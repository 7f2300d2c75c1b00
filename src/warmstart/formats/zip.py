"""A zip archive's members as extents, which the engine can read in parallel and check by their CRCs.

A CRC covers a whole member, so the first read of any part of one reads all of it.
"""

from __future__ import annotations

import bisect
import struct
import threading
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from zlib_ng import zlib_ng

from warmstart.core.bases import DataFile, Deferred, Extent
from warmstart.core.index import Index
from warmstart.core.limits import KIB, MAX_HEADER_BYTES, MIB
from warmstart.core.source import BytesSource, Source
from warmstart.errors import CorruptError, LimitError, UnsupportedError, printable
from warmstart.stores.views import SourceFile, Window, buffered

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_EARLIER_POINTS = 3  # that a deflated member remembers, beside the newest
_ENCRYPTED = 1  # a bit of a member's flags
_RAW_DEFLATE = -15  # zlib's name for a stream with no header
_BEST_DEFLATE_RATIO = 1032
_CHECKED_AT_ONCE_BYTES = 16 * MIB

Unpack = Callable[[str, Iterable[bytes], Source], Source]  # an opener's `unpack`


class Archive:
    def __init__(self, source: Source) -> None:
        self.source, self._file = source, DataFile(source)
        try:
            with zipfile.ZipFile(SourceFile(source)) as listing:
                self.infos = {info.filename: info for info in listing.infolist() if not info.filename.endswith("/")}
        except zipfile.BadZipFile as error:
            raise CorruptError(
                f"the zip's directory is missing or damaged ({printable(error)}). The file is probably cut short; "
                "fetch it again."
            ) from None
        # Members that overlap could each claim the whole file, and together any amount of memory.
        if sum(info.compress_size for info in self.infos.values()) > source.size_bytes:
            raise CorruptError("the zip's members add up to more than the file. Fetch it again.")
        # torch.serialization.set_crc32_options(False) leaves zeros.
        self.checksummed = any(info.CRC for info in self.infos.values())
        self.deflated = any(info.compress_type for info in self.infos.values())
        self._members: dict[str, Deferred] = {}
        source.allowance.spend(objects=len(self.infos))

    def member(self, name: str) -> Deferred:
        if name not in self._members:
            if name not in self.infos:
                raise CorruptError(f"the zip has no member {printable(name)!r}. Fetch the file again.")
            info = self.infos[name]
            if info.flag_bits & _ENCRYPTED or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise UnsupportedError(
                    f"the zip member {printable(name)!r} is encrypted, or compressed by another method than "
                    "deflate. Unzip it and zip it again."
                )
            if info.file_size > info.compress_size * (_BEST_DEFLATE_RATIO if info.compress_type else 1):
                raise CorruptError(f"the zip member {printable(name)!r} declares more bytes than it can hold.")
            self._members[name] = Deferred(info.file_size, lambda: self._locate(info))
        return self._members[name]

    def _locate(self, info: zipfile.ZipInfo) -> Extent:
        source = self.source
        magic, name_bytes, extra_bytes = _LOCAL_HEADER.unpack(source.read(info.header_offset, _LOCAL_HEADER.size))
        start = info.header_offset + _LOCAL_HEADER.size + name_bytes + extra_bytes
        if magic != b"PK\x03\x04" or start + info.compress_size > source.size_bytes:
            raise CorruptError(
                f"{source.name}: the zip member {printable(info.filename)!r} is damaged. Fetch it again."
            )
        crc = info.CRC if self.checksummed else None
        if info.compress_type:
            return Extent(DataFile(_InflatedMember(source, info, start).packed_in(source)), 0, info.file_size, crc)
        return Extent(self._file, start, info.file_size, crc)

    def read(self, name: str) -> bytearray:
        """Return a whole member that is part of the index, checked."""
        member = self.member(name)
        if member.nbytes > max(MAX_HEADER_BYTES, 2 * self.infos[name].compress_size):
            raise LimitError(f"its member {printable(name)!r} unpacks past the limit of {MAX_HEADER_BYTES} bytes.")
        extent = member.extent()
        data = extent.file.source.read(extent.offset_bytes, extent.nbytes)
        if extent.crc32 not in (None, zlib_ng.crc32(data)):
            raise CorruptError(f"its member {printable(name)!r} does not match its CRC. Use another copy.")
        return data

    def in_memory(self, name: str) -> Source:
        return BytesSource(self.source.name, self.read(name)).packed_in(self.source)

    def open(self, name: str, unpack: Unpack) -> Source:
        """Give a member as a file of its own, whose CRC is checked by the time that its data has been read."""
        label, info = f"{self.source.name}/{printable(name)}", self.infos[name]
        if info.compress_type or info.flag_bits & _ENCRYPTED:
            return unpack(label, self._unpacked(info), self.source)
        member = _StoredMember(self.member(name).extent(), label)
        if member.size_bytes <= _CHECKED_AT_ONCE_BYTES:
            member.check_unchanged()
        return member.packed_in(self.source)

    def _unpacked(self, info: zipfile.ZipInfo) -> Iterator[bytes]:
        member = f"the zip member {printable(info.filename)!r}"
        try:
            with zipfile.ZipFile(buffered(self.source)) as archive, archive.open(info) as stream:
                while chunk := stream.read(MIB):
                    yield chunk
        except (NotImplementedError, RuntimeError):
            raise UnsupportedError(f"{member} is encrypted, or packed by an unusual method. Unzip it first.") from None
        except (zipfile.BadZipFile, EOFError, zlib.error):
            raise CorruptError(f"{member} does not unpack, or does not match its CRC. Use another copy.") from None

    def described(self, index: Index) -> Index:
        """Complete the index of a format whose tensors are this zip's members."""
        index.contents = [self.member(name).extent for name in self.infos]
        index.checksummed, index.sequential = self.checksummed, self.deflated
        return index


class _StoredMember(Window):
    """A member that is not compressed, and that another format reads."""

    def __init__(self, extent: Extent, name: str) -> None:
        super().__init__(extent.file.source, extent.offset_bytes, extent.nbytes)
        self.name, self._unchecked_crc = name, extent.crc32

    def check_unchanged(self) -> None:
        if (wanted := self._unchecked_crc) is not None:
            crc = 0
            for start in range(0, self.size_bytes, 4 * MIB):
                crc = zlib_ng.crc32(self.read(start, min(4 * MIB, self.size_bytes - start)), crc)
            if crc != wanted:
                raise CorruptError(f"{self.name} does not match its CRC in the zip. Use another copy.")
            self._unchecked_crc = None
        super().check_unchanged()


class _RestartPoint(NamedTuple):
    unpacked_bytes: int  # how much of the member had been given out
    packed_offset_bytes: int  # where the next input lies in the zip
    inflater: Any


class _InflatedMember(Source):
    """A deflated member. Going backwards restarts from the nearest of a few remembered points."""

    sequential = True

    def __init__(self, outer: Source, info: zipfile.ZipInfo, start_bytes: int) -> None:
        self.name, self.size_bytes = f"{outer.name} (member {printable(info.filename)})", info.file_size
        self._outer, self._start, self._stop = outer, start_bytes, start_bytes + info.compress_size
        self._lock = threading.Lock()
        self._points: list[_RestartPoint] = []

    def read_into(self, offset_bytes: int, buffer: memoryview) -> None:
        with self._lock:
            nearest = bisect.bisect_right(self._points, offset_bytes, key=lambda point: point.unpacked_bytes)
            at, taken, inflater = self._points[nearest - 1] if nearest else _RestartPoint(0, self._start, None)
            inflater = inflater.copy() if inflater else zlib_ng.decompressobj(_RAW_DEFLATE)
            stop = offset_bytes + len(buffer)
            while at < stop:
                packed = self._outer.read(taken, min(256 * KIB, self._stop - taken))
                # A step ends where the buffer starts, so it is either skipped whole or kept whole.
                step_stop = offset_bytes if at < offset_bytes else stop
                try:
                    data = inflater.decompress(packed, min(MIB, step_stop - at))
                except zlib_ng.error:  # type: ignore[misc]
                    data, packed = b"", bytearray()
                if not data and (not packed or inflater.eof):
                    raise CorruptError(f"{self.name} does not unpack: it is damaged. Use another copy.")
                taken += len(packed) - len(inflater.unconsumed_tail)
                if at >= offset_bytes:
                    buffer[at - offset_bytes : at - offset_bytes + len(data)] = data
                at += len(data)
            if MIB <= at < self.size_bytes:
                points = [*self._points[-_EARLIER_POINTS:], _RestartPoint(at, taken, inflater)]
                self._points = sorted(points, key=lambda point: point.unpacked_bytes)
            elif at == self.size_bytes:
                self._points = []
