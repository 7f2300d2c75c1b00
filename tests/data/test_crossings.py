"""Every kind of loader, with workers and on ranks, resumed at every position of two epochs."""

import itertools
import json
import os
import warnings

import pytest
import torch.distributed as dist
from data.kinds import KINDS, MAP_STYLE, SAMPLES, WITH_WORKERS, distributed, indices, noise, plain, seed, stateful
from support import forked

import warmstart as ws

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("error::warmstart.DivergenceWarning", "ignore:This DataLoader will create")
OPTIONS = {
    0: {},
    1: {"num_workers": 1},
    3: {"num_workers": 3},
    "lasting": {"num_workers": 2, "persistent_workers": True},
}
NOT_EACH_SAMPLE_ONCE = ("drop", "balanced", "combined", "unbatched", "with replacement", "list", "fixed", "in cycles")
QUICK = [("buckets", 1), ("stream with state", "lasting"), ("stream", 3), ("subclass with state", 3)]


def trained(folder, kind, workers, stop, group=None, *, is_first=False):
    """Give each step's batch, and what training drew in it. Only a first start is seeded as the unbroken one."""
    seed(int(os.environ.get("RANK", 0)) + (0 if is_first else 100 + stop))
    loader = KINDS[kind](**OPTIONS[workers])
    with ws.Run(folder, {"kind": kind}, group=group) as run:
        return [(plain(batch), noise()) for _, batch in run.loop(stop, data=ws.Batches(loader, epochs=2))]


def resumes_everywhere(folder, kind, workers, group=None):
    KINDS[kind]()  # since importing its library may draw
    unbroken = trained(f"{folder}/unbroken", kind, workers, 99, group, is_first=True)
    assert len(unbroken) >= 4
    for first in (1, 2):  # so that each position is resumed from, and a resumed job goes on for more than a step
        resumed = []
        for stop in [*range(first, len(unbroken) + 2, 2), 99]:
            resumed += trained(f"{folder}/{first}", kind, workers, stop, group, is_first=stop == first)
        assert resumed == unbroken
    return [batch for batch, _ in unbroken]


def cases():
    for kind, workers in itertools.product(KINDS, OPTIONS):
        if not workers or kind in WITH_WORKERS:
            is_quick = not kind.startswith(("datasets", "litdata")) and (not workers or (kind, workers) in QUICK)
            yield pytest.param(kind, workers, marks=() if is_quick else slow)


@pytest.mark.parametrize(("kind", "workers"), list(cases()))
def test_a_loader_resumes_at_every_position(kind, workers, tmp_path):
    batches = resumes_everywhere(tmp_path, kind, workers)
    if kind in MAP_STYLE and workers:
        assert batches == [batch for batch, _ in trained(tmp_path / "alone", kind, 0, 99, is_first=True)]
    if not any(word in kind for word in NOT_EACH_SAMPLE_ONCE):
        seen = indices(batches)
        assert sorted(seen[:SAMPLES]) == sorted(seen[SAMPLES:]) == list(range(SAMPLES))
        assert kind not in [*MAP_STYLE, "wrapper"] or kind == "sequential" or seen[:SAMPLES] != seen[SAMPLES:]
        assert kind == "grain" or len({noise for batch in batches for _, noise in batch}) == 2 * SAMPLES


def on_each_rank(function, *args):
    forked.fork_loaders_workers()
    dist.init_process_group("gloo")
    warnings.simplefilter("error", ws.DivergenceWarning)
    function(*args, dist.group.WORLD)


def all_resume_everywhere(folder, kinds, workers, group):
    for kind in kinds:
        resumes_everywhere(f"{folder}/{kind}", kind, workers, group)


ON_RANKS = [kind for kind in WITH_WORKERS if kind != "buckets" and not kind.startswith("litdata")]


@pytest.mark.parametrize(
    ("ranks", "workers", "kinds"),
    [
        (2, 0, ["distributed", "dispatched"]),
        *(
            pytest.param(ranks, workers, ON_RANKS[third::3], marks=slow)
            for ranks, workers, third in itertools.product((2, 3), (0, 1, 3), range(3))
        ),
    ],
)
def test_loaders_resume_at_every_position_on_several_ranks(ranks, workers, kinds, tmp_path):
    assert forked.on_ranks(ranks, on_each_rank, all_resume_everywhere, tmp_path, kinds, workers) == [0] * ranks


def one_leg(folder, legs, workers, batch_size, group):
    """Each folder's job goes on for its number of steps, and notes its samples by epoch."""
    for name, steps in legs.items():
        is_in_the_state = name.startswith("state")
        loader = distributed(
            batch_size=batch_size, num_workers=workers, **({"loader": type(stateful())} if is_in_the_state else {})
        )
        state = {"data": loader, "epoch": 0} if is_in_the_state else {"epoch": None}
        with ws.Run(f"{folder}/{name}", state, group=group) as run, open(f"{folder}/{name}.seen", "a") as seen:
            stop = run.resume() + steps
            batches = by_hand(loader, state) if is_in_the_state else ws.Batches(loader, 2)
            for _, batch in zip(run.loop(stop), batches) if is_in_the_state else run.loop(stop, data=batches):
                epoch = state["epoch"] if is_in_the_state else batches.epoch
                seen.write(json.dumps([epoch, indices([plain(batch)])]) + "\n")
                dist.barrier()  # which would hang if the ranks had unequal numbers of batches


def by_hand(loader, state):
    while True:
        loader.sampler.set_epoch(state["epoch"])
        yield from loader
        state["epoch"] += 1


@pytest.mark.parametrize(
    ("ranks", "workers"),
    [
        ((2, 3, 1), 0),
        *(
            pytest.param(ranks, workers, marks=slow)
            for ranks in itertools.permutations((1, 2, 3))
            for workers in (1, 3)
        ),
    ],
)
def test_each_sample_is_seen_once_while_the_ranks_and_the_batch_size_change(ranks, workers, tmp_path):
    steps = {
        f"{how} {a} {b}": (a, b, 12)
        for how in ("loop", "state")
        for a in range(1, 6, 1 if workers else 2)
        for b in (1, 2)[: 1 + bool(workers)]
    }
    for leg, (count, batch_size) in enumerate(zip(ranks, (2, 2, 3))):
        legs = {name: each[leg] for name, each in steps.items()}
        assert not any(forked.on_ranks(count, on_each_rank, one_leg, tmp_path, legs, workers, batch_size))
    for name in steps:
        lines = list(map(json.loads, (tmp_path / f"{name}.seen").read_text().splitlines()))
        for epoch in (0, 1):
            seen = [index for number, batch in lines if number == epoch for index in batch]
            assert set(seen) == set(range(SAMPLES)) and len(seen) < SAMPLES + 3, (name, lines)
