"""What each of four ranks does in test_memory.py. A node is the ranks that share one folder of shared memory."""

import contextlib
import os
import shutil
import warnings
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import assert_same, flip, ranks
from support.memory import held_bytes, slot_of
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import warmstart as ws
from warmstart.ranks import lending
from warmstart.run.memory.tier import MemoryTier
from warmstart.series import memory_folder

COUNT = 8
PAIRS = [0, 0, 1, 1]
_meshes = {}


def state_at(step, kind, length=40_000):
    weights = {f"w{at}": torch.arange(length) * 0.5 + 100 * at + step for at in range(COUNT)}
    if kind in ("sharded", "hybrid"):
        shape, placements = ((4,), [Shard(0)]) if kind == "sharded" else ((2, 2), [Replicate(), Shard(0)])
        mesh = _meshes[kind] = _meshes.get(kind) or init_device_mesh("cpu", shape)
        weights = {
            name: distribute_tensor(each, mesh, placements, src_data_rank=None) for name, each in weights.items()
        }
    return {**weights, "own": torch.full((5,), step + 0.1 * dist.get_rank()), "rank": dist.get_rank()}


def local(state):
    return {name: each.to_local() if hasattr(each, "to_local") else each for name, each in state.items()}


class Job:
    def __init__(self, folder, memory, kind="sharded", nodes=PAIRS, *, own_folders=False, length=40_000, **options):
        self.folder, self.memory, self.kind, self.length = folder, memory, kind, length
        self.own_folders, self.options = own_folders, {"every": 5, "memory_every": 1, **options}
        self.place(nodes)
        warnings.simplefilter("error", UserWarning)
        warnings.filterwarnings("ignore", ".*(This process gets rank 0's|keeps its own random state)")

    def place(self, nodes):
        self.nodes, self.node = nodes, nodes[dist.get_rank()]
        memory_folder.ROOT = f"{self.memory}/{self.node}"
        os.makedirs(memory_folder.ROOT, exist_ok=True)

    def run(self):
        folder = f"{self.folder}/{self.node if self.own_folders else 'run'}"
        mirror = f"{self.folder}/mirror" if self.own_folders else None
        state = state_at(0, self.kind, self.length)
        return ws.Run(folder, state, mirror=mirror, group=dist.group.WORLD, timeout=60, **self.options)

    def train(self, first, last=None, stop=100):
        """Go on from `first`, which must be the step that is resumed, and end at `last` as if killed."""
        with self.run() as run, contextlib.ExitStack() as dying:
            steps = run.loop(stop)
            assert_same(local(run.state), local(state_at(first, self.kind, self.length)))
            for step in steps:
                if step == last:
                    run._saver.wait()
                    run._memory.saver.wait()
                    dist.barrier()
                    dying.enter_context(mock.patch.object(MemoryTier, "rescue"))
                    run.__exit__(KeyboardInterrupt, None, None)
                    break
                for name, value in local(state_at(step + 1, self.kind, self.length)).items():
                    name == "rank" or local(run.state)[name].copy_(value)
        dist.barrier()
        return run

    def once(self, action):
        dist.get_rank() or action()
        dist.barrier()

    def lose(self, node):
        self.once(lambda: [shutil.rmtree(f"{each}/{node}", ignore_errors=True) for each in (self.memory, self.folder)])
        self.place(self.nodes)

    def ends_clean(self, first):
        assert self.train(first, stop=first + 3).latest() == first + 3
        assert not os.listdir(memory_folder.ROOT)


@contextlib.contextmanager
def sent():
    """Count what all ranks together get from one another."""
    counts, read = [], lending.Borrower.read
    with mock.patch.object(lending.Borrower, "read", lambda *args: counts.append(len(args[3])) or read(*args)):
        yield (total := torch.zeros(()))
    dist.all_reduce(total.fill_(sum(counts)))


def a_lost_node_gets_its_part_from_its_neighbour(folder, memory, kind, nodes):
    job = Job(folder, memory, kind, nodes)
    job.train(0, 7)
    for step, node in enumerate(sorted(set(nodes)), 7):
        job.lose(node)
        job.train(step, step + 1)
    job.ends_clean(step + 1)


def memory_and_traffic_are_bounded(folder, memory, kind, nodes, copies, sent_copies):
    job, state_bytes = Job(folder, memory, kind, nodes, length=600_000), COUNT * 4 * 600_000
    with sent() as total:
        job.train(0, 6)
    assert held_bytes(memory_folder.ROOT) / state_bytes == pytest.approx(copies, abs=0.1)
    assert total / 6 / state_bytes == pytest.approx(sent_copies, abs=0.05)
    with sent() as total, job.run() as run:
        assert run.resume() == 6
    assert total < 0.01 * state_bytes


def ranks_may_come_back_on_other_nodes(folder, memory):
    job = Job(folder, memory, nodes=[0, 1, 2, 3])
    job.train(0, 7)
    job.place([2, 3, 0, 1])
    job.train(7, 8)
    job.place([0, 0, 2, 2])
    job.ends_clean(8)


def two_lost_neighbours_leave_the_disk(folder, memory):
    job = Job(folder, memory, nodes=[0, 1, 2, 3])
    job.train(0, 7)
    job.lose(1)
    job.lose(2)
    job.ends_clean(5)


def a_flipped_bit_is_made_up_for_by_another_node(folder, memory, kind):
    job = Job(folder, memory, kind)
    job.train(0, 8)
    job.once(lambda: flip(slot_of(f"{memory}/1", 8), 50_000))
    with (
        pytest.warns(UserWarning, match="another node has made up") if not dist.get_rank() else contextlib.nullcontext()
    ):
        job.ends_clean(8)


def a_flipped_bit_on_one_rank_takes_all_to_the_snapshot_before(folder, memory):
    job = Job(folder, memory, nodes=[0] * 4)
    job.train(0, 8)
    job.once(lambda: flip(slot_of(f"{memory}/0", 8), 50_000))
    with pytest.warns(UserWarning, match="passed over") if not dist.get_rank() else contextlib.nullcontext():
        job.ends_clean(7)


def a_node_is_replaced_while_the_mirror_is_away(folder, memory, last):
    job = Job(folder, memory, own_folders=True, keep=ws.keep.last(1))
    warnings.filterwarnings("ignore", ".*the mirror")
    job.train(0, 2)
    job.once(lambda: (shutil.rmtree(f"{folder}/mirror", ignore_errors=True), open(f"{folder}/mirror", "x").close()))
    job.train(2, last)
    job.lose(0)
    job.train(last, last + 1)
    job.lose(1)
    job.train(last + 1, last + 1)
    job.once(lambda: [os.remove(f"{folder}/mirror"), *(shutil.rmtree(f"{memory}/{node}") for node in (0, 1))])
    job.place(PAIRS)
    job.ends_clean(last + 1)


def fewer_ranks_resume_a_snapshot(folder, memory):
    job = Job(folder, memory, "replicated")
    job.train(0, 7)
    group = dist.new_group([0, 2])
    if dist.get_rank() in (0, 2):
        state = state_at(0, "replicated")
        with (
            pytest.warns(UserWarning, match="4 ranks"),
            ws.Run(f"{folder}/run", state, group=group, memory_every=1) as run,
        ):
            assert run.resume() == 7 and state["w3"][0] == 307
            state["w3"] += 1
            run.due(8)
            run.wait()
            assert not [name for name in os.listdir(run._memory._folder.path) if name.startswith("1")]


def a_failing_job_writes_what_one_rank_has_all_of(folder, memory, nodes, steps):
    job = Job(folder, memory, nodes=nodes)
    job.train(0, 7)
    with pytest.raises(KeyError), job.run() as run:
        run.resume()
        raise KeyError
    dist.barrier()
    assert run.steps() == steps and ws.load(f"{folder}/run")["w1"][-1] == 20_099.5 + steps[-1]
    job.ends_clean(7)


def a_loop_of_ones_own_ends_between_saves(folder, memory, nodes, steps):
    with (job := Job(folder, memory, nodes=nodes)).run() as run:
        for step in range(run.resume() + 1, 8):
            run.state = state_at(step, job.kind)
            run.due(step) and run.save(step)
    dist.barrier()
    assert run.steps() == steps and not os.listdir(memory_folder.ROOT)
    job.ends_clean(steps[-1])


def one_ranks_nan_spoils_the_snapshot_on_all(folder, memory, last, expected):
    job = Job(folder, memory, nodes=[0, 1, 2, 3])
    with pytest.raises(KeyError), job.run() as run:
        for step in run.loop(100):
            run.state = state_at(step + 1, job.kind)
            if step + 1 == last and dist.get_rank() == 2:
                local(run.state)["w1"][0] = torch.nan
            if step == last:
                raise KeyError
    dist.barrier()
    with pytest.warns(UserWarning, match="turned to NaN") if not dist.get_rank() else contextlib.nullcontext():
        job.ends_clean(expected)


def a_neighbour_out_of_reach_costs_only_its_copy(folder, memory):
    def refuse(borrower, *args):
        return False

    job = Job(folder, memory)
    with mock.patch.object(lending.Borrower, "read", refuse):
        with pytest.warns(UserWarning, match="cannot reach") if not dist.get_rank() else contextlib.nullcontext():
            job.train(0, 7)
        job.options["memory_every"] = None
        with pytest.warns(UserWarning, match="does not answer"):
            job.ends_clean(5)


def one_ranks_doubt_drops_the_snapshot_on_all(folder, memory):
    with (job := Job(folder, memory)).run() as run:
        for step in range(run.resume() + 1, 4):
            if step < 3 or dist.get_rank() != 2:
                run.state = state_at(step, job.kind)
            run.due(step)
        assert run.resume() == 2


def a_rank_without_room_fails_the_snapshot_on_all_and_not_the_save(folder, memory):
    no_room = mock.patch("os.posix_fallocate", side_effect=OSError(28, "No space left on device"))
    with Job(folder, memory).run() as run, no_room if dist.get_rank() == 2 else contextlib.nullcontext():
        run.save(1).result()
        with pytest.raises(ws.Error, match="rank 2: memory_every needs"):
            run.wait()
    assert run.steps() == [1]


def ranks_agree_on_intervals_by_the_clock(folder, memory, every):
    periods = {"every": "auto", "memory_every": "auto" if every == "auto" else timedelta(seconds=0.03)}
    job = Job(folder, memory, **periods)
    with mock.patch("warmstart.run.interval._FAILURE_OF_ANY_JOB_S", 1.0), job.run() as run:
        for step in run.loop(100_000):
            dist.all_reduce(run.state["own"].fill_(step))
            if len(run._memory._saves) == 2 and len(run.steps()) >= 2:
                run.finish()
    assert ws.load(f"{folder}/run")["own"][0] == 4 * step


ranks.serve(globals())
