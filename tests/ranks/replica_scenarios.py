"""What each of four ranks does in test_replicas.py."""

import contextlib
import copy
import functools
import logging
import os
import random
import time
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support import assert_same, ranks
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

import warmstart as ws
from warmstart.ranks import waiting


def world():
    return dist.group.WORLD


@functools.cache
def first(count):
    return dist.new_group(list(range(count)))


@functools.cache
def own_pair():
    return [dist.new_group(pair) for pair in ([0, 1], [2, 3])][dist.get_rank() // 2]


class Net(nn.Module):
    """Its gradients are not ready in the reverse of its parameters' order, and `spare` is used only if asked for."""

    def __init__(self, how=""):
        super().__init__()
        torch.manual_seed(0)
        self.how = how
        self.last, self.first, self.middle = nn.Linear(16, 1), nn.Linear(8, 16), nn.Linear(16, 16)
        self.norm = nn.BatchNorm1d(16) if "norm" in how else nn.Identity()
        self.spare = nn.Linear(16, 16) if "spare" in how else None
        self.table = nn.Embedding(4, 8, sparse=True) if "sparse" in how else None
        self.middle.bias.requires_grad_("frozen" not in how)
        torch.manual_seed(1 + dist.get_rank())

    def forward(self, inputs, uses_spare=False):
        hidden = self.norm(self.first(inputs + (self.table(torch.arange(4)) if self.table else 0))).tanh()
        for _ in range(2 if "twice" in self.how else 0):
            hidden = checkpoint(self.middle, hidden, use_reentrant=True)
        hidden = self.middle(hidden).tanh()
        return self.last(self.spare(hidden) if uses_spare else hidden)


def weights_of(model):
    return [parameter.detach().clone() for parameter in model.parameters()]


def train(model, optimizer):
    optimizer.zero_grad()
    model(torch.randn(4, 8)).square().mean().backward()
    optimizer.step()


class Job:
    """A DDP job in which the words of `how` each change one thing."""

    def __init__(self, folder, how):
        self.how, self.net, self.calls = how, Net(how), []
        self.optimizer = torch.optim.SGD(self.net.parameters(), 0.1, momentum=0.5)
        self.net.first.weight.register_hook(lambda gradient: self.calls.append("gradient"))
        self.model = None if "afterwards" in how else self.wrapped()
        held = self.net if "inner" in how or "afterwards" in how else self.model
        held = nn.ModuleDict({"outer": held}) if "nested" in how else held
        folder, group = (f"{folder}/{dist.get_rank()}", None) if "apart" in how else (folder, first(3))
        self.run = ws.Run(folder, {"model": held, "optim": self.optimizer}, every=1, group=group)

    def wrapped(self):
        how = self.how
        options = {"gradient_as_bucket_view": "view" in how, "static_graph": "static" in how}
        options |= {"find_unused_parameters": "find" in how, "bucket_cap_mb": 0.0005 if "small" in how else None}
        model = DDP(self.net, process_group=first(3), **options)
        if "hook" in how:
            model.register_comm_hook(self.calls, noting_hook)
        if "builtin" in how:
            model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
        return torch.compile(model, backend="eager") if "compiled" in how else model

    def go(self, stop):
        called = len(self.calls)
        steps = self.run.loop(stop)
        assert len(self.calls) == called, "the resume has run a hook"
        self.model = self.wrapped() if self.model is None else self.model
        for step in steps:
            waits = "accumulates" in self.how and step % 2 == 0
            with self.model.no_sync() if waits else contextlib.nullcontext():
                self.model(torch.randn(4, 8), uses_spare=waits and "spare" in self.how).square().mean().backward()
            if not waits:
                self.optimizer.step()
                self.optimizer.zero_grad(set_to_none="zeros" not in self.how)
        moments = [self.optimizer.state[each].get("momentum_buffer") for each in self.net.parameters()]
        return weights_of(self.net), list(self.net.buffers()), moments  # which show what a weight would round away


def noting_hook(calls, bucket):
    calls.append("bucket")
    bucket.buffer().mul_(1 + bucket.index() / 8)  # so that the weights show whether it ran, and on which buckets
    return allreduce_hook(first(3), bucket)


def on_three(scenario):
    """A division by two or four is exact, however it is done."""
    return lambda *args: (first(3), dist.get_rank() < 3 and scenario(*args))


def finished(folder, how, stop):
    job = Job(folder, how)
    with job.run:
        return job.go(stop)


@on_three
def ddp_resumes_exactly(folder, how, stops):
    unbroken = finished(f"{folder}/unbroken", how, stops[-1])
    for stop in stops:
        resumed = finished(f"{folder}/resumed", how, stop)
    assert_same(resumed, unbroken)


@on_three
def ddp_rolls_back_exactly(folder, how, step):
    job = Job(folder, how)
    with job.run:
        job.run.save(job.run.resume())
        unbroken = copy.deepcopy(job.go(4))
        job.run.rollback(step)
        assert_same(job.go(4), unbroken)


def zero_state(group, kind="zero", seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(8, 6), nn.Tanh(), nn.Linear(6, 1))
    groups = [{"params": [*model[0].parameters()]}, {"params": [*model[2].parameters()], "lr": 0.05}]
    if kind == "plain":
        optimizer = torch.optim.AdamW(groups, lr=0.1)
    else:
        inner = OwnLoader if kind == "own loader" else torch.optim.AdamW
        optimizer = ZeroRedundancyOptimizer(groups, inner, group, parameters_as_bucket_view=kind == "views", lr=0.1)
    return {"model": model, "optim": optimizer, "lr": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)}


class OwnLoader(torch.optim.AdamW):
    def load_state_dict(self, state):
        super().load_state_dict(state)


def stepped(state, steps):
    """Every rank has the same data, so torch's plain AdamW gives the right weights for any number of ranks."""
    for step in steps:
        torch.manual_seed(step)
        train(state["model"], state["optim"])
        state["lr"].step()
    return state


def assert_goes_on_rightly(state):
    right = stepped(zero_state(None, "plain"), range(4))
    assert_same(weights_of(stepped(state, range(2, 4))["model"]), weights_of(right["model"]))


def zero_on_other_ranks(folder, saved_kind, saved_count, kind, count):
    warnings.simplefilter("ignore")
    savers, resumers = first(saved_count), first(count)
    if dist.get_rank() < saved_count:
        state = zero_state(savers, saved_kind)
        with ws.Run(folder, state, every=2, group=savers) as run:
            for step in run.loop(2):
                stepped(state, [step])
    dist.barrier()
    if dist.get_rank() < count:
        state = zero_state(resumers, kind, seed=1)
        with ws.Run(folder, state, group=resumers) as run:
            assert run.resume() == 2
            if kind != "plain":
                inner = state["optim"].optim
                assert set(inner.state) == {each for group in inner.param_groups for each in group["params"]}
            assert_goes_on_rightly(state)
    dist.barrier()


def zero_with_an_edit(folder):
    """The right weights are those of a plain optimizer whose script has had the same edit."""
    ends = []
    for kind in ("zero", "plain"):
        for stop, decay in ((2, 0.01), (4, 0.5)):
            state = zero_state(world(), kind)
            state["optim"].param_groups[0]["weight_decay"] = decay
            with ws.Run(f"{folder}/{kind}", state, every=2, group=world()) as run:
                for step in run.loop(stop):
                    stepped(state, [step])
        assert state["optim"].param_groups[0]["weight_decay"] == 0.5
        ends.append(weights_of(state["model"]))
    assert_same(*ends)


def zero_within_pairs(folder):
    """Each pair of ranks has a model of its own, under the same names."""
    saved = stepped(zero_state(own_pair(), seed=dist.get_rank() // 2), range(2))
    ws.save_async(saved, folder, group=world(), overlap=True).result()
    restored = ws.restore(zero_state(own_pair(), seed=9), folder, group=world())
    assert_same(*(weights_of(stepped(each, [2, 3])["model"]) for each in (restored, saved)))


def zero_consolidated(path, writer):
    state = stepped(zero_state(world()), range(2))
    state["optim"].consolidate_state_dict()
    if dist.get_rank() == 0 and writer == "torch":
        torch.save({name: part.state_dict() for name, part in state.items()}, path)
    elif dist.get_rank() == 0:
        ws.save(state, path)
    dist.barrier()
    assert_goes_on_rightly(ws.restore(zero_state(world(), seed=1), path))


def zero_in_part(path, is_stale):
    state = stepped(zero_state(world()), [0])
    if is_stale:
        state["optim"].consolidate_state_dict()
        stale = copy.deepcopy(state["optim"]._all_state_dicts)  # as on a GPU, where they are copies
        stepped(state, [1])["optim"]._all_state_dicts = stale
    with pytest.raises(ws.UnsupportedError, match="'optim' is a ZeroRedundancyOptimizer.*group="):
        ws.save(state, path)


def outcomes(attempt):
    """Give every rank's error, or None for one that had none."""
    try:
        attempt()
        own = None
    except ws.Error as error:
        own = str(error)
    dist.all_gather_object(every := [None] * 4, own)
    return every


def saves_to_one_path(folder, how):
    state, rank = {"w": torch.full((2,), float(dist.get_rank()))}, dist.get_rank()

    def take_turns():
        for _ in range(rank):
            dist.barrier()
        try:
            ws.save(state, f"{folder}/file")
        finally:
            for _ in range(3 - rank):
                dist.barrier()

    def run():
        with ws.Run(f"{folder}/run", state) as run:
            run.save(1)

    attempts = {
        "file": lambda: ws.save(state, f"{folder}/file"),
        "folder": lambda: ws.save(state, f"{folder}/folder/"),
        "background": lambda: ws.save_async(state, f"{folder}/file").result(),
        "plain value": lambda: ws.save({"position": rank}, f"{folder}/file"),
        "turns": take_turns,
        "run": run,
    }
    errors = outcomes(attempts[how])
    assert errors.count(None) == 1 and all("group=" in error for error in errors if error), errors
    if how == "file":
        assert ws.load(f"{folder}/file")["w"][0] == errors.index(None)


def sound_saves_without_a_group(folder):
    rank = dist.get_rank()
    for step in range(6):
        dist.all_reduce(torch.ones(1))
        ws.save({"w": torch.full((2,), step)}, f"{folder}/equal")
        ws.save({"w": torch.full((2,), step + rank)}, f"{folder}/of rank {rank}")
        if rank == 0:
            ws.save(step, f"{folder}/last")
    dist.barrier()
    ws.save("the end", f"{folder}/last")


def replica_state():
    model = DDP(Net("norm"))
    return {"model": model, "optim": torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)}


def saved_by_rank_0(folder, steps=(1,)):
    state = replica_state()
    with ws.Run(folder, state) if dist.get_rank() == 0 else contextlib.nullcontext() as run:
        for step in steps:
            train(*state.values())
            run and run.save(step)
    dist.barrier()


def lone_replica(folder, how):
    saved_by_rank_0(folder, steps=(11, 12))
    net, is_first = Net("norm"), dist.get_rank() == 0
    optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
    model = None if how == "before wrapping" else DDP(net)
    state = {"model": model if how == "wrapper" else net, "optim": optimizer}
    if is_first or how == "another step":
        ws.restore(state, f"{folder}/step-00001{1 + is_first}")
    model = model or DDP(net)
    errors = outcomes(lambda: model(torch.randn(4, 8)).sum().backward())
    assert "rank 1 has trained on without restoring the same" in errors[0] and "group=" in errors[0]


def lone_run(folder):
    saved_by_rank_0(folder, steps=[7])
    state = replica_state()
    warnings.simplefilter("ignore")
    with ws.Run(folder, state) if dist.get_rank() == 0 else contextlib.nullcontext() as run:
        with mock.patch("warmstart.frameworks.torch.buckets._PATIENCE_S", 0):
            run and run.resume()
        train(*state.values())
        if run:
            with pytest.raises(ws.Error, match="group="):
                run.save(8)
            assert run.steps() == [7]


def sound_restores_without_a_group(folder, how):
    saved_by_rank_0(folder)
    state, is_first = replica_state(), dist.get_rank() == 0
    net = state["model"].module
    warnings.simplefilter("ignore")
    if how == "all, in turns":
        for turn in range(4):
            turn == dist.get_rank() and ws.restore(state, folder)
            dist.barrier()
    elif how == "rank 0's Run, and then the others":
        with mock.patch("warmstart.frameworks.torch.buckets._PATIENCE_S", 0), contextlib.ExitStack() as held:
            run = held.enter_context(ws.Run(folder, state)) if is_first else None
            run and run.resume()
            dist.barrier()
            run or ws.restore(state, folder)
            train(*state.values())
            run and run.save(2)
    elif is_first:  # it evaluates other weights, and puts its own back
        ws.save(net, f"{folder}.own")
        ws.restore(net, folder, at="model")
        net(torch.randn(4, 8)).sum().backward()
        ws.restore(net, f"{folder}.own")
    train(*state.values())
    dist.all_gather_object(every := [None] * 4, weights_of(net))
    assert_same(every[0], every[3])


def draws():
    return [random.random(), np.random.rand(), torch.rand(1).item()]


def seed_all(seed):
    for seeder in (random.seed, np.random.seed, torch.manual_seed):
        seeder(seed)


def generators_stay_with_their_rank(folder, savers):
    rank, group = dist.get_rank(), first(savers) if savers > 1 else None
    seed_all(rank)
    if rank < savers:
        ws.save(ws.RandomState(), folder + "/", group=group)
    else:
        seed_all(10 + rank)
    right = draws()
    dist.barrier()
    seed_all(10 + rank)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        ws.restore(ws.RandomState(), folder, group=group and world())
    dist.all_gather_object(every := [None] * 4, draws())
    assert (every[rank] == right) == (rank < savers or group is None) and every.count(every[rank]) == 1
    assert any("keeps its own random state" in str(each.message) for each in warned) == (rank > 0 and group is None)


def weights_that_differ(folder, what, count):
    def made(value):
        layer = nn.Linear(2, 2)
        nn.init.constant_(layer.weight, value if what in ("parameter", "state_dict", "not strict") else 0)
        nn.init.zeros_(layer.bias)
        model = nn.ModuleDict({f"expert{dist.get_rank() if what == 'names' else ''}": layer})
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        optimizer.state[layer.bias]["momentum_buffer"] = torch.full((2,), value if what == "moments" else 0.0)
        held = {"model": model.state_dict() if what == "state_dict" else model}
        return held if what == "names" else held | {"optim": optimizer}

    savers, group = first(3), first(count) if count else None
    if dist.get_rank() < 3:
        ws.save(made(float(dist.get_rank() == 2)), folder, group=savers)
    dist.barrier()
    warnings.simplefilter("ignore")
    if dist.get_rank() < (count or 4):
        state = made(7.0)
        with pytest.raises(ws.MismatchError, match="3 ranks that had different values for (model.expert|optim)"):
            ws.restore(state, folder, group=group, strict=what != "not strict")


def buffers_on_fewer_ranks(folder):
    state, pair = replica_state(), first(2)
    train(*state.values())
    ws.save(state | {"position": torch.tensor(dist.get_rank())}, folder, group=world())
    dist.all_gather_object(means := [None] * 4, state["model"].module.norm.running_mean)
    assert not means[0].equal(means[1])
    if dist.get_rank() < 2:
        model = DDP(Net("norm"), process_group=pair)
        with pytest.warns(UserWarning, match="saved by 4 ranks"):
            restored = ws.restore({"model": model, "position": torch.tensor(9)}, folder, group=pair, ignore="optim")
        assert model.module.norm.running_mean.equal(means[0]) and restored["position"] == dist.get_rank()


def run_on_other_ranks(folder, count):
    with ws.Run(folder, {"w": torch.zeros(2)}, group=world()) as run:
        run.save(1)
    group = first(count)
    if dist.get_rank() < count:
        run = ws.Run(folder, {"w": torch.zeros(2)}, group=group)
        with run, mock.patch.object(logging.getLogger("warmstart"), "warning") as said:
            run.resume()
        lines = [call.args[0] % call.args[1:] for call in said.call_args_list]
        assert sum(f"from 4 to {count}" in line for line in lines) == (count != 4 and dist.get_rank() == 0)


def saves_at_different_steps(folder, how):
    state = {"w": torch.zeros(2)}
    mesh = dist.device_mesh.init_device_mesh("cpu", (2, 2)) if how == "mesh" else None
    with ws.Run(f"{folder}/run", state, group=world()) as run:
        for step in (1, 2):
            dist.all_reduce(torch.ones(1), group=mesh and mesh.get_group(1))
            state["w"] += 1
            if step == 1 + (dist.get_rank() == 3):
                pending = run.save(1) if how == "run" else ws.save_async(state, f"{folder}/plain", group=world())
        with pytest.raises(ws.Error, match="could mix two training steps.* before rank 3 did"):
            pending.result()
        assert not run.steps() and not os.path.exists(f"{folder}/plain")
        ws.save_async(state, f"{folder}/plain", group=world()).result()


def saves_after_messages_between_stages(folder):
    if dist.get_rank() < 2:
        (dist.recv if dist.get_rank() else dist.send)(torch.ones(1), 1 - dist.get_rank())
    ws.save_async({"n": 1}, folder, group=world()).result()


def rank_that_is_waited_for(folder, absentees, has_met_before):
    """The absentees come only once the line has been logged, which shows that the wait went on."""
    handler, lines, flag = logging.Handler(logging.WARNING), [], f"{folder}/logged"
    handler.emit = lambda record: (lines.append(record.getMessage()), open(flag, "w").close())
    logging.getLogger("warmstart").addHandler(handler)
    run = ws.Run(f"{folder}/run", {"n": 1}, group=world())
    if has_met_before:
        run.resume()
    dist.barrier()
    with mock.patch.object(waiting, "PATIENCE_S", 0.7):
        while dist.get_rank() in absentees and not os.path.exists(flag):
            time.sleep(0.01)
        run.save(1).result()
    run.close()
    logging.getLogger("warmstart").removeHandler(handler)
    dist.all_gather_object(every := [None] * 4, lines)
    assert any(f"for rank {', '.join(map(str, absentees))} in the" in line for own in every for line in own), every


def child_of_a_rank_saves(folder):
    """It shares its parent's connection to the store, and must send nothing on that."""
    store = dist.distributed_c10d._get_default_store()
    dist.barrier()
    before = store.num_keys()
    if not (child := os.fork()):
        ws.save({"n": dist.get_rank()}, f"{folder}/{dist.get_rank()}")
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0 and store.num_keys() == before
    dist.barrier()


if __name__ == "__main__":
    ranks.serve(globals())
