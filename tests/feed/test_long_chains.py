import os
import tracemalloc

import numpy as np
import pytest
from support import assert_same
from support.feeds import blank, publish, weights

import warmstart as ws

LAYOUTS = {"many tensors": (400, 8), "large deltas": (1, 100_000)}
READERS = {
    "subscriber": lambda feed, state, version: ws.Subscriber(feed, state).update(version),
    "restore": lambda feed, state, version: ws.restore(state, feed / f"version-{version:06}"),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_late_joiner_takes_a_few_kilobytes_for_each_delta(layout, reader, tmp_path, monkeypatch):
    monkeypatch.setattr("warmstart.formats.feed.pages._IN_MEMORY_BYTES", 1)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    (tensors, length), rng = LAYOUTS[layout], np.random.default_rng(0)
    state, served = ({f"layer.{at}": np.zeros(length, np.float32) for at in range(tensors)} for _ in range(2))
    with ws.Publisher(tmp_path, state, full_every=None) as publisher:
        for version in range(46):
            state[f"layer.{version % tensors}"][:] = rng.random(length)
            publisher.publish(version)

    def peak_bytes(version):
        tracemalloc.start()
        try:
            READERS[reader](tmp_path, served, version)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    _warming_up, short, long = map(peak_bytes, (5, 5, 45))
    assert (long - short) / 40 < 12_000
    assert_same(served, state)


def test_a_chain_that_is_too_long_to_keep_open_is_followed_in_any_store(root, monkeypatch):
    monkeypatch.setattr("warmstart.formats.feed.chain._MOST_KEPT_OPEN", 2)
    publish(feed := f"{root}/feed", range(6), full_every=None)
    subscriber = ws.Subscriber(feed, blank())
    for version in (1, 5):
        assert subscriber.update(version) == version
        assert_same(subscriber.state, weights(version))
    assert_same(ws.load(feed), weights(5))
