"""Bundles and Keras files, against their own readers. tests/makers/with_tensorflow.py made the fixtures."""

import pickle
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same, flip, frameworks, need

import warmstart as ws
from warmstart.formats.tensorflow import crc32c

pytestmark = pytest.mark.filterwarnings("error:warmstart")
h5py = need("h5py")
NAMES = ["manager", "saved_model", "sliced", "shards", "model.keras", "model.weights.h5", "model.weights.json"]


@pytest.fixture
def saved(tmp_path):
    return shutil.copytree(frameworks.FIXTURES / "tensorflow", tmp_path / "saved")


def check(folder, name, path=None):
    right, tree = pickle.loads((folder / "right.pickle").read_bytes())[name], ws.load(folder / (path or name))
    assert tree.keys() == right.keys()
    for key, value in right.items():
        value = value if isinstance(value, bytes) else np.asarray(value)
        assert_same(tree[key], value.tolist() if getattr(value, "dtype", None) == np.dtype(object) else value, key)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 4))
def test_fresh_files_give_their_own_readers_values(seed, tmp_path):
    frameworks.make("with_tensorflow.py", tmp_path, seed)
    for name in NAMES:
        check(tmp_path, name)


@pytest.mark.parametrize("name", NAMES)
def test_values_are_those_of_their_own_readers(saved, name):
    check(saved, name)


@pytest.mark.parametrize("path", ["ckpt-2", "ckpt-2.index", "ckpt-2.data-00000-of-00001", "checkpoint"])
def test_any_file_of_a_checkpoint_stands_for_it(saved, path):
    check(saved, "manager", f"manager/{path}")


@pytest.mark.parametrize("path", ["variables", "saved_model.pb"])
def test_any_part_of_a_saved_model_stands_for_it(saved, path):
    check(saved, "saved_model", f"saved_model/{path}")


def test_a_flip_in_any_byte_of_the_data_is_an_error(saved):
    data = saved / "manager/ckpt-2.data-00000-of-00001"
    for at in range(0, data.stat().st_size, 13):
        flip(data, at)
        with pytest.raises(ws.CorruptError):
            ws.load(saved / "manager")
        flip(data, at)


def test_a_flip_in_the_index_is_an_error(saved):
    flip(saved / "manager/ckpt-2.index", 100)
    with pytest.raises(ws.CorruptError, match="CRC"):
        ws.open(saved / "manager")


def test_a_lost_shard_is_named(saved):
    next(saved.glob("shards/*.data-00001-*")).unlink()
    with pytest.raises(ws.CorruptError, match="data-00001"):
        ws.open(saved / "shards")


@given(st.binary(max_size=300), st.binary(max_size=3000))
def test_the_crcs_of_two_runs_combine(first, second):
    assert crc32c.combine(crc32c.of(first), crc32c.of(second), len(second)) == crc32c.of(first + second)


def test_a_flip_in_a_keras_files_weights_is_an_error(saved):
    weight = ws.load(saved / "model.keras")["layers/dense/vars/0"].tobytes()
    flip(saved / "model.keras", (saved / "model.keras").read_bytes().index(weight))
    with pytest.raises(ws.CorruptError, match="CRC"):
        ws.load(saved / "model.keras")


@pytest.mark.parametrize("options", [{}, {"chunks": (7, 300)}, {"compression": "gzip", "shuffle": True}])
@pytest.mark.parametrize("dtype", ["<f4", ">f8", "<i2", "?"])
def test_any_layout_of_a_dataset_gives_h5pys_values(tmp_path, options, dtype):
    array = (np.random.default_rng(0).normal(size=(1100, 1000)) * 3).astype(int).astype(dtype)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("group/w", data=array, **options)
        file.create_dataset("unwritten", (3,), "f4", fillvalue=2)
        file["group"].attrs["names"] = [b"w"]
    with ws.open(tmp_path / "a.h5") as checkpoint:
        assert_same(checkpoint.read("group/w"), array.astype(array.dtype.newbyteorder("<")))
        assert np.array_equal(checkpoint.read("group/w", (slice(5, 1090), 3)), array[5:1090, 3])
        assert checkpoint.read("unwritten").tolist() == [2] * 3 and checkpoint.metadata == {"group@names": '["w"]'}


@pytest.mark.parametrize("way", ["link", "storage"])
def test_an_hdf5_file_cannot_reach_other_files(tmp_path, way):
    (tmp_path / "secret").write_bytes(b"12345678")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        if way == "link":
            file["w"] = h5py.ExternalLink("other.h5", "w")
        else:
            file.create_dataset("w", (8,), "u1", external=[(tmp_path / "secret", 0, 8)])
    with pytest.raises(ws.UnsupportedError, match="another file"):
        ws.open(tmp_path / "a.h5")
