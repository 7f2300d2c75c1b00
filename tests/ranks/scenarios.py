"""What each of four ranks does in test_meshes.py."""

import contextlib
import functools
import itertools
import os
import pathlib
import random
import time
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support import assert_same, flip, ranks
from support.restoring import Meddler
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DeviceMesh, DTensor, Replicate, Shard, distribute_tensor

import warmstart as ws
import warmstart.dcp


@functools.cache
def mesh_of(order, shape):
    return DeviceMesh("cpu", torch.tensor(order).view(shape), mesh_dim_names=tuple("abc"[: len(shape)]))


@functools.cache
def group_of(*members):
    return dist.new_group(list(members))


def world():
    return dist.group.WORLD


def spread(values, mesh, rng):
    choices = [Replicate(), *map(Shard, range(values.ndim))]
    return distribute_tensor(values, mesh, [rng.choice(choices) for _ in range(mesh.ndim)], src_data_rank=None)


def random_mesh(rng):
    """Give a mesh over all ranks, this rank's of several sub-meshes, or one that leaves ranks out."""
    order = rng.choice([(0, 1, 2, 3), (0, 2, 1, 3)])
    kind = rng.choice(["all", "sub", "sub", "some"])
    if kind == "some":
        return mesh_of(members := rng.choice([(0, 1), (1, 3), (1, 2, 3), (2,)]), (len(members),))
    mesh = mesh_of(order, rng.choice([(2, 2), (2, 2), (4, 1), (2, 1, 2)]))
    return mesh if kind == "all" else mesh[rng.choice(mesh.mesh_dim_names)]


def random_meshes(folder, seed):
    """The right values are torch's own: the same whole tensor, distributed with the new placements."""
    rng, saved, wanted = random.Random(seed), {}, {}
    for name in map(str, range(rng.randint(1, 6))):
        mesh, shape = random_mesh(rng), [rng.randint(1, 7) for _ in range(rng.randint(1, 3))]
        differs = rng.random() < 0.7
        stage = int(mesh.mesh.min()) if differs else 0
        values = torch.randn(shape, generator=torch.Generator().manual_seed(100 * seed + 10 * int(name) + stage))
        saved[name] = spread(values, mesh, rng)
        wanted[name] = spread(values, mesh if differs else random_mesh(rng), rng)
    blanks = {name: each.clone() for name, each in wanted.items()}
    for each in blanks.values():
        each.to_local().zero_()
    if seed % 2:
        ws.save(saved, folder, group=world(), compress=rng.random() < 0.3)
        ws.restore(blanks, folder, group=world())
    else:
        with ws.Run(folder, saved, group=world(), keep=ws.keep.last(1)) as run:
            for step in (1, 2, 3):  # the later ones link
                run.save(step)
            run.state = blanks
            assert run.resume() == 3
    assert_same(*({name: each.to_local() for name, each in state.items()} for state in (blanks, wanted)))


def stage_state(seed, axis="b"):
    torch.manual_seed(seed)
    model = fully_shard(torch.nn.Linear(4, 4), mesh=mesh_of((0, 1, 2, 3), (2, 2))[axis])
    optimizer = torch.optim.AdamW(model.parameters())
    if seed:
        model(torch.ones(4)).square().sum().backward()
        optimizer.step()
    return {"model": model, "optim": optimizer}


def locals_of(state):
    return [
        [each.to_local().detach(), state["optim"].state[each]["exp_avg"].to_local()]
        for each in state["model"].parameters()
    ]


def pipeline_stages(folder):
    saved = stage_state(1 + dist.get_rank() // 2)
    ws.save_async(saved, folder, group=world(), overlap=True).result()
    assert_same(locals_of(ws.restore(stage_state(0), folder, group=world())), locals_of(saved))


def stages_on_other_submeshes(folder, how):
    ws.save(stage_state(1 + dist.get_rank() // 2), folder, group=world())
    pair, blank = (
        (group_of(0, 1), group_of(2, 3))[dist.get_rank() // 2],
        stage_state(0, "a" if how == "crossed" else "b"),
    )
    warnings.simplefilter("ignore")
    with pytest.raises((ws.MismatchError, dcp.CheckpointException), match="each of several sub-meshes"):
        if how == "dcp":
            dcp.load({"model": blank["model"].state_dict()}, storage_reader=ws.dcp.StorageReader(folder))
        else:
            ws.restore(blank, folder, group={"crossed": world(), "fewer": pair, "alone": None}[how])
    assert not blank["optim"].state


def equal_submeshes(folder):
    ws.save(saved := stage_state(1), folder, group=world())
    assert not ws.open(folder).details["per_rank_state"]
    assert_same(ws.load(folder)["model"]["weight"], saved["model"].weight.full_tensor().detach())


def sharded_on_some_ranks_only(folder):
    def state(value):
        tensor, mesh = torch.full((4,), value), mesh_of((0, 1, 2, 3), (2, 2))["b"]
        return {"w": distribute_tensor(tensor, mesh, [Shard(0)], src_data_rank=None) if is_first else tensor}

    is_first = dist.get_rank() < 2
    ws.save(state(float(is_first) + 1), folder, group=world())
    restored = ws.restore(state(0.0), folder, group=world())["w"]
    assert (restored.to_local() if is_first else restored).tolist() == ([2.0] * 2 if is_first else [1.0] * 4)


def golden_stages(folder):
    pair, values = group_of(0, 1), torch.arange(15.0).reshape(5, 3)
    own_mesh, both = mesh_of((0, 1, 2, 3), (4, 1))["b"], mesh_of((0, 1), (2,))
    if dist.get_rank() < 2:
        state = {
            "stage": DTensor.from_local(torch.full((2,), -1.0), own_mesh, [Shard(0)]),
            "sharded": distribute_tensor(values * 0, both, [Shard(1)], src_data_rank=None),
        }
        ws.restore(state, folder, group=pair)
        assert state["stage"].to_local().tolist() == [dist.get_rank()] * 2
        assert_same(state["sharded"].full_tensor(), values)


def overlapping_subgroups(folder):
    subgroups = [(0, 1), (1, 2), (1, 2, 3), (3,)]
    for members, group in [(members, group_of(*members)) for members in subgroups]:
        if dist.get_rank() in members:
            ws.save({"rank": dist.get_rank()}, f"{folder}/{members}", group=group)
            assert ws.restore({"rank": -1}, f"{folder}/{members}", group=group) == {"rank": dist.get_rank()}


def two_runs_at_once(folder):
    states = [{"w": torch.zeros(count)} for count in (100_000, 1)]
    with contextlib.ExitStack() as held:
        runs = [held.enter_context(ws.Run(f"{folder}/{at}/run", states[at], group=world())) for at in (0, 1)]
        for step, at in itertools.product(range(4), (0, 1)):
            states[at]["w"].fill_(100 * step + 10 * at + dist.get_rank())
            runs[at].save(step)
            ws.save_async(step, f"{folder}/plain", group=world())
        for step, at in itertools.product(range(4), (0, 1)):
            ws.restore(states[at], runs[at].path(step), group=world())
            assert (states[at]["w"] == 100 * step + 10 * at + dist.get_rank()).all()


def resume_in_one_read(folder):
    def state_of(values, meddler):
        return {
            "w": distribute_tensor(values, mesh_of((0, 1, 2, 3), (4,)), [Shard(0)], src_data_rank=None),
            "m": meddler,
        }

    def spoil():
        flip(next(pathlib.Path(folder).glob(f"step-*/rank-{dist.get_rank():05}-*")), -1000)

    saved = state_of(torch.arange(400_000.0), Meddler())
    with ws.Run(folder, saved, group=world()) as run:
        run.save(1)
    blank = state_of(torch.zeros(400_000), Meddler(spoil))
    with ws.Run(folder, blank, group=world()) as run:
        assert run.resume() == 1
        assert_same(blank["w"].to_local(), saved["w"].to_local())
        with pytest.raises(ws.CorruptError):
            run.resume()


def different_steps(folder):
    with ws.Run(folder, {"n": 1}, group=world()) as run:
        with pytest.raises(ws.Error, match="rank 0, 1, 2 for the save of step 10; rank 3 for the save of step 11"):
            run.save(10 + (dist.get_rank() == 3)).result()
        run.save(11).result()
    assert run.folders() == {"step-000011": "committed"}


def different_folders(folder, names):
    names = [f"{folder}/{name}" for name in names]
    for name in names:
        ws.save({"w": torch.full((2,), dist.get_rank())}, name, group=world())
    with pytest.raises(ws.Error, match="ranks disagree|one shared folder"):
        ws.save({"w": torch.full((2,), -dist.get_rank())}, names[dist.get_rank() == 3], group=world())
    for name in names:
        assert ws.restore({"w": None}, name, group=world())["w"][0] == dist.get_rank()


def absent_rank(folder, absentee, has_saved_before):
    with ws.Run(folder, {"n": 1}, group=world(), timeout=timedelta(seconds=1)) as run:
        if has_saved_before:
            run.save(1).result()
        if dist.get_rank() != absentee:
            with pytest.raises(ws.Error, match=f"rank {absentee}: no word of the save of step 2 came within 1 s"):
                run.save(2).result()
        dist.barrier()
        run.save(3).result()
    assert run.steps() == [1] * has_saved_before + [3]


def timeout_of_the_group(folder):
    group = dist.new_group(timeout=timedelta(seconds=2))
    if dist.get_rank():
        with pytest.raises(ws.Error, match="rank 0: no word of the save to .* within 2 s"):
            ws.save(1, folder, group=group)
    dist.barrier()


def late_rank(folder):
    with ws.Run(folder, {"n": 1}, group=world(), timeout=2) as run:
        for step in range(3):
            if (step, dist.get_rank()) == (1, 2):
                time.sleep(2.7)
            assert (run.save(step).exception() is None) == (step != 1)
    assert run.steps() == [0, 2]


def missed_plain_save(folder, is_blocking):
    def save(step, how, timeout=60):
        pending = how({"step": step, "rank": dist.get_rank()}, folder, group=group, timeout=timeout)
        return pending and pending.result()

    group, how = dist.new_group(), ws.save if is_blocking else ws.save_async
    save(0, how)
    if dist.get_rank() != 2:
        with pytest.raises(ws.Error, match="rank 2: no word"):
            save(1, how, timeout=0.5)
    dist.barrier()
    if not is_blocking:
        if dist.get_rank() == 2:
            with pytest.raises(ws.Error, match="given up on this save"):
                save(2, how)
        with pytest.raises(ws.Error, match="could mix two steps"):
            save(3 if dist.get_rank() == 2 else 2, how)
        save(3, ws.save)
    save(4, how)
    assert ws.restore({"step": 0, "rank": 0}, folder, group=group) == {"step": 4, "rank": dist.get_rank()}


def skipped_step(folder):
    with ws.Run(folder, {"n": 1}, group=world()) as run:
        for step in range(1, 7):
            if (step, dist.get_rank()) != (2, 1):
                run.save(step).exception()
    assert run.steps() == [1, 5, 6]


def run_started_alone(folder):
    if dist.get_rank() == 0:
        with pytest.raises(ws.Error, match="rank 1, 2, 3: no word"):
            ws.Run(folder, group=world(), timeout=0.2).resume()
    dist.barrier()
    with ws.Run(folder, {"n": 1}, group=world()) as run:
        run.save(1)
    assert run.steps() == [1]


def interrupted_rank(folder):
    def interrupt(*_):
        if dist.get_rank() == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt if dist.get_rank() == 2 else ws.Error):
        ws.save({"w": torch.full((9,), dist.get_rank())}, folder, group=world(), progress=interrupt)
    ws.save("next", folder, group=world())
    assert ws.load(folder) == "next"


def on_a_bucket(url, settings):
    os.environ.update(settings)
    saved = stage_state(1 + dist.get_rank() // 2)
    with ws.Run(url, saved, group=world(), keep=ws.keep.last(1)) as run:
        run.save(1)
        run.save(2)
    with ws.Run(url, stage_state(0), group=world()) as run:
        assert run.resume() == 2 and run.steps() == [2]
    assert_same(locals_of(run.state), locals_of(saved))


def sharded_linear(folder, writer):
    torch.manual_seed(0)
    model = torch.nn.ModuleDict({"lm_head": torch.nn.Linear(8, 32, bias=False), "other": torch.nn.Linear(1, 1)})
    fully_shard(model["lm_head"], mesh=mesh_of((0, 1, 2, 3), (4,)))
    if writer == "dcp":
        dcp.save(model.state_dict(), storage_writer=ws.dcp.StorageWriter(folder))
    else:
        ws.save(model, folder, group=world())


def dcp_with_plan_caching_on_a_subgroup(folder):
    class Failing(ws.dcp.StorageWriter):
        def finish(self, metadata, results):
            raise OSError("killed before the index")

    def save(value, writer):
        state = {"w": distribute_tensor(torch.full((6,), value), mesh, [Shard(0)], src_data_rank=None), "n": value}
        planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
        dcp.save(state, storage_writer=writer(folder), planner=planner, process_group=group)

    mesh, group = mesh_of((1, 2, 3), (3,)), group_of(1, 2, 3)
    if dist.get_rank():
        warnings.simplefilter("ignore")
        save(0.0, dcp.FileSystemWriter)
        save(1.0, ws.dcp.StorageWriter)
        with pytest.raises(dcp.CheckpointException):
            save(2.0, Failing)
        assert_same(ws.load(folder), {"w": torch.full((6,), 1.0), "n": 1.0})
        dist.barrier(group)
        save(3.0, ws.dcp.StorageWriter)
        assert_same(ws.load(folder), {"w": torch.full((6,), 3.0), "n": 3.0})
        assert len(list(pathlib.Path(folder).glob("rank-*"))) == 3


def nan_on_the_last_rank(folder):
    """The second step has one NaN in a tensor of the rank's own, and one in its piece of a sharded tensor."""
    rank, sharded = dist.get_rank(), distribute_tensor(torch.ones(8, 3), mesh_of((0, 1, 2, 3), (4,)), [Shard(0)])
    whole = ws.Lazy("float32", (8, 3), sharded.full_tensor)  # which all ranks must call together
    state = {"own": torch.full([2], float(rank)), "sharded": sharded, "whole": whole}
    with ws.Run(folder, state, group=dist.group.WORLD) as run:
        run.save(1)
        if rank == 3:
            state["own"][0] = sharded.to_local()[1, 1] = torch.nan
        run.save(2)


def built_on_meta(folder, with_hook):
    def job(*, is_first):
        with torch.device("meta"):  # rows that four ranks share unevenly, and of which some get none
            model = torch.nn.Sequential(torch.nn.Linear(3, 6), torch.nn.Linear(6, 2))
        for part in (model[0], model):
            fully_shard(part, mesh=mesh_of((0, 1, 2, 3), (4,)))
        if with_hook:
            model[0].register_load_state_dict_pre_hook(lambda *args: None)
        if is_first:
            model.to_empty(device="cpu")
            for parameter in model.parameters():
                parameter.to_local().detach().normal_()
        return {"model": model, "optim": torch.optim.Adam(model.parameters())}

    def train(state):
        state["model"](torch.ones(2, 3)).square().sum().backward()
        state["optim"].step()
        state["optim"].zero_grad()
        return [parameter.full_tensor() for parameter in state["model"].parameters()]

    unbroken = saved = job(is_first=True)
    train(unbroken)
    for _ in range(2):
        ws.save(saved, folder, group=dist.group.WORLD)
        saved = ws.restore(job(is_first=False), folder, group=dist.group.WORLD)
        assert_same(train(saved), train(unbroken))

    ws.save({"model": saved["model"]}, folder, group=dist.group.WORLD)
    model = ws.restore(job(is_first=False)["model"], folder, at="model", group=dist.group.WORLD)
    later, own = ({"model": each, "optim": torch.optim.SGD(each.parameters())} for each in (model, saved["model"]))
    assert_same(train(later), train(own))


if __name__ == "__main__":
    ranks.serve(globals())
