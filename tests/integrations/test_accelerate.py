"""One process's Accelerator. The right values are the stock one's."""

import enum
import os
import threading
import types

import pytest
import torch
from support import assert_same, cli, flip, need

import warmstart as ws

accelerate = need("accelerate")


@pytest.fixture(autouse=True, params=["at once", "in the background"])
def saves(request, monkeypatch):
    monkeypatch.setattr(ws.accelerate.Accelerator, "background_saves", request.param != "at once")


class Job:
    def __init__(self, ours=True, project=None, **limits):
        config = accelerate.utils.ProjectConfiguration(project, automatic_checkpoint_naming=bool(project), **limits)
        loading = accelerate.DataLoaderConfiguration(use_stateful_dataloader=True, use_seedable_sampler=True)
        kind = ws.accelerate.Accelerator if ours else accelerate.Accelerator
        self.accelerator = kind(cpu=True, project_config=config, dataloader_config=loading)
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Dropout(0.5))
        optimizer = torch.optim.AdamW(model.parameters(), 0.1)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        loader = torch.utils.data.DataLoader(torch.arange(24.0).view(12, 2), batch_size=2, shuffle=True)
        self.parts = self.accelerator.prepare(model, optimizer, schedule, loader)
        self.average = torch.nn.Linear(2, 3)
        self.accelerator.register_for_checkpointing(self.average)
        self.batches = None

    def train(self, steps):
        model, optimizer, schedule, loader = self.parts
        self.batches = self.batches or iter(loader)
        for _ in range(steps):
            self.accelerator.backward(model(next(self.batches)).square().sum())
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            self.average.weight.data.lerp_(model[0].weight, 0.5)
        return {"model": model.state_dict(), "average": self.average.state_dict()}


def resumed(folder, saved_by_us, loaded_by_us):
    (job := Job(saved_by_us)).train(2)
    job.accelerator.save_state(folder)
    job.accelerator.wait_for_everyone()
    (job := Job(loaded_by_us)).accelerator.load_state(folder)
    return job.train(3)


def test_a_resume_equals_the_unbroken_job(tmp_path):
    assert_same(resumed(tmp_path, True, True), Job(ours=False).train(5))


def test_a_resume_from_a_stock_folder_equals_the_stock_one(tmp_path):
    assert_same(resumed(tmp_path / "ours", False, True), resumed(tmp_path / "stock", False, False))


def test_the_stock_accelerator_stops_at_our_folder(tmp_path):
    (job := Job()).accelerator.save_state(tmp_path)
    job.accelerator.wait_for_everyone()
    with pytest.raises(FileNotFoundError, match="optimizer.bin"):
        Job(ours=False).accelerator.load_state(tmp_path)


def test_automatic_naming_keeps_the_limit_and_passes_over_damage(tmp_path):
    job = Job(project=tmp_path, total_limit=2)
    for _ in range(3):
        weights = {name: each.clone() for name, each in job.train(1)["model"].items()}
        job.accelerator.save_state()
    job.train(1)
    job.accelerator.save_state()
    job.accelerator.end_training()
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["checkpoint_2", "checkpoint_3"]
    flip(tmp_path / "checkpoints/checkpoint_3/model.safetensors", -1)
    with pytest.warns(UserWarning, match="passed over checkpoint_3"):
        (job := Job(project=tmp_path)).accelerator.load_state()
    assert_same(dict(job.train(0)["model"]), weights)
    assert job.accelerator.save_state().name == "checkpoint_3"
    job.accelerator.end_training()


def test_what_a_hook_writes_is_checksummed_and_given_back(tmp_path):
    def save(models, weights, folder):
        torch.save(weights.pop(), os.path.join(folder, "mine.pt"))

    def load(models, folder):
        models.pop().load_state_dict(torch.load(os.path.join(folder, "mine.pt")))

    saved, live = Job(), Job()
    saved.accelerator.register_save_state_pre_hook(save)
    live.accelerator.register_load_state_pre_hook(load)
    weights = saved.train(1)
    saved.accelerator.save_state(tmp_path)
    saved.accelerator.wait_for_everyone()
    live.accelerator.load_state(tmp_path)
    assert_same(live.train(0), weights)
    assert not (tmp_path / "model.safetensors").exists()
    flip(tmp_path / "mine.pt", 200)
    assert cli("verify", tmp_path)[0] == 1
    with pytest.raises(ws.CorruptError, match="mine.pt"):
        live.accelerator.load_state(tmp_path)


def test_another_number_of_registered_objects_changes_nothing(tmp_path):
    (saved := Job()).train(1)
    saved.accelerator.save_state(tmp_path)
    saved.accelerator.wait_for_everyone()
    (live := Job()).accelerator.register_for_checkpointing(torch.nn.Linear(1, 1))
    with pytest.raises(ws.MismatchError, match="1 registered objects"):
        live.accelerator.load_state(tmp_path)
    assert_same(live.train(0), Job().train(0))


def test_prepared_objects_resume_in_a_plain_run(tmp_path):
    def run_of(job):
        return ws.Run(tmp_path, {"parts": list(job.parts), "average": job.average, "random": ws.RandomState()})

    with run_of(unbroken := Job(ours=False)) as run:
        unbroken.train(2)
        run.save(2)
    end = unbroken.train(3)
    with run_of(resumed := Job(ours=False)) as run:
        assert run.resume() == 2
    assert_same(resumed.train(3), end)


def test_an_optimizer_keeps_its_own_dtypes_beside_a_bfloat16_model(tmp_path):
    def prepared():
        accelerator, model = ws.accelerate.Accelerator(cpu=True), torch.nn.Linear(64, 128).bfloat16()
        return accelerator, *accelerator.prepare(model, need("bitsandbytes").optim.AdamW8bit(model.parameters()))

    accelerator, model, saved = prepared()
    model(torch.ones(64).bfloat16()).sum().backward()
    saved.step()
    accelerator.save_state(tmp_path)
    accelerator.wait_for_everyone()
    accelerator, _, live = prepared()
    accelerator.load_state(tmp_path)
    assert_same(*([sorted(each.items()) for each in optimizer.state.values()] for optimizer in (live, saved)))


class Phase(enum.Enum):
    LATE = 1


@pytest.mark.parametrize(
    ("fresh", "saved"), [(torch.tensor(0), torch.tensor(1.5)), (torch.ones(1), torch.ones(3)), (None, Phase.LATE)]
)
def test_a_registered_object_is_the_judge_of_its_own_state(fresh, saved, tmp_path):
    def job_with(value):
        state = {"value": value, "code": print}
        (job := Job()).accelerator.register_for_checkpointing(
            types.SimpleNamespace(state_dict=state.copy, load_state_dict=state.update)
        )
        return job.accelerator, state

    accelerator, wanted = job_with(saved)
    accelerator.save_state(tmp_path)
    accelerator.wait_for_everyone()
    accelerator, state = job_with(fresh)
    accelerator.load_state(tmp_path)
    assert_same(state, wanted)


@pytest.fixture
def held_back(monkeypatch):
    """Keep each commit waiting until the event is set."""
    commit, go = ws.accelerate._commit, threading.Event()
    monkeypatch.setattr(ws.accelerate, "_commit", lambda *args: (go.wait(), commit(*args)))
    yield go
    go.set()


@pytest.mark.parametrize("saves", ["in the background"], indirect=True)
def test_a_folder_that_is_moved_during_its_save_is_an_error(held_back, tmp_path):
    (job := Job()).accelerator.save_state(tmp_path / "draft")
    (tmp_path / "draft").rename(tmp_path / "final")
    held_back.set()
    with pytest.raises((ws.Error, FileNotFoundError)):
        job.accelerator.wait_for_everyone()


def test_a_folder_with_an_unfinished_later_save_says_that_it_gives_the_earlier_one(tmp_path):
    (job := Job()).accelerator.save_state(tmp_path)
    job.accelerator.wait_for_everyone()
    (tmp_path / ".unfinished-checkpoint").mkdir()
    with pytest.warns(UserWarning, match="later save that has not finished"):
        job.accelerator.load_state(tmp_path)


def test_numbering_that_has_gone_back_sets_the_later_checkpoints_aside(tmp_path):
    first = Job(project=str(tmp_path), total_limit=2)
    for _ in range(4):
        first.train(1)
        first.accelerator.save_state()
    first.accelerator.wait_for_everyone()
    again = Job(project=str(tmp_path), total_limit=2)
    again.accelerator.load_state(tmp_path / "checkpoints/checkpoint_2")
    with pytest.warns(UserWarning, match="another history.*superseded-checkpoint_3"):
        again.accelerator.save_state()
        again.accelerator.wait_for_everyone()
    assert [folder.name for folder in tmp_path.glob("checkpoints/checkpoint_*")] == ["checkpoint_0"]
