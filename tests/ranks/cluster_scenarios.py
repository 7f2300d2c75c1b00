"""What each of four ranks does in test_cluster.py. Ranks 0 and 1 stand for one node, and 2 and 3 for another."""

import contextlib
import errno
import functools
import pathlib
import random
import shutil
import signal
import time
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support import flip, ranks
from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor

import warmstart as ws
from warmstart.saving.folder_draft import FolderDraft
from warmstart.saving.shards import ShardWriter
from warmstart.series import folder_copy


@functools.cache
def mesh_of(*members):
    return DeviceMesh("cpu", list(members))


@contextlib.contextmanager
def quietly():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def all_have(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    assert values == [value] * len(values), values
    return value


def on_rank_0(action):
    dist.barrier()
    if not dist.get_rank():
        action()
    dist.barrier()


def counting_run(folder, **options):
    return ws.Run(folder, {"w": torch.zeros(2), "own": torch.zeros(2)}, group=dist.group.WORLD, **options)


def train_once(run):
    run.state["w"] += 1
    run.state["own"] += dist.get_rank()
    dist.all_reduce(torch.zeros(1))


def metrics_of_all_ranks(folder):
    rank = dist.get_rank()
    with counting_run(folder, mirror=f"{folder}/far", keep=ws.keep.best("loss"), every=timedelta(hours=1)) as run:
        for step in run.loop(9):
            train_once(run)
            if losses := {1: (4, 4, 4, 4), 3: (1, 9, 9, 9), 5: (6, 2, 2, 2)}.get(step):
                run.note(loss=losses[rank], name=f"rank {rank}", **{"of the last": 7} if rank == 3 else {})
        run.note(late=rank)
    dist.barrier()
    expected = {6: {"loss": 3.0, "name": "rank 0", "of the last": 7}, 9: {"late": 1.5}}
    assert ws.Run(folder).metrics() == ws.Run(f"{folder}/far").metrics() == expected


def rank_0_evaluates(folder):
    with quietly(), counting_run(folder, keep=ws.keep.best("loss"), every=timedelta(hours=1)) as run:
        for step in run.loop(22):
            train_once(run)
            if (step + 1) % 4 == 0 and not dist.get_rank():
                time.sleep(0.05)  # while the others go on
                run.note(loss=abs(step + 1 - 12))
            if step == 21 and not dist.get_rank():
                time.sleep(0.05)
                run.finish()
    dist.barrier()
    assert run.best("loss") == 12 and run.finished


def one_rank_finishes(folder):
    with counting_run(folder) as run:
        for step in run.loop(50):
            if step == 3 and dist.get_rank() == 2:
                run.finish()
            train_once(run)
    assert run.finished and not run.preempted and run.steps() == [all_have(step + 1)] and 3 <= step <= 5
    with counting_run(folder) as run:
        assert list(run.loop(50)) == [] and run.finished


def going_back(folder, is_on_nodes):
    rank, yielded = dist.get_rank(), []
    local = f"{folder}/node{rank // 2 if is_on_nodes else 0}"
    options = {"mirror": f"{folder}/far", "every": 1, "keep": ws.keep.last(1), "mirror_keep": ws.keep.every(2)}
    with quietly(), counting_run(local, **options) as run:
        for step in run.loop(6):
            yielded.append(step)
            if len(yielded) == 6:
                run.wait()
                run.rollback(2)
                assert ws.Run(f"{folder}/far").steps() == [2] and run.state["own"][0] == 2 * rank
                dist.barrier()
                continue
            train_once(run)
    assert yielded == [0, 1, 2, 3, 4, 5, 2, 3, 4, 5]
    with counting_run(f"{local}-new", start_from=f"{folder}/far/step-000004", mirror=f"{folder}/far-new") as run:
        assert run.resume() == 4 and run.state["own"][0] == 4 * rank


def fail(*args):
    raise OSError("gone")


def second_save_on_some_nodes(folder):
    """One node fails to write the index of a step that it already has, after the other has written it."""
    rank, local = dist.get_rank(), f"{folder}/node{dist.get_rank() // 2}"
    with quietly(), pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="gone"):
        patch.setattr(folder_copy, "copy_shard", fail)
        with counting_run(local, mirror=f"{folder}/far") as run:
            run.save(run.resume() + 1).result()
            train_once(run)
            if rank == 2:
                patch.setattr(FolderDraft, "_write_index", fail)
            run.save(1).result()
    with counting_run(local, mirror=f"{folder}/far") as run:
        assert run.resume() == 1 and run.state["own"][0] == rank


def full_on_one_rank(folder):
    write, failures = ShardWriter.write, [OSError(errno.ENOSPC, "No space left on device")] * (dist.get_rank() == 1)

    def write_or_fail(*args):
        if failures:
            raise failures.pop()
        return write(*args)

    state = {"sharded": distribute_tensor(torch.arange(8.0), mesh_of(0, 1, 2, 3), [Shard(0)])}
    with ws.Run(folder, state, group=dist.group.WORLD) as run:
        run.save(1), run.save(2)
    run = ws.Run(folder, state, keep=ws.keep.last(1), group=dist.group.WORLD)
    with pytest.MonkeyPatch.context() as patch, run:
        patch.setattr(ShardWriter, "write", write_or_fail)
        run.save(run.resume() + 1).result()
    assert run.steps() == [3] and not failures and torch.equal(ws.load(folder)["sharded"], torch.arange(8.0))


def signal_to_one(folder, victim, in_lockstep):
    rng = random.Random(dist.get_rank())
    with ws.Run(folder, {}, every=1000, signals=[signal.SIGUSR1], group=dist.group.WORLD) as run:
        for step in run.loop(10**6):
            assert not run.preempted
            time.sleep(rng.uniform(0, 0.004))
            if step == 7 and dist.get_rank() == victim:
                signal.raise_signal(signal.SIGUSR1)
            if in_lockstep:
                dist.all_reduce(torch.zeros(1))
    assert run.preempted and run.steps() == [all_have(step + 1)]
    assert not in_lockstep or 8 <= step + 1 <= 10


def signal_in_the_last_step(folder):
    with ws.Run(folder, {}, signals=[signal.SIGUSR1], group=dist.group.WORLD) as run:
        for step in run.loop(3):
            if step == 2 and dist.get_rank() == 1:
                time.sleep(0.2)
                signal.raise_signal(signal.SIGUSR1)
        assert run.preempted


def due_by_the_clock(folder, in_lockstep):
    rng, answers = random.Random(dist.get_rank()), []
    with ws.Run(folder, {}, every=timedelta(milliseconds=10), group=dist.group.WORLD) as run:
        while sum(answers) < 15:
            time.sleep(rng.choice([0, 0, 0, 0.003]))
            if in_lockstep:
                dist.all_reduce(torch.zeros(1))
            answers.append(run.due(len(answers) + 1))
        dist.barrier()
    all_have(answers)


def late_to_the_first_step(folder):
    """A count that is called off must leave no rank thinking that it was held."""

    from warmstart.ranks import vote

    with pytest.MonkeyPatch.context() as patch, ws.Run(folder, {}, group=dist.group.WORLD) as run:
        patch.setattr(vote, "_PATIENCE_S", 0.05)
        for step in run.loop(10**6):
            run.preempted = dist.get_rank() == 0
            time.sleep(0.6 if step == 0 and dist.get_rank() == 3 else 0.001)
    assert run.steps() == [all_have(step + 1)]


def state_of(value, mesh=None, shared=True):
    mesh = mesh or mesh_of(0, 1, 2, 3)
    state = {"sharded": distribute_tensor(torch.arange(9000.0) + value, mesh, [Shard(0)], src_data_rank=None)}
    if shared:
        state["equal"] = torch.full((5000,), float(value))
    return state


def node_run(folder, state, group=None, mirror="far", **options):
    local = f"{folder}/node{dist.get_rank() // 2}"
    return ws.Run(local, state, mirror=f"{folder}/{mirror}", group=group or dist.group.WORLD, **options)


def fill(folder, copied, uncopied=(), shared=True, **options):
    def save_all(run, steps):
        for step in steps:
            run.state = state_of(step, shared=shared)
            run.save(step)

    with quietly():
        with node_run(folder, None, **options) as run:
            save_all(run, copied)
        if uncopied:
            with pytest.MonkeyPatch.context() as patch, pytest.raises(ws.Error, match="rank 2: ZeroDivision"):
                if dist.get_rank() == 2:
                    patch.setattr(folder_copy, "copy_shard", lambda *args: 1 / 0)
                with node_run(folder, None, **options) as run:
                    save_all(run, uncopied)
    dist.barrier()


def assert_resumes(folder, step, mesh=None, shared=True):
    with node_run(folder, state_of(-1, mesh, shared), mesh and mesh.get_group()) as run:
        assert run.resume() == step
    for name, tensor in state_of(step or -1, mesh, shared).items():
        got = run.state[name]
        assert torch.equal(got.to_local(), tensor.to_local()) if name == "sharded" else torch.equal(got, tensor)


def rob(folder, *nodes):
    on_rank_0(lambda: [shutil.rmtree(f"{folder}/node{node}") for node in nodes])


def save_to_nodes(folder, compress):
    fill(folder, [1, 2, 3], keep=ws.keep.last(2), compress=compress)
    assert_resumes(folder, 3)


def shared_folder_with_a_mirror(folder):
    with ws.Run(f"{folder}/shared", state_of(1), mirror=f"{folder}/far", group=dist.group.WORLD) as run:
        run.save(1)
    assert_resumes(folder, 1)


def finish_the_copy(folder):
    fill(folder, [1], [2])
    assert ws.Run(f"{folder}/far").steps() == [1]
    dist.barrier()
    assert_resumes(folder, 2)
    assert ws.Run(f"{folder}/far").steps() == [1, 2]


def robbed(folder, nodes, expected):
    """Only rank 2's shards of step 2 never reached the mirror, and nor did its index."""
    fill(folder, [1], [2])
    rob(folder, *nodes)
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        assert_resumes(folder, expected)
    assert any("passed over step-000002" in str(each.message) for each in heard) == (nodes == [1])
    fill(folder, [3])
    assert_resumes(folder, 3)


def robbed_before_any_copy(folder):
    fill(folder, [], [1])
    rob(folder, 1)
    with pytest.warns(UserWarning, match="never reached the mirror"):
        assert_resumes(folder, 0)


def other_number_of_ranks(folder, members):
    fill(folder, [1], [2])
    mesh = mesh_of(*members)
    if dist.get_rank() in members:
        with quietly():
            assert_resumes(folder, 2 if max(members) > 1 else 1, mesh)
    dist.barrier()


def mirror_away(folder, shared):
    fill(folder, [1], shared=shared)
    on_rank_0(lambda: (shutil.rmtree(f"{folder}/far"), pathlib.Path(f"{folder}/far").write_text("")))
    failure = pytest.raises(OSError, match="may not be a new run" if shared else "copy to")
    with quietly(), failure, node_run(folder, state_of(-1, shared=shared)) as run:
        assert run.resume() == 1
        assert torch.equal(run.state["sharded"].full_tensor(), torch.arange(9000.0) + 1)


def damaged(folder, homes, expected):
    fill(folder, [1, 2])
    files = [file for home in homes for file in pathlib.Path(folder, home, "step-000002").glob("rank-00000-*")]
    on_rank_0(lambda: [flip(file, -1) for file in files])
    with quietly():
        assert_resumes(folder, expected)


def one_rank_waits(folder):
    with node_run(folder, state_of(1)) as run:
        run.save(1)
        if dist.get_rank() == 3:
            run.wait()
            assert run.latest() == 1
        dist.barrier()


if __name__ == "__main__":
    ranks.serve(globals())
