"""Wherever Lightning takes a checkpoint to be there, it is, however slow the disk."""

import io
import os
import threading
import time

import pytest
import torch
from integrations import rank_jobs
from integrations.jobs import lightning_module
from support import need
from support.forked import on_ranks

import warmstart as ws
from warmstart.series import sealed
from warmstart.stores.draft import ABANDONED_AFTER_S, Draft

lightning = need("lightning")
ModelCheckpoint = lightning.pytorch.callbacks.ModelCheckpoint
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def slow_disk(monkeypatch):
    write_at = Draft.write_at
    monkeypatch.setattr(Draft, "write_at", lambda *args: (time.sleep(0.03), write_at(*args)))


@pytest.fixture(params=[False, True], ids=["default", "background"])
def plugin(request):
    return ws.lightning.CheckpointIO(background=True) if request.param else ws.lightning.CheckpointIO()


def fit(plugin, *callbacks, logger=False):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    trainer = lightning.Trainer(max_epochs=3, callbacks=list(callbacks), logger=logger, plugins=plugin, **quiet)
    trainer.fit(lightning_module()(), torch.utils.data.DataLoader(torch.ones(1, 4)))


def at_each_epoch(action):
    return lightning.pytorch.callbacks.LambdaCallback(on_train_epoch_start=lambda trainer, module: action(trainer))


def test_a_callback_finds_the_files_that_it_would_with_lightnings_own_plugin(tmp_path):
    def seen_with(plugin, folder, load):
        def look(trainer):
            seen.append({path.name: load(path.read_bytes())["global_step"] for path in folder.glob("*")})

        seen = []
        fit(plugin, at_each_epoch(look), ModelCheckpoint(folder, save_last=True))
        return seen

    ours = seen_with(ws.lightning.CheckpointIO(), tmp_path / "ours", lambda data: ws.load(io.BytesIO(data)))
    stock = seen_with(None, tmp_path / "stock", lambda data: torch.load(io.BytesIO(data), weights_only=False))
    assert ours == stock and ours[2] == {"epoch=1-step=2.ckpt": 2, "last.ckpt": 2}


def test_a_hook_of_a_sharded_job_finds_the_new_checkpoint_and_not_the_removed_one(tmp_path):
    assert on_ranks(2, rank_jobs.lightning_callback_looks, tmp_path) == [0, 0]


def test_in_the_background_training_goes_on_while_a_periodic_save_is_written(tmp_path, monkeypatch):
    def look(trainer):
        if trainer.current_epoch == 1:
            seen.extend(tmp_path.glob("*.ckpt"))
            gate.set()

    seen, gate, write_at = [], threading.Event(), Draft.write_at
    monkeypatch.setattr(Draft, "write_at", lambda *args: (gate.wait(20), write_at(*args)))
    fit(ws.lightning.CheckpointIO(background=True), at_each_epoch(look), ModelCheckpoint(tmp_path))
    assert seen == [] and os.listdir(tmp_path) == ["epoch=2-step=3.ckpt"]


def test_a_checkpoint_is_not_removed_for_one_that_failed(plugin, tmp_path):
    def block(trainer):
        if trainer.current_epoch == 1:
            (tmp_path / "epoch=1.ckpt").mkdir()
        if trainer.current_epoch == 2:
            trainer.strategy.checkpoint_io.teardown()

    with pytest.raises(IsADirectoryError):
        fit(plugin, at_each_epoch(block), ModelCheckpoint(tmp_path, "{epoch}", enable_version_counter=False))
    assert ws.load(tmp_path / "epoch=0.ckpt")["global_step"] == 1


def test_a_failure_in_the_background_does_not_cancel_the_next_checkpoint(tmp_path):
    (tmp_path / "epoch=0.ckpt").mkdir()
    keeper = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1, enable_version_counter=False)
    with pytest.raises(IsADirectoryError):
        fit(ws.lightning.CheckpointIO(background=True), keeper)
    assert ws.load(tmp_path / "epoch=1.ckpt")["global_step"] == 2


def test_a_wrapper_around_the_plugin_finds_the_file_when_its_call_returns(plugin, tmp_path):
    class Uploader(lightning.pytorch.plugins.TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            plugin.save_checkpoint(checkpoint, path)
            seen.append(os.path.exists(path))

    seen = []
    fit(Uploader(), ModelCheckpoint(tmp_path))
    assert seen == [True] * 3


def test_a_save_by_the_user_is_there_when_it_returns(plugin, tmp_path):
    def save_and_look(trainer):
        trainer.save_checkpoint(path := tmp_path / f"{trainer.current_epoch}.ckpt")
        seen.append(path.exists())

    seen = []
    fit(plugin, at_each_epoch(save_and_look), ModelCheckpoint(tmp_path))
    assert seen == [True] * 3


def test_the_link_to_the_last_checkpoint_never_dangles(plugin, tmp_path):
    seen, last = [], tmp_path / "last.ckpt"
    fit(plugin, at_each_epoch(lambda _: seen.append(last.exists())), ModelCheckpoint(tmp_path, save_last="link"))
    assert seen == [False, True, True] and last.is_symlink()


def test_a_logger_finds_the_file_that_it_is_told_of(plugin, tmp_path):
    class Uploader(lightning.pytorch.loggers.CSVLogger):
        def after_save_checkpoint(self, keeper):
            seen.append(os.path.exists(keeper.best_model_path))

    seen = []
    fit(plugin, ModelCheckpoint(tmp_path), logger=Uploader(tmp_path))
    assert seen == [True] * 3


def test_a_name_that_is_being_written_counts_as_taken(plugin, tmp_path):
    for name, each in (("ours", plugin), ("stock", None)):
        fit(each, ModelCheckpoint(tmp_path / name, "same", save_top_k=-1))
    assert sorted(os.listdir(tmp_path / "ours")) == sorted(os.listdir(tmp_path / "stock"))


def test_only_drafts_that_have_long_lain_still_are_cleared(tmp_path):
    long_ago = (time.time() - 2 * ABANDONED_AFTER_S,) * 2
    for name in ("old", "busy"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "piece").touch()
    for name in ("old/piece", "old", "busy"):
        os.utime(tmp_path / name, long_ago)
    sealed.clear_abandoned(list(tmp_path.iterdir()))
    assert os.listdir(tmp_path) == ["busy"]


def test_the_last_save_is_there_under_lightnings_own_background_plugin(plugin, tmp_path):
    plugin = lightning.pytorch.plugins.AsyncCheckpointIO(plugin)
    plugin.save_checkpoint({"epoch": 1}, tmp_path / "last.ckpt")
    plugin.teardown()
    assert os.listdir(tmp_path) == ["last.ckpt"]
