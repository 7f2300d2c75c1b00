"""The processes of jax.distributed, which speak through its coordination service and never through a device.

That service notices a dead process only when its heartbeat times out, and then ends the job.
"""

from __future__ import annotations

import functools
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any

import jax
from jax._src import distributed

from warmstart.errors import UnsupportedError
from warmstart.ranks.network import Broken, Line, Link, Network

_PATIENCE_MS = 500  # between looks at whether a rank has given the connection up


@dataclass(eq=False)
class _Job:
    client: Any


@functools.lru_cache(maxsize=1)
def _job_of(client: Any) -> _Job:
    return _Job(client)


class JaxNetwork(Network):
    name = "jax"

    def __init__(self) -> None:
        self._client = distributed.global_state.client
        if self._client is None and jax.process_count() > 1:
            raise UnsupportedError("group='jax' needs jax.distributed.initialize(), before any other use of JAX.")
        self.group, self.rank = _job_of(self._client), jax.process_index()
        self.members = tuple(range(jax.process_count()))

    def store(self, name: str) -> _KeyStore:
        return _KeyStore(self._client, f"warmstart/{name}/", self.rank)

    def line(self, name: str) -> Line:
        store = self.store(name)
        return Line(store, lambda prefix, *_: _Mailbox(store, prefix), self.rank, len(self.members))


@dataclass(frozen=True, slots=True)
class _KeyStore:
    """Torch's Store, on a service that can only set, get and list keys."""

    client: Any
    prefix: str
    rank: int

    def set(self, key: str, value: str) -> None:
        self.client.key_value_set(self.prefix + key, value, allow_overwrite=True)

    def get(self, key: str) -> bytes:
        return (str(self.client.key_value_try_get(self.prefix + key)) + "".join(self._parts(key))).encode()

    def check(self, keys: list[str]) -> bool:
        try:
            for key in keys:
                self.client.key_value_try_get(self.prefix + key)
        except RuntimeError as error:
            if "NOT_FOUND" not in str(error):
                raise
            return False
        return True

    def add(self, key: str, amount: int) -> int:
        if amount:
            self.append(key, f"{amount}")
        return sum(map(int, self._parts(key)))

    def append(self, key: str, value: str) -> None:
        self.set(f"{key}/{self.rank}", value)
        self.set(key, "")

    def _parts(self, key: str) -> list[str]:
        return [value for _, value in self.client.key_value_dir_get(f"{self.prefix}{key}/")]

    def compare_set(self, key: str, expected: str, desired: str) -> bytes:
        assert not expected
        try:
            self.client.key_value_set(self.prefix + key, desired)
        except RuntimeError as error:
            if "ALREADY_EXISTS" not in str(error):
                raise
        return self.get(key)


class _Mailbox(Link):
    def __init__(self, store: _KeyStore, prefix: str) -> None:
        self._store, self._prefix = store, prefix
        self._counts: Counter[tuple[int, int]] = Counter()

    def _next_key(self, sender: int, receiver: int) -> str:
        self._counts[sender, receiver] += 1
        return f"{self._store.prefix}{self._prefix}mail/{sender}-{receiver}-{self._counts[sender, receiver]}"

    def send(self, rank: int, data: bytes, deadline: float) -> None:
        try:
            self._store.client.key_value_set_bytes(self._next_key(self._store.rank, rank), data)
        except RuntimeError:
            raise Broken(timed_out=False, absent=[rank]) from None

    def receive(self, rank: int, deadline: float) -> bytes:
        client, key = self._store.client, self._next_key(rank, self._store.rank)
        try:
            while (data := self._wait_for(key)) is None:
                if self._store.check([f"{self._prefix}closed"]):
                    raise Broken(timed_out=False, absent=[rank])
                if time.monotonic() > deadline:
                    raise Broken(timed_out=True, absent=[rank])
            client.key_value_delete(key)
        except RuntimeError:
            raise Broken(timed_out=False, absent=[rank]) from None
        return data

    def _wait_for(self, key: str) -> bytes | None:
        try:
            return bytes(self._store.client.blocking_key_value_get_bytes(key, _PATIENCE_MS))
        except RuntimeError as error:
            if "DEADLINE_EXCEEDED" not in str(error):
                raise
        return None

    def close(self) -> None:
        """The others see that in the store."""
