"""DataLoaders that a wrapper or a subclass goes through by itself."""

import copy
import itertools
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from data.kinds import (
    HOLDING_A_LOADER,
    SAMPLES,
    Augmented,
    KeepingItsWorkers,
    Repeating,
    SkippingAhead,
    indices,
    plain,
    seed,
)
from support import slow
from torch.utils.data import DataLoader

import warmstart as ws
from warmstart.frameworks.data import private

pytestmark = pytest.mark.filterwarnings("error::warmstart.DivergenceWarning", "ignore:This DataLoader will create")
LASTING = {"num_workers": 2, "persistent_workers": True}
KINDS = [
    slow(kind) if kind.startswith(("litdata", "wrapper of", "endless iterator,")) else kind for kind in HOLDING_A_LOADER
]


def taken(batches, count):
    return [plain(batch) for batch in itertools.islice(batches, count)]


@pytest.mark.parametrize("kind", KINDS)
def test_a_rollback_gives_the_same_batches_again(kind, tmp_path):
    loader, seen = HOLDING_A_LOADER[kind](**LASTING), []
    with ws.Run(tmp_path, {"kind": kind}, every=1) as run:
        for step, batch in run.loop(8, data=loader):
            seen.append(plain(batch))
            if step == 7 and len(seen) == 8:
                run.rollback(2)
    assert seen[8:] == seen[2:8]


@pytest.mark.parametrize("persists", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_the_workers_end_with_the_run(kind, persists, tmp_path):
    loader = HOLDING_A_LOADER[kind](num_workers=2, persistent_workers=persists)
    before = set(multiprocessing.active_children())
    with ws.Run(tmp_path, {"kind": kind}) as run:
        workers = [set(multiprocessing.active_children()) - before for _ in run.loop(2, data=loader)]
    assert workers[-1] or kind.startswith("wrapper")  # which may have fetched all by then
    assert not set(multiprocessing.active_children()) - before


@pytest.mark.parametrize("kind", ["subclass", "subclass with state"])
def test_workers_that_persist_are_not_started_again(kind):
    batches = ws.Batches(HOLDING_A_LOADER[kind](**LASTING), epochs=3)
    assert len({frozenset(multiprocessing.active_children()) for _ in batches}) == 1


@pytest.mark.parametrize("options", [{}, slow(LASTING)])
@pytest.mark.parametrize("kind", [kind for kind in HOLDING_A_LOADER if "endless" in kind or "fixed" in kind])
def test_an_iterator_that_outlasts_many_epochs_goes_on_without_their_samples(kind, options):
    seed(0)
    unbroken = ws.Batches(HOLDING_A_LOADER[kind](**options))
    for _ in range(3):
        taken(unbroken, 11)
        loader = HOLDING_A_LOADER[kind](**options)
        resumed = ws.Batches(loader)
        resumed.load_state_dict(unbroken.state_dict())
        assert taken(resumed, 6) == taken(unbroken, 6)
        assert len(getattr(loader, "loader", loader).dataset.loaded) < 3 * SAMPLES


@pytest.mark.parametrize("look", [iter, ws.Batches])
def test_an_endless_iterator_resumes_though_a_batch_was_looked_at_first(look):
    def batches():
        loader = HOLDING_A_LOADER["endless iterator"]()
        next(look(loader))
        return ws.Batches(loader)

    unbroken, resumed = batches(), batches()
    taken(unbroken, 10)
    resumed.load_state_dict(unbroken.state_dict())
    assert taken(resumed, 6) == taken(unbroken, 6)


def test_an_endless_iterator_that_is_made_again_sees_the_changed_dataset():
    loader = KeepingItsWorkers(Augmented(), 5, num_workers=1)
    batches = ws.Batches(loader)
    taken(batches, 2)
    loader.dataset.__class__ = type("Mirrored", (Augmented,), {"__getitem__": lambda self, index: [index, -1]})
    loader.iterator = loader._get_iterator()
    assert [noises.tolist() for _, noises in itertools.islice(batches, 2)] == [[-1] * 5] * 2


def test_an_endless_sampler_that_does_more_than_repeat_is_obeyed(monkeypatch):
    def halved(self):
        while True:
            yield from (batch[:1] for batch in self.sampler)

    monkeypatch.setattr(Repeating, "__iter__", halved)
    assert indices(taken(ws.Batches(KeepingItsWorkers(Augmented(), 5)), 4)) == [0, 5, 0, 5]


@pytest.mark.slow
def test_spawned_workers_draw_as_forked_ones():
    def batches(start):
        seed(0)
        loader = SkippingAhead(multiprocessing_context=start, **LASTING)
        return taken(ws.Batches(loader), 8)

    assert batches("spawn") == batches("fork")


def test_a_thread_that_fetches_ahead_leaves_the_generators_of_training_alone(monkeypatch):
    class Threaded:
        def __init__(self):
            self.loader = DataLoader(Augmented(), 2, shuffle=True, **LASTING)

        def __iter__(self):
            with ThreadPoolExecutor(1) as thread:
                yield from thread.submit(list, self.loader).result()

    stock, threads = private.set_states, set()
    monkeypatch.setattr(private, "set_states", lambda *args: threads.add(threading.current_thread()) or stock(*args))
    assert len(list(ws.Batches(Threaded(), epochs=2))) == 10
    assert threads == {threading.main_thread()}


def test_a_wrapper_may_keep_an_iterator_that_it_has_already_taken():
    class Eager:
        def __init__(self):
            self.loader = DataLoader(Augmented(), 2, **LASTING)
            self.batches = iter(self.loader)

        def __iter__(self):
            return self.batches

    assert len(taken(ws.Batches(Eager()), 5)) == 5


def test_a_copy_of_a_loader_goes_through_its_own_dataset():
    loader = SkippingAhead()
    taken(ws.Batches(loader), 1)
    other = copy.deepcopy(loader)
    other.dataset.epoch = 7
    assert next(iter(other))[0, 1] > 70


@pytest.mark.parametrize("kind", ["subclass with state", slow("litdata")])
def test_a_loader_in_the_state_may_run_workers_only_as_the_loops_data(kind, tmp_path):
    def trained(folder, stop):
        seed(0)
        loader = HOLDING_A_LOADER[kind](num_workers=2)
        with ws.Run(tmp_path / folder, {"loader": loader}) as run:
            return [plain(batch) for _, batch in run.loop(stop, data=loader)]

    assert trained("stopped", 3) + trained("stopped", 7) == trained("unbroken", 7)
    loader = HOLDING_A_LOADER[kind](num_workers=2)
    with ws.Run(tmp_path / "by hand", {"loader": loader}) as run:
        steps, batches = run.loop(3), iter(loader)
        with pytest.raises(ws.Error, match="'loader' is a loader whose state lacks the random state of its workers"):
            list(zip(steps, batches))
        batches.close()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "lacks"),
    [
        ("litdata, combined", "what each of its workers has taken"),
        ("litdata, parallel with draws", "their draws or cycles"),
        ("litdata, parallel in cycles", "their draws or cycles"),
    ],
)
def test_litdata_is_not_saved_by_a_state_that_would_resume_it_wrongly(kind, lacks, path):
    with pytest.raises(ws.UnsupportedError, match=f"state lacks {lacks}"):
        ws.save({"loader": HOLDING_A_LOADER[kind](num_workers=2)}, path)
