"""T5X's folders, made as its source makes them, and other msgpack files that only point to their arrays."""

import shutil

import ml_dtypes
import numpy as np
import pytest
from support import assert_same, need
from support.examples import WEIGHT, zarr_array

import warmstart as ws

pytestmark = pytest.mark.filterwarnings("error:warmstart")
serialization = need("flax.serialization")
BFLOAT16 = WEIGHT.astype(ml_dtypes.bfloat16)


def save(folder, array=WEIGHT, version=3, **changes):
    spec = zarr_array(folder / "target.kernel", array, [2, 3]) | changes
    state = {"target": {"kernel": spec, "scale": np.ones(3)}}
    tree = {"optimizer": state} if version is None else {"version": version, "optimizer": state}
    (folder / "checkpoint").write_bytes(serialization.msgpack_serialize(tree))
    return folder


def kernel_in(path):
    return ws.load(path)["optimizer"]["target"]["kernel"]


@pytest.mark.parametrize("named", [".", "checkpoint_10", "checkpoint_10/checkpoint"])
def test_the_arrays_come_with_the_tree_whatever_is_named(tmp_path, named):
    save(tmp_path / "checkpoint_9", WEIGHT * 2)
    save(tmp_path / "checkpoint_10")
    live = {"optimizer": {"target": {"kernel": WEIGHT * 0, "scale": np.zeros(3)}}}
    ws.restore(live, tmp_path / named)
    assert_same(live["optimizer"]["target"], {"kernel": WEIGHT, "scale": np.ones(3)})


@pytest.mark.parametrize(
    "place",
    [
        {"kvstore": {"driver": "gfile"}, "path": "target.kernel"},
        {"kvstore": {"driver": "gcs", "bucket": "t5x-dummy-bucket", "path": "target.kernel/"}},
    ],
)
def test_each_of_its_stores_means_the_folder(tmp_path, place):
    assert_same(kernel_in(save(tmp_path, **place)), WEIGHT)


@pytest.mark.parametrize(("version", "stored"), [(1, np.uint16), (2, np.uint16), (3, ml_dtypes.bfloat16)])
def test_bfloat16_comes_back_from_each_version(tmp_path, version, stored):
    assert_same(kernel_in(save(tmp_path, BFLOAT16.view(stored), version)), BFLOAT16)


def test_uint16_is_itself_in_version_3_and_in_doubt_without_a_version(tmp_path):
    counts = WEIGHT.astype(np.uint16)
    assert_same(kernel_in(save(tmp_path / "new", counts)), counts)
    with pytest.raises(ws.UnsupportedError, match="uint16 or bfloat16"):
        ws.open(save(tmp_path / "old", counts, None))


@pytest.mark.parametrize("path", ["../other/target.kernel", "{}/other/target.kernel", ""])
def test_a_path_cannot_lead_out_of_the_folder(tmp_path, path):
    save(tmp_path / "other")
    with pytest.raises(ws.FormatError, match="not a file inside"):
        ws.open(save(tmp_path / "step", kvstore={"driver": "file", "path": path.format(tmp_path)}))


@pytest.mark.parametrize("change", [{"driver": "n5"}, {"kvstore": "memory://a"}, {"kvstore": {"driver": "memory"}}])
def test_no_other_driver_is_followed(tmp_path, change):
    with pytest.raises(ws.UnsupportedError, match="optimizer.target.kernel.*nothing else is followed"):
        ws.open(save(tmp_path, **change))


@pytest.mark.parametrize("lost", [".zarray", "1.0"])
def test_a_lost_file_is_an_error_and_not_zeros(tmp_path, lost):
    (save(tmp_path) / "target.kernel" / lost).unlink()
    with pytest.raises(ws.CorruptError, match="target.kernel.*missing"):
        ws.load(tmp_path)


@pytest.mark.parametrize("change", [{"dtype": "float16"}, {"metadata": {"shape": [6, 4]}}])
def test_an_array_from_another_save_is_an_error(tmp_path, change):
    with pytest.raises(ws.CorruptError, match="not the one that it describes"):
        ws.open(save(tmp_path, **change))


def test_a_stream_of_the_tree_alone_is_refused(tmp_path):
    with (save(tmp_path) / "checkpoint").open("rb") as stream, pytest.raises(ws.CorruptError, match="by its path"):
        ws.load(stream)


def test_it_is_read_from_an_archive(tmp_path):
    assert_same(kernel_in(shutil.make_archive(tmp_path / "packed", "zip", save(tmp_path / "step"))), WEIGHT)


def test_the_msgpack_file_of_an_old_orbax_tree_brings_its_arrays_too(tmp_path):
    zarr_array(tmp_path / "w", WEIGHT)
    (tmp_path / "checkpoint").write_bytes(serialization.msgpack_serialize({"w": "PLACEHOLDER://w"}))
    assert_same(ws.load(tmp_path / "checkpoint"), {"w": WEIGHT})
