import os
import shutil

import numpy as np
import pytest
import torch
from support import assert_same, flip, need
from support.feeds import blank, file_of, forms, publish, weights

import warmstart as ws

pytestmark = pytest.mark.filterwarnings("error:warmstart")


def test_every_version_loads_from_any_store(root, every_core):
    publish(feed := f"{root}/feed", [0, 1, 5, 6, 7], full_every=3)
    for version in (0, 1, 5, 6, 7):
        assert_same(ws.load(f"{feed}/version-{version:06}"), weights(version))
    assert_same(ws.load(feed), weights(7))


def test_a_full_version_comes_on_schedule_beside_its_delta(tmp_path):
    publish(tmp_path, range(5), full_every=2)
    assert forms(tmp_path) == {0: "full", 1: "delta", 2: "delta full", 3: "delta", 4: "delta full"}
    assert file_of(tmp_path, 1).stat().st_size < 0.01 * file_of(tmp_path, 0, ".safetensors").stat().st_size


def test_a_full_version_is_an_ordinary_checkpoint_and_a_delta_is_none(tmp_path):
    safetensors = need("safetensors.numpy")
    publish(tmp_path, range(2))
    assert_same(safetensors.load_file(file_of(tmp_path, 0, ".safetensors"))["large"], weights(0)["large"])
    for path in (tmp_path / "version-000001").iterdir():
        with pytest.raises(Exception, match="header"):
            safetensors.load_file(path)
        with pytest.raises(ws.FormatError, match="holds no weights"):
            ws.load(path)


@pytest.mark.parametrize("other", [{"w": np.ones(5)}, {"v": np.ones(4)}, {"w": np.ones(4, np.int64)}, {}])
def test_other_names_shapes_or_dtypes_make_a_full_version(other, tmp_path):
    with ws.Publisher(tmp_path, {"w": np.ones(4)}) as publisher:
        publisher.publish(0)
        publisher.state = other
        publisher.publish(1)
        publisher.publish(2)
    assert forms(tmp_path) == {0: "full", 1: "full", 2: "delta"}
    assert_same(ws.load(tmp_path), other)


def test_a_delta_of_noise_is_hardly_larger_than_the_weights(tmp_path):
    rng, state = np.random.default_rng(0), {"w": np.zeros(3_000_000, np.uint8)}
    with ws.Publisher(tmp_path, state) as publisher:
        for version in range(2):
            state["w"][:] = rng.integers(256, size=len(state["w"]))
            publisher.publish(version)
    assert file_of(tmp_path, 1).stat().st_size < 1.001 * state["w"].nbytes
    assert_same(ws.load(tmp_path), state)


def test_dtype_rounds_as_torch_does_and_keeps_ties(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(9, 9), torch.nn.Linear(9, 9), torch.nn.BatchNorm1d(9))
    model[1].weight = model[0].weight
    with ws.Publisher(tmp_path, model, dtype="bfloat16") as publisher:
        for version in range(2):
            model[0].weight.data += 0.001
            publisher.publish(version)
    assert_same(dict(ws.load(tmp_path)), dict(model.bfloat16().state_dict()))
    assert ws.open(tmp_path).tensors["1.weight"].tied_to == "0.weight"


@pytest.mark.parametrize(
    ("keep", "left"),
    [(ws.keep.last(1), [6, 7]), (ws.keep.last(3), [3, 4, 5, 6, 7]), (ws.keep.every(4), [0, 3, 4, 6, 7])],
)
def test_pruning_leaves_what_the_kept_versions_need(keep, left, tmp_path):
    publish(tmp_path, range(8), full_every=3, keep=keep)
    assert list(forms(tmp_path)) == left
    for version in left:
        assert_same(ws.load(tmp_path / f"version-{version:06}"), weights(version))


def test_pruning_leaves_other_peoples_files(tmp_path):
    publish(tmp_path, range(2), full_every=2)
    (tmp_path / "version-000001/notes.txt").write_text("mine")
    publish(tmp_path, range(2, 4), full_every=2, keep=ws.keep.last(1))
    assert os.listdir(tmp_path / "version-000001") == ["notes.txt"]


def test_a_new_publisher_goes_on_with_a_delta(root):
    publish(feed := f"{root}/feed", range(3))
    publish(feed, [3])
    assert ws.open(feed).details["stored_bytes"] < 10_000
    assert_same(ws.load(feed), weights(3))


@pytest.mark.parametrize(
    "harm",
    [
        lambda feed: flip(file_of(feed, 1), 20),
        lambda feed: flip(file_of(feed, 0, ".safetensors"), -1000),
        lambda feed: shutil.rmtree(feed / "version-000001"),
    ],
)
def test_a_new_publisher_does_not_build_on_damage(harm, tmp_path):
    publish(tmp_path, range(3))
    harm(tmp_path)
    with pytest.warns(UserWarning, match="published in full"):
        publish(tmp_path, [3])
    assert forms(tmp_path)[3] == "full"
    assert_same(ws.load(tmp_path), weights(3))


@pytest.mark.parametrize(("again", "left"), [(4, [2, 3, 4]), (2, [2]), (1, [1])])
def test_a_job_that_went_back_replaces_the_later_versions(again, left, tmp_path):
    publish(tmp_path, range(2, 6))
    (subscriber := ws.Subscriber(tmp_path, blank())).update()
    with pytest.warns(UserWarning, match="goes back"), ws.Publisher(tmp_path, weights(50)) as publisher:
        publisher.publish(again)
    assert list(forms(tmp_path)) == left and subscriber.update() == again
    assert_same(subscriber.state, weights(50))


def test_a_feed_has_one_publisher(tmp_path):
    with ws.Publisher(tmp_path, {}), pytest.raises(ws.Error, match="another Publisher"):
        ws.Publisher(tmp_path, {}).publish(0)


def test_a_version_that_failed_is_reported_and_the_next_is_whole(tmp_path):
    with ws.Publisher(tmp_path, weights(0)) as publisher:
        publisher.publish(0)
        (tmp_path / "version-000001").write_text("in the way")
        publisher.state = weights(1)
        with pytest.raises(OSError):
            publisher.publish(1).result()
        publisher.state = weights(2)
        publisher.publish(2)
    assert_same(ws.load(tmp_path), weights(2))
