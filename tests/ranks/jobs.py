"""What each rank does in test_ranks.py: torchrun jobs.py NAME FOLDER."""

import copy
import errno
import os
import pathlib
import sys
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support import assert_same, flip
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import warmstart as ws
import warmstart.dcp
from warmstart.engine.read_ways import Ways


def build(seed, parallel="fsdp"):
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Embedding(7, 8), nn.Linear(8, 16), nn.Dropout(0.2), nn.Linear(16, 8), nn.Linear(8, 7), nn.Linear(7, 1)
    )
    model[4].weight = model[0].weight
    if parallel == "2d":
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        parallelize_module(model, mesh["tp"], {"1": ColwiseParallel(), "3": RowwiseParallel()})
        fully_shard(model, mesh=mesh["dp"])
    elif parallel == "fsdp":
        fully_shard(model, mesh=init_device_mesh("cpu", (SIZE,)))
    elif parallel == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    torch.manual_seed(seed + 100 * RANK)
    return {"model": model, "optim": torch.optim.AdamW(model.parameters(), foreach=False), "rng": ws.RandomState()}


def train(state, steps=3):
    losses = []
    for _ in range(steps):
        state["optim"].zero_grad()
        (loss := state["model"](torch.randint(7, (4,))).square().mean()).backward()
        state["optim"].step()
        losses.append(loss.item())
    return losses


def gathered(state):
    def whole(tensor):
        return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()

    return {
        name.removeprefix("module."): {
            "value": whole(p),
            **{key: whole(x) for key, x in state["optim"].state[p].items()},
        }
        for name, p in state["model"].named_parameters()
    }


def save_on_four(folder):
    state = build(0)
    train(state)
    ws.save(state, folder / "fsdp", group=WORLD)
    ws.save_async(state, folder / "background", group=WORLD, overlap=True, compress=True)
    truth = gathered(state)
    losses = train(state)  # the job's own collectives, beside the background save
    for name, parallel in (("fsdp", "fsdp"), ("background", "fsdp"), ("fsdp", "2d"), ("fsdp", "ddp")):
        other = build(1, parallel)
        ws.restore(other, folder / name, group=WORLD)
        assert_same(gathered(other), truth)
        assert parallel != "fsdp" or train(other) == losses
        if parallel != "fsdp":
            ws.save(other, folder / parallel, group=WORLD)
    with pytest.raises(ws.UnsupportedError, match="group="):
        ws.save(state, folder / f"alone{RANK}")

    mesh, values = init_device_mesh("cpu", (2, 2)), torch.arange(35.0).view(5, 7)
    layouts = [(Shard(0), Shard(1)), (Shard(1), Shard(1)), (Replicate(), Shard(0)), (Replicate(), Replicate())]
    ws.save([distribute_tensor(values, mesh, each) for each in layouts], folder / "layouts", group=WORLD)
    blanks = [distribute_tensor(values * 0, mesh, each) for each in layouts[::-1]]
    assert_same([each.full_tensor() for each in ws.restore(blanks, folder / "layouts", group=WORLD)], [values] * 4)

    ws.save({f"w{at}": torch.full((5000,), at) for at in range(8)}, folder / "replicated", group=WORLD)
    ws.save({"stage": {f"layer{RANK}": torch.tensor(RANK)}}, folder / "pipeline", group=WORLD)
    assert (
        ws.restore({"stage": {f"layer{RANK}": None}}, folder / "pipeline", group=WORLD)["stage"][f"layer{RANK}"] == RANK
    )
    ws.save(large(), folder / "large", group=WORLD)
    if RANK == 0:
        ws.save(truth, folder / "truth")


def strided(folder):
    """transformers shards a fused weight so: each rank holds a stripe of every part."""
    mesh = init_device_mesh("cpu", (2, 2))
    layouts = [
        (_StridedShard(0, split_factor=2), Replicate()),
        (Shard(0), _StridedShard(1, split_factor=3)),
        (_StridedShard(0, split_factor=2), Shard(0)),
        (_StridedShard(0, split_factor=3), _StridedShard(1, split_factor=2)),
    ]
    for shape in ((12, 12), (13, 7)):
        values = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        saved = [distribute_tensor(values, mesh, each, src_data_rank=None) for each in layouts]
        for save in (ws.save, lambda *args, group: ws.save_async(*args, group=group).result()):
            save(saved, folder / "strided", group=WORLD)
            assert_same(ws.load(folder / "strided"), [values] * 4)
            dist.barrier()
        for dtype in (torch.float32, torch.float16):
            wanted = [distribute_tensor(values.to(dtype), mesh, each, src_data_rank=None) for each in layouts[::-1]]
            blanks = copy.deepcopy(wanted)
            for each in blanks:
                each.to_local().zero_()
            ws.restore(blanks, folder / "strided", group=WORLD, cast=True)
            assert_same([each.to_local() for each in blanks], [each.to_local() for each in wanted])


def large():
    return [
        distribute_tensor(torch.arange(3e6).view(3000, -1) + at, init_device_mesh("cpu", (SIZE,)), [Shard(0)])
        for at in range(3)
    ]


def reshard(folder):
    for name in ("fsdp", "2d", "ddp"):
        state = build(2)
        with pytest.warns(UserWarning, match=f"4 ranks and is restored on {SIZE}"):
            ws.restore(state, folder / name, group=WORLD)
        assert_same(gathered(state), ws.load(folder / "truth"))
    blanks = [each * 0 for each in large()]
    with mock.patch.object(Ways, "carry_out_all", autospec=True, side_effect=Ways.carry_out_all) as carried_out:
        ws.restore(blanks, folder / "large", group=WORLD)
    read_bytes = sum(read.nbytes for call in carried_out.call_args_list for read in call.args[1])
    assert 1 <= read_bytes / sum(each.to_local().nbytes for each in blanks) <= 1.2
    assert_same([each.to_local() for each in blanks], [each.to_local() for each in large()])


def failures(folder):
    state = build(0)
    train(state)
    with ws.Run(folder / "run", state, keep=ws.keep.last(2), group=WORLD) as run:
        for step in (1, 2, 3):
            run.save(step)
            truth = gathered(state) if step < 3 else truth  # noqa: F821
            train(state)
        run.wait()
        state["bad"] = print if RANK == 1 else None
        with pytest.raises(ws.UnsupportedError, match="bad"):
            run.save(4).result()
        with pytest.raises(ws.UnsupportedError, match="rank 1: .*bad"):
            ws.save(state, folder / "never", group=WORLD)
        del state["bad"]
        with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="rank 1: .*No space") as caught:
            if RANK == 1:
                patch.setattr(os, "pwrite", lambda *args: (_ for _ in ()).throw(OSError(errno.ENOSPC, "No space")))
            run.save(4).result()
        assert caught.value.errno == errno.ENOSPC
    dist.barrier()
    assert run.folders() == {"step-000002": "committed", "step-000003": "committed"} and not (folder / "never").exists()
    if RANK == 0:
        flip(max((folder / "run/step-000003").glob("rank-00001-*")), -1)
    dist.barrier()
    other = build(1)
    with ws.Run(folder / "run", other, group=WORLD) as run, pytest.warns(UserWarning, match="passed over"):
        assert run.resume() == 2
    assert_same(gathered(other), truth)
    changed = {**other, **({"extra": 1} if RANK else {})}
    with pytest.raises(ws.MismatchError, match="rank 1: ") as caught:
        ws.restore(changed, run.path(2), group=WORLD)
    assert caught.value.report == ws.match(changed, folder / "run", group=WORLD)
    assert caught.value.report.missing == ["extra"] * RANK


def through_dcp(folder):
    def state_dict(state):
        return dict(zip(("model", "optim", "extra"), (*get_state_dict(state["model"], state["optim"]), {"step": 0})))

    state = build(0)
    train(state)
    saved = {**state_dict(state), "extra": {"step": 7}}
    dcp.save(saved, checkpoint_id=folder / "stock")
    dcp.save(saved, storage_writer=ws.dcp.StorageWriter(folder / "ours"))
    dcp.async_save(saved, storage_writer=ws.dcp.StorageWriter(folder / "ours")).result()
    for name in ("ours", "stock"):
        other = build(1)
        blank = state_dict(other)
        dcp.load(blank, storage_reader=ws.dcp.StorageReader(folder / name))
        assert blank["extra"] == {"step": 7}
        assert_same(gathered(other), gathered(state))
        other = build(2)
        ws.restore({"model": other["model"], "optim": other["optim"], "extra": {}}, folder / name, group=WORLD)
        assert_same(gathered(other), gathered(state))
    truth = gathered(state)
    if RANK == 0:
        ws.save(truth, folder / "truth")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    RANK, SIZE, WORLD = dist.get_rank(), dist.get_world_size(), dist.group.WORLD
    warnings.filterwarnings("error", "warmstart")
    for job in sys.argv[1].split(","):
        globals()[job](pathlib.Path(sys.argv[2]))
    dist.barrier()
    dist.destroy_process_group()
