"""What holds for every format. A new row in the table needs an example in support/examples.py."""

import hashlib
import json
import shutil
import sys

import numpy as np
import psutil
import pytest
from support import ROOT, assert_same, cli, contents, examples, python

import warmstart as ws
from warmstart.formats import table
from warmstart.stores import locate

pytestmark = pytest.mark.filterwarnings("error:warmstart", "ignore:torch.distributed is")
EXAMPLES = examples.FILES | examples.FOLDERS | examples.RECORDED
SHARED = ROOT.parent / "shared/other-formats"
WITHOUT_FRAMEWORKS = "import sys; sys.modules.update(dict.fromkeys(['torch', 'jax', 'tensorflow', 'orbax', 'flax']))\n"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    for name, make in EXAMPLES.items():
        make(folder / name)
    return folder


@pytest.fixture(params=EXAMPLES)
def example(request, made):
    return made / request.param


def tensors_of(source):
    with ws.open(source) as checkpoint:
        return {name: checkpoint.read(name, framework="numpy") for name in checkpoint.tensors}


def test_every_row_has_an_example():
    tested_elsewhere = {"TensorFlow data", "TensorFlow state", "Keras shards", "delta", "delta file"}
    assert {row.name for row in (*table.FILES, *table.ZIPS, *table.FOLDERS)} - tested_elsewhere <= {*EXAMPLES}


@pytest.mark.parametrize("name", examples.FILES | examples.FOLDERS)
def test_it_gives_the_values_that_were_saved(made, name):
    assert examples.WEIGHT.tobytes() in [array.tobytes() for array in tensors_of(made / name).values()]


def test_slices_are_those_of_the_whole(example):
    with ws.open(example) as checkpoint:
        for name, whole in tensors_of(example).items():
            assert checkpoint.tensors[name].shape == whole.shape
            if whole.ndim:
                assert np.array_equal(checkpoint.read(name, np.s_[..., 1::2], framework="numpy"), whole[..., 1::2])


def test_it_converts_to_ours_without_a_difference(example, path):
    ws.convert(example, path)
    assert_same(tensors_of(path), tensors_of(example))
    changed = json.loads(cli("diff", "--json", example, path)[1])["changed"]
    assert all(change["dtype"] == ["Q8_0", "float32"] and not change["different"] for change in changed.values())
    assert cli("verify", example)[0] == cli("inspect", "--json", example)[0] == 0


def test_it_restores_in_place(example):
    right = tensors_of(example)
    name = max(right, key=lambda name: right[name].size)
    live = np.zeros_like(right[name])
    ws.restore(live, example, at=None if name == "tensor" else name)
    assert_same(live, right[name])


def test_it_reads_from_a_bucket_too(example, root):
    for name, data in contents(example).items() if example.is_dir() else [("", example.read_bytes())]:
        locate.folder_of(f"{root}/copy/{name}".rstrip("/")).write(data)
    assert_same(tensors_of(f"{root}/copy"), tensors_of(example))


def test_closing_leaves_no_file_open(example):
    def is_open():
        return any(file.path.startswith(str(example)) for file in psutil.Process().open_files())

    with ws.open(example) as checkpoint:
        checkpoint.verify()
        assert is_open()
    assert not is_open()


def test_a_file_that_is_cut_short_gives_our_error_or_the_right_values(example, tmp_path):
    right, copy = tensors_of(example), tmp_path / "copy"
    (shutil.copytree if example.is_dir() else shutil.copy)(example, copy)
    errors = 0
    for file in [each for each in copy.rglob("*") if each.is_file()] or [copy]:
        data = file.read_bytes()
        for length in {0, len(data) // 3, len(data) * 2 // 3, max(0, len(data) - 9)}:
            file.write_bytes(data[:length])
            try:
                assert_same(tensors_of(copy), right, f"{file.name} at {length}")
            except ws.Error as error:
                assert str(copy) in str(error)
                errors += 1
        file.write_bytes(data)
    assert errors


def test_none_needs_a_framework(made):
    code = "import warmstart as ws\nfor path in sys.argv[1:]: ws.load(path)"
    python(WITHOUT_FRAMEWORKS + code, *made.iterdir())


@pytest.mark.parametrize(
    ("name", "module", "extra"),
    [
        ("GGUF", "gguf", "gguf"),
        ("HDF5", "h5py", "keras"),
        ("ONNX", "onnx", "onnx"),
        ("Orbax", "tensorstore", "orbax"),
        ("TensorFlow", "google_crc32c", "tensorflow"),
    ],
)
def test_a_missing_library_names_its_extra(made, name, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ws.UnsupportedError, match=rf"pip install \S+\[{extra}\]"):
        ws.open(made / name)


@pytest.mark.skipif(not SHARED.exists(), reason="needs ../shared/other-formats")
def test_real_files_give_their_manifests_values():
    for name, about in json.loads((SHARED / "manifest.json").read_text()).items():
        found = {
            key: {
                "dtype": each.dtype.name,
                "shape": [*each.shape],
                "sha256": hashlib.sha256(each.tobytes()).hexdigest(),
            }
            for key, each in tensors_of(SHARED / name).items()
        }
        assert found == about["tensors"], name
