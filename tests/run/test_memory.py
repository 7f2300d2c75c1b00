"""One process's snapshots in shared memory: which a resume takes, and what becomes of them."""

import contextlib
import errno
import itertools
import logging
import os
import random
import shutil
import signal
import stat
import subprocess
import sys
import threading
import time
from datetime import timedelta
from unittest import mock

import numpy as np
import pytest
import support
from support import commands, flip
from support.memory import die, held_bytes, killed, linux, own_memory, slot_of

import warmstart as ws
from warmstart.engine.snapshot import Snapshot
from warmstart.run.memory import slots
from warmstart.run.step_draft import StepDraft
from warmstart.series import memory_folder

pytestmark = [linux, pytest.mark.usefixtures("no_other_warnings")]
LENGTH = 50_000


@pytest.fixture(autouse=True)
def memory():
    with own_memory() as folder:
        yield folder


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "run"


def new_run(folder, **options):
    """Step n holds the value n."""
    return ws.Run(folder, {"w": np.zeros(LENGTH)}, **{"every": 5, "memory_every": 1, **options})


def train(folder, last, stop=100, end=die, **options):
    with new_run(folder, **options) as run:
        for step in run.loop(stop):
            if step == last:
                run.wait()
                end()
            run.state["w"] += 1
    return run


def resumed(folder, **options):
    """Without `memory_every`, a look leaves the snapshots there."""
    with new_run(folder, **{"memory_every": None, **options}) as run:
        step = run.resume()
        assert (run.state["w"] == step).all()
    return step


def fail():
    raise KeyError("the program's own")


def disk_hangs(from_step):
    write = StepDraft.write
    hang = lambda draft, part: write(draft, part) if draft.about.step < from_step else time.sleep(600)  # noqa: E731
    return mock.patch.object(StepDraft, "write", hang)


@pytest.mark.parametrize(("period", "last", "expected"), [(1, 3, 3), (1, 8, 8), (1, 10, 10), (3, 14, 12), (3, 11, 10)])
def test_a_killed_job_comes_back_from_its_last_snapshot(folder, memory, period, last, expected, every_core):
    killed(train, folder, last, memory_every=period)
    assert ws.Run(folder).steps() == list(range(5, last + 1, 5))
    assert resumed(folder) == resumed(folder) == expected
    run = train(folder, None, 17, memory_every=period)
    assert run.steps() == [5, 10, 15, 17] and (ws.load(folder)["w"] == 17).all()
    assert not os.listdir(memory) and memory_folder.TOKEN_NAME not in os.listdir(folder)


def test_a_kill_in_the_middle_of_a_snapshot_leaves_the_one_before(folder):
    def job():
        with new_run(folder) as run:
            for step in run.loop(100):
                run.state["w"] += 1
                if step == 8:
                    Snapshot.copy = lambda snapshot, **_: (snapshot._buffer.numpy()[:999].fill(7), die())

    killed(job)
    assert resumed(folder) == 8


def test_a_kill_before_any_operation_on_a_file_costs_no_more_than_two_steps(tmp_path):
    def job(folder, count):
        def hook(event, args):
            if event in ("os.rename", "os.remove", "os.mkdir") and next(changes) == count:
                die()

        changes, progress = itertools.count(), open(f"{folder}.step", "wb", buffering=0)  # noqa: SIM115
        sys.addaudithook(hook)
        with new_run(folder, every=3, keep=ws.keep.every(3)) as run:
            for _ in run.loop(100):
                run.state["w"] += 1
                progress.write(b".")

    for count in range(1, 80, 3):
        killed(job, folder := tmp_path / str(count), count)
        assert 0 <= os.path.getsize(f"{folder}.step") - resumed(folder) <= 2
        assert train(folder, None, 12, every=3).steps() == [3, 6, 9, 12]


def test_a_due_save_and_its_snapshot_are_one_copy_and_there_are_never_more_than_two(folder, memory):
    copy, copies = Snapshot.copy, []
    with (
        mock.patch.object(
            Snapshot, "copy", lambda each, **rest: copies.append(each._buffer.address) or copy(each, **rest)
        ),
        new_run(folder, every=2) as run,
    ):
        for _ in run.loop(7):
            run.state["w"] += 1
        assert 2 <= held_bytes(memory) / (8 * LENGTH) < 2.3
    assert len(copies) == 7 and len(set(copies)) == 2
    assert [ws.load(run.path(step))["w"][-1] for step in run.steps()] == [2, 4, 6, 7]


def test_a_save_that_a_kill_has_cut_short_is_made_after_all(folder):
    def job():
        with disk_hangs(10), new_run(folder, keep=ws.keep.best("loss")) as run:
            for step in run.loop(100):
                if step == 11:
                    run._memory.saver.wait()
                    die()
                run.state["w"] += 1
                run.note(loss=abs(9 - step))

    killed(job)
    run = train(folder, None, 15, keep=ws.keep.best("loss"))
    assert run.metrics() == {10: {"loss": 0}, 15: {}} and ws.load(run.path(10))["w"][0] == 10


def test_snapshots_go_on_beside_a_slow_save_and_leave_its_memory_alone(folder, monkeypatch):
    write, may_write = StepDraft.write, threading.Event()
    monkeypatch.setattr(StepDraft, "write", lambda *args: may_write.wait(60) and write(*args))
    monkeypatch.setattr(slots, "_PATIENCE_S", 0.01)
    with new_run(folder, every=10) as run:
        for step in run.loop(19):
            if step == 18:
                run._memory.saver.wait()
                assert [each.heading.summary.step for each in run._memory._folder.indexes()] == [10, 18]
                may_write.set()
            run.state["w"] += 1
    assert (ws.load(run.path(10))["w"] == 10).all()


def test_a_flipped_bit_gives_the_snapshot_before_and_then_the_disk(folder, memory):
    killed(train, folder, 8)
    for step, expected in ((8, 7), (7, 5)):
        flip(slot_of(memory, step), 12345)
        with pytest.warns(UserWarning, match="passed over the snapshot of step [78] .* do not match"):
            assert resumed(folder) == expected


@pytest.mark.filterwarnings("ignore:.*passed over the snapshot")
def test_no_damage_to_shared_memory_gives_a_wrong_value(folder, memory, tmp_path):
    killed(train, folder, 8)
    files, rng, seen = support.contents(memory), random.Random(0), set()
    for name in sorted(files) * 6:
        for each, data in files.items():
            (memory / each).write_bytes(data)
        at, way = rng.randrange(len(files[name])), rng.choice(["flip", "flip", "cut", "remove"])
        {"flip": flip, "cut": os.truncate, "remove": lambda path, _: path.unlink()}[way](memory / name, at)
        seen.add(resumed(folder))
    assert seen >= {7, 8}


def go_back(folder):
    with new_run(folder, memory_every=None) as run:
        run.rollback(5)
        die()


def save_over(folder):
    run = ws.Run(folder, {"w": np.full(LENGTH, 6.0)})
    run.save(6).result()
    die()


def train_elsewhere(folder):
    with own_memory():
        train(folder, None, 11)


@pytest.mark.filterwarnings("ignore:.*another history")
@pytest.mark.parametrize(
    ("event", "expected"),
    [
        (lambda folder: killed(go_back, folder), 5),
        (lambda folder: killed(save_over, folder), 6),
        (shutil.rmtree, 0),
        (lambda folder: subprocess.run("rm -r ./*", shell=True, cwd=folder, check=True), 0),
        (lambda folder: subprocess.run("rm -r step-*", shell=True, cwd=folder, check=True), 0),
        (lambda folder: (shutil.rmtree(folder), killed(train, folder, 6, memory_every=None)), 5),
        (train_elsewhere, 11),
    ],
    ids=["rollback", "unresumed", "deleted", "emptied", "steps deleted", "new run", "another machine"],
)
def test_an_old_snapshot_is_never_resumed(folder, event, expected):
    killed(train, folder, 14)
    event(folder)
    assert resumed(folder) == expected


@pytest.mark.parametrize("remove", ["rm -r ../run", "rm -r ./*"])
def test_nor_is_that_of_a_deleted_run_which_had_no_step(folder, memory, remove):
    killed(train, folder, 3)
    subprocess.run(remove, shell=True, cwd=folder, check=True)
    assert resumed(folder) == 0 and not os.listdir(memory)


def test_a_rollback_to_the_head_leaves_the_later_snapshots_behind(folder):
    def job():
        with new_run(folder) as run:
            run.rollback(5)
            die()

    killed(train, folder, 8)
    killed(job)
    assert resumed(folder) == 5


def test_snapshots_after_a_rollback_are_resumed(folder):
    def job():
        with new_run(folder) as run:
            run.rollback(5)
            for step in run.loop(100):
                if step == 7:
                    run.wait()
                    die()
                run.state["w"] += 1

    killed(train, folder, 14)
    killed(job)
    assert resumed(folder) == 7


def test_a_rollback_to_a_snapshot_puts_it_on_the_disk(folder):
    killed(train, folder, 8)
    with new_run(folder) as run:
        run.rollback(7)
        assert run.steps() == [5, 7] and (run.state["w"] == 7).all()
    assert resumed(folder) == 7


def test_a_copy_of_a_run_has_none_of_its_snapshots(folder, tmp_path):
    killed(train, folder, 8)
    shutil.copytree(folder, tmp_path / "copy")
    commands.run("cp", folder, tmp_path / "cp")
    assert [resumed(each) for each in (tmp_path / "copy", tmp_path / "cp", folder)] == [5, 5, 8]


def test_a_job_that_has_passed_over_a_partial_step_comes_back_too(folder):
    with new_run(folder) as run:
        for step in run.loop(100):
            run.state["w"] += 1
            if step == 6:
                break
    assert resumed(folder) == 5
    killed(train, folder, 9)
    assert resumed(folder) == 9
    assert train(folder, None, 10).folders() == {
        "step-000005": "committed",
        "step-000010": "committed",
        "step-000007.superseded": "set aside",
    }


@pytest.mark.parametrize("stop", [8, 6])
def test_a_loop_with_nothing_left_to_do_puts_the_snapshot_on_the_disk(folder, memory, stop):
    killed(train, folder, 8)
    assert train(folder, None, stop).steps() == [5, 8]
    assert resumed(folder) == 8 and not os.listdir(memory)


def test_so_does_one_whose_data_has_just_run_out(folder):
    def job(dies):
        with new_run(folder) as run:
            run._take_a_batch = lambda *args, take=run._take_a_batch: (
                (run.wait(), die()) if dies and args[0].step == 7 else take(*args)
            )
            for _ in run.loop(100, data=ws.Batches(range(7), epochs=1)):
                run.state["w"] += 1

    killed(job, True)
    job(False)
    assert ws.Run(folder).steps() == [5, 7]


def test_kills_that_come_sooner_than_a_timed_save_do_not_put_it_off(folder):
    def job():
        clock, monotonic = [0.0], time.monotonic
        time.monotonic = lambda: monotonic() + clock[0]
        with new_run(folder, every=timedelta(seconds=45)) as run:
            for _ in run.loop(100):
                if clock[0] == 30:
                    run.wait()
                    die()
                clock[0] += 10
                run.state["w"] += 1

    killed(job)
    killed(job)
    assert ws.Run(folder).steps() == [5] and resumed(folder) == 6


def test_snapshots_may_go_by_the_clock(folder):
    def job():
        clock, monotonic = [0.0], time.monotonic
        time.monotonic = lambda: monotonic() + clock[0]
        with new_run(folder, every=None, memory_every=timedelta(seconds=25)) as run:
            for step in run.loop(100):
                if step == 8:
                    run.wait()
                    die()
                clock[0] += 10
                run.state["w"] += 1

    killed(job)
    assert resumed(folder) == 6


def test_notes_that_the_disk_lacks_come_back_with_a_snapshot(folder):
    def job():
        with mock.patch("warmstart.run.writer.RunWriter.add_together"), new_run(folder) as run:
            for step in run.loop(100):
                if step == 5:
                    run.note(loss=0.5, phase="late")
                if step == 7:
                    run.wait()
                    die()
                run.state["w"] += 1

    killed(job)
    assert train(folder, None, 10).metrics() == {5: {"loss": 0.5, "phase": "late"}, 10: {"phase": "late"}}


def test_a_resume_from_memory_checks_itself(folder):
    killed(train, folder, 9, memory_every=4)
    with new_run(folder, memory_every=4) as run, pytest.warns(ws.DivergenceWarning, match="step-000008"):
        for _ in run.loop(10):
            run.state["w"] += 2


# Loops of one's own


def own_loop(folder, last, *, prepare=lambda run, step: None, update=None, state=None):
    with new_run(folder) as run:
        run.state |= state or {}
        for step in range(run.resume(), 100):
            (update or (lambda: run.state["w"].__iadd__(1)))()
            if is_due := run.due(step + 1):
                prepare(run, step + 1)
                run.save(step + 1)
            assert is_due == (step % 5 == 4)
            if step + 1 == last:
                run.wait()
                die()


def test_due_takes_the_snapshots_of_a_loop_of_ones_own(folder):
    killed(own_loop, folder, 8)
    assert resumed(folder) == 8


@pytest.mark.filterwarnings("ignore:.*no snapshot is kept")
@pytest.mark.parametrize(
    ("name", "last", "expected"), [("w", 3, 0), ("w", 8, 5), ("step", 3, 0), ("step", 8, 5), ("tokens", 8, 5)]
)
def test_a_state_that_is_brought_up_to_date_only_for_a_save_is_not_copied_between(folder, name, last, expected):
    def prepare(run, step):
        run.state[name] = np.full(LENGTH, float(step)) if name == "w" else step

    extra = {} if name == "w" else {name: 0}
    killed(own_loop, folder, last, prepare=prepare, update=(lambda: None) if name == "w" else None, state=extra)
    with ws.Run(folder, {"w": np.zeros(LENGTH), **extra}) as run:
        assert run.resume() == expected and np.all(run.state[name] == expected)


def test_and_its_program_is_told_what_to_change(folder):
    with new_run(folder) as run, pytest.warns(UserWarning, match="the state's 'step' stands still.*before you call"):
        run.state["step"] = run.resume()
        for step in range(1, 5):
            run.state["w"] += 1
            run.due(step)
        run.wait()


def test_due_within_a_loop_takes_no_snapshot_of_half_a_step(folder):
    def job():
        with new_run(folder) as run:
            for step in run.loop(100):
                run.due(step + 1)
                if step == 3:
                    run.wait()
                    die()
                run.state["w"] += 1

    killed(job)
    assert resumed(folder) == 3


# The end of a job


@pytest.mark.parametrize("kind", [KeyError, KeyboardInterrupt, SystemExit])
def test_a_job_that_fails_writes_its_last_snapshot_to_the_disk(root, memory, kind, tmp_path):
    with pytest.raises(kind), new_run(root, keep=ws.keep.last(1), mirror=tmp_path / "far") as run:
        for step in run.loop(100):
            run.state["w"] += 1
            run.note(loss=step)
            if step == 8:
                raise kind
    assert ws.Run(root).metrics() == {5: {"loss": 4}, 8: {"loss": 7}} and not os.listdir(memory)
    assert kind is KeyboardInterrupt or ws.Run(tmp_path / "far").latest() == 8
    assert train(root, None, 10, keep=ws.keep.last(1)).steps() == [10] and (ws.load(root)["w"] == 10).all()


def steps_of(run, kind):
    if kind == "loop":
        yield from run.loop(100)
        return
    for step in range(run.resume(), 100):
        yield step
        if run.due(step + 1):
            run.save(step + 1)


@pytest.mark.parametrize("kind", ["loop", "own loop"])
@pytest.mark.parametrize("end", ["finally", "except", "afterwards"])
def test_so_does_one_that_closes_its_run_itself(folder, memory, kind, end):
    run = new_run(folder)
    with contextlib.suppress(KeyError):
        try:
            for step in run.loop(100) if kind == "loop" else steps_of(run, kind):
                run.state["w"] += 1
                step < 8 or fail()
        except KeyError:
            if end != "except":
                raise
            run.close()
        finally:
            end == "finally" and run.close()
    run.close()
    assert run.steps() == [5, 8] and not os.listdir(memory) and resumed(folder) == 8


def test_a_loop_of_ones_own_that_ends_between_saves_loses_nothing(folder, memory):
    with new_run(folder, keep=ws.keep.last(1)) as run:
        for _ in itertools.islice(steps_of(run, "own loop"), 9):
            run.state["w"] += 1
    assert run.steps() == [8] and not os.listdir(memory) and resumed(folder) == 8


def diverge(folder, at, last, end, **options):
    with new_run(folder, **options) as run:
        run.state["mask"] = np.full(3, -np.inf) if at > 5 else np.zeros(3)
        for step in run.loop(100):
            if step == last:
                run.wait()
                end()
            run.state["w"] += 1 if step + 1 < at else np.nan


@pytest.mark.filterwarnings("ignore:.*have turned to NaN")
@pytest.mark.parametrize("end", [die, fail])
@pytest.mark.parametrize(
    ("period", "at", "last", "expected"), [(1, 8, 8, 7), (1, 7, 9, 5), (1, 2, 4, 0), (2, 1, 4, 0), (1, 99, 8, 8)]
)
def test_a_snapshot_that_has_turned_to_nan_is_neither_resumed_nor_saved(folder, end, period, at, last, expected):
    if end is die:
        killed(diverge, folder, at, last, die, memory_every=period)
        assert ("turned to NaN" in commands.run("ls", folder)) == (at <= last)
    else:
        with pytest.raises(KeyError):
            diverge(folder, at, last, fail, memory_every=period)
    with ws.Run(folder, {"w": np.zeros(LENGTH), "mask": np.zeros(3)}) as run:
        assert run.resume() == expected and (run.state["w"] == expected).all()


def test_a_failure_takes_no_run_back(folder):
    train(folder, None, 10)
    with pytest.raises(KeyError), new_run(folder) as run, pytest.warns(UserWarning, match="next save sets"):
        for step in run.loop(100, step=5):
            run.state["w"] += 1
            step < 7 or fail()
    assert resumed(folder) == 10


def test_a_snapshot_that_a_full_disk_refuses_stays_in_memory(folder):
    def fill_and_fail():
        patch.start()
        fail()

    patch = mock.patch.object(StepDraft, "commit", side_effect=OSError(errno.ENOSPC, "No space left on device"))
    try:
        with pytest.raises(KeyError), pytest.warns(UserWarning, match="stays in memory"):
            train(folder, 8, end=fill_and_fail)
    finally:
        patch.stop()
    assert ws.Run(folder).folders() == {"step-000005": "committed"} and resumed(folder) == 8


NEVER_CLOSED = """
import sys, numpy as np, warmstart as ws
from warmstart.series import memory_folder
memory_folder.ROOT = sys.argv[2]
def main():
    run = ws.Run(sys.argv[1], {"w": np.zeros(9)}, every=5, memory_every=1)
    for step in run.loop(9):
        step == 7 and eval(sys.argv[3])
        run.state["w"] += 1
    return run
"""


@pytest.mark.parametrize(
    ("call", "trouble", "steps"), [("main()", "0", [5, 9]), ("run = main()", "0", [5, 9]), ("main()", "1 / 0", [5, 7])]
)
def test_a_run_that_is_never_closed_ends_as_well(folder, memory, call, trouble, steps):
    done = support.python(NEVER_CLOSED + call, folder, memory, trouble, check=False)
    assert done.returncode == (trouble != "0") and "warmstart" not in done.stderr
    assert ws.Run(folder).steps() == steps and not os.listdir(memory)


def test_a_preempted_job_frees_its_memory(folder, memory):
    run = train(folder, 7, end=lambda: os.kill(os.getpid(), signal.SIGUSR1), signals=[signal.SIGUSR1])
    assert run.preempted and run.steps() == [5, 8] and not os.listdir(memory)


def test_a_run_without_the_option_frees_what_it_has_outdated(folder, memory):
    killed(train, folder, 8)
    assert train(folder, None, 9, memory_every=None).steps() == [5, 9] and not os.listdir(memory)


def test_only_its_owner_can_read_a_snapshot(folder, memory):
    killed(lambda: (os.umask(0), train(folder, 8)))
    assert {stat.S_IMODE(path.stat().st_mode) for path in memory.rglob("*")} == {0o700, 0o600}


@pytest.mark.parametrize("how", ["open to all", "a link"])
def test_a_folder_that_someone_else_has_put_there_is_neither_read_nor_written(folder, memory, how, tmp_path):
    killed(train, folder, 8)
    (own,) = memory.iterdir()
    if how == "a link":
        own.rename(memory / "elsewhere")
        own.symlink_to("elsewhere")
    else:
        own.chmod(0o777)
    assert resumed(folder) == 5
    with pytest.raises(ws.Error, match="not a folder of this user's alone"):
        train(folder, None, 9)


def test_a_new_run_clears_the_snapshots_of_runs_that_are_gone_and_no_others(tmp_path, memory):
    killed(train, tmp_path / "kept", 8)
    with new_run(tmp_path / "live") as live:
        live.save(1).result()
        killed(train, tmp_path / "gone", 8)
        for name in ("gone", "live"):
            shutil.rmtree(tmp_path / name)
        assert len(os.listdir(memory)) == 3 and resumed(tmp_path / "new") == 0
        assert len(os.listdir(memory)) == 2 and resumed(tmp_path / "kept") == 8


def test_snapshots_go_on_after_the_system_has_cleared_them(folder, memory):
    def job():
        with new_run(folder) as run:
            for step in run.loop(100):
                run.wait()
                step == 6 and shutil.rmtree(next(memory.iterdir()))
                step == 8 and die()
                run.state["w"] += 1

    killed(job)
    assert resumed(folder) == 8


def test_a_process_of_an_earlier_job_cannot_write_into_a_new_snapshot(folder, memory):
    killed(train, folder, 3)
    (own,) = memory.iterdir()
    old = [slots.Slot(memory_folder.MemoryFolder(str(own)), name) for name in ("0a-own", "0b-own")]
    old_memory, copy = [slot.fit(8 * LENGTH, may_shrink=False).numpy() for slot in old], Snapshot.copy
    with mock.patch.object(Snapshot, "copy", lambda each, **_: (copy(each), [data.fill(1) for data in old_memory])):
        train(folder, None, 6)
    assert (ws.load(folder)["w"] == 6).all()


def test_a_state_may_grow_and_shrink(folder, memory):
    with ws.Run(folder, memory_every=1) as run:
        for step, length in enumerate([10, 0, 600_000, 600_100, 900_000, 10, 10], 1):
            run.state = {"w": np.full(length, step, np.float32), "step": step}
            run.due(step)
            run.wait()
            run.state = {"w": np.zeros(length, np.float32), "step": 0}
            assert run.resume() == step == run.state["step"] and (run.state["w"] == step).all()
        assert held_bytes(memory) < 200_000


# The command line


@pytest.mark.parametrize("last", [3, 8])
def test_ls_shows_the_snapshots_and_prune_frees_them(folder, memory, last):
    killed(train, folder, last)
    rows = commands.run("ls", folder, "--json")["steps"]
    assert [(row["step"], row["home"], row["health"]) for row in rows[-2:]] == [
        (step, "memory", "ok") for step in (last - 1, last)
    ]
    flip(slot_of(memory, last), 99)
    assert f"step-00000{last} memory" in (said := commands.run("ls", folder, code=1)) and "damaged" in said
    assert "would remove 8" in commands.run("prune", folder, "--last", 1, "--dry-run") and os.listdir(memory)
    assert "of snapshots from memory" in commands.run("prune", folder, "--last", 1)
    assert not os.listdir(memory) and resumed(folder) == last - 3


def test_prune_without_a_policy_frees_only_the_memory_and_says_what_that_held(folder, memory):
    killed(train, folder, 13)
    assert "snapshots in memory: 12, 13" in commands.run("inspect", folder, "--step", 13, code=2)
    assert "with the only copy of step 13" in commands.run("prune", folder)
    assert not os.listdir(memory) and ws.Run(folder).steps() == [5, 10]
    assert "say which steps to keep" in commands.run("prune", folder, code=2)


def test_prune_frees_the_snapshots_of_a_deleted_run_and_not_of_a_live_one(folder, memory):
    with new_run(folder) as run:
        run.save(1).result()
        commands.run("prune", folder, "--last", 1, code=2)
        assert held_bytes(memory) > 8 * LENGTH
    killed(train, folder, 8)
    shutil.rmtree(folder)
    commands.run("prune", folder, "--last", 1)
    assert not os.listdir(memory) and not folder.exists()


def test_the_log_has_a_snapshot_only_at_the_level_of_debugging(folder, caplog):
    with caplog.at_level(logging.DEBUG, "warmstart"):
        train(folder, None, 3)
    events = [(record.event, record.levelname) for record in caplog.records if record.event != "note"]
    assert events == [("snapshot", "DEBUG")] * 3 + [("save", "INFO")]


# Too little room

IN_A_CONTAINER = """
import os, re, sys, numpy as np, warmstart as ws
def train(name, lengths):
    state, steps = {"w": np.zeros(lengths[0], np.uint8)}, []
    try:
        with ws.Run(f"{sys.argv[1]}/{name}", state, every=4, memory_every=4 if len(lengths) < 3 else 1) as run:
            for step in run.loop(8):
                steps.append(step)
                state["w"] = np.full(lengths[min(step + 1, len(lengths) - 1)], step + 1, np.uint8)
    except ws.Error as error:
        assert "has room for 67.1 MB" in str(error), error
        return len(steps), int(re.search(r"--shm-size=(\\d+)m", str(error))[1]), run.steps()
    return len(steps), None, run.steps()
assert (found := train("from the start", [40 << 20])) == (0, 90, []), found
assert (found := train("after an update", [1, 40 << 20])) == (1, 90, []), found
assert (found := train("later", [1, 1, 1, 1, 70 << 20])) == (5, 156, [4]), found
assert not os.listdir("/dev/shm")
os.system("mount -o remount,size=90m /dev/shm")
assert (found := train("from the start", [40 << 20])) == (8, None, [4, 8]), found
"""


def test_too_little_shared_memory_is_an_error_at_the_start_that_names_a_size_that_will_do(tmp_path):
    private = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*private, "true"], capture_output=True).returncode:
        pytest.skip("may not make namespaces")
    done = subprocess.run([*private, *support.command(IN_A_CONTAINER, tmp_path)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_so_is_too_little_memory_in_the_jobs_control_group(folder, monkeypatch):
    monkeypatch.setattr("warmstart.memory.room.available_bytes", lambda: 500_000)
    with pytest.raises(ws.Error, match=r"needs 2\.0 MB of shared memory"):
        train(folder, None, 3)


@pytest.mark.parametrize(("value", "kind"), [(0, ValueError), ("often", TypeError), (1.5, TypeError)])
def test_a_wrong_period_is_refused_by_its_name(folder, value, kind):
    with pytest.raises(kind, match=r"^memory_every"):
        new_run(folder, memory_every=value)
