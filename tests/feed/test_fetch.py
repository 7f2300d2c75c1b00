"""After `fetch`, an update asks the store for nothing."""

import concurrent.futures
import contextlib
import errno
import gc
import os
import shutil
import threading
import tracemalloc

import numpy as np
import pytest
import torch
from support import assert_same, flip
from support.feeds import blank, file_of, publish, weights

import warmstart as ws
from warmstart.kernels import opencl
from warmstart.stores.local_source import LocalSource
from warmstart.stores.scratch import Scratch

pytestmark = [pytest.mark.usefixtures("no_other_warnings"), pytest.mark.filterwarnings("ignore:.*cannot take a delta")]


@pytest.fixture(autouse=True)
def no_flushes(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture
def feed(tmp_path):
    return tmp_path / "feed"


@pytest.fixture
def subscriber(feed):
    publish(feed, [0])
    (subscriber := ws.Subscriber(feed, blank())).update()
    return subscriber


@pytest.fixture
def reads(monkeypatch):
    """The path and the size of each read of a local file."""
    seen, read = [], LocalSource.read_scattered

    def note(source, offset_bytes, buffers):
        seen.append((source.path, sum(map(len, buffers))))
        read(source, offset_bytes, buffers)

    monkeypatch.setattr(LocalSource, "read_scattered", note)
    return seen


@pytest.fixture
def spills(monkeypatch):
    """Sends all but 100 kB to temporary files, and gives those that are open."""
    files, make, close = set(), Scratch.__init__, Scratch.close
    monkeypatch.setattr("warmstart.formats.feed.pages._IN_MEMORY_BYTES", 100_000)
    monkeypatch.setattr(Scratch, "__init__", lambda file: (make(file), files.add(file))[0])
    monkeypatch.setattr(Scratch, "close", lambda file: (close(file), files.discard(file))[0])
    return files


@contextlib.contextmanager
def away(feed):
    """Files that are still open are emptied too, so that nothing can be read by any means."""
    copy = shutil.copytree(feed, feed.with_name("away"))
    for path in feed.glob("*/*"):
        os.truncate(path, 0)
    shutil.rmtree(feed)
    try:
        yield
    finally:
        copy.rename(feed)


def layers():
    model = torch.nn.Sequential(*(torch.nn.Linear(300, 300) for _ in range(3))).requires_grad_(False)
    model[2].weight.copy_(model[0].weight)
    return model


def train(model):
    for parameter in model.parameters():
        parameter.view(-1)[::97] += 1


def hooked():
    (model := layers())[1].register_load_state_dict_pre_hook(lambda *args: None)
    return model


def tied():
    model = layers()
    model[2].weight = model[0].weight
    return model


SERVERS = {
    "plain": layers,
    "cast": lambda: layers().double(),
    "hooked": hooked,
    "tied": tied,
    "stateless": lambda: None,
}


def assert_serves(subscriber, model):
    state = subscriber.state if isinstance(subscriber.state, dict) else subscriber.state.state_dict()
    assert_same({name: each.float() for name, each in state.items()}, dict(model.state_dict()))


@pytest.mark.parametrize("server", ["plain", "hooked"])
def test_an_update_makes_no_request_to_a_bucket(server, proxied, monkeypatch):
    monkeypatch.setattr("warmstart.formats.feed.chain._MOST_KEPT_OPEN", 1)
    (proxy, url), model = proxied, layers()
    subscriber = ws.Subscriber(url, SERVERS[server]())
    with ws.Publisher(url, model) as publisher:
        for versions in ([], [0, 1], [], [2, 3, 4]):
            for version in versions:
                train(model)
                publisher.publish(version).result()
            publisher.wait()
            assert subscriber.fetch() == max(versions, default=None)
            proxy.log.clear()
            assert subscriber.update() == max(versions, default=None) and not proxy.log
    assert_serves(subscriber, model)
    assert subscriber.update() is None and proxy.log


@pytest.mark.parametrize("server", SERVERS)
def test_an_update_needs_no_feed_and_each_full_version_is_downloaded_once(server, feed, reads, spills):
    model, subscriber = layers(), ws.Subscriber(feed, SERVERS[server](), cast=True)
    with ws.Publisher(feed, model, full_every=4) as publisher:
        for version in range(7):
            train(model)
            publisher.publish(version)
            publisher.wait()
            if version == 2:
                continue
            reads.clear()
            assert subscriber.fetch() == version != subscriber.version
            is_due = version == 0 or (version == 4 and server in ("cast", "hooked", "tied"))
            assert any(path.endswith(".safetensors") for path, _ in reads) == is_due
            with away(feed):
                assert subscriber.update() == version
            assert_serves(subscriber, model)


def test_of_a_full_version_only_what_cannot_take_a_delta_is_downloaded(feed, reads):
    publish(feed, [0])
    subscriber = ws.Subscriber(feed, blank() | {"small": np.zeros(33)}, cast=True)
    subscriber.update()
    publish(feed, [1])
    reads.clear()
    subscriber.fetch()
    assert 0 < sum(nbytes for path, nbytes in reads if path.endswith(".safetensors")) < weights(0)["large"].nbytes / 2
    with away(feed):
        assert subscriber.update() == 1


def test_a_fetch_neither_changes_the_state_nor_calls_its_code(feed):
    with ws.Publisher(feed, layers()) as publisher:
        publisher.publish(0)
    model, calls = layers(), []
    before = {name: each.clone() for name, each in model.state_dict().items()}
    model.register_state_dict_pre_hook(lambda *args: calls.append(args))
    assert (subscriber := ws.Subscriber(feed, model)).fetch() == 0
    assert subscriber.version is None and not calls
    assert_same(dict(model.state_dict()), before)


@pytest.mark.parametrize("fetched", [None, 1])
def test_one_fetch_serves_one_update(fetched, feed, subscriber):
    publish(feed, [fetched] if fetched else [])
    assert subscriber.fetch() == fetched
    publish(feed, [2])
    assert [subscriber.update() for _ in range(3)] == [fetched, 2, None]


def test_an_update_that_names_another_version_ignores_the_fetch(feed, subscriber):
    publish(feed, [1, 2, 3])
    assert (subscriber.fetch(2), subscriber.update(1), subscriber.update()) == (2, 1, 3)


def test_changes_needs_no_feed_and_the_state_has_all_the_tensors(feed):
    publish(feed, [0])
    list((subscriber := ws.Subscriber(feed)).changes())
    publish(feed, [1])
    subscriber.fetch()
    with away(feed):
        assert_same(dict(subscriber.changes()), {name: weights(1)[name] for name in ("large", "small")})
    assert_same(dict(subscriber.state.items()), {name: weights(1)[name] for name in ("large", "small", "frozen")})


def test_fetching_again_downloads_only_what_is_new(feed, reads):
    publish(feed, [0])
    (subscriber := ws.Subscriber(feed, blank())).fetch()
    publish(feed, [1])
    reads.clear()
    assert subscriber.fetch() == subscriber.fetch() == 1
    assert not any(path.endswith(".safetensors") for path, _ in reads)
    with away(feed):
        assert subscriber.update() == 1


def test_damage_is_found_by_the_fetch_which_takes_another_route(feed, subscriber):
    publish(feed, range(1, 5), full_every=3)
    flip(file_of(feed, 2), 20)
    with pytest.warns(UserWarning, match="another route.*version-000002"):
        assert subscriber.fetch() == 4
    with away(feed):
        assert subscriber.update() == 4
    assert_same(subscriber.state, weights(4))


def test_a_damaged_first_version_leaves_the_state_alone_until_it_is_mended(feed):
    publish(feed, [0])
    flip(file_of(feed, 0, ".safetensors"), -1000)
    with pytest.raises(ws.CorruptError, match="version 0 cannot be reached"):
        (subscriber := ws.Subscriber(feed, blank())).fetch()
    assert_same(subscriber.state, blank())
    flip(file_of(feed, 0, ".safetensors"), -1000)
    assert subscriber.fetch(0) == subscriber.update() == 0


def test_a_fetch_that_fails_keeps_an_earlier_one_and_none_of_the_damage(feed, subscriber, spills):
    publish(feed, [1])
    subscriber.fetch()
    publish(feed, [2])
    flip(file_of(feed, 2), 20)
    with pytest.raises(ws.CorruptError, match="version 2 cannot be reached"):
        subscriber.fetch()
    with away(feed):
        assert subscriber.update() == 1
    flip(file_of(feed, 2), 20)
    assert subscriber.fetch() == subscriber.update() == 2


def test_a_full_disk_fails_the_fetch_and_keeps_an_earlier_one(feed, spills, monkeypatch):
    def refuse(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    publish(feed, [0])
    (subscriber := ws.Subscriber(feed, blank())).fetch()
    publish(feed, [1])
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(Scratch, "add", refuse)
        subscriber.fetch()
    with away(feed):
        assert subscriber.update() == 0
    assert_same(subscriber.state, weights(0))


@pytest.mark.parametrize(("keep", "reached"), [(9, 1), (1, 2)], ids=["still there", "pruned"])
def test_drift_after_a_fetch_is_mended_from_the_store(keep, reached, feed, subscriber):
    publish(feed, [1])
    subscriber.fetch()
    publish(feed, [2], full_every=1, keep=ws.keep.last(keep))
    subscriber.state["frozen"][3] = -1
    with pytest.warns(UserWarning, match="drifted"):
        assert subscriber.update() == reached
    assert_same(subscriber.state, weights(reached))


def test_another_state_does_not_get_the_fetched_deltas(feed, subscriber):
    publish(feed, [1])
    subscriber.fetch()
    subscriber.state = blank()
    assert subscriber.update() == 1
    assert_same(subscriber.state, weights(1))


def test_an_update_does_not_wait_for_a_download_which_then_starts_from_its_version(feed, subscriber, monkeypatch):
    publish(feed, [1])
    subscriber.fetch()
    publish(feed, [2])
    is_stuck, may_go_on, read = threading.Event(), threading.Event(), LocalSource.read_into

    def read_slowly(source, *args):
        if source.path.endswith(".delta"):
            is_stuck.set()
            assert may_go_on.wait(20)
        read(source, *args)

    monkeypatch.setattr(LocalSource, "read_into", read_slowly)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        fetching = pool.submit(subscriber.fetch)
        assert is_stuck.wait(20) and subscriber.update() == 1
        may_go_on.set()
        assert fetching.result() == 2
    with away(feed):
        assert subscriber.update() == 2
    assert_same(subscriber.state, weights(2))


@pytest.mark.filterwarnings("ignore:warmstart.*(another route|goes back)")
def test_a_thread_may_fetch_while_another_updates_and_the_publisher_prunes(feed, spills):
    subscriber = ws.Subscriber(feed, blank())

    def keep_fetching():
        while not publishing.done():
            subscriber.fetch()

    with concurrent.futures.ThreadPoolExecutor() as pool:
        publishing = pool.submit(publish, feed, [*range(9), 6, 7, 8, 9], full_every=3, keep=ws.keep.last(1))
        fetching = pool.submit(keep_fetching)
        while not fetching.done():
            if (version := subscriber.update()) is not None:
                assert_same(subscriber.state, weights(version))
    publishing.result(), fetching.result(), subscriber.fetch(), subscriber.update()
    assert subscriber.version == 9 and not spills


def test_memory_is_bounded_and_given_back(feed, spills):
    state = {"w": np.ones(40_000_000, np.uint8)}
    with ws.Publisher(feed, state) as publisher:
        publisher.publish(0)
    subscriber, descriptors = ws.Subscriber(feed, state), LocalSource.count_open()
    tracemalloc.start()
    try:
        subscriber.fetch()
        assert tracemalloc.get_traced_memory()[1] < 4_000_000 and spills and LocalSource.count_open() <= descriptors
    finally:
        tracemalloc.stop()
    subscriber.update()
    assert not spills


def test_a_fetch_that_is_never_used_goes_with_its_subscriber(feed, spills):
    publish(feed, [0])
    ws.Subscriber(feed, blank()).fetch()
    gc.collect()
    assert not spills


@pytest.mark.parametrize("is_removed", [False, True])
@pytest.mark.parametrize("mode", [0o644, 0o666])
def test_kernels_are_judged_by_the_feeds_files_as_they_were_at_the_fetch(mode, is_removed, feed, tmp_path, monkeypatch):
    monkeypatch.setattr(opencl, "_local_drivers", lambda: {"driver"})
    kernels = {"opencl": {"a" * 64: {"driver": "driver", "binary": bytes(range(256)) * 300}}}
    with ws.Publisher(feed, {"kernels": kernels}) as publisher:
        publisher.publish(0)
    for path in (feed, *feed.rglob("*")):
        path.chmod(0o755)
    file_of(feed, 0, ".safetensors").chmod(mode)
    (subscriber := ws.Subscriber(feed, {"kernels": (cache := ws.KernelCache(tmp_path / "cache"))})).fetch()
    refusal = pytest.warns(UserWarning, match="others may write") if mode == 0o666 else contextlib.nullcontext()
    with away(feed) if is_removed else contextlib.nullcontext(), refusal:
        subscriber.update()
    assert bool(cache.state_dict()["opencl"]) == (mode == 0o644)
