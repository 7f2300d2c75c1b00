import numpy as np
import pytest
from support import assert_same, flip, samples

import warmstart as ws


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_and_npy_in_any_order_and_byte_order(save, tmp_path):
    arrays = {
        **samples.numpy_arrays(),
        "large": np.asfortranarray(np.arange(2e6).reshape(1000, -1)),
        "dir/ü": np.ones(1),
    }
    arrays["objects"] = np.array([{"a": 1}, None])
    save(tmp_path / "all.npz", **arrays, big=np.arange(4, dtype=">i4"))
    loaded = ws.load(tmp_path / "all.npz")
    assert_same(loaded, {**arrays, "big": np.arange(4, dtype="<i4")})
    assert loaded["large"].flags.f_contiguous and loaded["large"].ctypes.data % 64 == 0
    for array in arrays.values():
        np.save(tmp_path / "one.npy", array)
        assert_same(ws.load(tmp_path / "one.npy"), array)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_damage_in_an_npz_is_noticed(save, tmp_path):
    save(tmp_path / "a.npz", w=np.random.default_rng(0).random(100_000))
    flip(tmp_path / "a.npz", 50_000)
    with pytest.raises(ws.CorruptError):
        ws.load(tmp_path / "a.npz")


def test_a_python_2_header_and_a_cut_file(path):
    header = b"{'descr': '<i2', 'fortran_order': False, 'shape': (2L,), }\n"
    data = b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header + b"\1\0\2\0"
    path.write_bytes(data)
    assert ws.load(path).tolist() == [1, 2]
    path.write_bytes(data[:-1])
    with pytest.raises(ws.CorruptError, match="cut short"):
        ws.load(path)
