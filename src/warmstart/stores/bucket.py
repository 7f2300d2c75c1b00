"""Object stores, through obstore. An object appears whole or not at all, so no rename is needed.

A request that has been given up on may still arrive. So new shards of a folder that is overwritten get random names,
and an index is written only on condition that it has not changed. Setting a step aside means copying it. The store does
that itself, except on Azure and for a file over 5 GB.
"""

from __future__ import annotations

import contextlib
import errno
import time
from typing import Any, final

from warmstart.core.limits import KIB, MIB
from warmstart.core.source import Sink, Source
from warmstart.stores.bucket_client import BucketClient, client_for
from warmstart.stores.bucket_settings import Bucket
from warmstart.stores.lease import Lease
from warmstart.stores.lease_object import LeaseObject
from warmstart.stores.locks import Lock
from warmstart.stores.paths import Listed, StorageOptions, StorePath
from warmstart.stores.upload import LATEST, Condition, Upload, version_of

_FIRST_BYTES = 16 * KIB
_LARGEST_COPY_BYTES = 5 * 10**9  # S3's limit


def path_at(url: str, options: StorageOptions) -> BucketPath:
    scheme, _, rest = url.partition("://")
    bucket, _, key = rest.partition("/")
    if ("@" in bucket and not scheme.startswith("abfs")) or ":" in bucket or "?" in bucket or not bucket:
        raise ValueError(
            f"write the URL as {scheme}://bucket/key. Credentials go in the environment or storage_options, not in it."
        )
    return BucketPath(Bucket.of(f"{scheme.lower()}://{bucket}", options), key, LATEST)


@final
class BucketPath(StorePath):
    can_link = False

    def __init__(self, bucket: Bucket, key: str, condition: Condition = "overwrite") -> None:
        self._bucket, self.key, self._condition = bucket, key.strip("/"), condition
        self.path = f"{bucket.url}/{self.key}".rstrip("/")

    @property
    def client(self) -> BucketClient:
        return client_for(self._bucket)

    def child(self, name: str) -> BucketPath:
        return BucketPath(self._bucket, f"{self.key}/{name}")

    def parent(self) -> BucketPath:
        return BucketPath(self._bucket, self.key.rpartition("/")[0])

    def _about(self) -> dict[str, Any] | None:
        try:
            return self.client.request(self.path, lambda store: dict(store.head(self.key))) if self.key else None
        except FileNotFoundError:
            return None

    def is_file(self) -> bool:
        return self._about() is not None

    def is_folder(self) -> bool:
        about = self._about()
        return not (about and about["size"]) and bool(self.entries())

    def entries(self) -> dict[str, Listed]:
        try:
            listing = self.client.request(self.path, lambda store: store.list_with_delimiter(self.key or None))
        except OSError as error:
            if "NoSuchBucket" in str(error):
                raise FileNotFoundError(errno.ENOENT, "No such bucket", self._bucket.url) from None
            raise
        found = {prefix.rpartition("/")[2]: Listed(True) for prefix in listing["common_prefixes"]}
        for each in listing["objects"]:
            if each["path"] != self.key:
                found[each["path"].rpartition("/")[2]] = Listed(False, each["size"], each["last_modified"].timestamp())
        return found

    def open(self) -> Source:
        return _Object(self)

    def create(self, size_bytes: int, *, exact: bool = True, ordered: bool = False) -> Sink:
        return Upload(self.client, self.path, self.key, size_bytes, self._condition)

    def unless_changed(self) -> BucketPath:
        about = self._about()
        return BucketPath(self._bucket, self.key, version_of(about) if about else "create")

    def may_get_late_writes(self, *, was_saved_before: bool) -> bool:
        return was_saved_before or self.client.has_stragglers  # we know only of this process's requests

    def remove(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.client.request(self.path, lambda store: store.delete(self.key), change="delete")

    def move_file(self, target: StorePath) -> None:
        self.copy_file(target)
        self.remove()

    def copy_file(self, target: StorePath) -> None:
        if not self.duplicate(target):
            super().copy_file(target)

    def version(self) -> str | None:
        about = self._about()
        return about["e_tag"] if about else None

    def duplicate(self, target: StorePath) -> bool:
        """Have the store copy, where it will. Azure answers before its copy is done, so it is never asked."""
        if not isinstance(target, BucketPath) or target._bucket != self._bucket:
            return False
        about = self._about()
        if about is None or about["size"] > _LARGEST_COPY_BYTES or not self._bucket.url.startswith(("s3", "gs")):
            return False
        try:
            self.client.request(self.path, lambda store: store.copy(self.key, target.key), brief=True)
        except OSError:
            return False
        copy = target._about()
        return copy is not None and bool(copy["size"] == about["size"])

    def as_lock(self) -> Lock:
        return Lease(LeaseObject(self._bucket, self.path, self.key), self.path, self.parent().name)


class _Object(Source):
    request_bytes = 256 * KIB

    def __init__(self, place: BucketPath) -> None:
        self.name, self._place, self._client = place.name, place, place.client
        self.connections = self._client.downloads.wanted
        about = self._client.request(place.path, lambda store: store.head(place.key))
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
        def request(store: Any) -> None:
            options = {"range": (offset_bytes, offset_bytes + len(buffer))}
            options |= {"if_match": self._version} if self._version else {}
            at, started = 0, time.monotonic()
            for chunk in store.get(self._place.key, options=options).stream(min_chunk_size=MIB):
                buffer[at : at + len(chunk)] = memoryview(chunk)
                at += len(chunk)
            if at != len(buffer):
                raise OSError(errno.EIO, "the answer was cut short")
            self._client.downloads.note_transfer(at, started)

        try:
            self._client.request(self._place.path, request)
        except OSError as error:
            if error.errno == errno.ESTALE:  # Azure also says so of an object that has gone, which this then raises
                self._client.request(self._place.path, lambda store: store.head(self._place.key))
            raise
