import argparse
import collections
import io
import json
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT, assert_same, python, samples
from torch import nn

import warmstart as ws

CORPUS = ROOT.parent / "shared/corpus"
DTYPES = [torch.float32, torch.bfloat16, torch.float64, torch.int16, torch.uint8, torch.bool, torch.complex64]


def torch_saved(state, legacy=False, protocol=2):
    file = io.BytesIO()
    torch.save(state, file, pickle_protocol=protocol, _use_new_zipfile_serialization=not legacy)
    return file.getvalue()


def load(data, **options):
    return ws.load(io.BytesIO(data), **options)


@pytest.mark.skipif(not CORPUS.exists(), reason="the corpus of real files is not part of the project")
def test_every_corpus_file_gives_its_values_without_torch():
    done = python(
        """
        import hashlib, json, pathlib, sys
        sys.modules["torch"] = None
        import warmstart as ws
        corpus = pathlib.Path(sys.argv[1])
        for file, about in json.loads((corpus / "manifest.json").read_text()).items():
            tree = ws.load(corpus / file)
            with ws.open(corpus / file) as opened:
                opened.verify()
                assert opened.format == about["format"], file
                assert about["format"] == "torchscript" or len(opened.tensors) == len(about["tensors"]), file
                for name, want in about["tensors"].items():
                    arrays = [opened.read(name or "tensor")] + ([tree[name]] if name and name in tree else [])
                    for array in arrays if name else [*arrays, tree]:
                        digest = hashlib.sha256(array.tobytes()).hexdigest()
                        assert {"dtype": array.dtype.name, "shape": list(array.shape), "sha256": digest} == want, file
            print(file)
        """,
        CORPUS,
    )
    assert done.stdout.split() == list(json.loads((CORPUS / "manifest.json").read_text()))


@given(st.data(), st.booleans(), st.integers(1, 5))
@settings(max_examples=200)
def test_what_torch_writes_matches_what_torch_reads(data, legacy, protocol):
    bases = [(torch.arange(60) % 7).to(data.draw(st.sampled_from(DTYPES))).reshape(3, 4, 5) for _ in range(2)]
    leaves = []
    for base in data.draw(st.lists(st.sampled_from(bases), min_size=1, max_size=4)):
        view = base.permute(data.draw(st.permutations(range(3))))
        view = view[tuple(slice(data.draw(st.integers(0, n)), None, data.draw(st.integers(1, 2))) for n in view.shape)]
        leaves.append(data.draw(st.sampled_from([view, view.expand(2, *view.shape), view.conj(), base[1, 2, 3]])))
    plain = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
    nest = lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text() | st.integers(), inner)  # noqa: E731
    saved = torch_saved(
        [leaves, data.draw(st.recursive(plain | st.sampled_from(leaves), nest, max_leaves=6))], legacy, protocol
    )
    theirs, ours = torch.load(io.BytesIO(saved), weights_only=False), load(saved)
    assert_same(ours, theirs)
    plain_views = [(a, b) for a, b in zip(ours[0], theirs[0]) if b.numel() and not b.is_conj()]
    for a, b in plain_views:
        assert (a.stride(), a.storage_offset()) == (b.stride(), b.storage_offset())
        for c, d in plain_views:
            same = [x.untyped_storage().data_ptr() == y.untyped_storage().data_ptr() for x, y in ((a, c), (b, d))]
            assert same[0] == same[1]
    back = io.BytesIO()
    ws.convert(io.BytesIO(saved), back, format="torch")
    assert_same(torch.load(io.BytesIO(back.getvalue()), weights_only=True), theirs)


@pytest.mark.parametrize("protocol", range(6))
def test_standard_types_are_rebuilt_under_every_protocol(protocol):
    state = {**samples.plain_values(), **samples.numpy_arrays(), "objects": np.array([1, "a"], object)}
    state["turned"] = np.arange(24).reshape(2, 3, 4).transpose(1, 0, 2)
    assert_same(load(pickle.dumps(state, protocol)), pickle.loads(pickle.dumps(state, protocol)))
    generators = [np.random.default_rng(1), np.random.RandomState(2)]
    assert [each.random() for each in load(pickle.dumps(generators, max(protocol, 2)))] == [
        each.random() for each in generators
    ]


@pytest.mark.parametrize("legacy", [False, True])
def test_every_kind_of_tensor_is_rebuilt(legacy):
    state = samples.torch_tensors()
    state["attribute"] = torch.ones(2)
    state["attribute"].note = "kept by torch, not by us"
    state["version"] = torch.__version__
    assert_same(load(torch_saved(state, legacy)), state)
    assert_same(load(pickle.dumps(state["column"])), state["column"])


def test_python_2_strings_are_text_or_array_bytes():
    data = (
        b"\x80\x02}(U\x02\xc3\xa9U\x01\xffU\x01acnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
        b"(K\x01K\x02\x85cnumpy\ndtype\nU\x02i2K\x00K\x01\x87R(K\x03U\x01>NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
        b"\x89U\x04\x00\x01\xff\xfetbu."
    )
    assert_same(load(data), {"é": "ÿ", "a": np.array([1, -2], np.int16)})


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_the_2016_tar_format(device, path):
    path.write_bytes(samples.torch_tar(device=device))
    loaded = ws.load(path)
    values = torch.arange(6.0)
    assert_same(loaded, collections.OrderedDict(weight=nn.Parameter(values.view(2, 3)), bias=nn.Parameter(values[3:])))
    assert loaded["bias"].data_ptr() == loaded["weight"][1].data_ptr()
    assert (ws.open(path).format, ws.open(path).tensors["bias"].device) == ("torch tar", device)
    with open(path, "rb") as file:
        assert_same(loaded, torch.load(file, weights_only=False, map_location="cpu"))


@pytest.mark.parametrize(
    "options", [{"compression": zipfile.ZIP_DEFLATED}, {"zip64": True}, {"rename": lambda n: "ü x" + n}]
)
def test_zips_that_were_packed_again(options, path):
    state = {"big": torch.arange(3_000_000.0).view(1000, 3000).t(), "small": torch.ones(3)}
    path.write_bytes(samples.rezip(torch_saved(state), **options))
    assert_same(ws.load(path), state)
    assert_same(ws.restore({"big": torch.zeros(3000, 1000), "small": torch.zeros(3)}, path), state)
    with ws.open(path) as opened:
        for columns in (slice(900, 902), slice(3, 5)):
            assert_same(opened.read("big", (slice(None), columns)), state["big"][:, columns])
    ws.convert(path, path)
    assert_same(ws.load(path), state)


def test_big_endian_zips():
    def swap(name, body):
        return (
            b"big"
            if name.endswith("byteorder")
            else np.frombuffer(body, "u4").byteswap().tobytes()
            if "/data/" in name
            else body
        )

    base = torch.randn(4, 3)
    state = {"a": base, "b": base[1:, 1], "c": torch.randn(2, dtype=torch.complex64)}
    data = samples.rezip(torch_saved(state), swap)
    assert_same(torch.load(io.BytesIO(data)), state)
    assert_same(load(data), state)
    assert_same(load(data, select="b"), {"b": state["b"]})


def test_crcs_are_checked_even_for_a_slice(path):
    data = bytearray(torch_saved({"ok": torch.zeros(9), "bad": torch.full((2_000_000,), 1.5)}))
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    for read in (
        ws.load,
        lambda p: ws.open(p).verify(),
        lambda p: ws.open(p).read("bad", 0),
        lambda p: ws.convert(p, p),
    ):
        with pytest.raises(ws.CorruptError, match="They hold bad"):
            read(path)
    assert path.read_bytes() == data and ws.load(path, select="ok")["ok"].sum() == 0


def test_a_zip_saved_without_crcs_says_so(path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(torch.ones(2), path)
    finally:
        torch.serialization.set_crc32_options(True)
    assert ws.load(path).tolist() == [1, 1] and not ws.open(path).checksummed


@pytest.mark.parametrize("legacy", [False, True])
def test_a_cut_anywhere_is_an_error(legacy):
    data = torch_saved({"w": torch.ones(3)}, legacy)
    for length in set(range(len(data))) - {len(pickle.dumps(0x1950A86A20F9469CFC6C, 2))}:
        with pytest.raises(ws.Error):
            load(data[:length])


@pytest.mark.parametrize("how", ["zip", "legacy", "script", "trace"])
def test_a_whole_module_gives_up_its_tensors_by_their_usual_names(how, path):
    def build():
        return nn.Sequential(nn.Linear(2, 3), nn.Sequential(nn.BatchNorm1d(3), nn.ReLU())).eval()

    model, live = build(), build()
    if how in ("zip", "legacy"):
        path.write_bytes(torch_saved(model, how == "legacy"))
    else:
        (torch.jit.script(model) if how == "script" else torch.jit.trace(model, torch.ones(2, 2))).save(path)
    assert list(ws.open(path).tensors) == list(model.state_dict())
    ws.restore(live, path)
    assert_same(live.state_dict(), model.state_dict())


def test_torchscript_from_before_it_used_pickle(path):
    tensor = {"dims": ["2"], "offset": "1", "strides": ["1"], "dataType": "FLOAT", "data": {"key": "tensors/0"}}
    module = {"submodules": [{"name": "fc", "parameters": [{"name": "bias", "tensorId": "0"}]}]}
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("m/model.json", json.dumps({"mainModule": module, "tensors": [tensor]}))
        archive.writestr("m/tensors/0", np.arange(3, dtype="<f4").tobytes())
    assert_same(ws.load(path), {"fc": {"bias": torch.tensor([1.0, 2.0])}})


class Bomb:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


class Settings(dict):
    pass


def test_a_pickle_that_names_a_function_is_inert(tmp_path, path):
    proof = tmp_path / "proof"
    state = {
        "w": torch.ones(1),
        "a": Bomb(subprocess.call, (["touch", str(proof)],)),
        "b": Bomb(exec, (f"open({str(proof)!r}, 'w')",)),
    }
    torch.save({**state, "config": Settings(mean=torch.zeros(1), args=argparse.Namespace(a=1))}, path)
    loaded = ws.load(path)
    assert (
        loaded["a"] == ws.Opaque("subprocess.call", (["touch", str(proof)],))
        and loaded["b"].type_name == "builtins.exec"
    )
    assert loaded["config"].items["args"].a == 1 and list(ws.open(path).tensors) == ["w", "config.mean"]
    assert "subprocess.call" in ws.open(path).classes
    ws.convert(path, tmp_path / "ours")
    assert_same(ws.load(tmp_path / "ours"), loaded)
    assert load(b"\x80\x02cthis\ns\n)R.").type_name == "this.s" and "this" not in sys.modules
    assert not proof.exists()


def test_cycles_give_a_bounded_tree():
    parent = argparse.Namespace(weight=torch.ones(1), children=[])
    parent.children.append(argparse.Namespace(parent=parent))
    loaded = load(torch_saved(parent))
    assert loaded.weight == 1 and loaded.children[0].parent == ws.Opaque("warmstart.cycle")


@pytest.mark.parametrize(
    "data",
    [
        b"\x80\x02K\x01" + b"2\x86" * 100 + b".",
        b"\x80\x02}K\x01" + b"2\x86" * 100 + b"Ns.",
        b"\x80\x02}K\x01" + b"\x85" * 200_000 + b"Ns.",
        pickle.dumps(["x" * 100_000] * 100_000),
    ],
    ids=["doubling", "doubling key", "deep key", "repeated text"],
)
def test_structures_that_blow_up_are_refused(data):
    with pytest.raises(ws.LimitError):
        load(data)


@pytest.mark.parametrize(
    "geometry", [(0, (5,), (1,)), (3, (2,), (1,)), (-1, (1,), (1,)), (3, (2,), (-1,)), (0, (2, 2), (1,))]
)
def test_a_view_outside_its_storage_is_refused(geometry):
    call = Bomb(torch._utils._rebuild_tensor_v2, (torch.ones(4)._typed_storage(), *geometry, False, {}))
    with pytest.raises(ws.FormatError):
        load(torch_saved(call))


def test_sparse_indices_out_of_range_are_refused():
    with pytest.raises(ws.FormatError):
        load(torch_saved(torch.sparse_coo_tensor([[99]], [1.0], (2,), check_invariants=False)))
