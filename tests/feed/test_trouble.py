"""A real publisher and real subscribers, killed, interrupted and robbed. None holds a mixture unawares."""

import contextlib
import multiprocessing
import os
import random
import signal
import time

import pytest
from support import flip
from support.feed_jobs import LIFE, check, follow_until_killed, on_file, publish_until_killed, update_and_check
from support.feeds import blank, forms, publish

import warmstart as ws

pytestmark = pytest.mark.filterwarnings("ignore")


def interrupt(subscriber, rng):
    def handle(number, frame):
        raise KeyboardInterrupt

    earlier = signal.signal(signal.SIGVTALRM, handle)
    with contextlib.suppress(KeyboardInterrupt, ws.CorruptError, FileNotFoundError):
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, rng.uniform(0.0001, 0.004))
            subscriber.update()
        finally:
            signal.signal(signal.SIGVTALRM, signal.SIG_IGN)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    signal.signal(signal.SIGVTALRM, earlier)
    check(subscriber)


def harm(feed, rng):
    with contextlib.suppress(FileNotFoundError, IndexError):
        path = rng.choice([path for path in feed.glob("version-*/[!.]*") if path.stat().st_size])
        size = path.stat().st_size
        rng.choice([path.unlink, lambda: flip(path, rng.randrange(size)), lambda: os.truncate(path, size // 2)])()


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 12))])
def test_no_subscriber_holds_a_mixture_unawares(seed, tmp_path):
    rng, feed, memory = random.Random(seed), tmp_path / "feed", tmp_path / "memory"
    blank()["large"].tofile(memory)
    context = multiprocessing.get_context("spawn")
    subscribers, reached = [ws.Subscriber(feed, blank()) for _ in range(3)], set()
    for life in range(1, 5):
        first = max(0, max(forms(feed), default=0) + rng.choice([1, 1, -2]))
        others = [
            context.Process(target=publish_until_killed, args=(feed, life, first)),
            context.Process(target=follow_until_killed, args=(feed, memory)),
        ]
        try:
            for process in others:
                process.start()
            deadline = time.monotonic() + 60
            while sum(each // LIFE == life for each in reached) < 8:
                assert time.monotonic() < deadline and all(process.is_alive() for process in others)
                subscriber, chance = subscribers[at := rng.randrange(3)], rng.random()
                if chance < 0.08:
                    harm(feed, rng)
                elif chance < 0.14:
                    subscribers[at] = ws.Subscriber(feed, blank())
                elif chance < 0.3:
                    interrupt(subscriber, rng)
                else:
                    update_and_check(subscriber)
                    reached.add(subscriber.state["version"] if subscriber.version else 0)
                time.sleep(rng.random() * 0.02)
        finally:
            for process in others:
                process.kill()
                process.join()
    publish(feed, [LIFE - 1])
    for subscriber in [*subscribers, ws.Subscriber(feed, on_file(memory))]:
        assert subscriber.update() == LIFE - 1
        check(subscriber)
