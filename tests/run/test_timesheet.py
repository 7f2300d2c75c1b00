"""Where a run's time goes, and the interval that follows from that. The clock is the test's own."""

import logging
import math
import random
import shutil
import time

import numpy as np
import pytest
from support import commands
from support.memory import die, killed, linux, own_memory

import warmstart as ws
from warmstart.engine.snapshot import Snapshot
from warmstart.run import interval

pytestmark = [linux, pytest.mark.usefixtures("no_other_warnings")]


class Clock:
    def __init__(self, monkeypatch):
        self.ahead_s, self.save_s, copy = 0.0, 0.0, Snapshot.copy
        for real in (time.time, time.monotonic):
            monkeypatch.setattr(time, real.__name__, lambda real=real: real() + self.ahead_s)
        monkeypatch.setattr(Snapshot, "copy", lambda each, **rest: (self.passes(self.save_s), copy(each, **rest)))

    def passes(self, seconds):
        self.ahead_s += seconds


@pytest.fixture
def clock(monkeypatch):
    with own_memory():
        yield Clock(monkeypatch)


def train(folder, clock, stop, last=None, step_s=100, **options):
    with ws.Run(folder, {"w": np.zeros(3)}, **options) as run:
        for count, step in enumerate(run.loop(stop)):
            run.wait()
            if last in (step, -count - 1):  # below zero, it counts this job's steps
                die()
            clock.passes(step_s)
            run.state["w"] += 1
    return run


def spent(folder):
    """Seconds are rounded to tens, since the real clock runs too."""
    found = commands.run("ls", folder, "--json")["time"]
    return {name: round(value, -1 if name.endswith("_s") else 2) for name, value in found.items()}


def test_ls_sums_up_restarts_redone_steps_and_the_share_of_training(tmp_path, clock):
    clock.save_s = 10
    killed(train, tmp_path, clock, 10, 7, every=5)
    clock.passes(710 + 50)
    killed(train, tmp_path, clock, 10, 6, every=5)
    clock.passes(100 + 30)
    train(tmp_path, clock, 10, every=5)
    parts = {"training_s": 1000, "saving_s": 20, "redone_s": 300, "restarting_s": 80, "total_s": 1400}
    assert spent(tmp_path) == {"restarts": 2, "redone_steps": 3, "training_share": 0.71, **parts}
    assert "2 restarts, 3 steps redone. Of 23.3 min: 71.4% training, 1.4% saving, 21.4% redone" in commands.run(
        "ls", tmp_path
    )


def test_snapshots_leave_nothing_to_redo(tmp_path, clock):
    killed(train, tmp_path, clock, 10, 7, every=5, memory_every=1)
    clock.passes(700)
    train(tmp_path, clock, 10, every=5, memory_every=1)
    assert spent(tmp_path).items() >= {"restarts": 1, "redone_steps": 0, "training_s": 1000}.items()


def test_neither_a_look_nor_a_pause_after_the_end_is_lost_time(root, clock):
    train(root, clock, 4)
    clock.passes(9000)
    with ws.Run(root, {"w": np.zeros(3)}) as run:
        run.resume()
    train(root, clock, 4)
    assert spent(root)["restarts"] == 0
    train(root, clock, 6)
    assert spent(root).items() >= {"restarts": 1, "total_s": 600, "training_share": 1}.items()


def test_a_rollback_is_work_redone(tmp_path, clock):
    with ws.Run(tmp_path, {"w": np.zeros(3)}, every=2) as run:
        for count, _ in enumerate(run.loop(6)):
            if count == 5:
                run.rollback(2)
                continue
            clock.passes(100)
            run.state["w"] += 1
    assert spent(tmp_path).items() >= {"restarts": 0, "redone_steps": 3, "redone_s": 300, "training_s": 600}.items()


def test_the_sheet_goes_along_to_a_mirror_and_a_copy_and_not_to_a_new_run(tmp_path, clock):
    for last in (3, 5):
        killed(train, tmp_path / "run", clock, 6, last, every=2, mirror=tmp_path / "far")
        clock.passes(1000)
    commands.run("cp", tmp_path / "run", tmp_path / "copy")
    assert spent(tmp_path / "copy")["restarts"] == 1
    train(tmp_path / "new machine", clock, 6, every=2, mirror=tmp_path / "far")
    assert spent(tmp_path / "far")["restarts"] == 2
    for step in (tmp_path / "run").glob("step-*"):
        shutil.rmtree(step)
    train(tmp_path / "run", clock, 1)
    assert spent(tmp_path / "run")["restarts"] == 0


@pytest.mark.parametrize(
    "text", [b"", b"{", b"[]", b'{"restarts": "x"}', b"\xff" * 9, b'{"time": 1e300, "losses": [1e308], "redone_s": -9}']
)
def test_a_damaged_sheet_stops_nothing(tmp_path, clock, text):
    train(tmp_path, clock, 2)
    (tmp_path / ".timesheet").write_bytes(text)
    commands.run("ls", tmp_path)
    assert train(tmp_path, clock, 4, every="auto").latest() == 4


def expected_time(interval_s, cost_s, between_s):
    """For one second of training, if failures come at random."""
    return between_s * math.expm1((interval_s + cost_s) / between_s) / interval_s


def test_no_other_interval_loses_noticeably_less():
    rng = random.Random(0)
    for _ in range(200):
        between_s = 10 ** rng.uniform(1, 6)
        cost_s = between_s * 10 ** rng.uniform(-6, 0)
        chosen_s = interval.best_interval_s(cost_s, between_s)
        lost = [expected_time(chosen_s * factor, cost_s, between_s) - 1 for factor in np.geomspace(1 / 4, 4, 41)]
        assert lost[20] < 1.001 * min(lost)


def gaps(run):
    return np.diff(run.steps())[1:-1]


@pytest.mark.parametrize("cost_s", [1, 16])
def test_auto_follows_the_cost_of_a_save_and_says_what_it_chose(tmp_path, clock, cost_s, caplog):
    clock.save_s, step_s = cost_s, 10 * math.sqrt(cost_s)
    with caplog.at_level(logging.INFO, "warmstart"):
        run = train(tmp_path, clock, 100, step_s=step_s, every="auto")
    assert gaps(run) * step_s == pytest.approx(math.sqrt(2 * cost_s * 6 * 3600), rel=0.1) and len(gaps(run))
    first, last = [each for each in caplog.messages if "has chosen" in each]
    assert "is guessed to cost" in first and f"each costs {cost_s}" in last and "expected every 6.0 h" in last


@pytest.mark.parametrize(("memory_every", "between_s"), [(None, 150), (1, 6 * 3600)])
def test_auto_follows_the_failures_that_no_snapshot_has_made_up_for(tmp_path, clock, memory_every, between_s):
    options, clock.save_s = {"every": "auto", "memory_every": memory_every, "step_s": 4}, 0.5
    for _ in range(12):
        killed(train, tmp_path, clock, 10_000, -28, **options)
        clock.passes(200)
    before = ws.Run(tmp_path).latest()
    steps = train(tmp_path, clock, before + (80 if memory_every else 20), **options).steps()
    assert 4 * (steps[-2] - steps[-3]) == pytest.approx(math.sqrt(between_s), abs=0.15 * math.sqrt(between_s) + 4)


def test_auto_counts_what_a_save_takes_from_the_steps_beside_it_and_never_outruns_it(clock):
    auto, sheet = interval.AutoInterval("every", 1), interval.Timesheet()
    for _ in range(5):
        auto.note_step(1.0)
    auto.note_save(0.5, pending := ws.Pending(lambda _: None))
    for _ in range(100):
        clock.passes(1.01)
        auto.note_step(1.01)
    pending._resolve(None)
    auto.note_step(1.0)
    assert auto.choose_s(sheet, []) == pytest.approx(math.sqrt(2 * 1.5 * 6 * 3600), rel=0.01)
    sheet.training_s = 80
    assert auto.choose_s(sheet, [10.0 * count for count in range(9)]) == pytest.approx(101.5, abs=1)
