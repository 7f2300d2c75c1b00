"""ONNX initializers, against the onnx library."""

import ml_dtypes
import numpy as np
import pytest
from support import assert_same, need

import warmstart as ws

onnx = need("onnx")
DTYPES = ["f2", "f4", "f8", "i1", "u2", "i8", "?", "c8", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4]
ARRAYS = {np.dtype(dtype).name: np.arange(7).astype(dtype).reshape(1, 7) for dtype in DTYPES}


def model_of(arrays, nodes=()):
    tensors = [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()]
    return onnx.helper.make_model(onnx.helper.make_graph(nodes, "graph", [], [], tensors))


@pytest.mark.parametrize("options", [{}, {"location": "data"}, {"all_tensors_to_one_file": False}])
def test_initializers_come_back_from_any_place(tmp_path, options):
    onnx.save(model_of(ARRAYS), tmp_path / "m.onnx", save_as_external_data=bool(options), size_threshold=0, **options)
    assert_same(ws.load(tmp_path / "m.onnx"), ARRAYS)


def test_those_of_a_branch_are_found(path):
    branches = {f"{name}_branch": model_of({"w": np.full(2, at)}).graph for at, name in enumerate(("else", "then"))}
    path.write_bytes(model_of({}, [onnx.helper.make_node("If", ["c"], ["y"], **branches)]).SerializeToString())
    assert {name: each.tolist() for name, each in ws.load(path).items()} == {"w": [0, 0], "w~2": [1, 1]}


@pytest.mark.parametrize("location", ["../secret", "{folder}/secret", "link", "linked/secret"])
def test_external_data_is_confined_to_the_models_folder(tmp_path, location):
    (tmp_path / "secret").write_bytes(bytes(8))
    (folder := tmp_path / "model").mkdir()
    (folder / "link").symlink_to(tmp_path / "secret")
    (folder / "linked").symlink_to(tmp_path)
    model = model_of({"w": np.ones(1)})
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location.format(folder=tmp_path))
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(ws.FormatError, match="folder"):
        ws.open(folder)
