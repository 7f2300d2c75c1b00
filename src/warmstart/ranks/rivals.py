"""Notices ranks that save different values to one path, each without `group`, so that only the last would stay.

Such a save cannot wait for the other ranks, since one rank may well save alone. It leaves a claim in the job's store.
"""

from __future__ import annotations

import contextlib
import socket
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
import xxhash

from warmstart.core.job import is_a_jax_host, torch_distributed
from warmstart.errors import Error
from warmstart.frameworks.torch.job_store import shared_store, this_attempt
from warmstart.ranks.collectives import WORLD, Counts
from warmstart.stores.local import LocalPath
from warmstart.stores.mounts import mount_of
from warmstart.stores.paths import StorePath


class _Claim(msgspec.Struct, array_like=True):
    rank: int
    collectives: int
    digest: str


class _Job(NamedTuple):
    group: Any
    rank: int
    size: int
    store: Any
    attempt: Callable[[], str]  # tells this job's keys from those before a restart
    spelling: str  # of the group, for a message


_saves: weakref.WeakKeyDictionary[Any, Counter[str]] = weakref.WeakKeyDictionary()  # this rank's, by job and turn


def is_possible(collectives: Counts) -> bool:
    return WORLD in collectives or is_a_jax_host()


def claim(target: StorePath, collectives: Counts, digest: str) -> None:
    """Raise if another rank has made this same save with other values. `collectives` is how many the job had run.

    Call it only where `is_possible`.

    Two saves are the same if no collective came between them. Ranks may also take turns with barriers, so a few may
    have come if each rank has saved there equally often. JAX counts none, so only the latter tells there.
    """
    if (job := _job(collectives)) is None:
        return
    place = xxhash.xxh3_64_hexdigest(f"{_host_of(target)} {target.identity()}".encode("utf-8", "replace"))
    own, saves = _Claim(job.rank, collectives.get(WORLD, 0), digest), _saves.setdefault(job.group, Counter())
    turns = [place, f"{place}/after {own.collectives}"] if WORLD in collectives else [place]
    saves.update(turns)
    for turn in turns:
        first = own
        with contextlib.suppress(RuntimeError):  # the store has gone with its host, and this save may be the last
            key, text = f"{job.attempt()}/saves/{turn}/{saves[turn]}", msgspec.json.encode(own).decode()
            first = msgspec.json.decode(job.store.compare_set(key, "", text), type=_Claim)
        if first.digest != digest and abs(first.collectives - own.collectives) < job.size:
            raise Error(
                f"rank {first.rank} and rank {own.rank} both save to {target.name}, with different values, so rank "
                f"{own.rank}'s were not saved. On every rank, pass group={job.spelling}, which keeps them all. Or "
                "save from one rank alone, or give each rank a path of its own."
            )


def _job(collectives: Counts) -> _Job | None:
    if WORLD in collectives:
        if (dist := torch_distributed()) is None:
            return None
        world, rank, size = dist.group.WORLD, dist.get_rank(), dist.get_world_size()
        return _Job(world, rank, size, shared_store(world), this_attempt, "torch.distributed.group.WORLD")
    from warmstart.ranks.jax_network import JaxNetwork

    network = JaxNetwork()
    return _Job(network.group, network.rank, len(network.members), network.store("rivals"), str, "'jax'")


def _host_of(target: StorePath) -> str:
    """Name the machine, if the same path is another file on another one."""
    if not isinstance(target, LocalPath):
        return ""
    return "" if mount_of(target.path).is_on_a_network else socket.gethostname()
