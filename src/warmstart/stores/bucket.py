"""Object stores, through obstore. An object appears whole or not at all, so no rename is needed."""

from __future__ import annotations

import contextlib
import errno
import functools
import queue
import threading
from collections.abc import Iterator
from typing import Any

from warmstart.errors import CorruptError, UnsupportedError
from warmstart.model.limits import KIB, MIB, round_up
from warmstart.model.source import Sink, Source
from warmstart.stores.bucket_client import client_for, retrying, translating
from warmstart.stores.paths import Listed, StorePath

_SCHEMES = ("s3", "s3a", "gs", "az", "azure", "abfs", "abfss")
_FIRST_BYTES = 16 * KIB
_SMALLEST_PART_BYTES, _MOST_PARTS = 8 * MIB, 9_900  # S3 wants parts of 5 MiB or more, and 10,000 at most
_UPLOAD_BYTES = 32 * MIB  # in flight at once


def part_bytes(size_bytes: int) -> int:
    return max(_SMALLEST_PART_BYTES, round_up(-(-size_bytes // _MOST_PARTS), MIB))


class BucketPath(StorePath):
    can_link = False

    def __init__(self, root: str, key: str) -> None:
        self._root, self.key = root, key.strip("/")
        self.path = f"{root}/{self.key}".rstrip("/")

    @classmethod
    def at(cls, url: str) -> BucketPath:
        scheme, _, rest = url.partition("://")
        bucket, _, key = rest.partition("/")
        if scheme not in _SCHEMES:
            raise UnsupportedError(
                f"warmstart opens s3://, gs:// and az:// URLs, not {scheme}://. Download the file first."
            )
        if ("@" in bucket and not scheme.startswith("abfs")) or ":" in bucket or "?" in bucket or not bucket:
            raise ValueError(f"write the URL as {scheme}://bucket/key. Credentials go in the environment, not in it.")
        return cls(f"{scheme}://{bucket}", key)

    @property
    def store(self) -> Any:
        with translating(self.path):
            return client_for(self._root)

    def child(self, name: str) -> BucketPath:
        return BucketPath(self._root, f"{self.key}/{name}")

    def parent(self) -> BucketPath:
        return BucketPath(self._root, self.key.rpartition("/")[0])

    def is_folder(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            if self.key and retrying(self.path, lambda: self.store.head(self.key))["size"]:
                return False
        return bool(self.entries())

    def entries(self) -> dict[str, Listed]:
        try:
            listing = retrying(self.path, lambda: self.store.list_with_delimiter(self.key or None))  # every page
        except OSError as error:
            if "NoSuchBucket" in str(error):
                raise FileNotFoundError(errno.ENOENT, "No such bucket", self._root) from None
            raise
        found = {prefix.rpartition("/")[2]: Listed(True) for prefix in listing["common_prefixes"]}
        files = [each for each in listing["objects"] if each["path"] != self.key]
        return found | {each["path"].rpartition("/")[2]: Listed(False, each["size"]) for each in files}

    def open(self) -> Source:
        return _Object(self)

    def create(self, size_bytes: int, *, exact: bool = True) -> Sink:
        return _Upload(self, size_bytes)

    def remove(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            retrying(self.path, lambda: self.store.delete(self.key))

    def move_folder(self, target: StorePath) -> None:
        assert isinstance(target, BucketPath)
        names = sorted((name for name, entry in self.entries().items() if not entry.is_folder), key=_is_index)
        for name in names:
            retrying(self.path, functools.partial(self.store.copy, self.child(name).key, target.child(name).key))
        for name in reversed(names):  # the index arrives last and leaves first
            self.child(name).remove()


def _is_index(name: str) -> bool:
    return name.endswith(".index.json")


class _Object(Source):
    request_bytes = 256 * KIB

    def __init__(self, place: BucketPath) -> None:
        self.name, self._place, self._store = place.name, place, place.store
        about = retrying(place.path, lambda: self._store.head(place.key))
        self.size_bytes, self._version = about["size"], about["e_tag"]
        self._first = memoryview(bytearray(min(_FIRST_BYTES, self.size_bytes)))
        if self._first:
            self._download(0, self._first)

    def read_into(self, offset_bytes: int, buffer: memoryview) -> None:
        if offset_bytes + len(buffer) <= len(self._first):
            buffer[:] = self._first[offset_bytes : offset_bytes + len(buffer)]
        elif buffer:
            self._download(offset_bytes, buffer)

    def _download(self, offset_bytes: int, buffer: memoryview) -> None:
        def request() -> None:
            options = {"range": (offset_bytes, offset_bytes + len(buffer))}
            options |= {"if_match": self._version} if self._version else {}
            at = 0
            for chunk in self._store.get(self._place.key, options=options).stream(min_chunk_size=MIB):
                buffer[at : at + len(chunk)] = memoryview(chunk)
                at += len(chunk)
            if at != len(buffer):
                raise OSError(errno.EIO, "the answer was cut short")

        retrying(self._place.path, request)


class _Upload(Sink):
    """A small object goes in one request. A large one is fed, a block at a time, to obstore's multipart upload."""

    ordered = True

    def __init__(self, place: BucketPath, size_bytes: int) -> None:
        self.name, self._place, self._store = place.name, place, place.store
        self._part_bytes = part_bytes(size_bytes)
        self._small = bytearray()
        self._blocks: queue.Queue[bytes | Exception | None] = queue.Queue(1)
        self._thread: threading.Thread | None = None
        self._failure: BaseException | None = None

    def write_at(self, offset_bytes: int, data: memoryview) -> None:
        if self._thread is None and len(self._small) + len(data) <= _SMALLEST_PART_BYTES:
            self._small += data
            return
        if self._thread is None:
            self._thread = threading.Thread(target=self._upload, name="warmstart-upload")
            self._thread.start()
            self._hand_over(bytes(self._small))
            self._small.clear()
        self._hand_over(bytes(data))
        if self._failure is not None:
            raise self._failure

    def _hand_over(self, item: bytes | Exception | None) -> None:
        while self._thread is not None and self._thread.is_alive():
            with contextlib.suppress(queue.Full):
                self._blocks.put(item, timeout=0.1)
                return

    def _upload(self) -> None:
        def blocks() -> Iterator[bytes]:
            while (item := self._blocks.get()) is not None:
                if isinstance(item, Exception):
                    raise item  # obstore then aborts the upload
                if item:
                    yield item

        concurrency = max(2, _UPLOAD_BYTES // self._part_bytes)
        try:
            with translating(self._place.path):
                self._store.put(self._place.key, blocks(), chunk_size=self._part_bytes, max_concurrency=concurrency)
        except BaseException as error:
            self._failure = error

    def commit(self) -> None:
        if self._thread is None:
            retrying(
                self._place.path, lambda: self._store.put(self._place.key, bytes(self._small), use_multipart=False)
            )
            return
        self._hand_over(None)
        self._thread.join()
        if self._failure is not None:
            raise self._failure

    def abort(self) -> None:
        if self._thread is not None:
            self._hand_over(CorruptError("the save was abandoned"))
            self._thread.join()
