"""ONNX's initializers and constants, against the onnx library."""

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


@pytest.mark.parametrize("options", [{}, {"location": "weights.data"}, {"all_tensors_to_one_file": False}])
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


WEIGHT = np.arange(4, dtype="f4").reshape(2, 2)


def constant(name, **value):
    return onnx.helper.make_node("Constant", [], [name], **(value or {"value": onnx.numpy_helper.from_array(WEIGHT)}))


def loaded(model, path, **options):
    onnx.save(model, path, format="protobuf", **options)
    return ws.load(path)


@pytest.mark.parametrize("external", [False, True])
def test_constants_come_back_from_any_graph_or_function(path, external):
    branch = onnx.helper.make_node("If", ["c"], ["y"], then_branch=model_of({}, [constant("w")]).graph)
    model = model_of({"bias": WEIGHT * 2}, [constant("w"), branch])
    model.functions.append(onnx.helper.make_function("mine", "Block", [], ["w"], [constant("w")], []))
    options = {"save_as_external_data": external, "size_threshold": 0, "convert_attribute": True}
    assert_same(loaded(model, path, **options), {"bias": WEIGHT * 2, "w": WEIGHT, "w~2": WEIGHT, "Block.w": WEIGHT})


def test_a_constant_comes_back_in_each_of_its_forms(path):
    values, indices = np.float32([7]), np.int64([3])
    sparse = onnx.helper.make_sparse_tensor(*map(onnx.numpy_helper.from_array, (values, indices)), [2, 2])
    forms = {
        "sparse_value": (sparse, {"values": values, "indices": indices, "shape": (2, 2)}),
        "value_floats": ([0.5, 2.0], np.float32([0.5, 2])),
        "value_ints": ([1, 2], np.int64([1, 2])),
        "value_float": (0.0, np.array(0, "f4")),
        "value_int": (3, np.array(3)),
        "value_string": ("a", b"a"),
    }
    model = model_of({}, [constant(form, **{form: given}) for form, (given, _) in forms.items()])
    assert_same(loaded(model, path), {form: right for form, (_, right) in forms.items()})


def test_weights_in_other_attributes_are_read_and_settings_are_not(path):
    nodes = [
        onnx.helper.make_node("LinearRegressor", ["x"], ["y"], "fit", domain="ai.onnx.ml", coefficients=[1.0, 2.0]),
        onnx.helper.make_node("Mine", ["y"], ["z"], domain="mine", table=onnx.numpy_helper.from_array(WEIGHT)),
        onnx.helper.make_node("Transpose", ["z"], ["out"], perm=[1, 0]),
    ]
    assert_same(loaded(model_of({}, nodes), path), {"fit.coefficients": np.float32([1, 2]), "z.table": WEIGHT})


def test_the_initializers_for_training_are_read(path):
    model = model_of({})
    model.training_info.add().algorithm.CopyFrom(model_of({"moment": WEIGHT}).graph)
    assert_same(loaded(model, path), {"moment": WEIGHT})


def test_a_state_needs_the_constants_that_may_be_weights_and_not_the_shapes(path):
    path.write_bytes(model_of({}, [constant("w"), constant("shape", value_ints=[2, 2])]).SerializeToString())
    ws.restore(live := {"w": WEIGHT * 0}, path)
    assert_same(live, {"w": WEIGHT})
    with pytest.raises(ws.Error, match=r"\bw\b"):
        ws.restore({"shape": np.int64([0, 0])}, path)
