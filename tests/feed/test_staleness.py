"""A subscriber that is behind says so, and a publisher at its ordinary work never makes it."""

import concurrent.futures
import os
import shutil

import pytest
from support import assert_same, flip
from support.feeds import blank, file_of, publish, weights

import warmstart as ws
from warmstart.stores.local import LocalPath

pytestmark = pytest.mark.filterwarnings("ignore:warmstart.*goes back")


@pytest.fixture
def feed(tmp_path):
    publish(tmp_path / "feed", [0])
    return tmp_path / "feed"


@pytest.fixture
def subscriber(feed):
    (subscriber := ws.Subscriber(feed, blank())).update()
    return subscriber


def remove_indexes(feed, version):
    for path in (feed / f"version-{version:06}").glob("*index*"):
        path.unlink()


@pytest.mark.parametrize("full_every", [None, 2])
def test_a_newest_version_that_has_lost_its_index_is_an_error(full_every, feed, subscriber):
    publish(feed, [1, 2], full_every=full_every)
    remove_indexes(feed, 2)
    for each in (subscriber, ws.Subscriber(feed, blank())):
        with pytest.raises(ws.CorruptError, match="version 2 cannot be reached.*holds version 1.*lost its index"):
            each.update()
        assert_same(each.state, weights(1))


@pytest.mark.parametrize("harm", [os.remove, lambda path: flip(path, 30)], ids=["lost", "damaged"])
def test_trouble_with_the_index_of_the_version_that_it_holds_does_not_take_it_back(harm, feed, subscriber):
    publish(feed, [1])
    subscriber.update()
    harm(file_of(feed, 1, ".index"))
    with pytest.raises(ws.CorruptError, match="holds version 1"):
        subscriber.update()


def test_a_feed_that_has_vanished_is_an_error_until_it_is_back(feed, subscriber):
    away = feed.rename(feed.with_name("away"))
    with pytest.raises(ws.CorruptError, match="no version any more.*holds version 0"):
        subscriber.update()
    away.rename(feed)
    assert subscriber.update() is None


def test_a_feed_that_cannot_be_listed_is_an_error(feed, subscriber):
    shutil.rmtree(feed)
    feed.touch()
    with pytest.raises(ws.CorruptError, match="cannot be listed.*holds version 0"):
        subscriber.update()


def test_changes_makes_up_for_an_update_that_got_part_of_the_way(feed, subscriber):
    served = dict(subscriber.changes())
    publish(feed, [1, 2])
    file_of(feed, 2).unlink()
    with pytest.raises(ws.CorruptError, match="holds version 1"):
        served.update(dict(subscriber.changes()))
    served.update(subscriber.changes(subscriber.version))
    assert_same(served, {name: weights(1)[name] for name in served})


def test_a_version_whose_index_is_yet_to_be_written_is_nothing_new(feed, subscriber, monkeypatch):
    write, answers = LocalPath.write, []

    def update_and_write(place, data):
        if place.base_name == "delta.index":
            answers.append(subscriber.update())
        write(place, data)

    monkeypatch.setattr(LocalPath, "write", update_and_write)
    publish(feed, [1])
    assert answers == [None] and subscriber.update() == 1


def test_a_version_without_an_index_that_a_new_publisher_has_left_behind_is_no_error(tmp_path):
    publish(tmp_path, [9])
    remove_indexes(tmp_path, 9)
    os.utime(file_of(tmp_path, 9, ".safetensors"), (0, 0))
    publish(tmp_path, [1])
    assert ws.Subscriber(tmp_path, blank()).update() == 1


@pytest.mark.filterwarnings("ignore:warmstart.*another route")
@pytest.mark.parametrize("full_every", [1, 3])
def test_a_publisher_that_prunes_and_goes_back_causes_no_error(full_every, tmp_path):
    numbers = [*range(5, 12), 10, 11, 12, 3, 4, 5, 5, 6, 4, 0, 0, 1] * 3
    subscriber = ws.Subscriber(tmp_path, blank())
    with concurrent.futures.ThreadPoolExecutor() as pool:
        publishing = pool.submit(publish, tmp_path, numbers, full_every=full_every, keep=ws.keep.last(1))
        while not publishing.done():
            if (version := subscriber.update()) is not None:
                assert_same(subscriber.state, weights(version))
    publishing.result()
    subscriber.update()
    assert subscriber.version == 1
