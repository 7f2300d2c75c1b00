"""Streams members into a zip, each aligned so that it can be mapped."""

from __future__ import annotations

import struct
import zipfile
from collections.abc import Callable, Iterable

from warmstart.formats.contracts import ZipMember
from warmstart.model.source import Sink
from warmstart.model.tensor import Tensor

Chunks = Callable[[Tensor], Iterable[memoryview]]  # gives a tensor's values, row-major and little-endian

_ALIGNMENT = 64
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
            padding = -(out.tell() + 30 + len(name.encode()) + 4 + 20 * large) % _ALIGNMENT
            info.extra, info.external_attr = b"FB" + struct.pack("<H", padding) + bytes(padding), 0o644 << 16
            with archive.open(info, "w", force_zip64=large) as member:
                member.write(opening)
                for chunk in chunks(tensor) if tensor else ():
                    member.write(chunk)
            info.extra = b""
    except BaseException:
        archive.fp = None  # or it would finish the archive when it is collected
        raise
    archive.close()
