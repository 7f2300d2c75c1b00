"""What each of four ranks does in test_job_state.py."""

import contextlib
import functools
import warnings

import pytest
import torch
import torch.distributed as dist
from support import ranks
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DeviceMesh

import warmstart as ws

ACCUMULATED = 3


@functools.cache
def group_of(size):
    return dist.group.WORLD if size == ranks.SIZE else dist.new_group(range(size))


@functools.cache
def mesh_of(size, is_hybrid):
    if is_hybrid:
        return DeviceMesh("cpu", [[0, 1], [2, 3]], mesh_dim_names=("replicas", "shards"))
    return DeviceMesh.from_group(group_of(size), "cpu")


def train(folder, kind, stop, size=ranks.SIZE):
    """Every micro-batch has the same twelve rows on any number of ranks. Give the weights, on the ranks that train."""
    group, rank = group_of(size), dist.get_rank()
    if rank >= size:
        return None
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1))
    if kind.startswith("ddp"):
        model = nn.parallel.DistributedDataParallel(model, process_group=group, find_unused_parameters=True)
    else:
        fully_shard(model, mesh=mesh_of(size, is_hybrid=kind == "hsdp unsynced"))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    with warnings.catch_warnings(), ws.Run(folder, {"model": model, "optim": optimizer}, group=group) as run:
        warnings.simplefilter("ignore")
        for step in run.loop(stop):
            is_last = (step + 1) % ACCUMULATED == 0
            if kind == "fsdp unsynced":
                model.set_requires_gradient_sync(is_last)
            elif kind == "hsdp unsynced":
                model.set_requires_all_reduce(is_last)
            rows = torch.randn(12, 4, generator=torch.Generator().manual_seed(step))[rank::size]
            with model.no_sync() if kind == "ddp unsynced" and not is_last else contextlib.nullcontext():
                model(rows).square().mean().backward()
            if is_last:
                optimizer.step()
                optimizer.zero_grad()
    weights = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in model.parameters()]
    return torch.cat([each.detach().flatten() for each in weights])


def pending_gradients(folder, kind, size):
    unbroken = train(f"{folder}/unbroken", kind, 6)
    train(f"{folder}/run", kind, 5)
    resumed = train(f"{folder}/run", kind, 6, size)
    if resumed is not None:
        tolerance = 0 if size == ranks.SIZE else 1e-6
        torch.testing.assert_close(resumed, unbroken, rtol=0, atol=tolerance)
    dist.barrier()


def own_generators(folder, saving_size):
    rank, group = dist.get_rank(), group_of(saving_size)
    torch.manual_seed(rank)
    if rank < saving_size:
        with ws.Run(folder, {"w": torch.zeros(2)}, group=group) as run:
            run.save(1)
    else:
        torch.manual_seed(100 + rank)
    expected = torch.rand(2)
    dist.barrier()
    torch.manual_seed(100 + rank)
    with warnings.catch_warnings(), ws.Run(folder, {"w": torch.zeros(2)}, group=dist.group.WORLD) as run:
        warnings.simplefilter("error")
        run.resume()
        dist.all_gather_object(draws := [None] * dist.get_world_size(), torch.rand(2).tolist())
        assert (draws[rank] == expected.tolist()) == (rank < saving_size) and draws.count(draws[rank]) == 1
        ws.load(folder)


def leaving_early(folder, odd_one):
    state, is_odd = {"w": torch.zeros(2)}, dist.get_rank() == 2
    with ws.Run(folder, state, every=2, group=dist.group.WORLD) as run:
        for step in run.loop(100):
            state["w"] += float("nan") if is_odd and odd_one == "is not finite" and step == 2 else 1
            if step == 2 + (is_odd and odd_one == "goes further"):
                break
    assert run.steps() == ([2] if odd_one else [2, 3])


def diverging(folder):
    def job(shift):
        state = {"w": torch.zeros(2)}
        with contextlib.suppress(MemoryError), ws.Run(folder, state, every=2, group=dist.group.WORLD) as run:
            for step in run.loop(100):
                if step == 3:
                    raise MemoryError
                dist.all_reduce(update := torch.full((2,), 1.0 + shift * (dist.get_rank() == 3)))
                state["w"] += update
        dist.barrier()

    job(0)
    with pytest.warns(ws.DivergenceWarning) if dist.get_rank() == 0 else contextlib.nullcontext():
        job(1)


if __name__ == "__main__":
    ranks.serve(globals())
