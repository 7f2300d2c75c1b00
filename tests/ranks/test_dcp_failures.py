"""A failed save through our writer leaves the folder as it was."""

import errno
import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support import contents
from support.forked import on_ranks

import warmstart as ws
from warmstart.saving import shards
from warmstart.stores.draft import Draft

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def save(folder, value):
    dcp.save({name: torch.full((2,), value) for name in "abcd"}, storage_writer=ws.dcp.StorageWriter(folder))


def fail_at_commit(monkeypatch, part_of_name, error, *, after=False):
    def replace(source, target, **options):
        is_hit = part_of_name in str(target)
        if after or not is_hit:
            real(source, target, **options)
        if is_hit:
            raise error

    real = os.replace
    monkeypatch.setattr(os, "replace", replace)


@pytest.mark.parametrize("was_saved", [False, True])
@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "full"), KeyboardInterrupt("stop")], ids=repr)
@pytest.mark.parametrize("file", ["index.json", "rank-00000-00002"])
def test_a_failed_save_leaves_nothing(file, error, was_saved, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 8)
    if was_saved:
        save(tmp_path / "out", 1)
    before = contents(tmp_path)
    fail_at_commit(monkeypatch, file, type(error)(*error.args))
    with pytest.raises(dcp.CheckpointException, match=type(error).__name__):
        save(tmp_path / "out", 2)
    assert contents(tmp_path) == before and (tmp_path / "out").exists() == was_saved


def test_a_failure_after_the_commit_keeps_the_shards_that_the_index_names(tmp_path, monkeypatch):
    save(tmp_path, 1)
    fail_at_commit(monkeypatch, "index.json", OSError(errno.EIO, "not flushed"), after=True)
    with pytest.raises(dcp.CheckpointException, match="not flushed"):
        save(tmp_path, 2)
    assert ws.load(tmp_path)["a"].tolist() == [2, 2]


def fail_on_the_second_rank(folder):
    def write_at(*args):
        raise OSError(errno.ENOSPC, "full")

    dist.init_process_group("gloo")
    save(folder, 1)
    before = contents(folder)
    dist.barrier()
    if dist.get_rank():
        Draft.write_at = write_at
    with pytest.raises(dcp.CheckpointException, match="full"):
        save(folder, 2)
    assert contents(folder) == before
    dist.destroy_process_group()


def test_when_one_rank_fails_the_others_shards_go_too(tmp_path):
    assert on_ranks(2, fail_on_the_second_rank, tmp_path) == [0, 0]
    assert ws.load(tmp_path)["d"].tolist() == [1, 1]
