"""Private gloo connections between the ranks of a torch process group.

They are made through the group's own store, so they need no rank outside the group, whatever other groups there are,
and never touch the job's collectives.
"""

from __future__ import annotations

import contextlib
import functools
import os
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from warmstart.ranks.network import DEFAULT_TIMEOUT_S, Broken, KeyStore, Line, Link, Network

_LEAST_TIMEOUT_S = 30  # for making a connection
_LEAST_WAIT_S = 0.05  # for a transfer whose deadline has passed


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
        restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # torchrun's store outlives its workers
        whole = dist.distributed_c10d._get_process_group_store(self.group)
        store: Any = dist.PrefixStore(f"warmstart/{restart}/{name}", whole)
        return Line(store, functools.partial(_Gloo, store, self.rank, len(self.members)), self.rank, len(self.members))

    def store_for_a_thread(self, name: str) -> KeyStore:
        store: Any = self.line(name).store
        own: KeyStore = store.clone() if hasattr(store, "clone") else store  # older torches have the one connection
        return own


class _Gloo(Link):
    def __init__(self, store: Any, rank: int, size: int, prefix: str, timeout_s: float) -> None:
        timeout = timedelta(seconds=max(timeout_s, _LEAST_TIMEOUT_S))
        self._gloo = dist.ProcessGroupGloo(dist.PrefixStore(f"{prefix}gloo", store), rank, size, timeout)

    def send(self, rank: int, data: bytes, deadline: float) -> None:
        self._transfer("send", torch.tensor([len(data)], device="cpu"), rank, deadline)
        self._transfer("send", torch.frombuffer(bytearray(data), dtype=torch.uint8), rank, deadline + DEFAULT_TIMEOUT_S)

    def receive(self, rank: int, deadline: float) -> bytearray:
        length = torch.zeros(1, dtype=torch.int64, device="cpu")
        self._transfer("recv", length, rank, deadline)
        data = bytearray(int(length))
        self._transfer("recv", torch.frombuffer(data, dtype=torch.uint8), rank, deadline + DEFAULT_TIMEOUT_S)
        return data

    def close(self) -> None:
        self._gloo = None

    def _transfer(self, verb: str, tensor: Any, rank: int, deadline: float) -> None:
        left_s = max(deadline - time.monotonic(), _LEAST_WAIT_S)
        try:
            getattr(self._gloo, verb)([tensor], rank, 0).wait(timedelta(seconds=left_s))
        except RuntimeError as error:
            timed_out = "Timed out waiting" in str(error)
        else:
            return
        raise Broken(timed_out=timed_out, absent=[rank])  # outside the handler, whose frames hold the connection open
