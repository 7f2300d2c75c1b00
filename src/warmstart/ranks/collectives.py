"""Tells how far a rank has come in its job: torch counts the collectives of each process group."""

from __future__ import annotations

import contextlib
import json
import sys
import weakref
from typing import Any

from warmstart.core.job import torch_distributed

Counts = dict[str, int]  # by process group
WORLD = "world"

_in_doubt: weakref.WeakSet[Any] = weakref.WeakSet()  # jobs, by their default groups


def collectives_so_far(group_name: str | None) -> Counts:
    """Count for the whole job, its device meshes and one more group. Others may belong to background threads."""
    dist, counts = torch_distributed(), Counts()
    for group in _groups(dist) if dist else ():
        is_world = group is dist.group.WORLD
        if is_world or group.group_name == group_name or group.group_desc.startswith("mesh_"):
            name = WORLD if is_world else f"{group.group_name} of rank {dist.get_global_rank(group, 0)}"
            with contextlib.suppress(RuntimeError):  # not every backend counts
                counts[name] = group._get_sequence_number_for_group()
    return counts


def _groups(dist: Any) -> list[Any]:
    return list(dist.distributed_c10d._world.pg_map)


def counts_only_collectives() -> bool:
    """Tell whether the counts are known to leave out messages between two ranks, of which each has its own number.

    This reads torch's flight recorders, which takes a tenth of a second.
    """
    dist = torch_distributed()
    if dist.group.WORLD not in _in_doubt:
        backends = {id(each): each for group in _groups(dist) for each in map(group._get_backend, group._device_types)}
        gloos = [backend for backend in backends.values() if backend.name() == "gloo"]
        counted = sum(backend._get_sequence_number_for_group() for backend in gloos)
        recorded = max((entry["record_id"] + 1 for entry in _records("_dump_fr_trace_json")), default=0)
        has_gloo_sent = counted > recorded  # it counts such messages, and records none
        has_nccl_sent = any(entry.get("p2p_seq_id") for entry in _records("_dump_nccl_trace_json"))
        if has_gloo_sent or has_nccl_sent or any(each.name() not in ("gloo", "nccl") for each in backends.values()):
            _in_doubt.add(dist.group.WORLD)
    return dist.group.WORLD not in _in_doubt


def _records(function: str) -> list[dict[str, Any]]:
    dump = getattr(sys.modules["torch"]._C._distributed_c10d, function, None)
    return [] if dump is None else list(json.loads(dump()).get("entries", ()))
