"""Notices ranks that save different values to one path, each without `group`, so that only the last would stay.

Such a save cannot wait for the other ranks, since one rank may well save alone. It leaves a claim in the job's store.
"""

from __future__ import annotations

import contextlib
import socket
import weakref
from collections import Counter
from typing import Any

import msgspec
import xxhash

from warmstart.core.job import torch_distributed
from warmstart.errors import Error
from warmstart.frameworks.torch.job_store import shared_store, this_attempt
from warmstart.stores.local import LocalPath
from warmstart.stores.mounts import mount_of
from warmstart.stores.paths import StorePath


class _Claim(msgspec.Struct, array_like=True):
    rank: int
    collectives: int
    digest: str


_saves: weakref.WeakKeyDictionary[Any, Counter[str]] = weakref.WeakKeyDictionary()  # this rank's, by job and turn


def claim(target: StorePath, collectives: int, digest: str) -> None:
    """Raise if another rank has made this same save with other values. `collectives` is how many the job had run.

    Two saves are the same if no collective came between them. Ranks may also take turns with barriers, so a few may
    have come if each rank has saved there equally often.
    """
    if (dist := torch_distributed()) is None:
        return
    place = xxhash.xxh3_64_hexdigest(f"{_host_of(target)} {target.identity()}".encode("utf-8", "replace"))
    own, saves = _Claim(dist.get_rank(), collectives, digest), _saves.setdefault(dist.group.WORLD, Counter())
    turns = [place, f"{place}/after {collectives}"]
    saves.update(turns)
    for turn in turns:
        first = own
        with contextlib.suppress(RuntimeError):  # the store has gone with its host, and this save may be the last
            key, text = f"{this_attempt()}/saves/{turn}/{saves[turn]}", msgspec.json.encode(own).decode()
            first = msgspec.json.decode(shared_store(dist.group.WORLD).compare_set(key, "", text), type=_Claim)
        if first.digest != digest and abs(first.collectives - collectives) < dist.get_world_size():
            raise Error(
                f"rank {first.rank} and rank {own.rank} both save to {target.name}, with different values, so rank "
                f"{own.rank}'s were not saved. On every rank, pass group=torch.distributed.group.WORLD, which keeps "
                "them all. Or save from one rank alone, or give each rank a path of its own."
            )


def _host_of(target: StorePath) -> str:
    """Name the machine, if the same path is another file on another one."""
    if not isinstance(target, LocalPath):
        return ""
    return "" if mount_of(target.path).is_on_a_network else socket.gethostname()
