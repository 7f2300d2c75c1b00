import collections
import os
import shutil

import numpy as np
import pytest
from support import assert_same, python

import warmstart as ws


@pytest.fixture(autouse=True)
def no_flushes(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.mark.parametrize("size", [lambda at: 2000, lambda at: 60 * (at + 1), lambda at: 60 * (80 - at)])
def test_tensors_that_freeze_one_by_one_share_few_shards_and_are_seldom_rewritten(size, tmp_path):
    state = {f"t{at}": np.zeros(size(at)) for at in range(80)}
    frozen_bytes = sum(array.nbytes for array in state.values())
    rewritten_bytes = 0
    with ws.Run(tmp_path, state, keep=ws.keep.last(1), leave_out=[ws.RandomState]) as run:
        for step in range(83):
            moving = list(state.values())[step:]
            for array in moving:
                array += 1
            run.save(step).result()
            details = ws.open(tmp_path).details
            assert details["shards"] <= 6
            rewritten_bytes += details["new_bytes"] - sum(array.nbytes for array in moving)
    assert details["new_bytes"] == 0 and rewritten_bytes < 6 * frozen_bytes
    assert_same(ws.load(tmp_path), state)


@pytest.mark.parametrize("shards", [600, pytest.param(5000, marks=pytest.mark.slow)])
def test_a_folder_of_many_shards_opens_with_few_descriptors(shards, tmp_path):
    ws.save([np.full(140_000 if at < 120 else 1, at) for at in range(shards)], tmp_path / "many", shard_bytes=1)
    code = """
        import resource, numpy as np, warmstart as ws
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        held = [ws.open("many") for _ in range(3)]
        held[2].verify()
        ws.convert("many", "one")
        for found in (ws.load("many"), ws.load("many", mmap=True), ws.load("one")):
            assert all((array == at).all() for at, array in enumerate(found))
        print(len(ws.restore(found, "many")))
    """
    assert python(code, cwd=tmp_path).stdout == f"{shards}\n"


def test_a_save_looks_at_no_more_files_when_many_steps_are_kept(tmp_path, monkeypatch):
    def counted(name, real):
        return lambda *args, **kwargs: (looks.update([(name, args[0] == str(tmp_path))]), real(*args, **kwargs))[1]

    looks, counts = collections.Counter(), []
    for name in ("scandir", "listdir", "stat", "open"):
        monkeypatch.setattr(os, name, counted(name, getattr(os, name)))
    with ws.Run(tmp_path, {"n": 1}, keep=ws.keep.every(2) | ws.keep.last(2)) as run:
        for step in range(100):
            looks.clear()
            run.save(step).result()
            counts.append(dict(looks))
    assert counts[-1] == counts[9] and ("scandir", True) not in counts[-1] and len(run.steps()) == 51


def test_a_step_deleted_by_hand_costs_no_other_its_place(tmp_path):
    with ws.Run(tmp_path, {"n": 1}, keep=ws.keep.last(2)) as run:
        run.save(1)
        run.save(2).result()
        shutil.rmtree(run.path(2))
        run.save(3)
    assert run.steps() == [1, 3]
