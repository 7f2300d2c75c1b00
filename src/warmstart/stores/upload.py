"""Writes an object, which appears whole or not at all."""

from __future__ import annotations

import contextlib
import errno
import queue
import secrets
from collections.abc import Iterator
from typing import Any, NamedTuple

from warmstart.core.limits import MIB, round_up
from warmstart.core.source import Sink
from warmstart.errors import Error, printable
from warmstart.runtime.threads import Latch, start_thread
from warmstart.stores.bucket_client import BucketClient, Transient, translating

_SMALLEST_PART_BYTES, _MOST_PARTS = 8 * MIB, 9_900  # S3 wants parts of 5 MiB or more, and 10,000 at most
_UPLOAD_BYTES = 32 * MIB  # in flight at once
_MARK = "warmstartupload"  # one word, because Azure takes no hyphens and some proxies drop underscores
_ABORT_PATIENCE_S = 10.0
_MOST_CONFLICTS = 3

Condition = str | dict[str, str]  # obstore's mode: "overwrite", "create", or the version to replace
LATEST = "latest"  # replace whatever is there, but in such a way that a request which arrives late is refused


def part_bytes(size_bytes: int) -> int:
    return max(_SMALLEST_PART_BYTES, round_up(-(-size_bytes // _MOST_PARTS), MIB))


def version_of(about: dict[str, Any]) -> Condition:
    return {key: about[key] for key in ("e_tag", "version") if about.get(key)}


class _Handover(NamedTuple):
    block: bytes
    taken: Latch  # the uploading thread sets it, which lets the next block be queued


class Upload(Sink):
    """A small object goes in one request. A large one is fed, a block at a time, to obstore's multipart upload."""

    ordered = True

    def __init__(
        self, client: BucketClient, url: str, key: str, size_bytes: int, condition: Condition = "overwrite"
    ) -> None:
        self.name, self._client, self._url, self._key = printable(url), client, url, key
        self._condition = condition
        self._mark = {_MARK: secrets.token_hex(8)}  # tells afterwards whether the object is this upload's
        self._part_bytes = part_bytes(size_bytes)
        self._small = bytearray()
        self._blocks: queue.SimpleQueue[_Handover | Exception | None] = queue.SimpleQueue()
        self._taken = Latch()
        self._ended: Latch | None = None
        self._failure: BaseException | None = None

    def write_at(self, offset_bytes: int, data: memoryview) -> None:
        if self._ended is None:
            # Only a single request can have a condition.
            if len(self._small) + len(data) <= _SMALLEST_PART_BYTES or self._condition not in ("overwrite", LATEST):
                self._small += data
                return
            self._begin_parts()
        self._hand_over(bytes(data))

    def _begin_parts(self) -> None:
        if not self._client.has_answered:  # find a wrong address here, and not after minutes of retries
            with contextlib.suppress(FileNotFoundError, PermissionError):
                self._client.request(self._url, lambda store: store.head(self._key))
        self._ended = Latch()
        if not start_thread(self._upload):
            self._ended = None
            raise Error(f"{self.name} was not written, because Python is exiting. Save before that.")
        self._blocks.put(_Handover(bytes(self._small), self._taken))
        self._small.clear()

    def _hand_over(self, block: bytes) -> None:
        """Queue one block, once the one before has been taken."""
        assert self._ended is not None
        while not self._taken.wait(0.1) and not self._ended.is_set:
            pass
        if self._failure is not None:
            raise self._failure
        self._taken = Latch()
        self._blocks.put(_Handover(block, self._taken))

    def _each_block(self) -> Iterator[bytes]:
        while (item := self._blocks.get()) is not None:
            if isinstance(item, Exception):
                raise item  # obstore then aborts the upload
            item.taken.set()
            if item.block:
                yield item.block

    def _upload(self) -> None:
        assert self._ended is not None
        options = {"chunk_size": self._part_bytes, "max_concurrency": max(2, _UPLOAD_BYTES // self._part_bytes)}
        try:
            with translating(self._url):
                # Sending a part does not count as progress, so a larger one gets longer.
                store = self._client.uploader(max(1, self._part_bytes // _UPLOAD_BYTES))
                store.put(self._key, self._each_block(), attributes=self._mark, **options)
        except BaseException as error:
            self._failure = error
        finally:
            self._ended.set()

    def commit(self) -> None:
        try:
            if self._ended is None:
                self._put()
            else:
                self._finish_parts(self._ended)
        except OSError as error:
            if self._has_landed():  # only the reply was lost, and the repeated request found the work done
                return
            if error.errno in (errno.EEXIST, errno.ESTALE):
                raise Error(f"{self.name} was written by another writer during this save, which is dropped.") from None
            raise

    def _put(self) -> None:
        for _ in range(_MOST_CONFLICTS if self._condition == LATEST else 0):
            try:
                return self._put_if(self._present_version())
            except OSError as error:
                if error.errno in (errno.EACCES, errno.ENOTSUP):  # it may not be read, or the store has no conditions
                    break
                if error.errno not in (errno.EEXIST, errno.ESTALE):
                    raise
        return self._put_if("overwrite" if self._condition == LATEST else self._condition)

    def _present_version(self) -> Condition:
        try:
            return version_of(self._client.request(self._url, lambda store: store.head(self._key))) or "overwrite"
        except FileNotFoundError:
            return "create"

    def _put_if(self, condition: Condition) -> None:
        def send(store: Any) -> None:
            store.put(self._key, bytes(self._small), attributes=self._mark, mode=condition, use_multipart=False)

        self._client.request(self._url, send, change="put")

    def _finish_parts(self, ended: Latch) -> None:
        self._blocks.put(None)
        ended.wait()
        if isinstance(self._failure, Transient):
            self._client.give_up()
        if self._failure is not None:
            raise self._failure

    def _has_landed(self) -> bool:
        try:
            found = self._client.request(self._url, lambda store: store.get(self._key, options={"head": True}))
        except OSError:
            return False
        return bool(self._mark.items() <= found.attributes.items())

    def abort(self) -> None:
        if self._ended is not None:
            self._blocks.put(Error("the save was abandoned"))
            if not self._ended.wait(_ABORT_PATIENCE_S) or isinstance(self._failure, Transient):
                self._client.give_up()
