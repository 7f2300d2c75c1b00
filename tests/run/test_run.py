import errno
import itertools
import os
import random
import shutil
import signal
import time

import numpy as np
import pytest
import support
import torch
from support import assert_same, flip
from support.training import Job

import warmstart as ws
from warmstart.formats.native import folder_index

INDEX = "model.safetensors.index.json"


def fill(folder, steps, *, resumes=False, **options):
    with ws.Run(folder, {"w": np.full(100, 0)}, **options) as run:
        if resumes:
            run.resume()
        for step in steps:
            run.state = {"w": np.full(100, step)}
            run.save(step, {"loss": torch.tensor(abs(step - 3.0))})
    return run


def resumed(folder, step=None):
    with ws.Run(folder, {"w": np.full(100, -1)}) as run:
        found = run.resume(step)
        assert run.state["w"][0] == (found or -1)
        return found


def shard(folder, step):
    return next((folder / f"step-{step:06}").glob("*.safetensors"))


def test_a_new_run_starts_at_zero_and_deletes_nothing_unasked(tmp_path):
    assert resumed(tmp_path / "new") == 0
    run = fill(tmp_path, [500, 1_000_000])
    assert (
        run.steps() == [500, 1_000_000]
        and run.path(500) == str(tmp_path / "step-000500")
        and resumed(tmp_path) == 1_000_000
    )
    with pytest.raises(FileNotFoundError, match="500, 1000000"):
        resumed(tmp_path, 7)


def test_policies_combine_and_pruning_spares_what_is_not_ours(tmp_path):
    fill(tmp_path, [1, 2])
    (tmp_path / "step-000001/notes.txt").write_text("mine")
    ws.save({"w": np.ones(1)}, tmp_path / "step-000000", shard_bytes=99)
    keep = ws.keep.last(2) | ws.keep.every(5) | ws.keep.best("loss", 1, mode="min")
    assert fill(tmp_path, range(3, 10), resumes=True, keep=keep).steps() == [0, 3, 5, 8, 9]
    assert os.listdir(tmp_path / "step-000001") == ["notes.txt"]


def test_the_best_is_never_nan_and_a_misspelt_metric_deletes_nothing():
    steps = {1: {"x": float("nan")}, 2: {"x": 1}, 3: {"x": 2}, 4: {}}
    assert ws.keep.best("x", 1, "max").kept(steps) == {3} and ws.keep.best("los", mode="min").kept(steps) == set(steps)
    with pytest.raises(ValueError, match="from 1 up"):
        ws.keep.last(0)


DAMAGE = {
    "data": lambda file: flip(file, -1),
    "header": lambda file: flip(file, 3),
    "cut": lambda file: os.truncate(file, 100),
    "shard gone": os.unlink,
    "index": lambda file: (file.parent / INDEX).write_text(""),
    "index gone": lambda file: (file.parent / INDEX).unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_step_is_passed_over_and_set_aside(damage, tmp_path):
    fill(tmp_path, [8, 9])
    DAMAGE[damage](shard(tmp_path, 9))
    files = sorted(os.listdir(tmp_path / "step-000009"))
    with pytest.warns(UserWarning, match="passed over step-000009"):
        assert resumed(tmp_path) == 8
    assert sorted(os.listdir(tmp_path / "step-000009.damaged")) == files
    DAMAGE[damage](shard(tmp_path, 8))
    for _ in range(2):
        with pytest.raises(ws.CorruptError, match="no sound step"):
            resumed(tmp_path)


def test_only_damage_is_passed_over(tmp_path, monkeypatch):
    fill(tmp_path, [7, 8, 9])
    flip(shard(tmp_path, 9), -1)
    with pytest.raises(ws.MismatchError), ws.Run(tmp_path, {"w": np.ones(1)}) as run:
        run.resume()
    with monkeypatch.context() as patch, pytest.raises(OSError, match="Input/output"):
        patch.setattr(os, "preadv", lambda *args: (_ for _ in ()).throw(OSError(errno.EIO, "Input/output error")))
        resumed(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(folder_index, "VERSION", 99)
        fill(tmp_path, [10])
    with pytest.raises(ws.UnsupportedError, match="version 99"):
        resumed(tmp_path)
    assert run.steps() == [7, 8, 9, 10]


def test_later_steps_are_not_lost_in_silence(tmp_path):
    fill(tmp_path, [1, 2, 3])
    with ws.Run(tmp_path, {"w": np.full(100, 0)}, keep=ws.keep.last(1)) as run:
        with pytest.warns(UserWarning, match="step-000002, step-000003"):
            run.resume(1)
        assert run.steps() == [1, 2, 3]
        with pytest.warns(UserWarning, match="set aside"):
            run.save(2)
        run.save(2)
    assert run.steps() == [2] and ws.load(run.path(2))["w"][0] == 1
    assert [ws.load(tmp_path / f"step-00000{step}.superseded")["w"][0] for step in (2, 3)] == [2, 3]


def test_one_writer_by_a_lock_that_dies_with_it_while_readers_look(tmp_path):
    fill(tmp_path, [1])
    code = """
        import os, sys, warmstart as ws
        with ws.Run(sys.argv[1]):
            if not os.fork():  # a data-loader worker that outlives its parent. Until it runs, it shares the lock
                print(flush=True)
            input()
    """
    writer = support.start(code, tmp_path)
    writer.stdout.readline()
    assert ws.Run(tmp_path).steps() == [1]
    with pytest.raises(ws.Error, match="another Run"):
        resumed(tmp_path)
    writer.kill()
    writer.wait()
    with ws.Run(tmp_path), pytest.raises(ws.Error, match="another Run"):
        ws.Run(tmp_path, {}).save(2)
    writer.communicate("\n")


def test_a_signal_sets_preempted_and_the_old_handler_returns(tmp_path):
    before = signal.getsignal(signal.SIGTERM)
    with ws.Run(tmp_path, signals=[signal.SIGTERM]) as run:
        assert not run.preempted
        signal.raise_signal(signal.SIGTERM)
        assert run.preempted
    assert signal.getsignal(signal.SIGTERM) == before


@pytest.mark.parametrize("options", [{}, {"compress": True}, {"link": False}], ids=str)
def test_a_frozen_backbone_is_written_once_and_each_step_stands_alone(options, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(700, 700).requires_grad_(False), torch.nn.Linear(700, 2))
    for step in (1, 2, 3):
        with ws.Run(tmp_path, model, **options) as run:
            run.resume()
            model[1].weight.data += 1
            run.save(step)
    details = ws.open(run.path(3)).details
    assert (details["new_bytes"] < details["stored_bytes"] / 20) == options.get("link", True)
    shutil.rmtree(run.path(1))
    shutil.rmtree(run.path(2))
    assert_same(ws.load(run.path(3)), model.state_dict())


def test_still_arrays_are_found_by_content_and_a_damaged_shard_is_never_linked(tmp_path):
    state = {"still": np.arange(100_000), "moving": np.zeros(1)}
    with ws.Run(tmp_path, state) as run:
        for step in (1, 2, 3):
            state["moving"] += 1
            run.save(step).result()
        largest = max((tmp_path / "step-000003").iterdir(), key=os.path.getsize)
        assert ws.open(run.path(3)).details["new_bytes"] < 40_000
        times = largest.stat()
        flip(largest, -1)
        os.utime(largest, ns=(times.st_atime_ns, times.st_mtime_ns))
        with pytest.warns(UserWarning, match="written anew"):
            run.save(4).result()
    assert_same(ws.load(run.path(4)), state)


def test_without_hard_links_shards_are_written_again(tmp_path, monkeypatch):
    monkeypatch.setattr(
        os, "link", lambda *args: (_ for _ in ()).throw(OSError(errno.EPERM, "Operation not permitted"))
    )
    with ws.Run(tmp_path, {"w": np.ones(9)}) as run:
        run.save(1)
        run.save(2)
    assert ws.load(run.path(2))["w"].sum() == 9


@pytest.mark.parametrize("count", [12, pytest.param(100, marks=pytest.mark.slow)])
def test_a_job_that_is_killed_many_times_ends_with_the_weights_of_an_unbroken_one(count, tmp_path):
    # One parent imports torch and forks each attempt, which builds its job from another seed.
    parent = support.start(
        """
        import gc, os, sys, warmstart as ws
        from support.training import Job
        Job().step()
        ws.Run
        gc.freeze()
        for line in sys.stdin:
            if not os.fork():
                last = int(line)
                job = Job(seed=os.getpid() if ws.Run(sys.argv[1]).steps() else 0)
                print(os.getpid(), flush=True)
                with ws.Run(sys.argv[1], job.state, keep=ws.keep.last(2), overlap=True) as run:
                    for step in range(run.resume(), last):
                        job.step()
                        if step % 2 or step + 1 == last:
                            run.save(step + 1)
                os._exit(0)
            print(os.wait()[1], flush=True)
        """,
        tmp_path,
        PYTHONWARNINGS="error:warmstart",
    )
    rng, run = random.Random(0), ws.Run(tmp_path)
    for kills in itertools.count():
        if kills >= count and max(run.steps(), default=0) > 10:  # a busy machine needs more attempts to get there
            break
        print(10**9, file=parent.stdin, flush=True)
        victim = int(parent.stdout.readline())
        time.sleep(rng.uniform(0, 0.25))
        os.kill(victim, signal.SIGKILL)
        assert int(parent.stdout.readline()) == signal.SIGKILL
    last = run.steps()[-1] + 5
    assert parent.communicate(f"{last}\n")[0].split()[1] == "0"
    unbroken = Job()
    for _ in range(last):
        unbroken.step()
    assert_same(dict(sorted(ws.load(run.path(last))["model"].items())), unbroken.weights())
    assert set(run.folders().values()) == {"committed"}


def test_a_run_of_numpys_own_types_does_not_import_ml_dtypes(tmp_path):
    code = """
        import sys, numpy as np, warmstart as ws
        with ws.Run(sys.argv[1], state := {"w": np.ones(3)}, every=1) as run:
            for _ in run.loop(3):
                state["w"] += 1
        print("ml_dtypes" in sys.modules)
    """
    assert support.python(code, tmp_path).stdout == "False\n"
