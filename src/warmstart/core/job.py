"""Where this process stands in a job of several, whether or not a call was given its `group`."""

from __future__ import annotations

import os
import sys
from typing import Any

from warmstart.runtime.forking import inherited_jobs


def _joined() -> Any:
    dist = sys.modules.get("torch.distributed")
    is_joined = dist is not None and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    return dist if is_joined else None


def torch_distributed() -> Any:
    """Give the module torch.distributed if this process is one of several ranks, and not just a rank's child."""
    dist = _joined()
    return None if dist is None or dist.group.WORLD in inherited_jobs else dist


def _hosts() -> Any:
    hosts = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    return hosts if hosts is not None and hosts.num_processes > 1 else None


def is_a_jax_host() -> bool:
    """Tell whether this process is one of several in jax.distributed, and can still reach them."""
    hosts = _hosts()
    return hosts is not None and hosts.client is not None and hosts.client not in inherited_jobs


def _place_in_job() -> tuple[int, int]:
    if dist := _joined():
        return int(dist.get_rank()), int(dist.get_world_size())
    if (hosts := _hosts()) is not None:
        return int(hosts.process_id), int(hosts.num_processes)
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")  # before the ranks have joined
    return (int(rank), int(size)) if rank.isdecimal() and size.isdecimal() else (0, 1)


def rank_in_job() -> int | None:
    """Give this process's number in the whole job, or None if it is alone."""
    rank, size = _place_in_job()
    return rank if size > 1 else None


def ranks_in_job() -> int:
    return _place_in_job()[1]
