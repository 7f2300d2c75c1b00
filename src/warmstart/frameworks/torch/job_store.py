"""Our part of the store through which torch's process groups were made. It can be imported without torch."""

from __future__ import annotations

import os
import secrets
import sys
from typing import Any

_IMPORT = secrets.token_hex(8)  # workers that are forked from one parent share it


def shared_store(group: Any) -> Any:
    """torchrun's store outlives its workers, so this may hold what they wrote before a restart."""
    dist = sys.modules["torch.distributed"]
    return dist.PrefixStore("warmstart", dist.distributed_c10d._get_process_group_store(group))


def this_attempt() -> str:
    """Give a prefix for keys that no worker wrote before a restart.

    Each node counts only the restarts that its own workers caused, so the ranks keep a count in the store. A rank that
    finds its place in the present attempt taken begins the next. One that had no place in the last attempt is given
    that one until another rank comes, so whoever waits for others asks again.
    """
    dist = sys.modules["torch.distributed"]
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True" or not dist.is_initialized():
        return "0"
    store = dist.PrefixStore(f"of {dist.get_world_size()}", shared_store(dist.group.WORLD))
    least = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"))
    me = f"{_IMPORT} {os.getpid()}"
    while True:
        number = int(store.compare_set("attempt", "", str(least)))
        place = f"attempt {number}/rank {dist.get_rank()}"
        if number >= least and store.compare_set(place, "", me).decode() == me:
            return f"{number} of {dist.get_world_size()}"
        store.compare_set("attempt", str(number), str(max(number + 1, least)))
