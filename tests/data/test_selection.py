"""A split that each start draws anew is refused, and one that comes back is not."""

import dataclasses
import itertools
import re
import types
import warnings

import numpy as np
import pytest
import torch
from support import need
from support.forked import on_ranks
from torch.utils import data
from torch.utils.data import DataLoader, Subset

import warmstart as ws

ROWS = torch.arange(40.0).view(40, 1)
UNSEEDED = [2**63 + 11, 2**62 + 12, 2**61 + 13]  # as torch seeds itself in three starts
REFUSAL, WARNING = "another split or shuffle", "other samples than the job that saved"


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


class Holding(data.Dataset):
    """Gives the first number of each of its samples."""

    def __init__(self, samples, number=lambda samples, index: samples[index][0]):
        self.samples, self.number = samples, number

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return torch.tensor([float(self.number(self.samples, index))])


@dataclasses.dataclass(slots=True)
class Example:
    x: int


class Wrapper:
    def __init__(self, **options):
        self.loader = DataLoader(**options)

    def __iter__(self):
        return iter(self.loader)


def drawn():
    return torch.randperm(40)[:24]


def split(dataset=ROWS):
    return data.random_split(dataset, [24, len(dataset) - 24])[0]


def split_by_datasets(then=lambda train: train):
    whole = need("datasets").Dataset.from_dict({"x": ROWS.tolist()})
    train = whole.train_test_split(train_size=24, seed=int(torch.randint(10**6, ())))["train"]
    return {"dataset": then(train), "collate_fn": lambda rows: torch.tensor([row["x"] for row in rows])}


def files(numbers, folder="/data"):
    return Holding([(f"{folder}/{number}.png", 0) for number in numbers], lambda all, at: all[at][0][-6:-4].strip("/"))


def frame():
    table = need("pandas").DataFrame({"x": range(40), "text": [f"row {number}" for number in range(40)]})
    return Holding(table.iloc[drawn().tolist()].reset_index(drop=True), lambda all, at: all.x[at])


def examples(kind):
    return Holding([kind(x=number) for number in drawn().tolist()], lambda all, at: all[at].x)


def sparse(matrix):
    dataset = Holding(range(24), lambda all, at: at)
    dataset.features = need("scipy.sparse").csr_matrix(matrix[drawn()])
    return dataset


def images():
    blank = np.zeros((40, 64, 64), "uint8")
    blank[:, 32, 7] = range(40)
    return Holding(blank[drawn()], lambda all, at: all[at].max())


SPLITS = {
    "random_split": lambda: {"dataset": split(), "shuffle": True},
    "wrapped": lambda: {"dataset": Transformed(split()), "shuffle": True},
    "joined": lambda: {"dataset": data.ConcatDataset([ROWS, split()])},
    "within a fixed shuffle": lambda: {"dataset": split(Subset(ROWS, np.random.default_rng(0).permutation(40)))},
    "tensor": lambda: {"dataset": Subset(ROWS, drawn())},
    "sampler": lambda: {"dataset": ROWS, "sampler": data.SubsetRandomSampler(drawn().tolist())},
    "sorted": lambda: {"dataset": Subset(ROWS, sorted(drawn().tolist()))},
    "copied": lambda: {"dataset": ROWS[drawn()], "shuffle": True},
    "copied in order": lambda: {"dataset": Holding(ROWS[drawn().sort().values])},
    "copied and joined": lambda: {"dataset": data.ConcatDataset([ROWS + 100, Holding(ROWS[drawn()])])},
    "a fixed part of a shuffled copy": lambda: {"dataset": Subset(Holding(ROWS[torch.randperm(40)]), range(24))},
}


def stateful(**options):
    return need("torchdata.stateful_dataloader").StatefulDataLoader(**options)


def in_a_loop(folder, options, stop, make=DataLoader, *, resumes_first=False, **run_options):
    with ws.Run(folder, {"w": torch.zeros(1)}) as run:
        if resumes_first:
            run.resume()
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


def under_our_accelerator(folder, options, stop, *, is_stateful=True, trains=True):
    config = need("accelerate").DataLoaderConfiguration(use_stateful_dataloader=is_stateful)
    accelerator = ws.accelerate.Accelerator(cpu=True, dataloader_config=config)
    loader, done = accelerator.prepare(DataLoader(batch_size=4, **options)), folder / "done"
    if trains:
        accelerator.prepare(torch.optim.SGD([torch.zeros(1, requires_grad=True)]))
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
    "wrapper": lambda *args: in_a_loop(*args, make=Wrapper),
    "loop after a resume": lambda *args: in_a_loop(*args, resumes_first=True),
    "Batches": as_batches,
    "stateful": as_a_stateful_loader,
    "Lightning": under_lightning,
    "Lightning that reloads": lambda *args: under_lightning(*args, reload_dataloaders_every_n_epochs=1),
    "Lightning with a worker": lambda folder, options, stop: under_lightning(
        folder, options | {"num_workers": 1}, stop
    ),
}
CROSSINGS = sorted(
    {*itertools.product(JOBS, ["random_split", "sampler", "copied"]), *itertools.product(["loop"], SPLITS)}
)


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
        pytest.param(UNSEEDED, lambda: split_by_datasets(lambda train: train.map(dict)), marks=pytest.mark.slow),
        pytest.param(UNSEEDED, lambda: {"dataset": frame()}, marks=pytest.mark.slow),
        (UNSEEDED, lambda: {"dataset": Subset(ROWS, drawn().numpy())}),
        (UNSEEDED, lambda: {"dataset": images()}),
        (UNSEEDED, lambda: {"dataset": files(drawn().tolist(), f"/scratch/{torch.initial_seed()}")}),
        (UNSEEDED, lambda: {"dataset": Holding([{"x": int(at)} for at in drawn()], lambda all, at: all[at]["x"])}),
        (UNSEEDED, lambda: {"dataset": examples(Example)}),
        (UNSEEDED, lambda: {"dataset": examples(types.SimpleNamespace)}),
        (UNSEEDED, lambda: {"dataset": Holding(dict.fromkeys(drawn().tolist()), lambda all, at: list(all)[at])}),
        (UNSEEDED, lambda: {"dataset": sparse(np.eye(40))}),
        (UNSEEDED, lambda: {"dataset": sparse(ROWS.numpy() + 1)}),
    ],
    ids=[
        *["torch had a seed", "datasets", "datasets, mapped", "pandas", "NumPy", "images", "files", "records"],
        *["dataclasses", "objects", "keys", "sparse places", "sparse values"],
    ],
)
def test_no_seed_is_named_where_it_would_not_help(seeds, options, tmp_path):
    start(seeds[0], in_a_loop, tmp_path, options, 4)
    with pytest.raises(ws.MismatchError, match="may train on its validation samples") as refusal:
        start(seeds[1], in_a_loop, tmp_path, options, 8)
    assert "manual_seed" not in str(refusal.value)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("stop", [4, 12], ids=["in an epoch", "at its end"])
@pytest.mark.parametrize("job", JOBS)
def test_a_split_is_refused_where_only_torch_had_a_seed(job, stop, tmp_path):
    def options(seed):
        return lambda: {"dataset": Holding(np.random.default_rng(seed).permutation(ROWS.numpy())[:24])}

    if job == "Lightning that reloads":  # which may choose other samples for the next epoch
        stop = 4
    start(0, JOBS[job], tmp_path, options(1), stop + (job == "loop after a resume") * 4)
    with pytest.raises(ws.MismatchError, match=REFUSAL):
        start(0, JOBS[job], tmp_path, options(2), 20)


def test_a_split_that_is_drawn_after_the_resume_is_refused_in_spite_of_a_seed(tmp_path):
    def job(stop):
        torch.manual_seed(0)
        with ws.Run(tmp_path, {"w": torch.zeros(1)}) as run:
            run.resume()
            for step, _ in run.loop(100, data=DataLoader(split(), 4)):
                if step + 1 == stop:
                    run.save(stop)
                    return

    job(2)
    with pytest.raises(ws.MismatchError, match=REFUSAL):
        job(4)


def under_the_trainer(folder, options, stop, **arguments):
    transformers, seen = need("transformers"), []

    class Model(torch.nn.Linear):
        def forward(self, x):
            seen.append(x.tolist())
            return {"loss": super().forward(x).sum()}

    arguments |= {"per_device_train_batch_size": 4, "use_cpu": True, "report_to": [], "disable_tqdm": True}
    trainer = ws.transformers.Trainer(
        Model(1, 1),
        transformers.TrainingArguments(folder, max_steps=stop, remove_unused_columns=False, **arguments),
        data_collator=lambda rows: {"x": torch.stack(rows)},
        train_dataset=options["dataset"],
    )
    trainer.train(resume_from_checkpoint=any(folder.glob("checkpoint-*")) or None)
    return seen


def with_a_plain_prepared_loader(folder, options, stop, **more):
    return under_our_accelerator(folder, options, stop, is_stateful=False, **more)


@pytest.mark.parametrize("kind", ["random_split", "copied"])
@pytest.mark.parametrize("job", [under_the_trainer, with_a_plain_prepared_loader])
def test_a_trainer_that_keeps_no_position_keeps_to_its_split(job, kind, tmp_path, recwarn):
    start(1, job, tmp_path, SPLITS[kind], 4)
    with pytest.raises(ws.MismatchError, match=REFUSAL):
        start(2, job, tmp_path, SPLITS[kind], 8)
    assert len(start(1, job, tmp_path, SPLITS[kind], 8)) == 4
    assert not [each for each in recwarn if WARNING in str(each.message)]


@pytest.mark.parametrize("hold", [lambda rows, mask: rows[mask], lambda rows, mask: Subset(rows, mask.nonzero()[:, 0])])
@pytest.mark.parametrize("job", [under_the_trainer, with_a_plain_prepared_loader, under_lightning])
def test_a_random_mask_is_refused_though_it_gives_another_length(job, hold, tmp_path):
    def options():
        return {"dataset": hold(torch.arange(100.0).view(100, 1), torch.rand(100) < 0.8)}

    lengths = [start(seed, lambda _, made, __: len(made["dataset"]), None, options, 0) for seed in (1, 2)]
    assert lengths[0] != lengths[1]
    start(1, job, tmp_path, options, -(-lengths[0] // 4))
    with pytest.raises(ws.MismatchError, match=REFUSAL):
        start(2, job, tmp_path, options, 30)


EDITS = {
    "cleaned": lambda rows: rows[rows[:, 0] % 17 != 3],
    "added to": lambda rows: torch.cat([rows[:9], -rows[1:4], rows[9:50], -rows[5:8], rows[50:]]),
    "much smaller": lambda rows: rows[torch.randperm(100)[:20]],
}


@pytest.mark.parametrize("kind", EDITS)
def test_a_trainer_takes_data_that_has_been_edited(kind, tmp_path):
    rows = torch.arange(100.0).view(100, 1)
    under_lightning(tmp_path, {"dataset": rows}, 25)
    assert under_lightning(tmp_path, {"dataset": (edited := EDITS[kind](rows))}, 26) == [edited[:4].tolist()]


def test_the_trainer_names_the_seed_that_torch_had_before_its_own(tmp_path):
    start(UNSEEDED[0], under_the_trainer, tmp_path, SPLITS["random_split"], 4)
    with pytest.raises(ws.MismatchError, match=rf"manual_seed\({UNSEEDED[0]}\)"):
        start(UNSEEDED[1], under_the_trainer, tmp_path, SPLITS["random_split"], 8)


@pytest.mark.filterwarnings(f"error:.*{WARNING}")
def test_a_script_that_only_evaluates_may_prepare_the_other_half(tmp_path):
    train, test = data.random_split(ROWS, [20, 20])
    with_a_plain_prepared_loader(tmp_path, {"dataset": train}, 4)
    assert with_a_plain_prepared_loader(tmp_path, {"dataset": test}, 5, trains=False) == [test[:4].tolist()]


def test_the_trainer_takes_another_split_if_it_is_told_to_skip_no_data(tmp_path):
    start(1, under_the_trainer, tmp_path, SPLITS["copied"], 4)
    assert len(start(2, under_the_trainer, tmp_path, SPLITS["copied"], 8, ignore_data_skip=True)) == 4
    assert len(start(2, under_the_trainer, tmp_path, SPLITS["copied"], 9)) == 1


def a_rank(folder, seeds, stop):
    torch.distributed.init_process_group("gloo")
    torch.manual_seed(seeds[torch.distributed.get_rank()])
    train = Holding(ROWS[drawn()])
    loader = DataLoader(train, 2, sampler=data.DistributedSampler(train))
    try:
        with ws.Run(folder / "run", {"w": torch.zeros(1)}, group=torch.distributed.group.WORLD) as run:
            list(run.loop(stop, data=loader))
    except ws.MismatchError as error:
        (folder / "refusal").write_text(str(error))
        raise


@pytest.mark.parametrize("seeds", [[2, 2], [1, 2]], ids=["every rank", "one rank"])
def test_ranks_refuse_another_split_and_lose_nothing(seeds, tmp_path):
    assert on_ranks(2, a_rank, tmp_path, [1, 1], 4) == [0, 0]
    assert all(on_ranks(2, a_rank, tmp_path, seeds, 8))
    assert REFUSAL in (tmp_path / "refusal").read_text()
    assert ws.Run(tmp_path / "run").latest() == 4
    assert on_ranks(3, a_rank, tmp_path, [1, 1, 1], 8) == [0, 0, 0]


def scaled(rows):
    return (rows - rows.mean()) / rows.std()


@pytest.mark.parametrize("job", ["loop", "Batches", "stateful", "accelerate", "Lightning"])
@pytest.mark.parametrize(
    "made", [lambda: torch.rand(24, 1), lambda: scaled(ROWS[drawn()] ** 2)], ids=["made up", "scaled after its split"]
)
def test_samples_that_are_not_found_again_give_a_warning(job, made, tmp_path):
    start(1, JOBS[job], tmp_path, lambda: {"dataset": made()}, 4)
    with pytest.warns(UserWarning, match=WARNING):
        assert len(start(2, JOBS[job], tmp_path, lambda: {"dataset": made()}, 8)) == 4


def goes_on(first, second):
    """Give the warnings."""
    state = ws.Batches(DataLoader(first)).state_dict()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ws.Batches(DataLoader(second)).load_state_dict(state)
    return [str(each.message) for each in caught]


LABELS = torch.arange(40) % 3
SAME_ORDER = {
    "scaled anew": (data.TensorDataset(ROWS, LABELS), data.TensorDataset(scaled(ROWS), LABELS)),
    "relabelled": (data.TensorDataset(ROWS, LABELS), data.TensorDataset(ROWS, LABELS.roll(1))),
    "in another folder": (files(range(40), "/scratch/1"), files(range(40), "/scratch/2")),
}


@pytest.mark.parametrize("kind", SAME_ORDER)
def test_samples_that_have_kept_their_places_fit(kind):
    assert goes_on(*SAME_ORDER[kind]) == []


def test_a_shuffled_list_beside_samples_that_have_kept_their_places_is_no_split():
    [warning] = goes_on(*(data.TensorDataset(ROWS, torch.randperm(40)) for _ in range(2)))
    assert WARNING in warning


@pytest.mark.parametrize("beside", [torch.arange(24), torch.arange(24) // 8], ids=["numbers", "sorted labels"])
def test_what_any_split_has_alike_does_not_hide_another(beside):
    torch.manual_seed(0)
    with pytest.raises(ws.MismatchError, match=REFUSAL):
        goes_on(*(data.TensorDataset(ROWS[drawn()], beside) for _ in range(2)))


def test_a_window_that_has_slid_is_no_shuffle():
    [warning] = goes_on(ROWS[:24], ROWS[5:29])
    assert WARNING in warning


@pytest.mark.parametrize("count", [100, 1000])
@pytest.mark.parametrize("values", [2, 10, 100, 1000, 10**4, 10**6])
def test_new_data_that_has_old_values_by_chance_is_no_shuffle(count, values):
    random = np.random.default_rng(values)
    for _ in range(5):
        [warning] = goes_on(*random.integers(values, size=(2, count)))
        assert WARNING in warning


@pytest.mark.parametrize("share", [0.5, 0.8, 0.99, 1])
@pytest.mark.parametrize("count", [50, 5000])
def test_a_split_is_told_among_repeated_samples(count, share):
    random = np.random.default_rng(count)
    pool = random.random((count, 3))
    pool[: count // 20] = pool[0]
    for _ in range(5):
        with pytest.raises(ws.MismatchError, match=REFUSAL):
            goes_on(*(random.permutation(pool)[: int(share * count)] for _ in range(2)))


ODD_ROWS = {
    "bfloat16": lambda: ROWS.bfloat16(),
    "sparse": lambda: [row.to_sparse() for row in ROWS],
    "on the meta device": lambda: ROWS.to("meta"),
    "with gradients": lambda: ROWS.clone().requires_grad_(),
    "objects": lambda: np.array([[object(), number] for number in range(40)]),
    "ragged": lambda: [list(range(number)) for number in range(40)],
    "records": lambda: np.arange(80).view([("a", int), ("b", int)]),
    "cyclic": lambda: [(row := [number]).append(row) or row for number in range(40)],
}


@pytest.mark.parametrize("kind", ODD_ROWS)
def test_any_samples_can_be_held(kind):
    assert goes_on(Holding(ODD_ROWS[kind]()), Holding(ODD_ROWS[kind]())) == []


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


@pytest.mark.filterwarnings(f"ignore:.*{WARNING}")
@pytest.mark.parametrize("stop", [2, 4, 6, 50])
@pytest.mark.parametrize("skips", [False, True], ids=["passes through done epochs", "skips them"])
def test_a_seeded_job_may_draw_samples_for_each_epoch(skips, stop, tmp_path):
    train, _ = with_a_subsample_for_each_epoch(1, tmp_path, stop, skips_done_epochs=skips)
    for later in (stop + 5, stop + 8):
        _, seen = with_a_subsample_for_each_epoch(1, tmp_path, later, skips_done_epochs=skips)
        assert seen and set(seen) <= set(train)


@pytest.mark.filterwarnings(f"error:.*{WARNING}")
def test_such_a_job_resumes_exactly_between_epochs(tmp_path):
    _, unbroken = with_a_subsample_for_each_epoch(1, tmp_path / "unbroken", 16, skips_done_epochs=True)
    starts = [
        with_a_subsample_for_each_epoch(1, tmp_path / "run", stop, skips_done_epochs=True) for stop in (4, 12, 16)
    ]
    assert [sample for _, seen in starts for sample in seen] == unbroken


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


@pytest.mark.filterwarnings(f"error:.*{WARNING}")
@pytest.mark.parametrize("resumes_first", [False, True])
@pytest.mark.parametrize("dataset", [lambda indices: Subset(ROWS, indices), lambda indices: indices])
def test_indices_in_the_state_come_back_even_if_training_changes_them(dataset, resumes_first, tmp_path):
    def job(seed, folder, stop):
        torch.manual_seed(seed)
        indices, seen = drawn(), []
        with ws.Run(folder, {"indices": indices}) as run:
            if resumes_first:
                run.resume()
            for step, batch in run.loop(stop, data=DataLoader(dataset(indices), 4)):
                seen.append(batch.tolist())
                if step == 5:
                    indices.copy_(drawn())
        return seen

    starts = [job(seed, tmp_path / "run", stop) for seed, stop in zip(UNSEEDED, (4, 9, 14))]
    assert [*itertools.chain(*starts)] == job(UNSEEDED[0], tmp_path / "unbroken", 14)


@pytest.mark.filterwarnings(f"error:.*{WARNING}")
@pytest.mark.parametrize("is_stateful", [False, True])
def test_indices_may_stand_in_the_state_beside_their_loader(is_stateful, tmp_path):
    def job(seed, folder, stop):
        torch.manual_seed(seed)
        train = Subset(ROWS, drawn())
        loader = stateful(dataset=train, batch_size=4) if is_stateful else ws.Batches(DataLoader(train, 4))
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        with ws.Run(folder, {"loader": loader, "indices": train.indices}) as run:
            return [next(batches).tolist() for _ in run.loop(stop)]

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
    ids=["in order", "of another length", "in a seeded job that reloads"],
)
def test_lightning_takes_other_samples_that_were_chosen_at_an_epochs_end(seeds, first, second, tmp_path):
    job = JOBS["Lightning" if seeds is UNSEEDED else "Lightning that reloads"]
    start(seeds[0], job, tmp_path, lambda: {"dataset": Subset(ROWS, first)}, 2)
    seen = start(seeds[1], job, tmp_path, lambda: {"dataset": Subset(ROWS, second)}, 2 + len(second) // 4)
    assert np.ravel(seen).tolist() == list(second)
