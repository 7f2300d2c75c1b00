"""What each of four ranks does in test_foreign_folders.py."""

import pathlib
import random

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support import assert_same, ranks, zero_job
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import warmstart as ws

WRITERS = {
    "by rank": lambda folder: {"checkpoint_id": folder, "use_collectives": False},
    "zstd": lambda folder: {"storage_writer": dcp.FileSystemWriter(folder, _extensions=[ZStandard()])},
    "safetensors": lambda folder: {
        "storage_writer": dcp.FileSystemWriter(folder, serialization_format=SerializationFormat.SAFETENSORS)
    },
    "hugging face": lambda folder: {"storage_writer": dcp.HuggingFaceStorageWriter(folder, save_distributed=True)},
}


def save_per_rank(state, folder, kind="model"):
    torch.save(state, f"{folder}/{kind}_world_size_4_rank_{dist.get_rank()}.pt")
    dist.barrier()


def random_placements(folder, layout, seed):
    rng, mesh = random.Random(seed), init_device_mesh("cpu", (2, 2))
    torch.manual_seed(seed)
    whole = {f"w{at}": torch.rand(rng.randint(1, 9), rng.randint(1, 9)) for at in range(12)}
    choices = [Shard(0), Shard(1), Replicate()]
    state = {name: distribute_tensor(each, mesh, rng.choices(choices, k=2)) for name, each in whole.items()}
    rest = {"buffer": torch.arange(3)} if layout == "hugging face" else {"buffer": torch.arange(3), "step": 7}
    if layout == "per rank":
        save_per_rank(state | rest, folder)
    else:
        dcp.save(state | rest, **WRITERS[layout](folder))
    tree = ws.load(folder, at="model" if layout == "per rank" else None)
    assert_same({name: tree[name] for name in sorted(tree)}, dict(sorted((whole | rest).items())))
    assert not ws.open(folder).details.get("per_rank_state")


def tensor_parallel_fsdp(folder):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(6, 10), torch.nn.Linear(10, 7))
    whole = {name: each.clone() for name, each in model.state_dict().items()}
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    parallelize_module(model, mesh["tensor"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    save_per_rank(fully_shard(model, mesh=mesh["data"]).state_dict(), folder)
    assert_same(dict(ws.load(folder)["model"]), whole)


def own_state(folder, layout):
    state = {"seed": torch.tensor([dist.get_rank()]), "position": 10 * dist.get_rank()}
    if layout == "per rank":
        save_per_rank(state, folder, "extra_state")
    else:
        dcp.save({"extra_state": state}, **WRITERS[layout](folder))
    live = {"seed": torch.tensor([-1]), "position": -1}
    assert_same(ws.restore(live, folder, at="extra_state", group=dist.group.WORLD), state)


def zero_into_fsdp(folder):
    model = fully_shard(zero_job.Net(), mesh=init_device_mesh("cpu", (4,)))
    optimizer = zero_job.optimizer_for(model)
    ws.restore({"model": model, "optim": optimizer}, folder, group=dist.group.WORLD)
    model(zero_job.batch(3)).backward()
    optimizer.step()
    for name, tensor in torch.load(pathlib.Path(folder, "right.pt"))["next weights"].items():
        torch.testing.assert_close(model.get_parameter(name).full_tensor(), tensor, atol=1e-3, rtol=0)


if __name__ == "__main__":
    ranks.serve(globals())
