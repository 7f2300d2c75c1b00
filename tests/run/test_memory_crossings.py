"""A job that is killed and comes back from memory ends as the unbroken one, with each of a Run's other features."""

import os
import signal

import numpy as np
import pytest
import torch
from support import cli, forked, need, slow, training
from support.memory import die, linux, own_memory

import warmstart as ws
from warmstart.series import memory_folder

pytestmark = linux
STOP = 12


def plain_job(folder, obey, options, *, accumulates=1, workers=0, epochs=(STOP,), finishes_at=None):
    torch.manual_seed(0)
    model = training.Net()
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    loader = torch.utils.data.DataLoader(torch.arange(20) % 8, 4, shuffle=True, num_workers=workers)
    with ws.Run(folder, {"model": model, "optim": optimizer, "sched": scheduler}, **options) as run:
        for stop in epochs:
            for step, tokens in run.loop(stop, data=loader):
                obey(run, step)
                model(tokens).square().mean().backward()
                if (step + 1) % accumulates == 0:
                    optimizer.step()
                    optimizer.zero_grad()
                if step == finishes_at:
                    run.finish()
            scheduler.step()


def stateful_loader(folder, obey, options):
    job = training.Job(workers=0)
    with ws.Run(folder, job.state, **options) as run:
        for step in run.loop(STOP):
            obey(run, step)
            job.step()


def with_jax(folder, obey, options):
    jax = need("jax")
    with ws.Run(folder, {"w": jax.numpy.ones(9), "key": jax.random.key(0)}, **options) as run:
        for step in run.loop(STOP):
            obey(run, step)
            key, noise = jax.random.split(run.state["key"])
            run.state = {"w": run.state["w"] + jax.random.normal(noise, 9), "key": key}


def from_another_run(folder, obey, options):
    if not os.path.exists(start := f"{folder}-start.safetensors"):
        ws.save({"w": np.arange(9.0)}, start)
    with ws.Run(folder, {"w": np.zeros(9)}, start_from=start, **options) as run:
        for step in run.loop(STOP):
            obey(run, step)
            run.state["w"] *= 1 + step


JOBS = {
    "plain": (plain_job, {}, {}),
    "overlap": (plain_job, {"overlap": True}, {}),
    "compress, keep, config": (plain_job, {"compress": True, "keep": ws.keep.last(1), "config": {"lr": 1}}, {}),
    "mirror": (plain_job, {"mirror": "{folder}-mirror"}, {}),
    "accumulation": (plain_job, {}, {"accumulates": 4}),
    "workers": (plain_job, {}, {"workers": 1}),
    "a loop for each epoch": (plain_job, {}, {"epochs": (4, 8, STOP)}),
    "finish": (plain_job, {}, {"finishes_at": 10}),
    "a loader in the state": (stateful_loader, {}, {}),
    "start_from": (from_another_run, {}, {}),
    "jax": (with_jax, {}, {}),
}
QUICK = ["mirror", "accumulation", "a loop for each epoch"]


def live(name, folder, memory, first=0, last=None, fails=False):
    def obey(run, step):
        assert seen or step == first, f"it began at step {step}"
        seen.append(step)
        if step == last:
            run.wait()
            1 / 0 if fails else die()

    memory_folder.ROOT, seen = memory, []
    job, options, variant = JOBS[name]
    options = {key: value.format(folder=folder) if type(value) is str else value for key, value in options.items()}
    job(folder, obey, {"every": 5, "memory_every": 1, **options}, **variant)


@pytest.mark.parametrize("name", [name if name in QUICK else slow(name) for name in JOBS])
def test_a_job_that_comes_back_from_memory_ends_as_an_unbroken_one(name, tmp_path):
    with own_memory() as memory:
        assert forked.alone(unbroken, name, tmp_path / "unbroken") == 0
        assert forked.alone(live, name, tmp_path / "run", str(memory), 0, 3) == -signal.SIGKILL
        assert forked.alone(live, name, tmp_path / "run", str(memory), 3, 7, fails=True) == 1
        assert forked.alone(live, name, tmp_path / "run", str(memory), 7, 9) == -signal.SIGKILL
        assert forked.alone(live, name, tmp_path / "run", str(memory), 9) == 0
        assert not os.listdir(memory)
    assert ws.Run(tmp_path / "run").latest() == ws.Run(tmp_path / "unbroken").latest()
    assert cli("diff", tmp_path / "run", tmp_path / "unbroken")[0] == 0


def unbroken(name, folder):
    job, _, variant = JOBS[name]
    job(folder, lambda run, step: None, {}, **variant)
