"""What a Run's care for exactness adds to a training step and to a checkpoint, and what `warmstart check` takes."""

import contextlib
import statistics
import subprocess
import sys
import time
from unittest import mock

import harness
import torch
from harness import WORK, Measured, Row

import warmstart as ws
from warmstart.frameworks.pulse import Pulse
from warmstart.run.job_state import JobState
from warmstart.run.self_check import SelfCheck
from warmstart.run.watch import Watch
from warmstart.run.writer import RunWriter
from warmstart.runtime import steps

STEPS = 2000
SCRIPT = """
import sys, torch, warmstart as ws
model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Dropout(), torch.nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters())
with ws.Run(sys.argv[1], {"model": model, "optim": optimizer}, every=100) as run:
    for step in run.loop(int(sys.argv[2])):
        optimizer.zero_grad()
        model(torch.randn(8, 64)).square().mean().backward()
        optimizer.step()
"""


class Idle(torch.optim.Optimizer):
    """It does no work, so that microseconds show."""

    def step(self):
        pass

    def zero_grad(self):
        steps.counts.clearings += 1


@contextlib.contextmanager
def without_the_care():
    with contextlib.ExitStack() as stack:
        for owner, name in [(steps, "listen"), (Pulse, "take"), (Watch, "end_step"), (SelfCheck, "record")]:
            stack.enter_context(mock.patch.object(owner, name, lambda *args, **options: None))
        stack.enter_context(mock.patch.object(JobState, "for_a_save", lambda self: {}))
        yield


def job_of(layers, width, make_optimizer):
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(layers)))
    optimizer = make_optimizer(model.parameters())
    model(torch.ones(width)).sum().backward()
    return {"model": model, "optim": optimizer, "sched": torch.optim.lr_scheduler.ConstantLR(optimizer)}


def step_overhead():
    state = job_of(200, 8, lambda parameters: Idle(parameters, {"lr": 0.1}))
    weights = list(state["model"].parameters())

    def loop():
        harness.remove(WORK / "exact")
        marks = []
        with ws.Run(WORK / "exact", state) as run:
            for step in run.loop(STEPS + 11):
                if step in (10, STEPS + 10):
                    marks.append(time.process_time())
                state["optim"].zero_grad()
                weights[0].grad.add_(1)
                state["optim"].step()
                state["sched"].step()
        return Measured((marks[1] - marks[0]) / STEPS)

    def bare():
        with without_the_care():
            return loop()

    times = harness.race({"with": loop, "without": bare}, lambda name: None, repeats=15, ours=2, summary=min)
    ours, theirs = times["with"] * 1e6, times["without"] * 1e6
    job = "an idle step of `loop` with 400 parameters, with the refusals and the self-check"
    yield Row(job, f"{ours:.1f} µs", f"without them {theirs:.1f} µs", f"{ours - theirs:+.1f} µs")


def save_overhead():
    """The parts are timed, since a whole save varies by more than they take."""
    state, spent, behind = job_of(75, 1280, torch.optim.AdamW), [], []

    def timed(method, spent):
        def call(*args, **options):
            start = time.perf_counter()
            result = method(*args, **options)
            spent.append(time.perf_counter() - start)
            return result

        return call

    harness.remove(WORK / "exact")
    shares = []
    with contextlib.ExitStack() as stack, ws.Run(WORK / "exact", state, keep=ws.keep.last(1)) as run:
        parts = [(JobState, "for_a_save"), (SelfCheck, "record"), (SelfCheck, "_look"), (Watch, "before_save")]
        for owner, name in parts:
            stack.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name), spent)))
        stack.enter_context(mock.patch.object(RunWriter, "add_sketch", timed(RunWriter.add_sketch, behind)))
        for step in range(1, 9):
            state["optim"].zero_grad()
            state["model"](torch.ones(1280)).sum().backward()
            state["optim"].step()
            run.wait()
            before_s, start = sum(spent), time.perf_counter()
            spent.clear()
            run.save(step).result()
            shares.append((before_s, time.perf_counter() - start))
    care_s, save_s = (sorted(column[2:])[3] for column in zip(*shares))
    job = "the job state and the sketch of a checkpoint of 1.5 GB"
    yield Row(job, f"{care_s * 1000:.1f} ms", f"its save {save_s * 1000:.0f} ms", f"{care_s / save_s:.1%}")
    adding_s = statistics.median(behind)
    yield Row(
        "adding the sketch to the index, in the background", f"{adding_s * 1000:.1f} ms", "", f"{adding_s / save_s:.1%}"
    )


def check_time():
    WORK.mkdir(parents=True, exist_ok=True)
    (script := WORK / "train.py").write_text(SCRIPT)
    train = [sys.executable, str(script), str(WORK / "exact")]

    def timing(command):
        return lambda: subprocess.run(command, check=True, capture_output=True)

    contenders = {
        "check": timing([sys.executable, "-m", "warmstart", "check", "--", *train, "1000"]),
        "start": timing([*train, "2"]),
    }
    times = harness.race(contenders, lambda name: harness.remove(WORK / "exact"), repeats=5, ours=2)
    ours, theirs = times["check"], times["start"]
    yield Row(
        "`warmstart check` of a small torch script",
        f"{ours:.1f} s",
        f"one start {theirs:.1f} s",
        f"{ours / theirs:.2f}× that",
    )
