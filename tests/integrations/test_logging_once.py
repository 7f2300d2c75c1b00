"""The manual's TensorBoard recipes, read back by both of TensorBoard's Python readers."""

import re
import shutil

import pytest
import torch
from integrations.jobs import lightning_module, transformers_job
from support import ROOT, need

import warmstart as ws

lightning = need("lightning")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(autouse=True)
def _with_tensorboard():
    need("tensorboard")


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_recipe(marker, **names):
    from torch.utils.tensorboard import SummaryWriter

    recipes = re.findall(r"(?s)```py\n(.*?)```", (ROOT / "docs/integrations.md").read_text())
    names |= {"ws": ws, "lightning": lightning, "SummaryWriter": SummaryWriter}
    exec(next(recipe for recipe in recipes if marker in recipe), names)
    return names


def assert_shown(folder, tag, steps):
    from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

    scalars = event_accumulator.EventAccumulator(folder).Reload().Scalars(tag)
    tensors = plugin_event_accumulator.EventAccumulator(folder).Reload().Tensors(tag)
    assert [each.step for each in scalars] == [each.step for each in tensors] == list(steps)


def test_with_a_run():
    state, losses = {"weight": torch.ones(1)}, iter(range(7))
    with pytest.raises(StopIteration):
        run_recipe("run.resume()", state=state, train_one_step=losses.__next__)
    run_recipe("run.resume()", state=state, train_one_step=float)
    assert_shown("board", "loss", range(8))


def test_with_transformers(tmp_path):
    kind = run_recipe("class ResumingBoard")["ResumingBoard"]
    transformers_job(tmp_path, steps=4, logging_steps=1, callbacks=[kind()])
    shutil.rmtree("checkpoint-4")
    transformers_job(tmp_path, steps=6, logging_steps=1, callbacks=[kind()])
    assert_shown("board", "train/loss", range(1, 7))


def test_with_lightning():
    kind = run_recipe("class PurgeRepeatedSteps")["PurgeRepeatedSteps"]
    for resume in (None, "step=4.ckpt"):
        lightning.Trainer(
            max_epochs=2,
            log_every_n_steps=1,
            logger=lightning.pytorch.loggers.TensorBoardLogger("board", version=0),
            callbacks=[kind(), lightning.pytorch.callbacks.ModelCheckpoint(".", "{step}", save_top_k=-1)],
            plugins=ws.lightning.CheckpointIO(),
            accelerator="cpu",
        ).fit(lightning_module()(), torch.utils.data.DataLoader(torch.ones(4, 4)), ckpt_path=resume)
    assert_shown("board/lightning_logs/version_0", "loss", range(8))
