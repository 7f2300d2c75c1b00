"""Streams members into a zip, each aligned so that it can be mapped."""

from __future__ import annotations

import struct
import zipfile
from collections.abc import Callable, Iterable

from warmstart.core.source import Sink
from warmstart.core.tensor import Tensor
from warmstart.formats.contracts import ZipMember

Chunks = Callable[[Tensor], Iterable[memoryview]]  # gives a tensor's values, row-major and little-endian

_ALIGNMENT = 64
_LOCAL_HEADER_BYTES = 30
_ZIP64_FIELD_BYTES = 20
_FIELD_HEADER = struct.Struct("<2sH")  # an extra field's kind, and its length
_PADDING_FIELD = b"FB"  # as torch pads
_PERMISSIONS = 0o644 << 16
_PENDING_BYTES = 1 << 20


class _Appender:
    """A sink as a file that cannot seek, so that zipfile writes strictly in order."""

    def __init__(self, sink: Sink) -> None:
        self._sink, self._written, self._pending = sink, 0, bytearray()

    def tell(self) -> int:
        return self._written + len(self._pending)

    def write(self, data: bytes | memoryview) -> int:
        if len(data) < _PENDING_BYTES:
            self._pending += data
        if max(len(data), len(self._pending)) >= _PENDING_BYTES:
            self.flush()
        if len(data) >= _PENDING_BYTES:
            self._sink.write_at(self._written, memoryview(data))
            self._written += len(data)
        return len(data)

    def flush(self) -> None:
        pending, self._pending = self._pending, bytearray()
        self._sink.write_at(self._written, memoryview(pending))
        self._written += len(pending)


def write_zip(sink: Sink, members: Iterable[ZipMember], chunks: Chunks) -> None:
    out = _Appender(sink)
    archive = zipfile.ZipFile(out, "w")  # type: ignore[call-overload]
    try:
        for name, opening, tensor in members:
            large = len(opening) + (tensor.nbytes if tensor else 0) >= zipfile.ZIP64_LIMIT // 2
            info = zipfile.ZipInfo(name)
            header_bytes = _LOCAL_HEADER_BYTES + len(name.encode()) + _FIELD_HEADER.size
            if large:
                header_bytes += _ZIP64_FIELD_BYTES
            padding = -(out.tell() + header_bytes) % _ALIGNMENT
            info.extra = _FIELD_HEADER.pack(_PADDING_FIELD, padding) + bytes(padding)
            info.external_attr = _PERMISSIONS
            with archive.open(info, "w", force_zip64=large) as member:
                member.write(opening)
                for chunk in chunks(tensor) if tensor else ():
                    member.write(chunk)
            info.extra = b""  # the directory at the end needs no padding
    except BaseException:
        archive.fp = None  # or it would finish the archive when it is collected
        raise
    archive.close()
