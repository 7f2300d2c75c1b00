"""torchrun's store outlives its workers, and each node counts only its own restarts."""

import itertools
import os
import time

import pytest
import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg
from support import forked, s3

import warmstart as ws


def worker(port, folder, number, restarts, absent, first):
    """The fake backend stands in for NCCL. An absent rank dies before it comes to warmstart."""
    rank = int(os.environ["RANK"])
    if rank == absent:
        return
    os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", TORCHELASTIC_RESTART_COUNT=str(restarts[rank]))
    dist.init_process_group("fake", store=dist.TCPStore("127.0.0.1", port, is_master=False), rank=rank, world_size=3)
    time.sleep(0.3 * (rank != first))
    try:
        ws.save({"n": number}, f"{folder}/ckpt/", group=dist.group.WORLD, timeout=30 if absent is None else 0.5)
    except ws.Error:
        assert absent is not None


@pytest.mark.parametrize(("absent", "first"), [(None, 0), *itertools.product((0, 2), repeat=2)])
def test_ranks_meet_again_whoever_had_come_before_the_restart_and_whoever_comes_first(absent, first, tmp_path):
    store = dist.TCPStore("127.0.0.1", s3.free_port(), is_master=True)
    attempts = [((0, 0, 0), absent), ((0, 1, 0), None), ((1, 1, 0), None)]
    for number, (restarts, gone) in enumerate(attempts):
        assert forked.on_ranks(3, worker, store.port, tmp_path, number, restarts, gone, first) == [0, 0, 0]
        assert gone is not None or ws.load(tmp_path / "ckpt") == {"n": number}


def count_sockets(folder):
    import psutil

    def sockets():
        return sum(each.status == "ESTABLISHED" for each in psutil.Process().net_connections())

    rank, size, port = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "MASTER_PORT"))
    store = dist.TCPStore("127.0.0.1", port, size, rank == 0)
    dist.init_process_group("fake", store=store, rank=rank, world_size=size)
    before = sockets()
    with ws.Run(folder / "run", {"w": torch.ones(3)}, mirror=folder / "mirror", group=dist.group.WORLD) as run:
        run.save(1).result()
        assert rank == 0 or sockets() - before <= 3
        run.save(2)
    store.set(f"done {rank}", "")
    if rank == 0:
        store.wait([f"done {each}" for each in range(size)])


def test_a_rank_other_than_the_first_holds_a_few_sockets(tmp_path):
    assert forked.on_ranks(6, count_sockets, tmp_path) == [0] * 6
