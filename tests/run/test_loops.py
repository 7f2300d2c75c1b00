"""Loops in every shape train every step or raise, and one that is left early keeps its weights."""

import contextlib
import io
import itertools
import shutil

import numpy as np
import pytest
import support
import torch
from support import cli, need
from tqdm import tqdm

import warmstart as ws

pytestmark = pytest.mark.usefixtures("no_other_warnings")


class Counting:
    """A job of each framework, whose state shows how many steps it has trained."""

    def __init__(self, kind="numpy"):
        self.kind, zeros = kind, need("jax.numpy").zeros if kind == "jax" else np.zeros
        self.state = {"w": 0 if kind == "a number" else zeros(2)}
        if kind in ("torch", "micro-batches"):
            weight = torch.zeros(2, requires_grad=True)
            self.state = {"w": weight, "optim": torch.optim.SGD([weight], 1.0)}

    def step(self):
        if "optim" not in self.state:
            self.state["w"] += 1
            return
        (-self.state["w"].sum()).backward()
        if self.kind == "torch":
            self.state["optim"].step()
            self.state["optim"].zero_grad()

    @property
    def trained(self):
        weight = self.state["w"]
        return weight if self.kind == "a number" else int((-weight.grad if self.kind == "micro-batches" else weight)[0])


def by_zip(steps, count, train):
    for step, _ in zip(steps, range(count)):
        train(step)


def by_a_held_zip(steps, count, train):
    by_a_held_zip.pairs = zip(steps, range(count))
    for step, _ in by_a_held_zip.pairs:
        train(step)


def by_islice(steps, count, train):
    for step in itertools.islice(steps, count):
        train(step)


def by_a_break_before(steps, count, train):
    for at, step in enumerate(steps):
        if at == count:
            break
        train(step)


def by_a_break_after(steps, count, train):
    for at, step in enumerate(tqdm(steps, file=io.StringIO())):
        train(step)
        if at == count - 1:
            break


def by_a_return(steps, count, train):
    for at, step in enumerate(steps):
        train(step)
        if at == count - 1:
            return step
    return None


WAYS = [by_zip, by_a_held_zip, by_islice, by_a_break_before, by_a_break_after, by_a_return]
KINDS = ["numpy", "a number", "jax", "torch", "micro-batches"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("way", WAYS)
def test_a_loop_for_each_epoch_trains_each_step_once_also_when_run_again(way, kind, tmp_path):
    numbers = []
    for _ in range(2):
        job = Counting(kind)
        with ws.Run(tmp_path, job.state, every=4) as run:
            for _ in range(5):
                way(run.loop(9, optional="ema"), 3, lambda step: (job.step(), numbers.append(step)))  # noqa: B023
        assert numbers == list(range(9)) and job.trained == 9 and run.steps() == [4, 8, 9]


def test_loops_with_rising_stops_go_on_after_a_restart(tmp_path):
    for epochs in (2, 4):
        job = Counting()
        with ws.Run(tmp_path, job.state) as run:
            for epoch in range(epochs):
                for _ in run.loop(3 * (epoch + 1)):
                    job.step()
    assert job.trained == 12


def test_a_loop_of_one_epochs_length_in_each_epoch_raises_at_every_start(tmp_path):
    for _ in range(2):
        job = Counting()
        with pytest.raises(ws.Error, match=r"loop\(3\) trains nothing"), ws.Run(tmp_path, job.state) as run:
            for _ in range(2):
                for _ in run.loop(3):
                    job.step()


@pytest.mark.parametrize("trains_first", [True, False])
def test_a_loop_within_a_loop_of_the_same_run_raises(trains_first, tmp_path):
    job = Counting()
    with pytest.raises(ws.Error, match="Let one loop end"), ws.Run(tmp_path, job.state) as run:
        for _ in run.loop(3):
            job.step() if trains_first else None
            for _ in run.loop(5):
                job.step()


def test_a_loop_that_an_exception_has_left_is_followed_by_a_resume(tmp_path):
    job, has_failed = Counting(), False
    with ws.Run(tmp_path, job.state, every=2) as run:
        for _ in range(2):
            with contextlib.suppress(MemoryError):
                for step in tqdm(run.loop(5), file=io.StringIO()):
                    job.step()
                    if step == 3 and not has_failed:
                        job.state["w"], has_failed = job.state["w"] * 100, True
                        raise MemoryError
    assert job.trained == 5


def left_at(folder, count, way=by_zip, kind="numpy", **options):
    job = Counting(kind)
    with ws.Run(folder, job.state, every=4, **options) as run:
        way(run.loop(100), count, lambda step: job.step())
    return run


@pytest.mark.parametrize("kind", ["numpy", "jax", "torch"])
@pytest.mark.parametrize("way", WAYS)
def test_closing_saves_the_weights_of_a_loop_that_was_left_early(way, kind, tmp_path):
    assert left_at(tmp_path, 6, way, kind, keep=ws.keep.last(1)).steps() == [4, 6]
    assert ws.load(tmp_path)["w"][0] == 6 and ws.open(tmp_path).details["partial"]


@pytest.mark.parametrize("count", [2, 6])
@pytest.mark.parametrize("home", ["no mirror", "both", "the mirror"])
def test_a_resume_passes_over_a_partial_step_which_the_next_save_sets_aside(home, count, tmp_path):
    options = {"keep": ws.keep.last(1)} | ({} if home == "no mirror" else {"mirror": tmp_path / "far"})
    left_at(tmp_path / "run", count, **options)
    last_home = options.get("mirror", tmp_path / "run")
    for stop in (count - 1, 7):
        shutil.rmtree(tmp_path / "run") if home == "the mirror" else None
        job = Counting()
        with ws.Run(tmp_path / "run", job.state, **options) as run:
            assert run.resume() == (count - 2 if stop < 7 else count - 1)
            for _ in run.loop(stop):
                job.step()
        assert run.steps() == [stop] and job.trained == ws.load(last_home)["w"][0] == stop
    assert ws.load(last_home / f"step-00000{count}.superseded")["w"][0] == count


def test_prune_and_ls_know_a_partial_step(tmp_path):
    left_at(tmp_path, 9)
    assert "would keep step-000009: partial" in cli("prune", tmp_path, "--last", 1, "--dry-run")[1]
    assert cli("prune", tmp_path, "--last", 1)[0] == 0 and ws.Run(tmp_path).steps() == [8, 9]
    assert "head: step 9, which is partial" in cli("ls", tmp_path)[1]


def test_a_rollback_to_a_partial_step_makes_it_the_one_to_resume(tmp_path):
    left_at(tmp_path, 6)
    with ws.Run(tmp_path, Counting().state) as run:
        run.rollback(6)
    with ws.Run(tmp_path, Counting().state) as run:
        assert run.resume() == 6


@pytest.mark.parametrize("why", ["NaN", "an exception", "a caught exception", "it has just saved", "nothing trained"])
def test_no_partial_step_is_saved_where(why, tmp_path):
    job = Counting()
    with contextlib.suppress(MemoryError), ws.Run(tmp_path, job.state, every=4) as run:
        with contextlib.suppress(MemoryError if why == "a caught exception" else ()):
            for step in run.loop(100):
                if step == {"it has just saved": 4, "nothing trained": 0}.get(why, 6):
                    job.state["w"][1] += np.nan if why == "NaN" else 0
                    if "exception" in why:
                        raise MemoryError
                    break
                job.step()
        job.state["seen"] = True
    assert run.steps() == ([] if why == "nothing trained" else [4])


def test_a_break_between_a_donation_and_its_assignment_closes_without_a_partial_step(tmp_path):
    with ws.Run(tmp_path, Counting("jax").state) as run:
        for step in run.loop(9):
            new = run.state["w"] + 1
            run.state["w"].delete()
            if step == 2:
                break
            run.state = {"w": new}
    assert run.steps() == []


@pytest.mark.parametrize(
    ("after", "signal_at", "status"),
    [("pass", 3, 75), ("run.preempted", 3, 0), ("pass", 9, 0), ("1 / 0", 3, 1), ("train(None)", 3, 0)],
)
def test_a_preempted_program_that_never_asks_exits_with_75(after, signal_at, status, tmp_path):
    code = f"""
        import signal, sys, warmstart as ws
        def train(signal_at):
            with ws.Run(sys.argv[1], {{}}, signals=[signal.SIGTERM]) as run:
                for step in run.loop(10):
                    if step == signal_at:
                        signal.raise_signal(signal.SIGTERM)
            return run
        run = train({signal_at})
        print("went on")
        {after}
    """
    done = support.python(code, tmp_path, check=False)
    assert (done.returncode, done.stdout) == (status, "went on\n")
    assert ("saved at step 4 of 10" in done.stderr) == (status == 75)


@pytest.mark.parametrize("crash", range(1, 9))
def test_code_between_the_loops_of_epochs_counts_once_after_a_restart(crash, tmp_path):
    def job(folder, crash=None):
        torch.manual_seed(0)
        weight = torch.zeros(2, requires_grad=True)
        optimizer = torch.optim.SGD([weight], 1.0, momentum=0.5)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        state = {"w": weight, "optim": optimizer, "sched": scheduler}
        with contextlib.suppress(ZeroDivisionError), ws.Run(folder, state, every=1) as run:
            for epoch in range(3):
                for step in run.loop(3 * epoch + 3):
                    weight.grad = torch.randn(2) * (1 / (step != crash))
                    optimizer.step()
                scheduler.step()
                torch.rand(1)  # as a validation's loader draws
        return weight.tolist(), scheduler.last_epoch

    job(tmp_path / "resumed", crash)
    assert job(tmp_path / "resumed") == job(tmp_path / "unbroken")
