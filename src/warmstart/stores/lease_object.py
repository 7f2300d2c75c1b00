"""Keeps a lease in a bucket, as an object that is written only on condition."""

from __future__ import annotations

import errno
import time
from typing import Any

import msgspec

from warmstart.stores.bucket_client import client_for
from warmstart.stores.bucket_settings import Bucket
from warmstart.stores.lease_place import LeasePlace, Record, Sighting
from warmstart.stores.upload import Condition, version_of


class LeaseObject(LeasePlace[Condition]):
    has_late_writes = is_always_removed = True

    def __init__(self, bucket: Bucket, url: str, key: str) -> None:
        self._bucket, self._url, self._key = bucket, url, key
        self._client = client_for(bucket)

    def refresh(self) -> None:
        self._client = client_for(self._bucket)

    def read(self, *, brief: bool = False) -> Sighting[Condition] | None:
        def get(store: Any) -> tuple[dict[str, Any], bytes]:
            answer = store.get(self._key)
            return answer.meta, bytes(answer.bytes())

        try:
            about, data = self._client.request(self._url, get, brief=brief)
        except FileNotFoundError:
            return None
        try:
            record = msgspec.json.decode(data, type=Record)
        except msgspec.DecodeError:  # a local run's empty lock file, which was copied here with it
            record = Record()
        return Sighting(record, version_of(about), time.time() - about["last_modified"].timestamp())

    def swap(self, old: Condition | None, record: Record, *, brief: bool = False) -> Condition | None:
        data, mode = msgspec.json.encode(record), old or "create"
        try:
            result = self._client.request(
                self._url, lambda store: store.put(self._key, data, mode=mode), brief=brief, change="put"
            )
        except OSError as error:
            is_gone = old is not None and error.errno == errno.ENOENT
            if not is_gone and error.errno not in (errno.EEXIST, errno.ESTALE):
                raise
            return None
        return version_of(result)

    def delete(self, version: Condition) -> bool:
        """One that has had no answer is not sent again, as the second could remove the next holder's lease."""
        try:
            self._client.request(
                self._url, lambda store: store.delete(self._key), brief=True, change="delete", is_repeatable=False
            )
        except OSError:
            return False
        return True
