"""A private gloo connection between the ranks of a torch process group.

It is made through the group's own store, so it needs no rank outside the group, whatever other groups there are,
and never touches the job's collectives. gloo closes a connection on which a wait has timed out, so the store also
says which one is current.
"""

from __future__ import annotations

import contextlib
import os
import time
from datetime import timedelta
from typing import Any

import msgspec

from warmstart.errors import require

DEFAULT_TIMEOUT_S = 1800.0
_GRACE_S = 0.2  # for a rank that has closed the connection to say why


class Broken(Exception):
    """The connection has failed, or a rank has not answered in time."""

    def __init__(self, *, timed_out: bool, absent: list[int] | None = None) -> None:
        self.timed_out, self.absent = timed_out, absent or []


class Closure(msgspec.Struct):
    """Why a connection was given up, and during which of its lane's meetings."""

    reason: str
    meeting: int
    topic: str


def timeout_of(group: Any) -> float:
    """Give the timeout of a group's gloo backend. NCCL's is meant for collectives, which are quicker than a save."""
    with contextlib.suppress(RuntimeError, AttributeError):
        return float(group._get_backend(require("torch", "torch").device("cpu")).options._timeout.total_seconds())
    return DEFAULT_TIMEOUT_S


def store_of(group: Any, name: str) -> Any:
    """Give a part of the group's store that is ours alone."""
    dist = require("torch", "torch").distributed
    restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # torchrun's store outlives its workers
    return dist.PrefixStore(f"warmstart/{restart}/{name}", dist.distributed_c10d._get_process_group_store(group))


class Channel:
    def __init__(self, group: Any, name: str) -> None:
        self._torch = require("torch", "torch")
        self._dist = self._torch.distributed
        self._rank, self._size = group.rank(), group.size()
        self._store = store_of(group, name)
        self._generation = 0
        self._gloo: Any = None

    def _key(self, name: object) -> str:
        return f"{self._generation}/{name}"

    def next_closure(self) -> Closure | None:
        """If a rank has given up the current connection, move on to the next, and say why it did."""
        if (closure := self._closure()) is not None:
            self._gloo, self._generation = None, self._generation + 1
        return closure

    def _closure(self) -> Closure | None:
        with contextlib.suppress(RuntimeError):  # the store has gone with its host, which gloo will name
            if self._store.check([self._key("closed")]):
                return msgspec.json.decode(self._store.get(self._key("closed")), type=Closure)
        return None

    def connect(self, timeout_s: float) -> None:
        if self._gloo is not None:
            return
        try:
            self._wait_for_all(timeout_s)
            store = self._dist.PrefixStore(self._key("gloo"), self._store)
            self._gloo = self._dist.ProcessGroupGloo(
                store, self._rank, self._size, timedelta(seconds=max(timeout_s, 30))
            )
        except RuntimeError as error:
            raise Broken(timed_out=False) from error

    def _wait_for_all(self, timeout_s: float) -> None:
        """Poll, because a store serves one call at a time and the job's other threads need it too."""
        deadline, pause_s = time.monotonic() + timeout_s, 0.001
        self._store.set(self._key(f"rank {self._rank}"), "")
        count = self._store.add(self._key("arrived"), 1)
        while count < self._size:
            if self._store.check([self._key("closed")]):
                raise Broken(timed_out=False)
            if time.monotonic() > deadline:
                absent = [rank for rank in range(self._size) if not self._store.check([self._key(f"rank {rank}")])]
                raise Broken(timed_out=True, absent=absent)
            time.sleep(pause_s)
            pause_s = min(2 * pause_s, 0.1)
            count = self._store.add(self._key("arrived"), 0)

    def give_up(self, closure: Closure) -> None:
        """Close the connection, so that no rank waits on it, and leave word why."""
        with contextlib.suppress(RuntimeError):
            self._store.compare_set(self._key("closed"), "", msgspec.json.encode(closure).decode())
        self.close()

    def close(self) -> None:
        self._gloo = None

    def reason_given(self) -> str | None:
        """Say why another rank has given up the connection, if one has."""
        closure = self._closure()
        if closure is None:
            time.sleep(_GRACE_S)
            closure = self._closure()
        return None if closure is None else closure.reason

    def send(self, rank: int, message: object, deadline: float) -> None:
        data = self._torch.frombuffer(bytearray(msgspec.msgpack.encode(message)), dtype=self._torch.uint8)
        self._transfer("send", self._torch.tensor([len(data)], device="cpu"), rank, deadline)
        self._transfer("send", data, rank, deadline + DEFAULT_TIMEOUT_S)

    def receive(self, rank: int, deadline: float) -> Any:
        length = self._torch.zeros(1, dtype=self._torch.int64, device="cpu")
        self._transfer("recv", length, rank, deadline)
        data = bytearray(int(length))
        self._transfer(
            "recv", self._torch.frombuffer(data, dtype=self._torch.uint8), rank, deadline + DEFAULT_TIMEOUT_S
        )
        return msgspec.msgpack.decode(data)

    def _transfer(self, verb: str, tensor: Any, rank: int, deadline: float) -> None:
        left_s = max(deadline - time.monotonic(), 0.05)
        try:
            getattr(self._gloo, verb)([tensor], rank, 0).wait(timedelta(seconds=left_s))
        except RuntimeError as error:
            timed_out = "Timed out waiting" in str(error)
        else:
            return
        raise Broken(timed_out=timed_out, absent=[rank])  # outside the handler, whose frames hold the connection open
