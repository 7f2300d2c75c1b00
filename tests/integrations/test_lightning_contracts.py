"""Wherever Lightning takes a checkpoint to be there, it is, however slow the disk."""

import os
import time

import pytest
import torch
from integrations.jobs import lightning_module
from support import need

import warmstart as ws
from warmstart.integrations import folders
from warmstart.stores.draft import ABANDONED_AFTER_S, Draft

lightning = need("lightning")
ModelCheckpoint = lightning.pytorch.callbacks.ModelCheckpoint
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def slow_disk(monkeypatch):
    write_at = Draft.write_at
    monkeypatch.setattr(Draft, "write_at", lambda *args: (time.sleep(0.03), write_at(*args)))


def fit(*callbacks, logger=False, ours=True):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    plugins = [ws.lightning.CheckpointIO()] * ours
    trainer = lightning.Trainer(max_epochs=3, callbacks=list(callbacks), logger=logger, plugins=plugins, **quiet)
    trainer.fit(lightning_module()(), torch.utils.data.DataLoader(torch.ones(1, 4)))


def at_each_epoch(action):
    return lightning.pytorch.callbacks.LambdaCallback(on_train_epoch_start=lambda trainer, module: action(trainer))


def test_a_save_by_the_user_is_there_when_it_returns(tmp_path):
    def save_and_look(trainer):
        trainer.save_checkpoint(path := tmp_path / f"{trainer.current_epoch}.ckpt")
        seen.append(path.exists())

    seen = []
    fit(at_each_epoch(save_and_look), ModelCheckpoint(tmp_path))
    assert seen == [True] * 3


def test_the_link_to_the_last_checkpoint_never_dangles(tmp_path):
    seen, last = [], tmp_path / "last.ckpt"
    fit(at_each_epoch(lambda _: seen.append(last.exists())), ModelCheckpoint(tmp_path, save_last="link"))
    assert seen == [False, True, True] and last.is_symlink()


def test_a_logger_finds_the_file_that_it_is_told_of(tmp_path):
    class Uploader(lightning.pytorch.loggers.CSVLogger):
        def after_save_checkpoint(self, keeper):
            seen.append(os.path.exists(keeper.best_model_path))

    seen = []
    fit(ModelCheckpoint(tmp_path), logger=Uploader(tmp_path))
    assert seen == [True] * 3


def test_a_name_that_is_being_written_counts_as_taken(tmp_path):
    for name in ("ours", "stock"):
        fit(ModelCheckpoint(tmp_path / name, "same", save_top_k=-1), ours=name == "ours")
    assert sorted(os.listdir(tmp_path / "ours")) == sorted(os.listdir(tmp_path / "stock"))


def test_only_drafts_that_have_long_lain_still_are_cleared(tmp_path):
    long_ago = (time.time() - 2 * ABANDONED_AFTER_S,) * 2
    for name in ("old", "busy"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "piece").touch()
    for name in ("old/piece", "old", "busy"):
        os.utime(tmp_path / name, long_ago)
    folders.clear_abandoned(list(tmp_path.iterdir()))
    assert os.listdir(tmp_path) == ["busy"]


def test_the_last_save_is_there_under_lightnings_own_background_plugin(tmp_path):
    plugin = lightning.pytorch.plugins.AsyncCheckpointIO(ws.lightning.CheckpointIO())
    plugin.save_checkpoint({"epoch": 1}, tmp_path / "last.ckpt")
    plugin.teardown()
    assert os.listdir(tmp_path) == ["last.ckpt"]
