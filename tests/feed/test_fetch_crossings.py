"""Seeded histories of publishing, pruning, going back, damage and drift.

The oracle is a newcomer that never fetches. It updates at the moment of each fetch, to say what that must promise.
"""

import contextlib
import os
import random

import numpy as np
import pytest
from support import assert_same, flip
from support.feed_jobs import LIFE
from support.feeds import blank, forms, weights

import warmstart as ws

pytestmark = pytest.mark.filterwarnings("ignore")
FAILED = "failed"


def outcome(call, *args):
    try:
        return call(*args)
    except (ws.CorruptError, FileNotFoundError):
        return FAILED


class World:
    def __init__(self, seed, feed):
        self.rng, self.feed, self.is_cast, self.published = random.Random(seed), feed, seed % 2, 0
        self.subscriber = self.joined()
        self.promise = None  # what the next update must return and give

    def joined(self):
        return ws.Subscriber(self.feed, blank() | ({"small": np.zeros(33)} if self.is_cast else {}), cast=True)

    def some_version(self):
        return self.rng.choice([None, None, None, self.rng.choice([*forms(self.feed), 99])])

    def publish(self):
        version = max(0, max(forms(self.feed), default=-1) + self.rng.choice([1, 1, 1, 2, -1]))
        self.published += 1
        state = weights(self.published * LIFE + version)
        with ws.Publisher(self.feed, state, full_every=3, keep=ws.keep.last(2)) as publisher:
            publisher.publish(version)

    def damage(self):
        if paths := sorted(self.feed.glob("version-*/*.delta")) + sorted(self.feed.glob("version-*/*.safetensors")):
            path = self.rng.choice(paths)
            path.unlink() if self.rng.random() < 0.5 else flip(path, self.rng.randrange(path.stat().st_size))

    def fetch(self):
        wanted, before = self.some_version(), self.subscriber.version
        newcomer = self.joined()
        reachable = outcome(newcomer.update, wanted)
        fetched = outcome(self.subscriber.fetch, wanted)
        assert self.subscriber.version == before
        if fetched == FAILED:
            assert reachable in (FAILED, None) or self.subscriber._damage.forms
            self.promise = self.promise if self.promise and self.promise[0] is not None else None
        elif reachable not in (FAILED, None):
            is_new = before is None or newcomer.state["version"] != self.subscriber.state["version"]
            assert fetched == (reachable if is_new else None)
            self.promise = fetched, newcomer.state["version"]
        else:  # only its own deltas lead there
            self.promise = fetched, None

    def update(self):
        promise, self.promise = self.promise, None
        if promise is None or self.rng.random() < 0.15:
            outcome(self.subscriber.update, None if promise is None else self.some_version())
            return
        with self.feed_removed():
            assert self.subscriber.update() == promise[0]
        assert promise[1] in (None, self.subscriber.state["version"])

    def drift_and_update(self):
        if (version := self.subscriber.version) is not None:
            self.subscriber.state["large"][5, 5] += 1
            wanted, self.promise = (self.promise and self.promise[0]) or version, None
            if outcome(self.subscriber.update, wanted) == FAILED:  # it may have failed before it saw the drift
                self.subscriber.state = self.joined().state

    @contextlib.contextmanager
    def feed_removed(self):
        self.feed.rename(away := self.feed.with_name("away"))
        self.feed.touch()  # which cannot even be listed
        yield
        self.feed.unlink()
        away.rename(self.feed)

    def check(self):
        if (version := self.subscriber.version) is not None:
            state = self.subscriber.state
            assert state["version"] % LIFE == version
            assert_same(state | {"small": state["small"].astype(np.float16)}, weights(state["version"]))


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 60))])
def test_an_update_gives_what_the_fetch_has_promised(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr("warmstart.formats.feed.pages._IN_MEMORY_BYTES", 300_000)
    (feed := tmp_path / "feed").mkdir()
    world = World(seed, feed)
    events = {world.publish: 6, world.fetch: 7, world.update: 5, world.damage: 1, world.drift_and_update: 1}
    for event in world.rng.choices(list(events), list(events.values()), k=70):
        event()
        world.check()
