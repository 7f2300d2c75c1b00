"""Notices a model that trains on after only some of its replicas were restored.

When one rank restores without `group`, nothing shows whether the others will too, or whether it only wants to evaluate.
So each leaves a note in the job's store. Once the replicas have averaged their gradients, each looks for its
neighbour's note. An array that JAX has spread over all hosts is of no use to one, so there the hosts wait for each
other.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from dataclasses import dataclass
from typing import Any

import xxhash

from warmstart.core.index import Index
from warmstart.core.job import is_a_jax_host, ranks_in_job, torch_distributed
from warmstart.errors import Error
from warmstart.frameworks.arrays import for_type, is_a
from warmstart.frameworks.plan.plan import Plan
from warmstart.frameworks.plan.records import Stage
from warmstart.frameworks.torch.job_store import shared_store, this_attempt
from warmstart.frameworks.torch.replicas import AfterNextAverage
from warmstart.ranks.coordinator import SOLO, Coordinator
from warmstart.ranks.groups import coordinator_for
from warmstart.restoring.planning import live_array
from warmstart.runtime.ddp import all_wrappers, when_wrapped

_SAMPLE = 256  # elements of each parameter


@dataclass(slots=True)
class ReplicaVerdict:
    """Keeps the error for a Run, so that it comes from the Run's own calls and no step is saved after it."""

    error: Error | None = None
    is_seen: bool = False

    def check(self) -> None:
        if self.error is not None:
            self.is_seen = True
            raise self.error


@dataclass(frozen=True, slots=True)
class _Restore:
    name: str
    note: str  # is equal on ranks that have restored the same step
    members: tuple[int, ...]
    verdict: ReplicaVerdict | None


_watches: weakref.WeakKeyDictionary[Any, tuple[str, AfterNextAverage]] = weakref.WeakKeyDictionary()


def watch_replicas(plan: Plan, index: Index, coordinator: Coordinator, verdict: ReplicaVerdict | None) -> None:
    """Call this before the weights change. The error goes to `verdict`, or else is raised by that backward pass."""
    if coordinator is SOLO and is_a_jax_host():
        _meet_the_other_hosts(plan, index)
    dist = torch_distributed()
    if dist is None or coordinator.size == dist.get_world_size():
        return
    arrays = [each.live for each in plan.pairings if each.saved is not None and not plan.ignores(each.name, each.saved)]
    tensors = [array for array in arrays if is_a(type(array), "torch", "Tensor")]
    if not tensors:
        return
    step = index.details.step
    restore = _Restore(index.name, "a file" if step is None else f"step {step}", coordinator.members, verdict)
    with contextlib.suppress(RuntimeError):  # the store has gone with its host, and so has the job's training
        this_attempt()  # so that every rank knows of a restart before the first save
        shared_store(dist.group.WORLD).set(_key(dist.get_rank(), restore.note), "")
    wrappers = _wrappers_over(tensors)
    for wrapper in wrappers:
        _watch(wrapper, restore, _sample_of(wrapper))
    if not wrappers and any(call.stage is Stage.OPTIMIZERS for call in plan.calls):
        # A wrapper that is made later gives every replica rank 0's weights, and not its optimizer's state.
        trained = next((tensor for tensor in tensors if tensor.requires_grad), None)
        if trained is not None:
            when_wrapped(trained, functools.partial(_watch_if_over, id(trained), restore))


def _meet_the_other_hosts(plan: Plan, index: Index) -> None:
    from warmstart.frameworks.jax.arrays import ADAPTER

    arrays = map(live_array, plan.records)
    meshes = {ADAPTER.mesh_of(array, {}) for array in arrays if for_type(type(array)) is ADAPTER}
    if tuple(range(ranks_in_job())) not in meshes:
        return
    with (hosts := coordinator_for("jax", own_lane=True)).together("restore of arrays that span all hosts"):
        if len(set(hosts.gather(index.details.step, int | None))) > 1:
            raise Error(
                f"the hosts restore different steps, such as {index.name}, into arrays that span them all. Pass "
                "group='jax' on every host."
            )


def _key(rank: int, note: str) -> str:
    return f"restored/{rank}/{note}"


def _wrappers_over(tensors: list[Any]) -> list[Any]:
    """The tensors of a state_dict are not the parameters themselves, but have their memory."""
    from warmstart.frameworks.torch.tensors import identity

    filled = set(map(identity, tensors))
    return [wrapper for wrapper in all_wrappers() if not filled.isdisjoint(map(identity, wrapper._module_parameters))]


def _watch_if_over(parameter_id: int, restore: _Restore, wrapper: Any) -> bool:
    if is_over := parameter_id in map(id, wrapper._module_parameters):
        _watch(wrapper, restore, "")
    return is_over


def _watch(wrapper: Any, restore: _Restore, before: str) -> None:
    if wrapper in _watches:  # it has not trained since an earlier restore, which this one may undo
        before, earlier = _watches.pop(wrapper)
        earlier.cancel()
    if not set(torch_distributed().get_process_group_ranks(wrapper.process_group)) <= {*restore.members}:
        _watches[wrapper] = before, AfterNextAverage(wrapper, functools.partial(_check, restore))


def _check(restore: _Restore, wrapper: Any) -> None:
    before, _ = _watches.pop(wrapper)
    dist = torch_distributed()
    replicas = dist.get_process_group_ranks(wrapper.process_group)
    neighbour = replicas[(wrapper.process_group.rank() + 1) % len(replicas)]
    if shared_store(dist.group.WORLD).check([_key(neighbour, restore.note)]) or _sample_of(wrapper) == before:
        return
    error = Error(
        f"rank {dist.get_rank()} restored {restore.name} into a DistributedDataParallel model, and rank {neighbour} "
        "has trained on without restoring the same, so the replicas differ. Make the same call on every rank, with "
        "group=torch.distributed.group.WORLD."
    )
    if restore.verdict is None:
        raise error
    restore.verdict.error = error


def _sample_of(wrapper: Any) -> str:
    """Hash enough of the weights to tell whether restores have left them as they were."""
    hasher = xxhash.xxh3_64()
    for parameter in wrapper._module_parameters:
        flat = parameter.detach().reshape(-1)
        hasher.update(repr(flat[:: len(flat) // _SAMPLE + 1].tolist()).encode())
    return hasher.hexdigest()
