"""A split that each start draws anew is refused, and one that comes back is not."""

import itertools
import re

import numpy as np
import pytest
import torch
from support import need
from torch.utils import data
from torch.utils.data import DataLoader, Subset

import warmstart as ws

ROWS = torch.arange(40.0).view(40, 1)
UNSEEDED = [2**63 + 11, 2**62 + 12, 2**61 + 13]  # as torch seeds itself in three starts
REFUSAL = "another split or shuffle"


class Transformed(data.Dataset):
    def __init__(self, subset):
        self.subset = subset

    def __len__(self):
        return len(self.subset)

    def __getitem__(self, index):
        return self.subset[index] * 2


class Reshuffled(Subset):
    def set_epoch(self, epoch):
        self.indices = np.random.default_rng(epoch).permutation(40)[:24]


class WithState(Subset):
    def state_dict(self):
        return {"indices": list(self.indices)}

    def load_state_dict(self, state):
        self.indices = state["indices"]


def drawn():
    return torch.randperm(40)[:24]


def split(dataset=ROWS):
    return data.random_split(dataset, [24, len(dataset) - 24])[0]


def split_by_datasets():
    whole = need("datasets").Dataset.from_dict({"x": ROWS.tolist()})
    train = whole.train_test_split(train_size=24, seed=int(torch.randint(10**6, ())))["train"]
    return {"dataset": train, "collate_fn": lambda rows: torch.tensor([row["x"] for row in rows])}


SPLITS = {
    "random_split": lambda: {"dataset": split(), "shuffle": True},
    "wrapped": lambda: {"dataset": Transformed(split()), "shuffle": True},
    "joined": lambda: {"dataset": data.ConcatDataset([ROWS, split()])},
    "within a fixed shuffle": lambda: {"dataset": split(Subset(ROWS, np.random.default_rng(0).permutation(40)))},
    "tensor": lambda: {"dataset": Subset(ROWS, drawn())},
    "sampler": lambda: {"dataset": ROWS, "sampler": data.SubsetRandomSampler(drawn().tolist())},
    "sorted": lambda: {"dataset": Subset(ROWS, sorted(drawn().tolist()))},
}


def stateful(**options):
    return need("torchdata.stateful_dataloader").StatefulDataLoader(**options)


def in_a_loop(folder, options, stop, make=DataLoader, **run_options):
    with ws.Run(folder, {"w": torch.zeros(1)}) as run:
        return [batch.tolist() for _, batch in run.loop(stop, data=make(batch_size=4, **options), **run_options)]


def in_a_prepared_loop(folder, options, stop):
    accelerator = need("accelerate").Accelerator(cpu=True)
    return in_a_loop(folder, options, stop, lambda **options: accelerator.prepare(DataLoader(**options)))


def in_the_state(folder, loader, stop, batches):
    with ws.Run(folder, {"loader": loader}) as run:
        return [next(batches).tolist() for _ in run.loop(stop)]


def as_batches(folder, options, stop):
    batches = ws.Batches(DataLoader(batch_size=4, **options))
    return in_the_state(folder, batches, stop, batches)


def as_a_stateful_loader(folder, options, stop):
    loader = stateful(batch_size=4, **options)
    return in_the_state(folder, loader, stop, itertools.chain.from_iterable(itertools.repeat(loader)))


def under_lightning(folder, options, stop, **trainer_options):
    lightning, seen = need("lightning"), []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            seen.append(batch.tolist())
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.001)

    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
    plugins, path = [ws.lightning.CheckpointIO()], folder / "last.ckpt"
    trainer = lightning.Trainer(accelerator="cpu", max_steps=stop, plugins=plugins, **quiet, **trainer_options)
    trainer.fit(Module(), DataLoader(batch_size=4, **options), ckpt_path=path if path.exists() else None)
    trainer.save_checkpoint(path)
    return seen


def under_our_accelerator(folder, options, stop):
    config = need("accelerate").DataLoaderConfiguration(use_stateful_dataloader=True)
    accelerator = ws.accelerate.Accelerator(cpu=True, dataloader_config=config)
    loader, done = accelerator.prepare(DataLoader(batch_size=4, **options)), folder / "done"
    if done.exists():
        accelerator.load_state(folder / "saved")
    steps = stop - (int(done.read_text()) if done.exists() else 0)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    seen = [next(batches).tolist() for _ in range(steps)]
    accelerator.save_state(folder / "saved")
    done.write_text(str(stop))
    return seen


JOBS = {
    "accelerate": under_our_accelerator,
    "loop": in_a_loop,
    "stateful loop": lambda *args: in_a_loop(*args, make=stateful),
    "prepared loop": in_a_prepared_loop,
    "Batches": as_batches,
    "stateful": as_a_stateful_loader,
    "Lightning": under_lightning,
    "Lightning that reloads": lambda *args: under_lightning(*args, reload_dataloaders_every_n_epochs=1),
    "Lightning with a worker": lambda folder, options, stop: under_lightning(
        folder, options | {"num_workers": 1}, stop
    ),
}
CROSSINGS = sorted({*itertools.product(JOBS, ["random_split", "sampler"]), *itertools.product(["loop"], SPLITS)})


def start(seed, job, folder, options, stop, **more):
    torch.manual_seed(seed)
    return job(folder, options(), stop, **more)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("stop", [4, 6], ids=["in an epoch", "at its end"])
@pytest.mark.parametrize(("job", "kind"), CROSSINGS)
def test_a_split_drawn_anew_is_refused_with_the_seed_that_brings_it_back(job, kind, stop, tmp_path):
    job, options = JOBS[job], SPLITS[kind]
    unbroken = start(UNSEEDED[0], job, tmp_path / "unbroken", options, 14)
    seen = start(UNSEEDED[0], job, tmp_path / "run", options, stop)
    for seed, next_stop in zip(UNSEEDED[1:], (stop + 3, 14)):
        with pytest.raises(ws.MismatchError, match=REFUSAL) as refusal:
            start(seed, job, tmp_path / "run", options, next_stop)
        named = int(re.search(r"torch\.manual_seed\((\d+)\)", str(refusal.value))[1])
        seen += start(named, job, tmp_path / "run", options, next_stop)
    assert seen == unbroken


@pytest.mark.parametrize(
    ("seeds", "options"),
    [
        ([1, 2], SPLITS["random_split"]),
        pytest.param(UNSEEDED, split_by_datasets, marks=pytest.mark.slow),
        (UNSEEDED, lambda: {"dataset": Subset(ROWS, drawn().numpy())}),
    ],
    ids=["torch had a seed", "datasets", "NumPy"],
)
def test_no_seed_is_named_where_it_would_not_help(seeds, options, tmp_path):
    start(seeds[0], in_a_loop, tmp_path, options, 4)
    with pytest.raises(ws.MismatchError, match="may train on its validation samples") as refusal:
        start(seeds[1], in_a_loop, tmp_path, options, 8)
    assert "manual_seed" not in str(refusal.value)


def with_a_subsample_for_each_epoch(seed, folder, stop, *, skips_done_epochs):
    """Give the split's samples, and those that were trained on."""
    torch.manual_seed(seed)
    train, seen = split(), []
    with ws.Run(folder, {"w": torch.zeros(1)}) as run:
        for epoch in range(run.resume() // 4 if skips_done_epochs else 0, -(-stop // 4)):
            loader = DataLoader(Subset(train, torch.randperm(24)[:8].tolist()), 2)
            for step, batch in run.loop(4 * epoch + 4, data=loader):
                seen += batch.ravel().tolist()
                if step + 1 == stop:
                    run.save(stop)
                    return train.indices, seen
    raise AssertionError("the job has ended before its stop")


@pytest.mark.parametrize("stop", [2, 6, 50])
@pytest.mark.parametrize("skips", [False, True], ids=["passes through done epochs", "skips them"])
def test_a_seeded_job_may_draw_samples_for_each_epoch(skips, stop, tmp_path):
    train, _ = with_a_subsample_for_each_epoch(1, tmp_path, stop, skips_done_epochs=skips)
    for later in (stop + 5, stop + 8):
        _, seen = with_a_subsample_for_each_epoch(1, tmp_path, later, skips_done_epochs=skips)
        assert seen and set(seen) <= set(train)


@pytest.mark.parametrize("stop", [2, 6, 50])
@pytest.mark.parametrize("skips", [False, True], ids=["passes through done epochs", "skips them"])
def test_an_unseeded_split_is_refused_under_a_loader_for_each_epoch(skips, stop, tmp_path):
    with_a_subsample_for_each_epoch(UNSEEDED[0], tmp_path, stop, skips_done_epochs=skips)
    with pytest.raises(ws.MismatchError, match=REFUSAL):
        with_a_subsample_for_each_epoch(UNSEEDED[1], tmp_path, stop + 5, skips_done_epochs=skips)


def test_optional_data_goes_on_with_the_new_split_and_then_keeps_to_that(tmp_path):
    start(1, in_a_loop, tmp_path, SPLITS["random_split"], 4)
    assert len(start(2, in_a_loop, tmp_path, SPLITS["random_split"], 8, optional="data")) == 4
    assert len(start(2, in_a_loop, tmp_path, SPLITS["random_split"], 9)) == 1
    with pytest.raises(ws.MismatchError, match=REFUSAL):
        start(1, in_a_loop, tmp_path, SPLITS["random_split"], 12)


def with_its_own_seed():
    return data.random_split(ROWS, [24, 16], torch.Generator().manual_seed(0))[0]


COMING_BACK = {
    "a generator of its own": with_its_own_seed,
    "told its epoch": lambda: Reshuffled(ROWS, drawn()),
    "with a state": lambda: WithState(ROWS, drawn().tolist()),
    "keys that are text": lambda: Subset(dict(zip("abcdefgh", ROWS)), list("hcafbdge")),
}


@pytest.mark.parametrize("kind", COMING_BACK)
def test_a_split_that_comes_back_by_itself_resumes_exactly(kind, tmp_path):
    def options():
        return {"dataset": COMING_BACK[kind](), "shuffle": True}

    unbroken = start(UNSEEDED[0], in_a_loop, tmp_path / "unbroken", options, 14)
    starts = [start(seed, in_a_loop, tmp_path / "run", options, stop) for seed, stop in zip(UNSEEDED, (4, 9, 14))]
    assert [*itertools.chain(*starts)] == unbroken


@pytest.mark.parametrize("resumes_first", [False, True])
def test_indices_in_the_state_come_back_even_if_training_changes_them(resumes_first, tmp_path):
    def job(seed, folder, stop):
        torch.manual_seed(seed)
        indices, seen = drawn(), []
        with ws.Run(folder, {"indices": indices}) as run:
            if resumes_first:
                run.resume()
            for step, batch in run.loop(stop, data=DataLoader(Subset(ROWS, indices), 4)):
                seen.append(batch.tolist())
                if step == 5:
                    indices.copy_(drawn())
        return seen

    starts = [job(seed, tmp_path / "run", stop) for seed, stop in zip(UNSEEDED, (4, 9, 14))]
    assert [*itertools.chain(*starts)] == job(UNSEEDED[0], tmp_path / "unbroken", 14)


def test_the_same_split_fits_under_another_sampler(tmp_path):
    dataset = with_its_own_seed()
    in_a_loop(tmp_path, {"dataset": dataset, "shuffle": True}, 6)
    seen = in_a_loop(tmp_path, {"dataset": dataset, "sampler": data.DistributedSampler(dataset, 1, 0)}, 12)
    assert sorted(np.ravel(seen)) == sorted(dataset.indices)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("seeds", "first", "second"),
    [
        (UNSEEDED, range(8), range(8, 16)),
        (UNSEEDED, [5, 1, 9, 3, 7, 2, 8, 0], [20, 12, 31, 25]),
        ([0, 0], [5, 1, 9, 3, 7, 2, 8, 0], [20, 12, 31, 25, 17, 39, 22, 11]),
    ],
    ids=["in order", "of another length", "in a seeded job"],
)
def test_lightning_takes_other_samples_that_were_chosen_at_an_epochs_end(seeds, first, second, tmp_path):
    start(seeds[0], under_lightning, tmp_path, lambda: {"dataset": Subset(ROWS, first)}, 2)
    seen = start(seeds[1], under_lightning, tmp_path, lambda: {"dataset": Subset(ROWS, second)}, 2 + len(second) // 4)
    assert np.ravel(seen).tolist() == list(second)
