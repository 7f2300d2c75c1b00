"""What each of four ranks does in test_sharing.py."""

import collections
import contextlib
import os
import signal
import socket
import time
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import assert_same, ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import warmstart as ws
from warmstart.engine.snapshot import Buffers
from warmstart.ranks import lending
from warmstart.saving import own_share, write
from warmstart.stores.local_source import LocalSource

COUNT, LENGTH = 16, 300_000
STATE_BYTES = COUNT * LENGTH * 4


def replica(step):
    weights = {f"w{at}": torch.arange(LENGTH) * 0.5 + 100 * at + step for at in range(COUNT)}
    return {**weights, "tied": weights["w0"], "turned": weights.pop("w1").view(600, 500).t(), "own": dist.get_rank()}


def drifted(step):
    state = replica(step)
    if dist.get_rank() == 2:
        state["w7"][123_456] += 1
    return state


@contextlib.contextmanager
def shares_held():
    """List the size of each snapshot, as a share of the state."""
    shares, take = [], Buffers.take
    with mock.patch.object(Buffers, "take", lambda *args: shares.append(args[1] / STATE_BYTES) or take(*args)):
        yield shares


@contextlib.contextmanager
def from_the_store():
    """Count the bytes that all ranks together read from files, none of which is in the page cache."""
    counts, fetch = collections.Counter(), LocalSource.fetch

    def counted(source, offset_bytes, nbytes, staging):
        counts[source.name, offset_bytes, object()] = nbytes
        return fetch(source, offset_bytes, nbytes, staging)

    with mock.patch.multiple(LocalSource, fetch=counted, is_warm=lambda *_: False, mappable=lambda *_: None):
        yield (total := torch.zeros(()))
    dist.all_reduce(total.fill_(counts.total() / STATE_BYTES))


def zero(state):
    for value in state.values():
        if torch.is_tensor(value):
            value.zero_()


def one_replica_differs_in_one_element(folder, how):
    world, state = dist.group.WORLD, drifted(1)
    with shares_held() as shares:
        if how == "save_async":
            pending = ws.save_async(state, folder, group=world)
            zero(state)
            pending.result()
        else:
            options = {how: True} if how in ("compress", "overlap") else {}
            if how == "own folders":
                folder, options = f"{folder}/node{dist.get_rank() // 2}", {"mirror": f"{folder}/mirror"}
            with ws.Run(folder, state, group=world, **options) as run:
                run.save(1)
                zero(state)
    assert max(shares) >= 1 if how == "overlap" else max(shares) < 0.4
    if how == "save_async":
        ws.restore(state, folder, group=world)
    else:
        with ws.Run(folder, state, group=world, **options) as run:
            assert run.resume() == 1
    assert_same(state, drifted(1))


def replicas_drift_apart_and_together_again(folder):
    courses = [replica, drifted, lambda step: replica(step + dist.get_rank()), replica, replica]
    with shares_held() as shares, ws.Run(folder, group=dist.group.WORLD) as run:
        for step, course in enumerate(courses):
            run.state = course(step)
            run.save(step)
            zero(run.state)
        assert shares[-1] < 0.4
        for step, course in enumerate(courses):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                run.resume(step)
            assert_same(run.state, course(step))


def a_feed_takes_deltas_from_shares(folder):
    state, served = replica(0), replica(0)
    del state["own"], served["own"]
    with shares_held() as shares, ws.Publisher(folder, state, group=dist.group.WORLD) as publisher:
        for version in range(3):
            state["w5"][version] = -1
            publisher.publish(version)
    assert max(shares) < 0.4 and "delta.index" in os.listdir(f"{folder}/version-000002")
    ws.Subscriber(folder, served).update()
    assert_same(served, state)


def a_late_rank_holds_up_no_other_for_long(folder):
    """Here the late one waits for the others to have returned."""
    state, store, is_late = drifted(1), dist.distributed_c10d._get_default_store(), dist.get_rank() == 3
    with mock.patch.object(own_share, "_PATIENCE_S", 0.1), ws.Run(folder, state, group=dist.group.WORLD) as run:
        if is_late:
            store.wait([f"{folder} {rank}" for rank in range(3)])
        run.save(1)
        zero(state)
        store.set(f"{folder} {dist.get_rank()}", "")
        run.resume()
    assert_same(state, drifted(1))


def training_that_is_interrupted_in_the_wait_commits_nothing(folder):
    def interrupt(*args, real=write.agree_on_shares):
        if dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGINT)
            while not has_gone_on:
                time.sleep(0.01)
        return real(*args)

    has_gone_on = False
    with ws.Run(folder, replica(1), group=dist.group.WORLD) as run:
        run.save(1).result()
        with mock.patch.object(write, "agree_on_shares", interrupt):
            with contextlib.suppress(KeyboardInterrupt):
                run.save(2)
            has_gone_on = True
            with pytest.raises(OSError, match="interrupted before its snapshot"):
                run.wait()
        assert run.steps() == [1]


def hybrid_shards_are_shared_too(folder):
    mesh = init_device_mesh("cpu", (2, 2))

    def sharded(step):
        whole = {f"w{at}": torch.arange(2 * LENGTH) + 0.5 * at + step for at in range(COUNT)}
        return {
            name: distribute_tensor(each, mesh, [Replicate(), Shard(0)], src_data_rank=None)
            for name, each in whole.items()
        }

    with shares_held() as shares, ws.Run(folder, group=dist.group.WORLD) as run:
        for step in (1, 2):
            run.state = sharded(step)
            run.save(step)
    assert shares[-1] < 0.6
    with from_the_store() as fetched, ws.Run(folder, state := sharded(0), group=dist.group.WORLD) as run:
        run.resume()
    assert fetched < 2.2 and all(state[name].to_local().equal(each.to_local()) for name, each in sharded(2).items())


def _garbling(real):
    def receive_into(connection, buffer):
        real(connection, buffer)
        buffer[0] ^= 1

    return receive_into


TROUBLES = {
    "none": contextlib.nullcontext,
    "out of reach": lambda: mock.patch.object(socket, "create_connection", side_effect=ConnectionRefusedError),
    "garbled": lambda: mock.patch.object(lending, "receive_into", _garbling(lending.receive_into)),
    "cut short": lambda: mock.patch.object(lending.Lender, "_send", lambda _, caller, *args: caller.close()),
    "no room": lambda: mock.patch("warmstart.engine.holding._buffer_for", return_value=None),
}


def a_resume_fetches_each_byte_once(folder, trouble):
    with ws.Run(folder, drifted(1), group=dist.group.WORLD) as run:
        run.save(1)
    state = replica(0)
    with ws.Run(folder, state, group=dist.group.WORLD) as run, from_the_store() as fetched, TROUBLES[trouble]():
        run.resume()
    assert_same(state, drifted(1))
    assert 1 <= fetched < 1.2 if trouble == "none" else fetched > 3


if __name__ == "__main__":
    ranks.serve(globals())
