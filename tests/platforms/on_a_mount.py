"""What must hold on a mount. It takes two mounts of one share, which know no more of each other than two machines."""

import os
import pathlib
import signal
import sys
import time
import warnings

import numpy as np

import warmstart as ws

SIZE = 1 << 19  # 4 MiB, which is written with direct I/O


def in_a_child(work):
    if not (child := os.fork()):
        try:
            work()
        finally:
            os._exit(1)
    return child


def resumes_prunes_and_passes_over_damage(here, there):
    with ws.Run(
        here / "run", state := {"w": np.zeros(SIZE), "same": np.ones(SIZE)}, keep=ws.keep.last(2), every=1
    ) as run:
        for _ in run.loop(4):
            state["w"] += 1
    assert run.steps() == [3, 4], run.steps()
    shard = next(each for each in (here / "run/step-000004").glob("*.safetensors") if each.stat().st_nlink == 1)
    shard.write_bytes(b"damage")
    with ws.Run(there / "run", state := {"w": np.zeros(SIZE), "same": np.zeros(SIZE)}, keep=ws.keep.last(2)) as run:
        assert run.resume() == 3 and (state["w"] == 3).all() and state["same"].all()
        run.save(4)
        run.save(5)
    assert run.steps() == [4, 5], run.steps()


def a_killed_overwrite_leaves_the_old_and_the_next_replaces_it(here, there):
    for name in ("file.safetensors", "folder/"):
        target = f"{here}/{name}"
        ws.save({"w": np.zeros(SIZE)}, target)

        def die(*_):
            os.kill(os.getpid(), signal.SIGKILL)

        os.waitpid(in_a_child(lambda: ws.save({"w": np.ones(SIZE)}, target, progress=die)), 0)  # noqa: B023
        assert not ws.load(f"{there}/{name}")["w"].any()
        ws.save({"w": np.full(SIZE, 2)}, target)
        assert (ws.load(target)["w"] == 2).all()
        with ws.open(target):  # as a server that reads it meanwhile
            ws.save({"w": np.full(SIZE, 3)}, target)
        assert (ws.load(target)["w"] == 3).all()


def a_second_machine_may_not_write(here, there):
    reader, writer = os.pipe()

    def hold():
        with ws.Run(here / "held", {"n": 1}) as run:
            run.save(1).result()
            os.write(writer, b".")
            time.sleep(600)

    child = in_a_child(hold)
    os.close(writer)
    assert os.read(reader, 1)
    try:
        ws.Run(there / "held", {"n": 0}).resume()
    except ws.Error as error:
        assert "being written by another" in str(error), error
    else:
        raise AssertionError("two machines write to one run")
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    time.sleep(1)
    with ws.Run(there / "held", {"n": 0}) as run:
        assert run.resume() == 1


warnings.simplefilter("error")
warnings.filterwarnings("ignore", ".*step-000004")
for mount in map(pathlib.Path, sys.argv[1:]):
    try:
        for scenario in (
            resumes_prunes_and_passes_over_damage,
            a_killed_overwrite_leaves_the_old_and_the_next_replaces_it,
            a_second_machine_may_not_write,
        ):
            scenario(mount / "here", mount / "there")
        print("holds on", mount.name, flush=True)
    except Exception:
        print("fails on", mount.name, flush=True)
        sys.excepthook(*sys.exc_info())
