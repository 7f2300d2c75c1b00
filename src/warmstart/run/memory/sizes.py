"""How much shared memory a job's snapshots need, and what to say when there is less."""

from __future__ import annotations

import errno
import math
import shutil
from typing import Any, NamedTuple

from warmstart import log
from warmstart.core.bases import Sharded
from warmstart.core.limits import MIB
from warmstart.errors import Error, listing
from warmstart.frameworks.contents import Contents, Kind, is_a
from warmstart.memory import room
from warmstart.ranks.neighbours import Nodes
from warmstart.saving.content import Content
from warmstart.saving.own_share import held_bytes, total_bytes_of, whole_bytes_of
from warmstart.series import memory_folder
from warmstart.series.memory_folder import MemoryFolder

_MARGIN = 1.05


class Need(NamedTuple):
    """Of one rank, for one snapshot."""

    own_bytes: int
    neighbours_bytes: int = 0


def need_of(content: Content, nodes: Nodes, rank: int) -> Need:
    """Whole tensors are taken for replicas, which the ranks of a node share out."""
    whole_bytes = whole_bytes_of(content)
    own_bytes = total_bytes_of(content) - whole_bytes + whole_bytes // len(nodes.beside(rank))
    if len(nodes.members) == 1:
        return Need(own_bytes)
    sharded = [each for each in content.layout.entries.values() if type(each.base) is Sharded]
    without_replicas = [each for each in sharded if held_bytes(each) * len(nodes.leaders) < 2 * each.nbytes]
    return Need(own_bytes, sum(map(held_bytes, without_replicas)))


def check_before_training(state: Any, folder: MemoryFolder, nodes: Nodes, rank: int) -> None:
    """Go by the arrays that the state has so far. The size that is named allows for a new optimizer's moments."""
    contents, ranks_here = Contents(state), len(nodes.beside(rank))
    arrays = {id(each): each for each in [*contents.values(Kind.FLOATS, Kind.ARRAY), *contents.parameters().values()]}
    sure_bytes = sum(_node_bytes(each, ranks_here) for each in arrays.values())
    if 2 * sure_bytes > _room_for(folder):
        optimizers = contents.values(Kind.OPTIMIZER)
        trained = [each for optimizer in optimizers for group in optimizer.param_groups for each in group["params"]]
        moments_bytes = 2 * sum(_node_bytes(each, ranks_here) for each in trained)
        has_neighbours = len(nodes.members) > 1 and any(hasattr(each, "_local_tensor") for each in trained)
        raise too_little(folder, (4 if has_neighbours else 2) * (sure_bytes + moments_bytes))


def _node_bytes(array: Any, ranks_here: int) -> int:
    if is_a(array, "jax", "Array"):
        return int(array.nbytes) if array.is_fully_addressable and not array.is_deleted() else 0
    try:
        if not hasattr(array, "_local_tensor"):
            return int(array.nbytes)
        return int(min(array._local_tensor.numel() * ranks_here, array.numel()) * array.element_size())
    except (RuntimeError, ValueError):  # a sparse tensor, or one yet to be made
        return 0


def check_memory_for(more_bytes: int) -> None:
    """A file system in memory may be larger than the job's control group, whose limit is met with a kill."""
    if more_bytes > 16 * MIB and more_bytes > room.available_bytes():
        raise OSError(errno.ENOSPC, "No memory is left")


def _room_for(folder: MemoryFolder) -> int:
    return min(shutil.disk_usage(memory_folder.ROOT).free, room.available_bytes()) + folder.nbytes()


def too_little(folder: MemoryFolder, node_bytes: int) -> Error:
    wanted_mb = math.ceil(_MARGIN * node_bytes / 1e6) + 1
    text = (
        f"memory_every needs {log.size(wanted_mb * 1e6)} of shared memory on this machine, and {memory_folder.ROOT} "
        f"has room for {log.size(_room_for(folder))}. Give it more, as with `docker run --shm-size={wanted_mb}m` or an "
        "emptyDir of the medium Memory in Kubernetes, or leave memory_every out."
    )
    if others := memory_folder.other_runs(folder):
        text += f" It also has the snapshots of {listing(others)}, which `warmstart prune` frees."
    return Error(text)
