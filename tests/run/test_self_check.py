"""A resume after a crash compares its first update with the one that the stopped job made."""

import contextlib
import logging

import numpy as np
import pytest
import torch
from support import need
from torch import nn

import warmstart as ws

pytestmark = pytest.mark.usefixtures("no_other_warnings")


class Torch:
    """Its first bias has a gradient of nothing but noise, of which Adam makes whole updates."""

    def __init__(self, dtype=torch.float32, updates_every=1):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(32, 64), nn.BatchNorm1d(64), nn.Linear(64, 1)).to(dtype)
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.01, eps=1e-12)
        self.state, self.updates_every = {"model": self.model, "optim": self.optimizer}, updates_every

    def step(self, step, batch):
        self.model(torch.from_numpy(batch).to(self.model[0].weight.dtype)).square().mean().backward()
        if (step + 1) % self.updates_every == 0:
            self.optimizer.step()
            self.optimizer.zero_grad()


class Arrays:
    def __init__(self, module):
        self.state = {"params": {"w": need(module).ones((16, 32), "float32")}}

    def step(self, step, batch):
        self.state["params"]["w"] = self.state["params"]["w"] - 0.1 * batch


JOBS = {
    "torch": Torch,
    "bfloat16": lambda: Torch(torch.bfloat16),
    "accumulation": lambda: Torch(updates_every=3),
    "numpy": lambda: Arrays("numpy"),
    "jax": lambda: Arrays("jax.numpy"),
}


def train(folder, job, crash_at, shift=0, shuffled=False, resume=None, shape="loop", **options):
    """The batches go by the step's number, unless they are shifted. Shuffling one changes only the order of sums."""
    with contextlib.suppress(MemoryError), ws.Run(folder, job.state, every=6, **options) as run:
        start = run.resume(**resume or {})
        for step in run.loop(100) if shape == "loop" else range(start, 100):
            if step == crash_at:
                raise MemoryError
            batch = np.random.default_rng(step + shift).normal(size=(16, 32)).astype("float32")
            is_summed = isinstance(job, Torch)
            job.step(step, (batch[::-1].copy() if is_summed else batch * np.float32(1 + 1e-6)) if shuffled else batch)
            if shape == "save" and step == 5:
                run.save(6)
    return run


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "warmstart")
    return caplog


@pytest.mark.parametrize("name", JOBS)
def test_the_same_update_is_bit_for_bit_at_each_restart(name, tmp_path, log):
    for _ in range(3):
        train(tmp_path, JOBS[name](), 10)
    assert log.text.count("step-000006 repeats the stopped job bit for bit") == 2


@pytest.mark.parametrize("name", JOBS)
def test_another_order_of_sums_gives_no_warning(name, tmp_path, log):
    train(tmp_path, JOBS[name](), 10)
    train(tmp_path, JOBS[name](), 10, shuffled=True)
    assert ("repeats the stopped job" if name == "bfloat16" else "within rounding") in log.text


@pytest.mark.parametrize("name", JOBS)
def test_other_data_is_warned_of_by_the_weights_names(name, tmp_path):
    train(tmp_path, JOBS[name](), 10)
    with pytest.warns(ws.DivergenceWarning, match=r"differs in (model\.0\.weight|params\.w)"):
        train(tmp_path, JOBS[name](), 10, shift=1)


def test_a_loop_that_never_asks_whether_a_save_is_due_is_checked_too(tmp_path):
    train(tmp_path, Torch(), 8, shape="save")
    with pytest.warns(ws.DivergenceWarning):
        train(tmp_path, Torch(), 8, shift=1, shape="save")


def test_the_record_reaches_the_mirror(tmp_path):
    train(tmp_path / "a", Torch(), 8, mirror=tmp_path / "far")
    with pytest.warns(ws.DivergenceWarning):
        train(tmp_path / "b", Torch(), 8, shift=1, mirror=tmp_path / "far")


def test_a_job_that_stopped_at_its_save_has_no_record(tmp_path, log):
    train(tmp_path, Torch(), 6)
    train(tmp_path, Torch(), 8, shift=1)
    assert "step-000006 is not checked" in log.text


@pytest.mark.parametrize("why", ["leave_out", "a rollback", "an older step", "a part", "a new config", "a fork"])
def test_it_is_silent_where_a_difference_is_expected(why, tmp_path, log):
    train(tmp_path / "run", Torch(), 14, config={"seed": 0})
    job, folder = Torch(), tmp_path / ("fork" if why == "a fork" else "run")
    if why == "a rollback":
        with ws.Run(folder, job.state) as run:
            run.rollback(6)
    options = {
        "leave_out": {"leave_out": [ws.RandomState]},
        "an older step": {"resume": {"step": 6}},
        "a part": {"resume": {"ignore": "optim"}},
        "a new config": {"config": {"seed": 1}},
        "a fork": {"start_from": tmp_path / "run"},
    }.get(why, {})
    expected = {"a new config": "config differs", "an older step": "sets the later"}.get(why)
    with pytest.warns(UserWarning, match=expected) if expected else contextlib.nullcontext():
        train(folder, job, 8 if why in ("a rollback", "an older step") else 14, shift=1, **options)
    assert "repeats" not in log.text


def test_an_option_that_has_nothing_to_do_does_not_silence_it(tmp_path):
    train(tmp_path, Torch(), 8)
    with pytest.warns(ws.DivergenceWarning):
        train(tmp_path, Torch(), 8, shift=1, resume={"optional": "ema"})
