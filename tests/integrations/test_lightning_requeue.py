"""Lightning saves and requeues its job when SLURM signals it, wherever in a batch that comes."""

import multiprocessing
import os
import signal
import time

import pytest
import torch
from support import assert_same, forked, need, slow
from torch.utils.data import DataLoader

import warmstart as ws

lightning = need("lightning")
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def requests(tmp_path, monkeypatch):
    """Give the file in which a stand-in for `scontrol` notes its calls."""
    (tmp_path / "scontrol").write_text('#!/bin/sh\necho "$@" >> "$0.calls"\n')
    (tmp_path / "scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("SLURM_JOB_ID", "17")
    return tmp_path / "scontrol.calls"


class OneByOne(torch.optim.SGD):
    def step(self, closure):
        closure()
        for parameter in self.param_groups[0]["params"]:
            parameter.data -= parameter.grad / 10
            self.at("update")


class Job(lightning.LightningModule):
    def __init__(self, place):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
        self.place = place

    def at(self, place):
        if place == self.place and self.current_epoch:
            self.place = None
            for child in multiprocessing.active_children():
                os.kill(child.pid, signal.SIGUSR1)
            signal.raise_signal(signal.SIGUSR1)

    def training_step(self, batch):
        self.at("forward")
        return self.net(batch).square().mean()

    def validation_step(self, batch):
        if self.place == "long validation" and self.current_epoch == 1:
            self.at("long validation")
            while not os.path.exists(f"{self.trainer.default_root_dir}/hpc_ckpt_1.ckpt"):
                time.sleep(0.01)
        self.at("validation")

    def on_train_end(self):
        self.at("end")

    def configure_optimizers(self):
        optimizer = OneByOne(self.parameters())
        optimizer.at = self.at
        return optimizer


def fit(folder, place=None, *, resume=None, **loading):
    ranks, rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
    torch.manual_seed(rank + 10 * bool(resume))
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy="ddp" if ranks > 1 else "auto",
        max_epochs=3,
        accumulate_grad_batches=2,
        default_root_dir=folder,
        plugins=[ws.lightning.CheckpointIO(), lightning.fabric.plugins.environments.SLURMEnvironment()],
        **dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False),
    )
    loader = DataLoader(torch.arange(12.0).view(-1, 1) / 12, shuffle=True, **loading)
    trainer.fit(module := Job(place), loader, DataLoader(torch.ones(ranks, 1)), ckpt_path=resume)
    return module.state_dict()


def assert_resumes(folder, place, **loading):
    unbroken = fit(folder / "unbroken", **loading)
    assert_same(fit(folder, place, **loading), unbroken)
    assert_same(fit(folder / "resumed", resume=folder / "hpc_ckpt_1.ckpt", **loading), unbroken)


@pytest.mark.parametrize("place", ["update", "forward", "validation", "long validation"])
def test_a_job_goes_on_exactly_from_the_save_before_its_requeue(place, requests, tmp_path, monkeypatch):
    monkeypatch.setattr("warmstart.lightning.requeue._PATIENCE_S", 0.05 if place == "long validation" else 60)
    assert_resumes(tmp_path, place)
    assert requests.read_text() == "requeue 17\n"
    assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL


@pytest.mark.parametrize("start", ["fork", slow("spawn")])
def test_a_loaders_workers_outlast_the_signal(start, requests, tmp_path):
    assert_resumes(tmp_path, "forward", num_workers=1, multiprocessing_context=start)
    assert requests.read_text() == "requeue 17\n"


def test_a_signal_after_the_last_batch_is_still_acted_on(requests, tmp_path):
    weights = fit(tmp_path, "end")
    assert_same(ws.load(tmp_path / "hpc_ckpt_1.ckpt", at="state_dict"), weights)
    assert requests.read_text() == "requeue 17\n"


def as_a_task(folder, place, signalled):
    rank = os.environ["RANK"]
    os.environ.update(SLURM_NTASKS="2", SLURM_NTASKS_PER_NODE="2")
    os.environ.update(SLURM_NODEID="0", SLURM_PROCID=rank, SLURM_LOCALID=rank)
    assert_resumes(folder, place if int(rank) in signalled else None)


@pytest.mark.parametrize(("place", "signalled"), [("forward", (0, 1)), slow("update", (0, 1)), slow("forward", (1,))])
def test_every_rank_goes_on_with_its_own_gradients_and_random_state(place, signalled, requests, tmp_path):
    assert forked.on_ranks(2, as_a_task, tmp_path, place, signalled) == [0, 0]
    assert requests.read_text() == "requeue 17\n"
