"""A Lightning job that is resumed from any of its hooks does what the unbroken one did from there on."""

import collections
import dataclasses
import os
import pickle
import random
import signal
import time
import warnings

import numpy as np
import pytest
import torch
from data import kinds
from support import assert_same, need, slow
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

import warmstart as ws

lightning, torchmetrics = need("lightning"), need("torchmetrics")
pytestmark = pytest.mark.filterwarnings("ignore")

QUIET = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False) | {"accelerator": "cpu"}


class Augmented(Dataset):
    def __init__(self, length=4):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.tensor([index + (torch.rand(()).item() + np.random.rand() + random.random()) / 4])


class Stream(IterableDataset):
    """It draws from the generator that training uses too, and carries the outcome from batch to batch."""

    def __iter__(self):
        drift = 0
        for index in torch.randperm(4):
            drift += torch.rand(1) / 8
            yield index + drift


class SizedStream(Stream):
    def __len__(self):
        return 4


class Endless(IterableDataset):
    """It goes on where it was left."""

    count = 0

    def __iter__(self):
        while True:
            self.count += 1
            yield torch.tensor([self.count % 5 / 1])

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class CountsItsEpochs(Sampler):
    def __init__(self):
        self.rounds = 0

    def __len__(self):
        return 4

    def __iter__(self):
        yield from random.Random(self.rounds).sample(range(4), 4)
        self.rounds += 1


def stateful(*arguments, **options):
    return need("torchdata.stateful_dataloader").StatefulDataLoader(*arguments, **options)


def of_datasets():
    rows = need("datasets").Dataset.from_dict({"x": [[0.0], [1.0], [2.0], [3.0]]}).to_iterable_dataset(2)
    return DataLoader(rows.shuffle(seed=0, buffer_size=2), collate_fn=lambda rows: torch.tensor([rows[0]["x"]]))


PLAIN = {
    "shuffled": lambda: DataLoader(Augmented(), shuffle=True),
    "own generator": lambda: DataLoader(Augmented(), shuffle=True, generator=torch.Generator().manual_seed(1)),
    "long and short": lambda: [DataLoader(Augmented(), shuffle=True), DataLoader(Augmented(3), 2, shuffle=True)],
}
LOADERS = PLAIN | {
    "stream": lambda: DataLoader(Stream()),
    "sized stream": lambda: DataLoader(SizedStream()),
    "endless": lambda: DataLoader(Endless()),
    "two streams": lambda: [DataLoader(Stream(), 3), DataLoader(Stream())],
    "own sampler": lambda: DataLoader(Augmented(), sampler=CountsItsEpochs()),
    "stateful": lambda: stateful(Augmented(), shuffle=True),
    "stateful stream": lambda: stateful(Stream()),
    "datasets": of_datasets,
    "workers": lambda: DataLoader(Augmented(), shuffle=True, num_workers=2),
    "persistent": lambda: DataLoader(Augmented(), shuffle=True, num_workers=2, persistent_workers=True),
    "persistent stream": lambda: DataLoader(Stream(), 2, num_workers=2, persistent_workers=True),
    "stateful with workers": lambda: stateful(Augmented(), shuffle=True, num_workers=2),
}
SCHEDULES = {
    "each epoch": lambda optimizer: {"scheduler": lr_scheduler.StepLR(optimizer, 1, 0.7)},
    "each step": lambda optimizer: {"scheduler": lr_scheduler.StepLR(optimizer, 1, 0.9), "interval": "step"},
    "on a plateau": lambda optimizer: {"scheduler": Watching(optimizer), "monitor": "loss_epoch"},
    "on a step's plateau": lambda optimizer: {"scheduler": Watching(optimizer), "monitor": "loss", "interval": "step"},
    "on validation": lambda optimizer: {"scheduler": Watching(optimizer), "monitor": "score", "strict": False},
}


ON_A_SUM = {"on a sum": lambda optimizer: {"scheduler": Watching(optimizer), "monitor": "sum"}}


class Watching(lr_scheduler.ReduceLROnPlateau):
    """Every bit of every metric that it is shown reaches the weights."""

    def step(self, metric):
        self.optimizer.param_groups[0]["lr"] *= 1 - 1 / (3 + abs(float(metric)))


class Events(list):
    """A plain list would be taken for a tally, and come back with a resume."""


class Job(lightning.LightningModule):
    def __init__(self, loader="shuffled", schedule="each epoch"):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1))
        self.register_buffer("average", torch.zeros(1))
        self.mean, self.score = torchmetrics.MeanMetric(), torchmetrics.MeanMetric()
        self.loader, self.schedule, self.events = loader, schedule, Events()

    def note(self, *event):
        self.events.append((*event, self.current_epoch, self.global_step, random.random(), np.random.rand()))

    def train_dataloader(self):
        return LOADERS[self.loader]()

    def val_dataloader(self):
        persists = self.loader == "persistent"
        return DataLoader(Augmented(2), shuffle=True, num_workers=int(persists), persistent_workers=persists)

    def training_step(self, batch, index):
        batch = torch.cat(batch) if type(batch) is list else batch
        loss = self.net(batch).square().mean()
        self.note("batch", index, batch.tolist(), loss.item())
        self.mean(loss.detach())
        self.log("loss", loss, on_epoch=True, batch_size=len(batch))
        self.log("worst", loss, on_step=False, on_epoch=True, reduce_fx="max", batch_size=1)
        self.log("mean", self.mean, on_step=False, on_epoch=True, batch_size=1)
        return loss

    def on_train_batch_end(self, *_):
        self.average.lerp_(self.net[2].bias.detach(), 0.5)

    def validation_step(self, batch):
        self.score(self.net(batch).mean())
        self.log("score", self.score)

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.note("validated", self.trainer.callback_metrics["score"].item())

    def on_train_epoch_start(self):
        self.note("epoch begins")

    def on_train_epoch_end(self):
        self.note("epoch ends", *(self.trainer.callback_metrics[name].item() for name in ("loss", "worst", "mean")))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.02, momentum=0.5)
        return {"optimizer": optimizer, "lr_scheduler": (SCHEDULES | ON_A_SUM)[self.schedule](optimizer)}


class SavesEverywhere(lightning.pytorch.callbacks.Checkpoint):
    """`saves` has each file, with the number of events that a resume from it leaves out."""

    def __init__(self, folder):
        self.folder, self.saves = folder, []

    def save(self, trainer, module, hook):
        if trainer.global_step and not trainer.sanity_checking:
            trainer.save_checkpoint(path := self.folder / f"{len(self.saves)}-{hook}.ckpt")
            self.saves.append((path, len(module.events)))


for _hook in (
    "train_epoch_start",
    "train_batch_start",
    "train_batch_end",
    "validation_batch_end",
    "validation_end",
    "train_epoch_end",
):
    setattr(SavesEverywhere, f"on_{_hook}", lambda self, *arguments, hook=_hook: self.save(*arguments[:2], hook))


def fit(job=(), resume=None, *, is_ours=True, kind=Job, **options):
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(0 if resume is None else 1)
    module, plugins = kind(*job), [ws.lightning.CheckpointIO()] * is_ours
    options = QUIET | {"enable_checkpointing": "callbacks" in options, "max_epochs": 3} | options
    lightning.Trainer(plugins=plugins, **options).fit(module, ckpt_path=resume)
    return module


def assert_goes_on(resumed, unbroken, left_out):
    assert resumed.events == unbroken.events[left_out:]
    assert_same(resumed.state_dict(), unbroken.state_dict())


def assert_every_save_resumes(folder, job, *, most=None, **options):
    keeper = SavesEverywhere(folder)
    unbroken = fit(job, callbacks=keeper, **options)
    saves = [each for each in keeper.saves if each[1] < len(unbroken.events) - 3]  # the job is over after those
    if "persistent" in job:  # a validation that is done again has other seeds in its workers
        saves = [each for each in saves if "validation_batch" not in each[0].name]
    for path, left_out in random.Random(str(job)).sample(saves, min(most or len(saves), len(saves))):
        with warnings.catch_warnings():
            warnings.simplefilter("error", ws.DivergenceWarning)
            assert_goes_on(fit(job, path, **options), unbroken, left_out)


def options_of(seed):
    draw = random.Random(seed)
    loader = list(LOADERS)[seed % len(LOADERS)]
    options = draw.choice([{}, {"max_steps": 5 + seed % 2, "max_epochs": -1}])
    options |= draw.choice([{}, {"val_check_interval": 2}, {"check_val_every_n_epoch": 2}, {"limit_val_batches": 0}])
    options |= draw.choice([{}, {}, {"accumulate_grad_batches": 3}])
    options |= draw.choice([{}, {}, {"reload_dataloaders_every_n_epochs": draw.choice([1, 2])}])
    if loader == "endless" or (draw.random() < 0.3 and loader in ("shuffled", "own sampler", "stateful", "workers")):
        options |= {"limit_train_batches": 3}
    return (loader, draw.choice(list(SCHEDULES))), options


@pytest.mark.parametrize("seed", range(10))  # the later loaders have workers, or need datasets
def test_a_resume_from_a_hook_goes_on_as_the_unbroken_job(seed, tmp_path):
    job, options = options_of(seed)
    assert_every_save_resumes(tmp_path, job, most=6, **options)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(60))
def test_a_resume_from_every_hook_goes_on_as_the_unbroken_job(seed, tmp_path):
    job, options = options_of(seed)
    assert_every_save_resumes(tmp_path, job, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "limit", "workers"),
    [
        (kind, limit, workers)
        for kind in kinds.KINDS
        for workers in ([None, "new", "lasting"] if kind in kinds.HOLDING_A_LOADER else [None])
        for limit in (1.0, 2)
        if not kind.startswith(("prepared", "dispatched", "list"))  # accelerate's, and one that Lightning takes apart
        if (kind, limit) != ("balanced by cycles", 2)  # whose place cannot be read, and which warns of that
    ],
)
def test_every_kind_of_loader_gives_whole_epochs_and_resumes(kind, limit, workers, tmp_path):
    settings = {"num_workers": 2, "persistent_workers": workers == "lasting"} if workers else {}

    class Loading(with_loader(lambda _: kinds.KINDS[kind](**settings))):
        def on_before_batch_transfer(self, batch, _):
            if not self.trainer.training:
                return batch
            return torch.tensor([[index + noise / 99] for index, noise in kinds.plain(batch)])

    options = {"kind": Loading, "limit_train_batches": limit, "gradient_clip_val": 1}
    assert_every_save_resumes(tmp_path, (), most=8, **options)
    if limit != 1.0 or any(word in kind for word in ("drop", "balanced", "replacement", "unbatched", "combined")):
        return
    seen = samples_of(fit(**options))
    if kind == "wrapper with fixed epochs":  # three epochs of three pairs: one pass, and eight samples of the next
        assert sorted(collections.Counter(seen).values()) == 2 * [1] + 8 * [2]
    elif kind == "litdata, parallel in cycles":  # each epoch has three passes over twelve samples
        assert sorted(seen) == sorted(9 * [*range(12)])
    else:
        assert sorted(seen) == sorted(3 * [*range(kinds.SAMPLES)])


@pytest.mark.parametrize("loader", PLAIN)
def test_a_job_with_plain_loaders_trains_as_it_does_without_the_plugin(loader):
    job = loader, "on a plateau"
    assert_goes_on(fit(job, val_check_interval=2), fit(job, is_ours=False, val_check_interval=2), 0)


@pytest.mark.parametrize("loader", ["shuffled", "stream", slow("persistent")])
def test_a_job_that_is_resumed_again_and_again_goes_on(loader, tmp_path):
    job, options = (loader, "on a plateau"), {"accumulate_grad_batches": 3, "val_check_interval": 2, "max_epochs": 2}
    unbroken, path, left_out = fit(job, **options), None, 0
    while left_out < len(unbroken.events) - 5:
        keeper = SavesEverywhere(tmp_path / str(left_out))
        assert_goes_on(fit(job, path, callbacks=keeper, **options), unbroken, left_out)
        path, count = next(each for each in keeper.saves if each[1] and "validation_batch" not in each[0].name)
        left_out += count


def keeper_in(folder, **options):
    return lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, **options)


def events_before(module, step):
    """Count up to the batch that makes the next update."""
    return next(at for at, event in enumerate(module.events) if event[0] == "batch" and event[-3] == step)


def test_a_resume_does_not_save_its_own_step_again(tmp_path):
    options = {"accumulate_grad_batches": 2}
    unbroken = fit(callbacks=keeper_in(tmp_path, every_n_train_steps=1), **options)
    for step in range(2, 7):
        (tmp_path / f"step={step}.ckpt").unlink()
    resumed = fit((), tmp_path / "step=1.ckpt", callbacks=keeper_in(tmp_path, every_n_train_steps=1), **options)
    assert_goes_on(resumed, unbroken, events_before(unbroken, 1))
    assert sorted(os.listdir(tmp_path)) == [f"step={step}.ckpt" for step in range(1, 7)]


@pytest.mark.parametrize("loader", ["shuffled", "stream"])
@pytest.mark.parametrize("is_after_fit", [False, True])
def test_a_job_that_is_given_more_steps_goes_back_into_its_last_epoch(loader, is_after_fit, tmp_path):
    unbroken = fit((loader,), max_steps=11)
    stopped = fit((loader,), max_steps=6, callbacks=keeper_in(tmp_path))
    if is_after_fit:
        stopped.trainer.save_checkpoint(tmp_path / "step=6.ckpt")
    resumed = fit((loader,), tmp_path / "step=6.ckpt", max_steps=11)
    assert_goes_on(resumed, unbroken, events_before(unbroken, 6))


def test_a_stop_for_lack_of_time_does_not_change_the_course(tmp_path):
    class Stopping(Job):
        def on_train_batch_end(self, *arguments):
            super().on_train_batch_end(*arguments)
            self.trainer.should_stop = self.global_step == 6

    unbroken, stopped = fit(), fit(kind=Stopping, callbacks=keeper_in(tmp_path))
    assert stopped.events[-2][0] == "validated"
    assert_goes_on(fit((), tmp_path / "step=6.ckpt"), unbroken, events_before(unbroken, 6))


def raise_an_error():
    raise SystemExit


@pytest.mark.parametrize("loader", ["shuffled", "stream"])
@pytest.mark.parametrize(("trouble", "step"), [(raise_an_error, 5), (lambda: signal.raise_signal(signal.SIGTERM), 6)])
def test_a_job_goes_on_from_the_save_that_its_failure_made(loader, trouble, step, tmp_path):
    class Troubled(Job):
        def training_step(self, batch, index):
            if self.global_step == 5:
                with torch.random.fork_rng(enabled=trouble is not raise_an_error):
                    torch.rand(1)
                trouble()
            return super().training_step(batch, index)

    unbroken = fit((loader,))
    with pytest.raises(SystemExit):
        fit((loader,), kind=Troubled, callbacks=lightning.pytorch.callbacks.OnExceptionCheckpoint(tmp_path))
    assert_goes_on(fit((loader,), tmp_path / "on_exception.ckpt"), unbroken, events_before(unbroken, step))


class Meter:
    def __init__(self, count=0):
        self.sum, self.count = 0.0, count

    def add(self, loss):
        self.sum, self.count = self.sum + loss.item(), self.count + 1
        return self


@dataclasses.dataclass
class Output:
    loss: torch.Tensor


TALLIES = {  # each with a function that makes it, one that adds to it, and one that sums it up
    "tensors": (list, lambda tally, loss: tally.append(loss.detach()) or tally, lambda tally: torch.stack(tally).sum()),
    "dicts": (list, lambda tally, loss: [*tally, {"loss": loss}], lambda tally: sum(each["loss"] for each in tally)),
    "dataclasses": (list, lambda tally, loss: [*tally, Output(loss)], lambda tally: sum(each.loss for each in tally)),
    "a number": (float, lambda tally, loss: tally + loss.item(), lambda tally: 1 / tally),
    "a tensor": (lambda: torch.zeros(()), lambda tally, loss: tally.add_(loss.detach()), lambda tally: tally.clone()),
    "a queue": (collections.deque, lambda tally, loss: tally.append(loss.item()) or tally, sum),
    "a set": (set, lambda tally, loss: tally | {loss.item()}, len),
    "a count above zero": (lambda: Meter(1e-8), Meter.add, lambda tally: tally.sum / tally.count),
    "none at first": (lambda: None, lambda tally, loss: loss.detach() + (tally or 0), float),
    "a meter": (Meter, Meter.add, lambda tally: tally.sum / tally.count),
    "sums by name": (
        lambda: {"sum": 0.0, "all": []},
        lambda tally, loss: {"sum": tally["sum"] + loss.item(), "all": [*tally["all"], 1]},
        lambda tally: tally["sum"] / len(tally["all"]),
    ),
    "lists by name": (
        lambda: collections.defaultdict(list),
        lambda tally, loss: tally["loss"].append(loss.item()) or tally,
        lambda tally: max(tally["loss"]) + len(tally["loss"]),
    ),
}


def tallying(make, add, total):
    class Tallying(Job):
        def on_fit_start(self):
            self.tally, self.scores = make(), []

        def training_step(self, batch, index):
            self.tally = add(self.tally, loss := super().training_step(batch, index))
            return loss

        def validation_step(self, batch):
            super().validation_step(batch)
            self.scores.append(self.net(batch).mean())

        def on_validation_end(self):
            if not self.trainer.sanity_checking:
                self.note("scores", torch.stack(self.scores).tolist())
            self.scores.clear()

        def on_train_epoch_end(self):
            self.note("sum", value := float(total(self.tally)))
            self.log("sum", value)
            self.tally = make()

    return Tallying


@pytest.mark.parametrize("tally", ["tensors", *map(slow, list(TALLIES)[1:])])
def test_a_hook_finds_what_the_stopped_jobs_batches_have_tallied(tally, tmp_path):
    assert_every_save_resumes(tmp_path, ("shuffled", "on a sum"), kind=tallying(*TALLIES[tally]), max_epochs=2)


def test_a_callback_has_the_tally_that_it_made_as_the_epoch_began(tmp_path):
    class Counting(lightning.Callback):
        def on_train_epoch_start(self, *_):
            self.batches = 0

        def on_train_batch_end(self, *_):
            self.batches += 1

        def on_train_epoch_end(self, _, module):
            module.note("counted", self.batches)

    kind = type("Counted", (Job,), {"configure_callbacks": lambda _: Counting()})
    unbroken = fit(kind=kind)
    fit(kind=kind, max_steps=6, callbacks=keeper_in(tmp_path))
    assert_goes_on(fit((), tmp_path / "step=6.ckpt", kind=kind), unbroken, events_before(unbroken, 6))


def test_a_clocks_reading_does_not_come_back(tmp_path):
    kind = tallying(float, lambda tally, loss: time.monotonic(), float)
    fit(kind=kind, callbacks=keeper_in(tmp_path, every_n_train_steps=4))
    resumed = fit((), tmp_path / "step=4.ckpt", kind=kind)
    assert next(event[1] for event in resumed.events if event[0] == "sum") == 0


def test_a_caches_length_does_not_come_back_without_the_cache(tmp_path):
    class Caching(Job):
        def on_fit_start(self):
            self.length, self.table = 0, None

        def training_step(self, batch, index):
            if self.length < 1:
                self.length, self.table = 1, torch.ones(1)
            return super().training_step(batch * self.table, index)

    unbroken = fit(kind=Caching, callbacks=keeper_in(tmp_path, every_n_train_steps=2))
    with pytest.warns(ws.DivergenceWarning, match="Caching changes table during an epoch"):
        assert_goes_on(fit((), tmp_path / "step=2.ckpt", kind=Caching), unbroken, events_before(unbroken, 2))


def test_a_counter_does_not_come_back_without_what_its_first_batch_set_up(tmp_path):
    class Lazy(Job):
        def on_fit_start(self):
            self.count, self.table = 0, None

        def training_step(self, batch, index):
            self.count, self.table = self.count + 1, self.table if self.count else torch.ones(1)
            return super().training_step(batch * self.table, index)

    unbroken = fit(kind=Lazy, callbacks=keeper_in(tmp_path, every_n_train_steps=6))
    assert_goes_on(fit((), tmp_path / "step=6.ckpt", kind=Lazy), unbroken, events_before(unbroken, 6))


def test_a_setting_that_was_zero_may_be_changed_for_the_resume(tmp_path):
    def with_noise(noise):
        return type("Noisy", (Job,), {"on_fit_start": lambda module: vars(module).update(noise=noise)})

    fit(kind=with_noise(0.0), callbacks=keeper_in(tmp_path, every_n_train_steps=2))
    assert fit((), tmp_path / "step=2.ckpt", kind=with_noise(0.5)).noise == 0.5


@pytest.mark.parametrize("clears_first", [False, True])
def test_manual_optimization_keeps_the_gradients_that_are_not_spent(clears_first, tmp_path):
    class Manual(Job):
        def on_fit_start(self):
            self.automatic_optimization = False

        def training_step(self, batch, index):
            optimizer = self.optimizers()
            if clears_first:
                optimizer.zero_grad()
            self.manual_backward(super().training_step(batch, index))
            optimizer.step()
            if not clears_first:
                optimizer.zero_grad()
                self.manual_backward(self.net(batch).sum())  # as a generator's loss does to a discriminator

    assert_every_save_resumes(tmp_path, (), kind=Manual, most=6)
    assert ("warmstart.gradients" in ws.load(min(tmp_path.glob("*train_batch_end.ckpt")))) != clears_first


def without_the_record(kind):
    return type("Stock", (kind,), {"on_load_checkpoint": lambda _, checkpoint: checkpoint.pop("warmstart.loop")})


def test_a_hook_that_lacks_what_the_batches_have_left_is_not_passed_over(tmp_path):
    kind = tallying(list, lambda tally, loss: [*tally, object()], lambda tally: 1 / len(tally))
    fit(kind=kind, callbacks=keeper_in(tmp_path, every_n_train_steps=4))
    with pytest.raises(ws.MismatchError, match=r"on_train_epoch_end.*ZeroDivisionError.*on_load_checkpoint"):
        fit((), tmp_path / "step=4.ckpt", kind=kind)
    assert fit((), tmp_path / "step=4.ckpt", kind=without_the_record(kind)).trainer.global_step == 12


def with_loader(make):
    return type("WithLoader", (Job,), {"train_dataloader": make})


def samples_of(module):
    return [int(row[0]) for event in module.events if event[0] == "batch" for row in event[2]]


@pytest.mark.parametrize(("kind", "workers"), [(DataLoader, 0), (stateful, 0), (DataLoader, 1)])
@pytest.mark.parametrize("step", [3, 9])
def test_another_batch_size_gets_the_rest_of_the_epoch(kind, workers, step, tmp_path):
    def sized(size):
        return with_loader(lambda _: kind(Augmented(12), size, shuffle=True, num_workers=workers))

    unbroken = fit(kind=sized(2), max_epochs=2, callbacks=keeper_in(tmp_path, every_n_train_steps=3))
    resumed = fit((), tmp_path / f"step={step}.ckpt", kind=sized(3), max_epochs=2)
    assert samples_of(resumed)[:6] == samples_of(unbroken)[2 * step :][:6] and len(samples_of(resumed)) == 24 - 2 * step
    assert [event[0] for event in resumed.events[-2:]] == ["validated", "epoch ends"]


@pytest.mark.parametrize(
    ("then", "now", "reason"),
    [
        ("shuffled", lambda _: DataLoader(Augmented(7)), "had 4 samples, and has 7 now"),
        ("shuffled", lambda _: LOADERS["long and short"](), "had 1 loaders, and has 2 now"),
        slow("stream", lambda _: DataLoader(Stream(), num_workers=2), "cannot be split anew over 2"),
    ],
)
def test_other_data_is_refused_only_in_the_middle_of_an_epoch(then, now, reason, tmp_path):
    fit((then,), callbacks=keeper_in(tmp_path, every_n_train_steps=6))
    fit((then,), callbacks=keeper_in(tmp_path), max_epochs=1)
    with pytest.raises(ws.MismatchError, match=reason):
        fit((), tmp_path / "step=6.ckpt", kind=with_loader(now))
    assert fit((), tmp_path / "step=6.ckpt", kind=without_the_record(with_loader(now))).trainer.current_epoch == 3
    resumed = fit((), tmp_path / "step=4.ckpt", kind=with_loader(now))
    assert len(samples_of(resumed)) == len(samples_of(fit(kind=with_loader(now), max_epochs=2)))


def test_a_dataset_is_told_the_epoch_that_a_hook_had_told_it(tmp_path):
    class Told(Augmented):
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __getitem__(self, index):
            return super().__getitem__(index) / (1 + self.epoch)

    class Telling(with_loader(lambda _: DataLoader(Told()))):
        def on_train_epoch_start(self):
            self.trainer.train_dataloader.dataset.set_epoch(self.current_epoch)

    assert_every_save_resumes(tmp_path, (), kind=Telling, most=6)


@pytest.mark.parametrize("loader", ["shuffled", "stream"])
def test_a_module_may_ask_how_many_steps_there_will_be(loader, tmp_path):
    class Asking(Job):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches
            return super().configure_optimizers()

    assert_every_save_resumes(tmp_path, (loader,), kind=Asking, most=5, max_steps=10)


@pytest.mark.parametrize("epochs", [1, 2])
def test_a_loader_that_is_made_anew_is_made_as_the_stopped_job_made_it(epochs, tmp_path):
    def subset(module):
        return DataLoader(torch.rand(3 + module.current_epoch, 1), shuffle=True)

    options = {"reload_dataloaders_every_n_epochs": epochs, "max_epochs": 4}
    assert_every_save_resumes(tmp_path, (), kind=with_loader(subset), most=8, **options)


class WithABackbone(Job):
    def __init__(self):
        super().__init__()
        self.backbone = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.BatchNorm1d(1))

    def train_dataloader(self):
        return DataLoader(Augmented(8), 2, shuffle=True)

    def training_step(self, batch, index):
        return super().training_step(self.backbone(batch), index)

    def configure_optimizers(self):
        return torch.optim.SGD([each for each in self.parameters() if each.requires_grad], 0.02, momentum=0.5)


CALLBACKS = {
    "GradientAccumulationScheduler": [{1: 2}],
    "BackboneFinetuning": [1],
    "StochasticWeightAveraging": [0.01, 2],
}


@pytest.mark.parametrize("name", CALLBACKS)
def test_lightnings_own_callbacks_go_on(name, tmp_path):
    class Calling(WithABackbone):
        def configure_callbacks(self):
            return getattr(lightning.pytorch.callbacks, name)(*CALLBACKS[name])

    assert_every_save_resumes(tmp_path, (), kind=Calling, most=12)


def test_a_job_that_early_stopping_has_ended_trains_no_further(tmp_path):
    class Impatient(Job):
        def configure_callbacks(self):
            return lightning.pytorch.callbacks.EarlyStopping("score", patience=1, min_delta=99)

    assert fit(kind=Impatient, callbacks=keeper_in(tmp_path)).trainer.global_step == 8
    assert fit((), tmp_path / "step=8.ckpt", kind=Impatient).trainer.global_step == 8
    assert fit((), tmp_path / "step=8.ckpt").trainer.global_step == 12


def test_a_sampler_may_hold_the_trainer(tmp_path):
    def loader(module):
        sampler = CountsItsEpochs()
        sampler.trainer = module.trainer
        return DataLoader(Augmented(), sampler=sampler)

    assert_every_save_resumes(tmp_path, (), kind=with_loader(loader), most=6)


def test_a_training_step_may_take_its_own_batches(tmp_path):
    class Taking(Job):
        def training_step(self, dataloader_iter):
            return super().training_step(next(dataloader_iter)[0], None)

    assert_every_save_resumes(tmp_path, (), kind=Taking, most=6)


def test_the_loaders_can_be_pickled_as_for_a_spawned_worker():
    class Pickling(Job):
        def on_train_batch_start(self, *_):
            pickle.dumps(self.trainer.fit_loop._combined_loader)

    assert fit(("own sampler",), kind=Pickling, max_epochs=1).trainer.global_step == 4


@pytest.mark.parametrize("bar", ["TQDMProgressBar", "RichProgressBar"])
def test_a_progress_bar_follows_a_resume_from_any_hook(bar, tmp_path):
    keeper = SavesEverywhere(tmp_path)
    fit(callbacks=keeper, max_epochs=1)
    for path, _ in keeper.saves[-6:]:
        callback = getattr(lightning.pytorch.callbacks, bar)()
        assert (
            fit(
                (), path, callbacks=callback, enable_progress_bar=True, max_epochs=2, default_root_dir=tmp_path
            ).trainer.global_step
            == 8
        )


def test_a_stock_checkpoint_gives_a_stateful_loader_its_place(tmp_path):
    unbroken = fit(("stateful",), is_ours=False, callbacks=keeper_in(tmp_path, every_n_train_steps=2))
    keeper = SavesEverywhere(tmp_path)
    resumed = fit(("stateful",), tmp_path / "step=2.ckpt", callbacks=keeper)
    assert samples_of(resumed)[:2] == samples_of(unbroken)[2:4]
    for path, left_out in keeper.saves[1], keeper.saves[-8]:
        assert (
            samples_of(fit(("stateful",), path))
            == samples_of(resumed)[sum(each[0] == "batch" for each in resumed.events[:left_out]) :]
        )


def test_a_finished_job_that_is_started_again_leaves_the_generators_as_it_did(tmp_path):
    fit(callbacks=keeper_in(tmp_path))
    drawn = torch.rand(1)
    assert not fit((), tmp_path / "step=12.ckpt").events and torch.rand(1) == drawn


def test_a_plugin_that_has_served_one_trainer_adds_nothing_of_it_to_anothers_checkpoint(path):
    plugin = ws.lightning.CheckpointIO()
    first, second = (lightning.Trainer(plugins=plugin, max_epochs=1, enable_checkpointing=False, **QUIET) for _ in "ab")
    first.fit(Job())
    second.validate(Job(), verbose=False)
    second.save_checkpoint(path)
    assert "warmstart.loop" not in ws.load(path)


def test_a_hook_may_clear_the_counters_to_train_anew(tmp_path):
    class Anew(Job):
        def on_load_checkpoint(self, checkpoint):
            del checkpoint["loops"]

    fit(callbacks=keeper_in(tmp_path, every_n_train_steps=6))
    assert len(samples_of(fit((), tmp_path / "step=6.ckpt", kind=Anew))) == 12


def test_the_tuner_leaves_a_whole_fit(tmp_path):
    module = Job()
    module.lr = 0.1
    trainer = lightning.Trainer(plugins=ws.lightning.CheckpointIO(), max_epochs=2, default_root_dir=tmp_path, **QUIET)
    lightning.pytorch.tuner.Tuner(trainer).lr_find(module, num_training=6, max_lr=0.01)
    module.events.clear()
    trainer.fit(module)
    assert sorted(samples_of(module)) == [0, 0, 1, 1, 2, 2, 3, 3]
