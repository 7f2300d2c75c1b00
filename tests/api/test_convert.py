import io

import numpy as np
import pytest
import safetensors.torch
import torch
from support import assert_same, python, samples

import warmstart as ws

FLOATS = [
    "float64",
    "float32",
    "float16",
    "bfloat16",
    "float8_e4m3fn",
    "float8_e5m2",
    "float8_e4m3fnuz",
    "float8_e5m2fnuz",
]


def test_torch_accepts_our_zip_which_is_written_without_torch(path, tmp_path):
    state = {
        **samples.torch_tensors(),
        "module": torch.nn.BatchNorm1d(2).state_dict(),
        "plain": [b"\xff", 2**70, {1}, 1j],
    }
    state["packed"] = torch.quantize_per_tensor(torch.rand(5), 0.1, 0, torch.quint4x2)
    ws.save(state, path)
    python(
        "import sys; sys.modules['torch'] = None; import warmstart; warmstart.convert(*sys.argv[1:])",
        path,
        tmp_path / "out.pt",
        PYTHONWARNINGS="error::UserWarning",
    )
    for mmap in (False, True):
        loaded = torch.load(tmp_path / "out.pt", weights_only=True, mmap=mmap)
        assert_same(loaded, state)
    assert loaded["parameter"].stride() == (1, 6) and loaded["module"]._metadata == state["module"]._metadata
    assert loaded["column"].data_ptr() == loaded["base"][0, 2:].data_ptr() and loaded["base"].data_ptr() % 64 == 0


def test_what_a_format_cannot_hold_is_said(path, tmp_path):
    ws.save({"w": np.ones(2), **samples.plain_values()}, path, metadata={"note": "x"})
    for name, kind, read in (
        ("a.pt", None, torch.load),
        ("a.npz", None, np.load),
        ("a", "safetensors", safetensors.torch.load_file),
    ):
        with pytest.warns(UserWarning, match="cannot hold all.*(ranges|none)"):
            ws.convert(path, tmp_path / name, format=kind)
        assert read(tmp_path / name)["w"].tolist() == [1, 1]
    assert ws.open(tmp_path / "a").format == "safetensors"


@pytest.mark.parametrize("kind", ["native", "pt"])
def test_an_unknown_format_is_refused_with_the_names_of_those_that_there_are(kind, path, tmp_path):
    ws.save({"w": np.ones(2)}, path)
    with pytest.raises(ws.UnsupportedError, match="It writes warmstart, safetensors, torch, npz"):
        ws.convert(path, tmp_path / "out", format=kind)


@pytest.mark.parametrize(
    ("value", "kind"), [(torch.ones(1).bfloat16(), "npz"), (np.array(["a"]), "torch"), (np.array([1j]), "safetensors")]
)
def test_a_tensor_is_never_dropped(value, kind, path, tmp_path):
    ws.save({"awkward": value}, path)
    with pytest.raises(ws.UnsupportedError, match="awkward"):
        ws.convert(path, tmp_path / "out", format=kind)
    assert not (tmp_path / "out").exists()


def test_npz_holds_numpys_own_dtypes(path, tmp_path):
    ws.save(samples.numpy_arrays(), path)
    ws.convert(path, tmp_path / "out.npz")
    assert_same(dict(np.load(tmp_path / "out.npz")), samples.numpy_arrays())


@pytest.mark.parametrize("source", FLOATS[:4])
@pytest.mark.parametrize("target", FLOATS)
def test_dtype_rounds_as_torch_rounds(source, target):
    halves = torch.arange(1 << 16).to(torch.int16)
    exact = torch.cat([halves.view(torch.float16).double(), halves.view(torch.bfloat16).double()])
    values = torch.cat([exact * scale for scale in (1, 1 + 2**-8, 1 + 2**-11, 1 + 2**-8 + 2**-30, 1 + 2**-11 + 2**-30)])
    values, before, after = values.to(getattr(torch, source)), io.BytesIO(), io.BytesIO()
    ws.save(values, before)
    want = values.to(getattr(torch, target))
    assert_same_floats(ws.load(io.BytesIO(before.getvalue()), dtype=target), want)

    fits = (values.double().abs() <= torch.finfo(want.dtype).max) | ~values.isfinite()
    ws.save(values[fits], before := io.BytesIO())
    ws.convert(io.BytesIO(before.getvalue()), after, dtype=target)
    assert_same_floats(ws.load(io.BytesIO(after.getvalue())), values[fits].to(want.dtype))


def assert_same_floats(got, want):
    assert got.dtype == want.dtype
    assert_same(got.double().nan_to_num(12345, np.inf, -np.inf), want.double().nan_to_num(12345, np.inf, -np.inf))


@pytest.mark.parametrize("save", [ws.save, torch.save])
def test_at_select_and_dtype_together_keep_ties_and_strides(save, path, tmp_path):
    weight = torch.randn(1500, 2000)
    model = {
        "w": weight,
        "tied": weight,
        "row": weight[3],
        "turned": torch.randn(900, 1700).t(),
        "count": torch.arange(3),
        "skip": weight + 1,
    }
    save({"model": model, "step": 1}, path)
    ws.convert(
        path,
        tmp_path / "out",
        at="model",
        select=["w", "t*", "row", "count"],
        dtype=torch.bfloat16,
        shard_bytes=1 << 20,
    )
    loaded = ws.load(tmp_path / "out")
    assert_same(
        loaded, {name: x.bfloat16() if x.is_floating_point() else x for name, x in model.items() if name != "skip"}
    )
    assert loaded["row"].data_ptr() == loaded["tied"][3].data_ptr() and loaded["turned"].stride() == (1, 1700)
    with pytest.raises(ws.UnsupportedError, match="floating"):
        ws.convert(path, tmp_path / "bad", dtype="int8")
