"""A loop's data, crossed with the rest of what a Run does."""

import contextlib
import json
import multiprocessing
import os

import numpy as np
import pytest
import torch
import torch.distributed as dist
from data.kinds import KINDS, Augmented, noise, plain, seed
from support import forked, need, slow
from torch.utils.data import DataLoader

import warmstart as ws

pytestmark = pytest.mark.usefixtures("no_other_warnings")


class Crash(Exception):
    pass


class Job:
    """Its weights are a digest of every batch and draw, in their order."""

    def __init__(self, folder, crash=None, **options):
        seed(0)
        self.weights, self.crash = np.zeros(2), crash
        self.run = ws.Run(folder, {"w": self.weights}, **{"every": 1, **options})

    def train(self, step, batch):
        if step == self.crash:
            raise Crash
        self.weights[:] = np.sin(self.weights + np.sum(plain(batch)) + noise())

    def go(self, script, **options):
        with contextlib.suppress(Crash), self.run:
            script(self, **options)
        return self.weights.tolist()


def one_loop(job, kind="shuffled", stop=9, **options):
    for step, batch in job.run.loop(stop, data=KINDS[kind](), **options):
        job.train(step, batch)


def resumed_by_hand(job):
    job.run.resume()
    for step, batch in job.run.loop(9, data=ws.Batches(KINDS["shuffled"](), epochs=2)):
        job.train(step, batch)


def a_loop_for_each_epoch(job):
    loader = KINDS["shuffled"]()
    for epoch in range(3):
        for step, batch in job.run.loop(3 * epoch + 3, data=loader):
            job.train(step, batch)
        job.weights *= 0.5


def two_loaders(job):
    one_loop(job, "shuffled", 5)
    one_loop(job, "stream", 9)


def finite_phases(job):
    for kind in ("shuffled", "weighted", "stream"):
        for step, batch in job.run.loop(99, data=ws.Batches(KINDS[kind](), epochs=1)):
            job.train(step, batch)
        job.weights *= 0.5


def saves_before_it_trains(job):
    for step, batch in job.run.loop(9, data=KINDS["stream with state"]()):
        job.run.save(step)
        job.train(step, batch)


def breaks_before_it_trains(job):
    loader, pauses = KINDS["shuffled"](), {2, 4}
    for _ in range(3):
        for step, batch in job.run.loop(9, data=loader):
            if step in pauses:
                pauses.remove(step)
                break
            job.train(step, batch)


SCRIPTS = [one_loop, resumed_by_hand, a_loop_for_each_epoch, two_loaders, finite_phases, saves_before_it_trains]


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_that_crashes_in_every_step_ends_as_an_unbroken_one(script, tmp_path):
    for crash in [*range(1, 13), None]:
        resumed = Job(tmp_path / "resumed", crash).go(script)
    assert resumed == Job(tmp_path / "unbroken").go(script)


def test_a_step_that_is_left_before_it_trains_passes_its_batch_on(tmp_path):
    assert Job(tmp_path / "a").go(breaks_before_it_trains) == Job(tmp_path / "b").go(one_loop)


@pytest.mark.parametrize("kind", ["shuffled in place", "keeping its place", "stream", "stream with state", "nodes"])
@pytest.mark.parametrize("back_to", [slow(0), 2, slow(5)])
def test_the_data_goes_back_with_a_rollback(kind, back_to, tmp_path):
    def script(job, waiting):
        steps = job.run.loop(9, data=KINDS[kind]())
        job.run.save(0)
        for step, batch in steps:
            if step == 7 and waiting:
                job.run.rollback(waiting.pop())
            else:
                job.train(step, batch)

    assert Job(tmp_path / "a").go(script, waiting=[back_to]) == Job(tmp_path / "b").go(script, waiting=[])


def test_the_loop_ends_and_saves_with_finite_batches(tmp_path):
    for steps in ([0, 1, 2, 3], []):
        with ws.Run(tmp_path, {"n": 0}) as run:
            assert [step for step, _ in run.loop(99, data=ws.Batches(range(2), epochs=2))] == steps
        assert run.steps() == [4] and ws.load(tmp_path) == {"n": 0}


def test_a_changed_dataset_is_refused_before_anything_is_restored(tmp_path, caplog):
    Job(tmp_path).go(one_loop, stop=5)
    job = Job(tmp_path)
    with pytest.raises(ws.MismatchError, match="10 samples, and this one has 12.*optional='data'"), job.run:
        job.run.loop(9, data=DataLoader(Augmented(12), 3))
    assert not job.weights.any()
    for stop, first in ((6, 0), (7, 3)):  # the option is safe to leave in
        with Job(tmp_path).run as run:
            [(_, batch)] = run.loop(stop, data=DataLoader(Augmented(12), 3), optional="data")
        assert batch[0, 0] == first
    assert caplog.text.count("begins epoch 1 anew") == 1


def test_a_fork_goes_on_in_the_data_if_that_fits(tmp_path):
    Job(tmp_path / "parent").go(one_loop, stop=5)
    forked_off = Job(tmp_path / "fork", start_from=tmp_path / "parent").go(one_loop)
    assert forked_off == Job(tmp_path / "unbroken").go(one_loop)
    for _ in range(2):  # the first start gets no further than the fork's own first step
        with Job(tmp_path / "tuned", start_from=tmp_path / "parent").run as run:
            assert next(run.loop(7, data=["a", "b"])) == (5, "a")


def test_optional_holds_for_the_later_loop_that_it_is_given_to(tmp_path):
    Job(tmp_path, crash=7).go(two_loaders)
    with Job(tmp_path).run as run:
        assert not list(run.loop(5, data=KINDS["shuffled"]()))
        assert list(run.loop(9, data=["a"], optional="data")) == [(7, "a"), (8, "a")]


def test_a_step_without_a_position_says_that_the_data_begins_anew(tmp_path):
    with Job(tmp_path).run as run:
        list(run.loop(2))
    with pytest.warns(UserWarning, match="has no position in the data"):
        Job(tmp_path).go(one_loop)


def test_a_streams_state_that_cannot_be_saved_is_refused_in_the_first_step(tmp_path):
    loader = KINDS["stream with state"]()
    loader.dataset.state_dict = lambda: {"file": open}
    with pytest.raises(ws.UnsupportedError, match="'data"), ws.Run(tmp_path, {}) as run:
        assert all(step == 0 for step, _ in run.loop(9, data=loader))


def test_an_accelerators_accumulation_goes_on_in_its_middle(tmp_path, request):
    request.addfinalizer(need("accelerate.state").GradientState._reset_state)

    def job(folder, stop):
        seed(0)
        accelerator = need("accelerate").Accelerator(cpu=True, gradient_accumulation_steps=3)
        model = torch.nn.Linear(2, 1, dtype=torch.float64)
        parts = (model, torch.optim.SGD(model.parameters(), 0.01, momentum=0.9), KINDS["shuffled"]())
        model, optimizer, loader = accelerator.prepare(*parts)
        with ws.Run(folder, {"model": model, "optim": optimizer}) as run:
            for _, batch in run.loop(stop, data=loader):
                with accelerator.accumulate(model):
                    accelerator.backward(model(batch).square().mean())
                    optimizer.step()
                    optimizer.zero_grad()
        return model.weight.tolist()

    assert [job(tmp_path / "resumed", stop) for stop in range(1, 9)][-1] == job(tmp_path / "unbroken", 8)


def test_closing_the_run_ends_the_workers(tmp_path):
    before = set(multiprocessing.active_children())
    with ws.Run(tmp_path, {}) as run:
        for _ in run.loop(2, data=KINDS["shuffled"](num_workers=1, persistent_workers=True)):
            assert set(multiprocessing.active_children()) > before
    assert set(multiprocessing.active_children()) == before


def with_uneven_data(folder):
    dist.init_process_group("gloo")
    for steps in (3, 0):
        with ws.Run(folder, {"n": 0}, group=dist.group.WORLD) as run:
            batches = ws.Batches(range(3 + dist.get_rank()), epochs=1)
            assert len([dist.barrier() for _ in run.loop(99, data=batches)]) == steps
        assert run.steps() == [3]


def test_the_loop_ends_on_all_ranks_when_the_data_ends_on_one(tmp_path):
    assert forked.on_ranks(2, with_uneven_data, tmp_path) == [0, 0]


def note_the_draws(folder, stop):
    """Each run's name says by what each rank's seed is divided."""
    dist.init_process_group("gloo")
    for sharing in (1, 2, 9):
        seed(dist.get_rank() // sharing)
        own = torch.Generator().manual_seed(dist.get_rank() // sharing)
        state = {"own": own, "batches": ws.Batches(KINDS["shuffled"]())}
        with ws.Run(folder / f"{sharing}", state, group=dist.group.WORLD) as run:
            for _, batch in run.loop(stop, data=KINDS["shuffled"]()):
                draws = [noise(), torch.rand(1, generator=own).item(), plain(batch), plain(next(state["batches"]))]
        (folder / f"{sharing}.{os.environ['RANK']}").write_text(json.dumps(draws))


@pytest.mark.parametrize("saved", [1, 2])
def test_new_ranks_get_streams_of_their_own_unless_those_were_shared(saved, tmp_path):
    assert not any(
        forked.on_ranks(saved, note_the_draws, tmp_path, 1) + forked.on_ranks(4, note_the_draws, tmp_path, 2)
    )
    for sharing in (1, 2, 9):
        by_rank = [json.loads((tmp_path / f"{sharing}.{rank}").read_text()) for rank in range(4)]
        for draws in zip(*by_rank):
            wanted = [0] * 4 if (sharing, saved) == (2, 2) else [rank // sharing * sharing for rank in range(4)]
            assert list(map(draws.index, draws)) == wanted
