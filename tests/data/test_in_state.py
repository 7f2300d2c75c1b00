"""Loaders that stand in a state, and that the program goes through by itself."""

import contextlib
import itertools

import pytest
import torch
from data import kinds
from data.kinds import Augmented, StreamWithState, noise, plain, seed, stateful
from support import forked, need
from torch.utils import data
from torch.utils.data import DataLoader

import warmstart as ws

StatefulDataLoader = need("torchdata.stateful_dataloader").StatefulDataLoader
slow = pytest.mark.slow
pytestmark = pytest.mark.usefixtures("no_other_warnings")


class FiledByRank(StatefulDataLoader):
    def state_dict(self):
        return {"rank 0": super().state_dict()}

    def load_state_dict(self, state):
        super().load_state_dict(state["rank 0"])


LOADERS = {
    "shuffled": lambda **options: stateful(shuffle=True, **options),
    "left to torchdata": lambda **options: stateful(torch.arange(20.0).view(10, 2), shuffle=True, **options),
    "torch's sampler": lambda **options: stateful(sampler=data.WeightedRandomSampler([1] * 10, 10), **options),
    "distributed": lambda **options: kinds.distributed(loader=StatefulDataLoader, batch_size=3, **options),
    "own sampler": lambda **options: stateful(sampler=kinds.ShuffledInPlace(), **options),
    "stream": lambda **options: StatefulDataLoader(kinds.Stream(), 3, **options),
    "stream with state": lambda **options: StatefulDataLoader(StreamWithState(), 3, **options),
    "subclass": lambda **options: FiledByRank(Augmented(), 3, shuffle=True, **options),
    "prepared": kinds.KINDS["prepared with state"],
    "dispatched": lambda **options: kinds.prepared(
        DataLoader(StreamWithState(), 3, **options), use_stateful_dataloader=True
    ),
}
WORKERS = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]


def trained(folder, loader, stop):
    """As the manual of the first releases has it."""
    state = {"data": loader, "epoch": 0}

    def batches():
        while True:
            if hasattr(getattr(loader, "sampler", None), "set_epoch"):
                loader.sampler.set_epoch(state["epoch"])
            yield from loader
            state["epoch"] += 1

    with ws.Run(folder, state) as run:
        return [(plain(batch), noise()) for _, batch in zip(run.loop(stop), batches())]


def assert_resumes_everywhere(folder, make):
    seed(0)
    unbroken, resumed = trained(folder / "unbroken", make(), 10), []
    for stop in range(1, 11):
        seed(stop - 1)
        resumed += trained(folder / "resumed", make(), stop)
    assert resumed == unbroken


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        pytest.param(kind, options, marks=slow if options and (kind, len(options)) != ("shuffled", 2) else ())
        for kind, options in itertools.product(LOADERS, WORKERS)
    ],
    ids=str,
)
def test_a_stateful_loader_resumes_at_every_position(kind, options, tmp_path):
    assert_resumes_everywhere(tmp_path, lambda: LOADERS[kind](**options))


def with_short_epochs(run, loader):
    for epoch in range(3):
        yield from zip(run.loop(2 * epoch + 2), loader)


def with_a_look_at_a_few(run, loader):
    for step in run.loop(6):
        yield step, list(itertools.islice(loader, 2))[-1]


def with_one_iterator(run, loader):
    run.resume()
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    for epoch in range(3):
        yield from zip(run.loop(2 * epoch + 2), batches)


@pytest.mark.parametrize("kind", ["shuffled", "left to torchdata"])
@pytest.mark.parametrize("script", [with_short_epochs, with_a_look_at_a_few, with_one_iterator])
def test_a_pass_goes_on_only_if_the_program_has_not_left_it(script, kind, tmp_path):
    def job(folder, crash):
        seed(0)
        state = {"data": LOADERS[kind](), "seen": []}
        with contextlib.suppress(ZeroDivisionError), ws.Run(folder, state, every=1) as run:
            for step, batch in script(run, state["data"]):
                state["seen"].append(plain(batch) * int(1 / (step != crash)))
        return state["seen"]

    assert [job(tmp_path / "resumed", crash) for crash in range(1, 7)][-1] == job(tmp_path / "unbroken", None)


def test_a_loader_of_nodes_resumes_at_every_position(tmp_path):
    assert_resumes_everywhere(tmp_path, kinds.of_nodes)


def test_a_stateful_loader_goes_on_with_other_workers(tmp_path):
    seed(0)
    unbroken = trained(tmp_path / "unbroken", LOADERS["shuffled"](), 4)
    seed(0)
    first = trained(tmp_path / "resumed", LOADERS["shuffled"](num_workers=1), 2)
    assert first + trained(tmp_path / "resumed", LOADERS["shuffled"](), 4) == unbroken


OUTSIDE_A_RUN = {
    "nodes": lambda: need("torchdata.nodes").Loader(need("torchdata.nodes").IterableWrapper(range(9))),
    "grain": lambda: iter(kinds.of_grain()),
    "replayed stream": lambda: StatefulDataLoader(Counting()),
    "subclass": lambda: FiledByRank(range(9), shuffle=True),
    "torch's sampler": lambda: StatefulDataLoader(range(9), 2, sampler=data.RandomSampler(range(9))),
    "with a generator": lambda: StatefulDataLoader(
        range(9), sampler=data.SubsetRandomSampler(range(9), kinds.generator())
    ),
}


class Counting(data.IterableDataset):
    def __iter__(self):
        return iter(range(9))


@pytest.mark.parametrize("kind", OUTSIDE_A_RUN)
def test_a_plain_restore_goes_on_each_time(kind, path):
    seed(0)
    loader, seen = OUTSIDE_A_RUN[kind](), []
    for _ in range(3):
        seen.append(next(iter(loader)))
        ws.save({"data": loader}, path)
        loader = ws.restore({"data": OUTSIDE_A_RUN[kind]()}, path)["data"]
    seed(0)
    assert str([*seen, *loader]) == str(list(OUTSIDE_A_RUN[kind]()))


def test_a_plain_save_refuses_an_order_that_workers_have_taken_along(path):
    next(iter(loader := LOADERS["torch's sampler"](num_workers=1)))
    with pytest.raises(ws.UnsupportedError, match="'data'.*order of its WeightedRandomSampler.*Batches"):
        ws.save({"data": loader}, path)


def test_a_position_of_another_librarys_is_refused_on_other_ranks(tmp_path):
    assert forked.on_ranks(2, save_on_all_ranks, tmp_path) == [0, 0]
    with ws.Run(tmp_path, {"data": StreamWithState()}) as run, pytest.raises(ws.MismatchError, match="split anew"):
        run.resume()


def save_on_all_ranks(folder):
    torch.distributed.init_process_group("gloo")
    with ws.Run(folder, {"data": StreamWithState()}, group=torch.distributed.group.WORLD) as run:
        run.save(1)


def test_a_run_that_torchdata_began_keeps_its_order(tmp_path):
    seed(0)
    batches = itertools.chain.from_iterable(itertools.repeat(loader := StatefulDataLoader(range(4), shuffle=True)))
    with ws.Run(tmp_path, {"data": loader}) as run:
        next(batches), run.save(1)
    right = [int(next(batches)) for _ in range(8)]
    seen = []
    for stop in (5, 9):
        batches = itertools.chain.from_iterable(itertools.repeat(loader := StatefulDataLoader(range(4), shuffle=True)))
        with ws.Run(tmp_path, {"data": loader}) as run:
            seen += [int(batch) for _, batch in zip(run.loop(stop), batches)]
    assert seen == right


def test_an_epoch_that_began_without_a_resume_is_ended_in_its_order(tmp_path):
    batches = iter(loader := OUTSIDE_A_RUN["torch's sampler"]())
    with ws.Run(tmp_path, {"data": loader}) as run:
        next(batches), run.save(1)
    seen = []
    for stop in (2, 3, 5):
        with ws.Run(tmp_path, {"data": (loader := OUTSIDE_A_RUN["torch's sampler"]())}) as run:
            seen += [batch.tolist() for _, batch in zip(run.loop(stop), loader)]
    assert seen == [batch.tolist() for batch in batches]


TAKEN_FROM = {
    "stateful": lambda: (loader := stateful(), loader),
    "left to torchdata": lambda: (loader := LOADERS["left to torchdata"](), loader),
    "batches": lambda: (batches := ws.Batches(range(9)), batches),
    "nodes": lambda: (loader := kinds.of_nodes(), loader),
    "grain": lambda: (batches := iter(kinds.of_grain()), batches),
    "stream": lambda: (stream := StreamWithState(), DataLoader(stream)),
}


@pytest.mark.parametrize("kind", TAKEN_FROM)
def test_a_batch_that_is_taken_before_its_step_is_refused_before_the_first(kind, tmp_path):
    held, loader = TAKEN_FROM[kind]()
    with ws.Run(tmp_path / "wrong", {"data": held}) as run, pytest.raises(ws.Error, match="'data'.*data=loader"):
        next(zip(loader, run.loop(3)))
    held, loader = TAKEN_FROM[kind]()
    with ws.Run(tmp_path / "right", {"data": held}) as run:
        assert len(list(zip(run.loop(3), loader))) == 3


def test_a_whole_pass_before_the_first_step_is_no_fault(tmp_path):
    with ws.Run(tmp_path, {"validation": (loader := stateful())}) as run:
        run.resume()
        assert len(list(loader)) == 4 and list(run.loop(2)) == [0, 1]


@pytest.mark.parametrize("kind", ["shuffled", "left to torchdata"])
def test_an_iterator_from_before_the_resume_is_refused_in_the_first_start(kind, tmp_path):
    batches = iter(loader := LOADERS[kind]())
    with ws.Run(tmp_path, {"data": loader}) as run, pytest.raises(ws.Error, match="made before.*data=loader"):
        next(zip(run.loop(3), batches))


def test_two_iterators_of_one_loader_are_refused(tmp_path):
    with ws.Run(tmp_path, {"data": (loader := stateful())}) as run, pytest.raises(ws.Error, match="second loader"):
        for _ in zip(run.loop(3), loader):
            next(iter(loader))


def test_a_stream_of_the_state_that_workers_read_is_refused_in_the_first_step(tmp_path):
    loader = DataLoader(stream := StreamWithState(), num_workers=1)
    with ws.Run(tmp_path / "wrong", {"corpus": stream}) as run, pytest.raises(ws.Error, match="'corpus'.*workers"):
        assert all(step == 0 for step, _ in zip(run.loop(3), loader))
    with ws.Run(tmp_path / "right", {"corpus": stream}) as run:
        assert len(list(run.loop(3, data=loader))) == 3


def test_a_plain_loader_is_refused_with_the_way_that_works(tmp_path):
    with (
        ws.Run(tmp_path, {"data": DataLoader(range(3))}) as run,
        pytest.raises(ws.UnsupportedError, match="data=loader"),
    ):
        run.loop(3)


def test_our_accelerator_resumes_a_shuffle_and_its_augmentation(tmp_path):
    def job(steps, is_resumed):
        config = need("accelerate").DataLoaderConfiguration(use_stateful_dataloader=True)
        accelerator = ws.accelerate.Accelerator(cpu=True, dataloader_config=config)
        loader = accelerator.prepare(DataLoader(Augmented(), 3, shuffle=True))
        if is_resumed:
            accelerator.load_state(tmp_path / "saved")
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        seen = [(plain(next(batches)), torch.rand(1).item()) for _ in range(steps)]
        accelerator.save_state(tmp_path / "saved")
        return seen

    seed(0)
    unbroken = job(9, False)
    seed(0)
    assert [each for step in range(9) for each in job(1, step > 0)] == unbroken
