"""A publisher and a subscriber that run until they are killed, and what must hold of a subscriber."""

import contextlib
import warnings

import numpy as np

import warmstart as ws
from support import assert_same
from support.feeds import blank, weights

LIFE = 1000  # each publisher's weights are other ones, even under a version's old number


def publish_until_killed(feed, life, first):
    warnings.simplefilter("ignore")
    with ws.Publisher(feed, None, full_every=4, keep=ws.keep.last(3)) as publisher:
        for version in range(first, LIFE):
            publisher.state = weights(life * LIFE + version)
            with contextlib.suppress(ws.CorruptError):  # a version was robbed while it was being written
                publisher.publish(version)


def on_file(path):
    """A state whose largest array outlives its process."""
    return blank() | {"large": np.memmap(path, np.float32, "r+", shape=blank()["large"].shape).view(np.ndarray)}


def follow_until_killed(feed, path):
    warnings.simplefilter("ignore")
    subscriber = ws.Subscriber(feed, on_file(path))
    while True:
        update_and_check(subscriber)


def update_and_check(subscriber):
    before = subscriber.version
    try:
        result = subscriber.update()
    except (ws.CorruptError, FileNotFoundError) as error:
        assert subscriber.version is not None or before is None or "no whole version" in str(error)
    else:
        assert result in (None, subscriber.version) and (result is not None or subscriber.version == before)
    check(subscriber)


def check(subscriber):
    if subscriber.version is not None:
        assert subscriber.state["version"] % LIFE == subscriber.version
        assert_same(subscriber.state, weights(subscriber.state["version"]))
