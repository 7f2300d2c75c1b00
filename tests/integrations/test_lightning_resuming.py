"""Random state and nested schedulers under our plug-in. The right values are those of the unbroken stock job."""

import random

import numpy as np
import pytest
import torch
from integrations import rank_jobs
from support import assert_same, need, slow
from support.forked import on_ranks
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import warmstart as ws

lightning = need("lightning")
pytestmark = pytest.mark.filterwarnings("ignore")

ROWS = torch.arange(4.0).view(4, 1)
QUIET = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False) | {"accelerator": "cpu"}


class Drawing(lightning.LightningModule):
    def __init__(self, schedule=None):
        super().__init__()
        self.layer, self.schedule, self.seen = torch.nn.Linear(1, 1), schedule, []

    def training_step(self, batch):
        draws = torch.rand(1).item(), np.random.rand(), random.random()
        self.seen.append((self.current_epoch, batch.tolist(), draws, self.optimizers().param_groups[0]["lr"]))
        return self.layer(batch).sum()

    def validation_step(self, batch):
        pass

    def test_step(self, batch):
        pass

    def predict_step(self, batch):
        pass

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        schedules = [{"scheduler": self.schedule(optimizer), "interval": "step"}] if self.schedule else []
        return [optimizer], schedules


LOADERS = {
    "shuffled": lambda: DataLoader(ROWS, shuffle=True),
    "own generator": lambda: DataLoader(ROWS, shuffle=True, generator=torch.Generator().manual_seed(1)),
}
SAVES = {"epoch": {}, "validation": {"save_on_train_epoch_end": False}, "steps": {"every_n_train_steps": 2}}


def fit(folder, *, plugin=None, loader="shuffled", validates=False, saves="epoch", resume=None, schedule=None, **limit):
    """Give what each step saw."""
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(0 if resume is None else 1)
    module = Drawing(schedule)
    keeper = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, **SAVES[saves])
    trainer = lightning.Trainer(callbacks=keeper, plugins=plugin, **(limit or {"max_epochs": 4}), **QUIET)
    validation = LOADERS["shuffled"]() if validates else None
    trainer.fit(module, LOADERS[loader](), validation, ckpt_path=resume)
    return module.seen


def assert_resumes(folder, step, plugin=None, **options):
    unbroken = fit(folder / "stock", **options)
    assert fit(folder / "ours", plugin=plugin or ws.lightning.CheckpointIO(), **options) == unbroken
    path = folder / f"ours/step={step}.ckpt"
    assert fit(folder / "ours", plugin=plugin or ws.lightning.CheckpointIO(), resume=path, **options) == unbroken[step:]


@pytest.mark.parametrize("limit", [{"max_epochs": 4}, {"max_steps": 16}], ids=str)
@pytest.mark.parametrize(
    ("saves", "validates"), [("epoch", False), ("epoch", True), ("validation", True), ("steps", False), ("steps", True)]
)
@pytest.mark.parametrize("loader", ["shuffled", slow("own generator")])
def test_a_resume_at_an_epochs_end_draws_what_the_unbroken_job_did(loader, saves, validates, limit, tmp_path):
    assert_resumes(tmp_path, 8, loader=loader, saves=saves, validates=validates, **limit)


@pytest.mark.parametrize("saves", ["validation", "steps"])
def test_a_plain_loader_resumes_in_the_middle_of_an_epoch(saves, tmp_path):
    assert_resumes(tmp_path, 6, saves=saves, validates=True, max_epochs=3, val_check_interval=2)


def test_random_state_comes_back_under_lightnings_own_background_plugin(tmp_path):
    assert_resumes(tmp_path, 8, lightning.pytorch.plugins.AsyncCheckpointIO(ws.lightning.CheckpointIO()))


@pytest.mark.parametrize("use", ["validate", "test", "predict", "load"])
def test_a_checkpoint_that_is_only_loaded_leaves_the_generators(use, tmp_path):
    fit(tmp_path, plugin=ws.lightning.CheckpointIO(), max_epochs=1)
    random.seed(5)
    before = random.getstate()
    if use == "load":
        ws.lightning.load_from_checkpoint(Drawing, tmp_path / "step=4.ckpt")
    else:
        trainer = lightning.Trainer(plugins=ws.lightning.CheckpointIO(), **QUIET)
        getattr(trainer, use)(Drawing(), DataLoader(ROWS), ckpt_path=tmp_path / "step=4.ckpt")
    assert random.getstate() == before


@pytest.mark.parametrize("kind", ["ddp", slow("parallel")])
def test_each_rank_gets_its_own_random_state(kind, tmp_path):
    assert on_ranks(2, rank_jobs.lightning_draws_by_rank, tmp_path, kind) == [0, 0]


@pytest.mark.parametrize(
    ("ranks", "workers", "kind"),
    [
        (3, 0, "ddp"),
        (2, 0, "parallel"),
        slow(2, 1, "ddp"),
        *(slow(2, 0, kind) for kind in ("ddp large", "parallel whole", "parallel apart", "fsdp", "fsdp whole")),
        slow(2, 0, "fsdp whole large"),
    ],
)
def test_ranks_go_on_inside_an_accumulation(ranks, workers, kind, tmp_path):
    assert on_ranks(ranks, rank_jobs.lightning_resumes_inside_an_accumulation, tmp_path, workers, kind) == [0] * ranks


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["parallel", "parallel whole", "parallel apart", "fsdp"])
def test_other_ranks_get_the_pending_gradients_or_refuse_them(kind, tmp_path):
    assert on_ranks(2, rank_jobs.lightning_shows_its_gradients, tmp_path, kind, None) == [0, 0]
    assert on_ranks(3, rank_jobs.lightning_shows_its_gradients, tmp_path, kind, True) == [0, 0, 0]
    if kind == "fsdp":
        assert "only FSDPStrategy on 2 ranks" in (tmp_path / "error").read_text()
    else:
        saved = torch.load(tmp_path / "gradients-2")
        assert len(saved) == 4
        assert_same(torch.load(tmp_path / "gradients-3"), saved)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_other_ranks_get_the_rest_of_the_epoch(workers, tmp_path):
    assert on_ranks(2, rank_jobs.lightning_lists_its_samples, tmp_path, workers, None) == [0, 0]
    assert on_ranks(3, rank_jobs.lightning_lists_its_samples, tmp_path, workers, True) == [0, 0, 0]
    assert sorted(map(float, (tmp_path / "samples").read_text().split())) == list(range(12))


def test_a_save_after_one_ranks_exception_does_not_wait_for_the_others(tmp_path):
    on_ranks(2, rank_jobs.lightning_fails_on_rank_zero, tmp_path)
    assert len(ws.load(tmp_path / "on_exception.ckpt")["warmstart.loop"]["ranks"]) == 1


class Delayed(lr_scheduler.LRScheduler):
    """Holds the rate for two steps, and then steps the schedulers in `later`."""

    def __init__(self, optimizer, later):
        self.later = later
        super().__init__(optimizer)

    def step(self):
        self.last_epoch += 1
        if self.last_epoch > 2:
            for each in self.later if isinstance(self.later, (list, tuple)) else [self.later]:
                each.step()


class Harmonic:
    """A schedule with no state_dict."""

    def __init__(self, optimizer):
        self.optimizer, self.base_lrs, self.count = optimizer, [0.1], 0

    def step(self):
        self.count += 1
        self.optimizer.param_groups[0]["lr"] = self.base_lrs[0] / self.count


def halving(step):
    return 0.5**step


def cosine(optimizer):
    return lr_scheduler.CosineAnnealingLR(optimizer, 20)


NESTED = {
    "one": cosine,
    "with code": lambda optimizer: lr_scheduler.LambdaLR(optimizer, halving),
    "in a tuple": lambda optimizer: (cosine(optimizer), lr_scheduler.StepLR(optimizer, 3)),
    "twice": lambda optimizer: Delayed(optimizer, [cosine(optimizer)]),
    "a sequence": lambda optimizer: lr_scheduler.SequentialLR(optimizer, [cosine(optimizer), cosine(optimizer)], [8]),
    "plain": Harmonic,
}


@pytest.mark.parametrize("is_ours", [True, False], ids=["our file", "stock file"])
@pytest.mark.parametrize("inner", NESTED)
def test_a_scheduler_inside_another_goes_on(inner, is_ours, tmp_path):
    options = {"schedule": lambda optimizer: Delayed(optimizer, NESTED[inner](optimizer)), "max_epochs": 3}
    unbroken = fit(tmp_path, plugin=[ws.lightning.CheckpointIO()] * is_ours, **options)
    resumed = fit(tmp_path, plugin=ws.lightning.CheckpointIO(), resume=tmp_path / "step=8.ckpt", **options)
    rates = [seen[-1] for seen in resumed]
    assert rates == [seen[-1] for seen in unbroken[8:]] and len(set(rates)) == 4


def test_fabric_fills_a_scheduler_inside_another(path):
    fabric = lightning.Fabric(accelerator="cpu", plugins=ws.lightning.CheckpointIO())
    optimizers = [torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], 0.1) for _ in range(2)]
    saved, live = (Delayed(optimizer, cosine(optimizer)) for optimizer in optimizers)
    for _ in range(5):
        saved.step()
    fabric.save(path, {"schedule": saved, "step": 5})
    fabric.load(path, state := {"schedule": live, "step": 0})
    assert state == {"schedule": live, "step": 5} and live.later.optimizer is optimizers[1]
    assert_same(live.later.state_dict(), saved.later.state_dict())


@pytest.mark.parametrize("parts", [("model", "optimizer"), ("model",), None], ids=str)
def test_fabric_brings_back_the_generators_with_an_optimizer(parts, path):
    fabric = lightning.Fabric(accelerator="cpu", plugins=ws.lightning.CheckpointIO())
    model = torch.nn.Linear(1, 1)
    state = dict(zip(("model", "optimizer"), fabric.setup(model, torch.optim.SGD(model.parameters()))))
    fabric.save(path, state | {"step": 5})
    drawn = torch.rand(1).item(), np.random.rand(), random.random()
    rest = fabric.load(path, parts and {part: state[part] for part in parts})
    assert rest.keys() == {"model", "optimizer", "step"} - set(parts or ())
    again = torch.rand(1).item(), np.random.rand(), random.random()
    assert (again == drawn) == ("optimizer" in (parts or ()))


@pytest.mark.parametrize("kind", ["ddp", slow("parallel")])
def test_fabric_gives_each_rank_its_own_generators(kind, tmp_path):
    assert on_ranks(2, rank_jobs.fabric_draws_by_rank, tmp_path, kind) == [0, 0]
