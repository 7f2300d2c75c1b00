"""A feed, as the rest of the product reads it."""

import json
import shutil

import numpy as np
import pytest
from golden import make
from support import ROOT, assert_same, cli, flip
from support.feeds import blank, file_of, publish, weights

import warmstart as ws


@pytest.fixture
def feed(tmp_path):
    publish(tmp_path / "feed", range(5), full_every=3)
    return tmp_path / "feed"


def healths(*command):
    return [row["health"] for row in json.loads(cli(*command, "--json")[1])["steps"]]


def test_restore_convert_and_slices_take_a_feed_or_a_version(feed, path):
    assert_same(ws.restore(blank(), feed / "version-000002"), weights(2))
    ws.convert(feed, path)
    assert_same(ws.load(path), weights(4))
    assert_same(ws.open(feed).read("large", np.s_[90:99, 5]), weights(4)["large"][90:99, 5])


def test_the_commands_take_a_feed(feed):
    rows = json.loads(cli("ls", feed, "--json")[1])["steps"]
    assert [row["stored_as"] for row in rows] == ["full", "delta", "delta", "delta and full", "delta"]
    assert "delta and full" in cli("ls", feed)[1] and "large" in cli("inspect", feed)[1]
    assert [cli("diff", feed, feed / name)[0] for name in ("version-000004", "version-000002")] == [0, 1]
    assert [cli("verify", path)[0] for path in (feed, feed / "version-000002")] == [0, 0]


def test_verify_notices_a_flipped_bit_in_every_file(feed):
    for file in feed.glob("version-*/*"):
        for at in (9, file.stat().st_size // 2, -30):
            before = file.read_bytes()
            flip(file, at, mask=1)
            assert cli("verify", feed)[0] == 1, (file, at)
            file.write_bytes(before)


def test_ls_shows_which_versions_a_damaged_delta_costs(feed):
    flip(file_of(feed, 1), 20)
    assert healths("ls", feed) == ["ok", "damaged", "damaged", "ok", "ok"]
    with pytest.raises(ws.CorruptError, match="version-000001"):
        ws.load(feed / "version-000002")


def test_a_delta_is_not_added_to_another_base(feed, tmp_path):
    with ws.Publisher(tmp_path / "other", weights(70)) as publisher:
        publisher.publish(0)
    shutil.copytree(feed / "version-000001", tmp_path / "other/version-000001")
    with pytest.raises(ws.CorruptError, match="pruned, replaced"):
        ws.load(tmp_path / "other")


def test_cp_copies_a_feed_unless_it_is_damaged(feed, tmp_path):
    assert cli("cp", feed, tmp_path / "copy")[0] == 0
    assert_same(ws.load(tmp_path / "copy"), weights(4))
    flip(file_of(feed, 4), 20)
    assert cli("cp", feed, tmp_path / "second")[0] == 1


def test_the_golden_feed_opens_whole_and_is_followed(every_core):
    feed = ROOT / "tests/golden/feed1/feed"
    subscriber = ws.Subscriber(feed, {name: np.zeros_like(each) for name, each in make.fed(0).items()})
    for version in range(4):
        assert_same(ws.load(feed / f"version-{version:06}"), make.fed(version))
        assert subscriber.update(version) == version
        assert_same(subscriber.state, make.fed(version))
