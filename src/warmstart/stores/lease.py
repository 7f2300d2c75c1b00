"""A lock on a bucket: an object that its holder keeps rewriting, each time on condition that nobody else has."""

from __future__ import annotations

import contextlib
import errno
import os
import pathlib
import secrets
import socket
import time
from dataclasses import dataclass
from typing import Any

import msgspec

from warmstart.errors import Error, printable
from warmstart.runtime.threads import Latch, start_thread
from warmstart.stores.bucket_client import client_for
from warmstart.stores.bucket_settings import Bucket
from warmstart.stores.locks import Busy, Lock
from warmstart.stores.upload import Condition, version_of

RENEW_S = 5.0
EXPIRY_S = 30.0
_POLL_S = 0.25


class _LeaseRecord(msgspec.Struct):
    holder: str = ""  # empty once it is released
    machine: str = ""
    pid: int = 0
    was_taken_over: bool = False
    nonce: str = ""  # S3's version of an object is a hash of its bytes, so each renewal needs new ones


@dataclass(frozen=True, slots=True)
class _Sighting:
    record: _LeaseRecord
    version: Condition
    age_s: float


class Lease(Lock):
    def __init__(self, bucket: Bucket, url: str, key: str) -> None:
        super().__init__(url, printable(url.rpartition("/")[0]))
        self._bucket, self._url, self._key = bucket, url, key
        self._client = client_for(bucket)
        self._token = ""  # set from the first attempt to the release
        self._version: Condition = "create"
        self._is_lost = False
        self._released = Latch()

    def _take(self, wait: bool) -> None:
        self._client = client_for(self._bucket)
        self._token, self._is_lost = self._token or secrets.token_hex(16), False
        while not self._claim(self._once_free(wait)):
            pass
        self._released = released = Latch()
        if self.is_enforced:
            start_thread(lambda: self._keep_alive(released))

    def _once_free(self, wait: bool) -> _Sighting | None:
        """Watch the lease until it is released or has expired. A renewal shows that its holder lives."""
        watched, deadline = None, 0.0
        while (found := self._read()) and found.record.holder not in ("", self._token) and not _is_dead(found.record):
            if found.version != watched:
                if watched is not None and not wait:
                    self._token = ""
                    raise Busy(in_this_process=False)
                # The age rests on two machines' clocks, so it never excuses less than two missed renewals.
                left_s = min(EXPIRY_S, max(EXPIRY_S - found.age_s, 2 * RENEW_S))
                watched, deadline = found.version, time.monotonic() + left_s
            elif time.monotonic() > deadline:
                break
            time.sleep(_POLL_S)
        return found

    def _claim(self, found: _Sighting | None) -> bool:
        record = found.record if found else _LeaseRecord()
        self.may_have_rival = record.was_taken_over or record.holder not in ("", self._token)
        self._version = found.version if found else "create"
        try:
            return self._write(self._token)
        except OSError as error:
            if error.errno != errno.ENOTSUP:
                raise
            self.is_enforced = False
            return True

    def _read(self, *, brief: bool = False) -> _Sighting | None:
        def get(store: Any) -> tuple[dict[str, Any], bytes]:
            answer = store.get(self._key)
            return answer.meta, bytes(answer.bytes())

        try:
            about, data = self._client.request(self._url, get, brief=brief)
        except FileNotFoundError:
            return None
        try:
            record = msgspec.json.decode(data, type=_LeaseRecord)
        except msgspec.DecodeError:  # a local run's empty lock file, which was copied here with it
            record = _LeaseRecord()
        return _Sighting(record, version_of(about), time.time() - about["last_modified"].timestamp())

    def _write(self, holder: str, *, brief: bool = False) -> bool:
        """False: the object is no longer the version that we know."""
        record = _LeaseRecord(holder, _this_machine(), os.getpid(), self.may_have_rival, secrets.token_hex(8))
        data, version = msgspec.json.encode(record), self._version
        try:
            result = self._client.request(
                self._url, lambda store: store.put(self._key, data, mode=version), brief=brief
            )
        except OSError as error:
            if error.errno not in (errno.EEXIST, errno.ESTALE):
                raise
            return False
        self._version = version_of(result)
        return True

    def _renew(self, *, brief: bool = False) -> bool:
        while (token := self._token) and not self._is_lost:
            if self._write(token, brief=brief):
                return True
            # A reply that was lost, or our other thread, may be what changed it.
            found = self._read(brief=brief)
            if found is not None and found.record.holder == token:
                self._version = found.version
            elif token == self._token:
                self._is_lost = True
        return False

    def _keep_alive(self, released: Latch) -> None:
        while not released.wait(RENEW_S) and not self._is_lost:
            with contextlib.suppress(OSError):  # an outage loses the lease only if someone else takes it
                self._renew(brief=True)

    def check(self) -> None:
        self._client = client_for(self._bucket)  # the program may have been given new keys since
        if self.is_enforced and not self._renew():
            raise self.lost()

    def release(self, *, remove: bool = False) -> None:
        self.is_held = False
        self._released.set()
        with contextlib.suppress(OSError, Error):  # it expires instead
            # The record of a takeover stays, because the old holder may wake at any time.
            if self.is_enforced and self._renew(brief=True) and (self.may_have_rival or not self._delete()):
                self._write("", brief=True)
        self._token = ""

    def _delete(self) -> bool:
        try:
            self._client.request(self._url, lambda store: store.delete(self._key), brief=True)
        except PermissionError:
            return False
        return True

    def _disown(self) -> None:
        self._token = ""


def _this_machine() -> str:
    """Name the space in which a process number means something, where Linux tells."""
    try:
        boot = pathlib.Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return ""


def _is_dead(record: _LeaseRecord) -> bool:
    if not record.machine or record.machine != _this_machine() or record.pid <= 0:
        return False
    try:
        os.kill(record.pid, 0)
    except (OSError, OverflowError) as error:
        return not isinstance(error, PermissionError)
    return False
