"""Private gloo connections between the ranks of a torch process group.

They are made through the group's own store, so they need no rank outside the group, whatever other groups there are,
and never touch the job's collectives.
"""

from __future__ import annotations

import contextlib
import functools
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from warmstart.frameworks.torch.replicas import shared_store
from warmstart.ranks.network import DEFAULT_TIMEOUT_S, Broken, KeyStore, Line, Link, Network

_LEAST_TIMEOUT_S = 30  # for making a connection
_LEAST_WAIT_S = 0.05  # for a transfer whose deadline has passed
_LENGTH_BYTES = 8
_MESSAGE, _RECEIPT = range(2)  # gloo's tags


class TorchNetwork(Network):
    group: Any

    def __init__(self, group: Any) -> None:
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                "group is a process group that has this rank, such as torch.distributed.group.WORLD, or 'jax', not "
                f"{group!r}"
            )
        self.group, self.name, self.rank = group, group.group_name, group.rank()
        self.members = tuple(dist.get_process_group_ranks(group))
        # NCCL's timeout is meant for collectives, which are quicker than a save.
        with contextlib.suppress(RuntimeError, AttributeError):
            self.timeout_s = float(self.group._get_backend(torch.device("cpu")).options._timeout.total_seconds())

    def line(self, name: str) -> Line:
        store: Any = dist.PrefixStore(name, shared_store(self.group))
        return Line(store, functools.partial(_Gloo, store, self.rank, len(self.members)), self.rank, len(self.members))

    def store_for_a_thread(self, name: str) -> KeyStore:
        store: Any = self.line(name).store
        own: KeyStore = store.clone() if hasattr(store, "clone") else store  # older torches have the one connection
        return own


class _Gloo(Link):
    """When a peer dies, gloo fails only the transfers that have not begun. One that is under way would wait for ever.

    So each side waits for a small message that comes last: the receiver for an end, and the sender for a receipt.
    """

    def __init__(self, store: Any, rank: int, size: int, prefix: str, timeout_s: float) -> None:
        timeout = timedelta(seconds=max(timeout_s, _LEAST_TIMEOUT_S))
        self._gloo = dist.ProcessGroupGloo(dist.PrefixStore(f"{prefix}gloo", store), rank, size, timeout)
        # By peer. They hold the connection open, so no frame that a traceback may keep has one.
        self._transfers: dict[int, list[Any]] = {}

    def send(self, rank: int, data: bytes, deadline: float) -> None:
        self._transfers[rank] = []
        self._post("recv", bytearray(1), rank, _RECEIPT)
        for part in (len(data).to_bytes(_LENGTH_BYTES, "little"), data, b"."):
            self._post("send", bytearray(part), rank, _MESSAGE)
        self._wait(rank, 0, deadline)

    def receive(self, rank: int, deadline: float) -> bytearray:
        self._transfers[rank], length = [], bytearray(_LENGTH_BYTES)
        self._post("recv", length, rank, _MESSAGE)
        self._wait(rank, -1, deadline)
        data = bytearray(int.from_bytes(length, "little"))
        self._post("recv", data, rank, _MESSAGE)
        self._post("recv", bytearray(1), rank, _MESSAGE)
        self._wait(rank, -1, deadline + DEFAULT_TIMEOUT_S)
        self._transfers[rank] = []
        self._post("send", bytearray(1), rank, _RECEIPT)
        return data

    def close(self) -> None:
        self._gloo, self._transfers = None, {}

    def _post(self, verb: str, data: bytearray, rank: int, tag: int) -> None:
        with contextlib.suppress(RuntimeError):
            tensor = torch.frombuffer(data, dtype=torch.uint8)
            return self._transfers[rank].append(getattr(self._gloo, verb)([tensor], rank, tag))
        raise Broken(timed_out=False, absent=[rank])

    def _wait(self, rank: int, position: int, deadline: float) -> None:
        left_s = max(deadline - time.monotonic(), _LEAST_WAIT_S)
        try:
            self._transfers[rank][position].wait(timedelta(seconds=left_s))
        except RuntimeError as error:
            timed_out = "Timed out waiting" in str(error)
        else:
            return
        raise Broken(timed_out=timed_out, absent=[rank])  # outside the handler, whose frames hold the connection open
