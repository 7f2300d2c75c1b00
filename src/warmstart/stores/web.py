"""Files on a web server, read by range requests. From a server without those, a file is downloaded once.

A change during a read is noticed by the ETag or Last-Modified. If the server sends neither, only a change of size is.
"""

from __future__ import annotations

import contextlib
import errno
import re
import time
import urllib.parse
from dataclasses import dataclass
from typing import Any, NamedTuple, final

from warmstart.core.limits import KIB, MIB
from warmstart.core.source import Source
from warmstart.errors import listing, printable
from warmstart.stores.paths import Listed, ReadablePath, StorageOptions
from warmstart.stores.scratch import Scratch
from warmstart.stores.web_client import (
    OK,
    PRECONDITION_FAILED,
    RANGE_NOT_SATISFIABLE,
    Passing,
    WebClient,
    connections_to,
    shown,
)

_FIRST_BYTES = 16 * KIB
_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+)")


def path_at(url: str, options: StorageOptions) -> WebPath:
    if unknown := options.keys() - {"headers", "timeout"}:
        raise ValueError(f"a web address takes the storage options headers and timeout, not {listing(unknown)}")
    headers = dict(options.get("headers") or {})
    timeout_s = float(options.get("timeout") or WebClient().timeout_s)
    return WebPath(url, WebClient(headers, timeout_s))


@final
class WebPath(ReadablePath):
    can_list = False

    def __init__(self, url: str, client: WebClient) -> None:
        self._url, self._client, self.path = url, client, shown(url)
        self._parts = urllib.parse.urlsplit(url)

    @property
    def base_name(self) -> str:
        return urllib.parse.unquote(super().base_name)

    def _at(self, path: str) -> WebPath:
        return WebPath(self._parts._replace(path=path).geturl(), self._client)

    def child(self, name: str) -> WebPath:
        return self._at(f"{self._parts.path.rstrip('/')}/{urllib.parse.quote(name)}")

    def parent(self) -> WebPath:
        return self._at(self._parts.path.rstrip("/").rpartition("/")[0] + "/")

    def _final_url(self) -> str | None:
        try:
            return self._client.get(self._url, {"Range": "bytes=0-0"}, self.path, lambda response: str(response.url))
        except FileNotFoundError:
            return None

    def is_folder(self) -> bool:
        """A folder's address ends in a slash. Most servers add one that is missing."""
        return self._parts.path.endswith("/") or shown(self._final_url() or "").endswith(f"{self._parts.path}/")

    def is_file(self) -> bool:
        try:
            url = self._final_url()
        except PermissionError:  # what a bucket that may not be listed says of a missing file
            return False
        return url is not None and not shown(url).endswith("/")

    def entries(self) -> dict[str, Listed]:
        return {}

    def open(self) -> Source:
        return WebFile(self._url, self._client, self.path)


@dataclass(frozen=True, slots=True)
class _ServedVersion:
    size_bytes: int
    tag: str | None


class _ContentRange(NamedTuple):
    first: int
    last: int  # which is included
    total_bytes: int


def _range_of(response: Any) -> _ContentRange | None:
    found = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
    return _ContentRange(*map(int, found.groups())) if found else None


def _tag_of(response: Any) -> str | None:
    tag: str | None = response.headers.get("ETag") or response.headers.get("Last-Modified")
    return tag


class WebFile(Source):
    request_bytes = 256 * KIB

    def __init__(self, url: str, client: WebClient, path: str) -> None:
        self.name, self._url, self._client, self._path = printable(path), url, client, path
        self._download: Scratch | None = None
        self._first = memoryview(b"")
        self._led_to = url  # where the redirects last ended. The Hub limits how often it is asked the way
        self._version = client.get(url, {"Range": f"bytes=0-{_FIRST_BYTES - 1}"}, path, self._begin)
        self.size_bytes = self._version.size_bytes
        self._connections = connections_to(self._led_to)
        self.connections = self._connections.wanted if self._download is None else None

    def _begin(self, response: Any) -> _ServedVersion:
        if response.status_code == RANGE_NOT_SATISFIABLE:  # an empty file has no first byte
            return _ServedVersion(0, None)
        found = _range_of(response)
        if response.status_code == OK:
            return self._download_all(response)
        if found is None or found.first or found.last >= _FIRST_BYTES or _is_encoded(response):
            return self._client.get(self._url, {}, self._path, self._download_all)
        self._first, self._led_to = memoryview(bytearray(found.last + 1)), response.url
        self._receive(response, self._first)
        return _ServedVersion(found.total_bytes, _tag_of(response))

    def _download_all(self, response: Any) -> _ServedVersion:
        self.close()
        self._download = Scratch()
        return _ServedVersion(self._download.add(self.name, response.iter_content(MIB)).size_bytes, None)

    def _receive(self, response: Any, buffer: memoryview) -> None:
        for chunk in response.iter_content(MIB):
            if len(chunk) > len(buffer):
                raise OSError(errno.EIO, "The server sent more than it was asked for", self._path)
            buffer[: len(chunk)] = chunk
            buffer = buffer[len(chunk) :]
        if buffer:
            raise Passing(errno.EIO, "The answer was cut short", self._path)

    def read_into(self, offset_bytes: int, buffer: memoryview) -> None:
        if self._download is not None:
            self._download.read_into(offset_bytes, buffer)
            return
        known = self._first[offset_bytes : offset_bytes + len(buffer)]
        buffer[: len(known)] = known
        done_bytes = len(known)
        while done_bytes < len(buffer):  # a server may give less than it is asked for
            done_bytes += self._read_range(offset_bytes + done_bytes, buffer[done_bytes:])

    def _read_range(self, start: int, buffer: memoryview) -> int:
        def take(response: Any) -> int:
            found = _range_of(response)
            size_bytes = found.total_bytes if found else self.size_bytes
            version = _ServedVersion(size_bytes, _tag_of(response))
            if response.status_code in (PRECONDITION_FAILED, RANGE_NOT_SATISFIABLE) or version != self._version:
                raise OSError(errno.ESTALE, "The file changed while it was being read; open it again", self._path)
            if found is None or found.first != start or not start <= found.last < start + len(buffer):
                raise Passing(errno.EIO, "The server sent other bytes than it was asked for", self._path)
            nbytes = found.last + 1 - start
            self._led_to = response.url
            self._receive(response, buffer[:nbytes])
            self._connections.note_transfer(nbytes, started)
            return nbytes

        started = time.monotonic()
        headers, led_to = {"Range": f"bytes={start}-{start + len(buffer) - 1}"}, self._led_to
        if shown(led_to) != shown(self._url):
            with contextlib.suppress(OSError):  # a signed address expires, and the first one then gives another
                return self._client.redirected(self._url, led_to).get(led_to, headers, self._path, take)
        return self._client.get(self._url, headers, self._path, take)

    def close(self) -> None:
        if self._download is not None:
            self._download.close()


def _is_encoded(response: Any) -> bool:
    """A range of a compressed answer cannot be unpacked alone."""
    return bool(response.headers.get("Content-Encoding", "identity") != "identity")
