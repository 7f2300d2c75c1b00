"""Batches, and the loader's own options."""

import itertools
import logging
import random
import time
import warnings

import numpy as np
import pytest
import torch
from data.kinds import KINDS, Augmented, Stream, StreamWithState, generator, indices, noise, plain, seed
from support import need
from torch.utils import data
from torch.utils.data import DataLoader

import warmstart as ws
from warmstart.frameworks.data import replay_bar

pytestmark = pytest.mark.usefixtures("no_other_warnings")


def taken(batches, count=None):
    return [plain(batch) for batch in itertools.islice(batches, count)]


def resumed(first, second, count, path, **options):
    """Take some batches of one loader, and give Batches of another that go on from there."""
    taken(batches := ws.Batches(first), count)
    ws.save({"data": batches}, path)
    return ws.restore({"data": ws.Batches(second)}, path, **options)["data"]


@pytest.mark.parametrize("kind", ["shuffled", "shuffled in place", "buckets", "stream", "iterable", "prepared"])
def test_loading_never_moves_the_programs_streams(kind):
    batches = ws.Batches(KINDS[kind](), epochs=2)
    seed(1), random.gauss(0, 1), np.random.randn()  # each leaves a spare number behind
    before = ws.RandomState().state_dict()
    assert taken(batches) and ws.RandomState().state_dict() == before


def test_the_loaders_generator_or_else_torchs_decides_the_batches():
    def batches(number, own=None):
        seed(number)
        return taken(ws.Batches(DataLoader(Augmented(), 3, shuffle=True, generator=own), 1))

    assert batches(0) == batches(0) != batches(1)
    assert batches(0, generator()) == batches(1, generator()) != batches(1, generator().manual_seed(8))
    one, other = (ws.Batches(DataLoader(Augmented(), 3, shuffle=True), 1) for _ in range(2))
    assert indices(taken(one)) != indices(taken(other))


@pytest.mark.parametrize("kind", ["shuffled", "distributed", "buckets", "stream with state"])
def test_no_skipped_sample_is_loaded(kind, path):
    batches = resumed(KINDS[kind](), loader := KINDS[kind](), 2, path)
    assert indices(taken(batches, 1)) == loader.dataset.loaded


def mark_the_worker(number):
    data.get_worker_info().dataset.length = -1 - number


def with_the_mark(samples):
    return len(samples), data.get_worker_info().dataset.length, torch.as_tensor(np.array(samples))


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers_get_the_loaders_options_and_its_own_dataset(start):
    options = {"worker_init_fn": mark_the_worker, "collate_fn": with_the_mark, "multiprocessing_context": start}
    loader = DataLoader(Augmented(), 4, num_workers=2, persistent_workers=True, drop_last=True, **options)
    seed(0)
    batches = list(ws.Batches(loader, 2))
    assert [batch[:2] for batch in batches] == [(4, -1), (4, -2)] * 2
    seed(0)
    assert [plain(batch[2]) for batch in batches] == taken(ws.Batches(DataLoader(Augmented(), 4, drop_last=True), 2))


@pytest.mark.parametrize("kind", ["shuffled", "stream with state"])
def test_batches_are_pinned_if_the_loader_says_so(kind, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *device: -tensor)
    assert all((batch <= 0).all() for batch in ws.Batches(KINDS[kind](pin_memory=True), 2))


def test_the_epoch_is_that_of_the_last_batch_and_more_epochs_go_on_from_the_end(path):
    batches = ws.Batches(DataLoader(Augmented(4), 2), epochs=2)
    assert [(batches.epoch, int(batch[0, 1]) // 10) for batch in batches] == [(0, 0), (0, 0), (1, 1), (1, 1)]
    ws.save(batches, path)
    assert not taken(ws.restore(ws.Batches(DataLoader(Augmented(4), 2), epochs=2), path))
    assert len(taken(ws.restore(ws.Batches(DataLoader(Augmented(4), 2), epochs=3), path))) == 2


def test_a_generator_is_replayed_and_has_one_epoch(path):
    assert list(resumed(iter(range(5)), (n for n in range(5)), 0, path)) == [0, 1, 2, 3, 4]
    batches = ws.Batches(noise() for _ in range(4))
    next(batches), ws.save(batches, path)
    assert list(ws.restore(ws.Batches(noise() for _ in range(4)), path)) == list(batches)
    with pytest.raises(ws.Error, match="cannot go back"):
        ws.restore(batches, path)


def test_what_gives_no_batch_or_is_no_loader_is_refused():
    with pytest.raises(ws.Error, match="gives no batch"):
        next(ws.Batches(DataLoader(range(2), 3, drop_last=True)))
    with pytest.raises(TypeError, match="not a int"):
        ws.Batches(3)


def test_a_batch_that_raises_is_passed_over_as_by_torch():
    batches = ws.Batches(DataLoader(range(3), collate_fn=lambda samples: 1 / (samples[0] - 1)))
    assert next(batches) == -1
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert next(batches) == 1


@pytest.mark.parametrize(
    ("second", "words"),
    [
        (lambda: DataLoader(Augmented(11), 3, shuffle=True), "dataset of 10 samples, and this one has 11"),
        (KINDS["sequential"], "sampler was RandomSampler and not SequentialSampler"),
        (KINDS["stream"], "is a stream now"),
    ],
)
def test_a_loader_that_has_changed_is_a_mismatch_unless_it_is_optional(second, words, path):
    with pytest.raises(ws.MismatchError, match=words):
        resumed(KINDS["shuffled"](), second(), 1, path)
    assert len(set(indices(taken(resumed(KINDS["shuffled"](), second(), 1, path, optional="data"), 5)))) >= 10


@pytest.mark.parametrize("dataset", [Augmented, Stream, StreamWithState])
def test_another_batch_size_goes_on_with_the_next_sample(dataset, path):
    seed(0)
    right = indices(taken(ws.Batches(DataLoader(dataset(), 2, shuffle=dataset is Augmented), 1)))
    seed(0)
    first, second = (DataLoader(dataset(), size, shuffle=dataset is Augmented) for size in (2, 3))
    assert indices(taken(resumed(first, second, 2, path), 2)) == right[4:]


def test_a_sampler_that_groups_by_the_batch_size_needs_the_same(path):
    grouped = need("transformers.trainer_pt_utils").LengthGroupedSampler
    first, second = (DataLoader(Augmented(), size, sampler=grouped(size, lengths=[*range(10)])) for size in (2, 3))
    with pytest.raises(ws.MismatchError, match="batch size was 2 and not 3"):
        resumed(first, second, 1, path)


def test_a_stream_cannot_be_split_over_other_workers(path):
    with pytest.raises(ws.MismatchError, match="with 0 workers.*cannot be split anew over 2"):
        resumed(KINDS["stream"](), KINDS["stream"](num_workers=2), 1, path)


@pytest.mark.parametrize("kind", ["stream", "buckets"])
def test_a_stream_or_a_sampler_of_ones_own_cannot_be_split_over_other_ranks(kind, path, monkeypatch):
    taken(batches := ws.Batches(KINDS[kind]()), 1)
    ws.save(batches, path)
    monkeypatch.setenv("RANK", "0"), monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ws.MismatchError, match="cannot be split anew over 2"):
        ws.restore(ws.Batches(KINDS[kind]()), path)


def test_one_process_is_told_how_to_go_on_with_the_epoch_of_a_distributed_sampler(path):
    def loader(**sampler):
        return DataLoader(range(8), 2, sampler=data.DistributedSampler(range(8), shuffle=False, **sampler))

    with pytest.raises(ws.MismatchError, match="num_replicas=1 and rank=0"):
        resumed(loader(num_replicas=2, rank=0), DataLoader(range(8), 2), 1, path)
    rest = resumed(loader(num_replicas=2, rank=0), loader(num_replicas=1, rank=0), 1, path)
    assert [batch.tolist() for batch in itertools.islice(rest, 2)] == [[4, 5], [6, 7]]


def shares(length, replicas, size, done, **options):
    """Give each rank's batches after `done` samples."""
    samplers = [data.DistributedSampler(range(length), replicas, rank, **options) for rank in range(replicas)]
    every = [ws.Batches(DataLoader(range(length), size, sampler=sampler), 1) for sampler in samplers]
    for batches in every if done else ():
        alone = ws.Batches(DataLoader(range(length), sampler=data.DistributedSampler(range(length), 1, 0)))
        list(itertools.islice(alone, done))
        batches.load_state_dict(alone.state_dict())
    return [[batch.tolist() for batch in batches] for batches in every], samplers


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_distributed_samplers_rest_is_split_into_as_many_batches_on_each_rank(drop_last):
    for length, replicas, size in itertools.product((7, 12), (2, 3, 5), (1, 2, 3)):
        order = list(data.DistributedSampler(range(length), 1, 0))
        batches, samplers = shares(length, replicas, size, 0, drop_last=drop_last)
        assert batches == [list(data.BatchSampler(sampler, size, False)) for sampler in samplers]
        for done in range(1, length - replicas + 1):
            batches, _ = shares(length, replicas, size, done, drop_last=drop_last)
            seen = [index for own in batches for batch in own for index in batch]
            left = order[done : length - (length - done) % replicas * drop_last]
            assert len(set(map(len, batches))) == 1 and set(seen) >= set(left)
            must_pad = not drop_last and (done % replicas == 0 or size == 1 or len(left) < 2 * replicas)
            assert len(left) <= len(seen) <= len(left) + (replicas - 1) * must_pad


class Unseeded(data.IterableDataset):
    def __iter__(self):
        return iter(np.random.default_rng().random((9, 2)))


def test_a_replay_that_gives_other_batches_says_so(path):
    with pytest.warns(ws.DivergenceWarning, match="Unseeded begins its epoch otherwise"):
        next(resumed(Unseeded(), Unseeded(), 2, path))


class Slow(data.IterableDataset):
    def __iter__(self):
        return (time.sleep(0.002) or [n, n] for n in range(9))


@pytest.mark.parametrize("is_a_terminal", [False, True])
def test_a_long_replay_shows_its_progress(is_a_terminal, path, monkeypatch, caplog, capsys):
    batches = resumed(Slow(), Slow(), 5, path)
    monkeypatch.setattr(replay_bar, "PATIENCE_S", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_a_terminal)
    with caplog.at_level(logging.WARNING), warnings.catch_warnings():
        assert next(batches) == [5, 5]
    assert ("5/5" in capsys.readouterr().err) if is_a_terminal else ("replaying the Slow" in caplog.text)


def test_the_position_of_a_shuffle_is_small(path):
    taken(batches := ws.Batches(DataLoader(range(10**5), 2, shuffle=True, generator=generator())), 3)
    ws.save(batches, path)
    assert path.stat().st_size < 10_000
