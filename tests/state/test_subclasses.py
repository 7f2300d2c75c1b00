"""Tensors that wrap other tensors."""

import pytest
import torch
from support import assert_same, need, python
from support.restoring import each_saver, refusal
from torch import nn

import warmstart as ws

pytestmark = pytest.mark.filterwarnings("error:warmstart")
quantization = need("torchao.quantization")
INPUTS = torch.linspace(-1, 1, 128).view(2, 64)


def quantized(config=None):
    model = nn.Sequential(nn.Linear(64, 64))
    quantization.quantize_(model, config or quantization.Int8DynamicActivationInt8WeightConfig())
    return model


@each_saver
def test_a_quantized_weight_is_filled_in_place(save, path):
    saved, live = quantized(), quantized()
    save(saved, path)
    weight, codes = live[0].weight, live[0].weight.qdata
    assert ws.match(live, path).restored == ["0.weight", "0.bias"]
    ws.restore(live, path)
    assert live[0].weight is weight and weight.qdata is codes and torch.equal(live(INPUTS), saved(INPUTS))


@each_saver
def test_load_gives_what_load_state_dict_takes(save, path):
    saved, live = quantized(), quantized()
    save(saved, path)
    live.load_state_dict(ws.load(path))
    assert torch.equal(live(INPUTS), saved(INPUTS))


@each_saver
def test_a_file_imports_no_class(save, path):
    save(quantized(), path)
    code = """
        import sys, torch, warmstart as ws
        assert isinstance(ws.load(sys.argv[1])["0.weight"], ws.Opaque) and "torchao" not in sys.modules
    """
    python(code, path)


@each_saver
@pytest.mark.parametrize(
    "live",
    [
        lambda: nn.Sequential(nn.Linear(64, 64)),
        lambda: quantized(quantization.Int8WeightOnlyConfig()),
        lambda: quantized(quantization.Float8WeightOnlyConfig()),
    ],
    ids=["not quantized", "other settings", "other class"],
)
def test_another_quantization_is_a_mismatch(live, save, path):
    save(quantized(), path)
    model = live()
    bias = model[0].bias.clone()
    with pytest.raises(ws.MismatchError, match="nothing was changed") as caught:
        ws.restore(model, path)
    assert caught.value.report.mismatched == ["0.weight"] and torch.equal(model[0].bias, bias)


@each_saver
def test_a_cast_and_a_rename_take_it_whole(save, path, tmp_path):
    saved = quantized()
    save(saved, path)
    ws.convert(path, tmp_path / "half", dtype="bfloat16", rename={"0": "layer"})
    loaded = ws.load(tmp_path / "half")
    assert_same(loaded["layer.weight"].scale, saved[0].weight.scale)
    assert loaded["layer.bias"].dtype == torch.bfloat16


class Pair(torch.Tensor):
    """A subclass that nobody has vouched for."""

    @staticmethod
    def __new__(cls, inner, label):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner, label):
        self.inner, self.label = inner, label

    def __tensor_flatten__(self):
        return ["inner"], self.label

    @staticmethod
    def __tensor_unflatten__(parts, label, size, stride):
        return Pair(parts["inner"], label)

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs):
        raise NotImplementedError(function)


def test_a_class_is_rebuilt_only_if_it_is_vouched_for(path, monkeypatch):
    monkeypatch.setattr("warmstart.frameworks.classes._registered", {})
    ws.save({"a": Pair(torch.ones(2), "x"), "b": Pair(torch.ones(3), "y")}, path)
    assert isinstance(ws.load(path)["a"], ws.Opaque)
    assert refusal({"a": None, "b": None}, path).report.mismatched == ["a", "b"]

    assert ws.restore({"a": None, "b": Pair(torch.zeros(3), "y")}, path)["a"].inner.tolist() == [1, 1]
    with torch.serialization.safe_globals([Pair]):
        assert ws.load(path)["a"].label == "x"
    ws.register_type(Pair)
    assert ws.load(path)["b"].label == "y"


def test_a_wrapper_of_one_plain_weight_takes_a_plain_file(path):
    ws.save({"w": torch.ones(2)}, path)
    assert ws.restore({"w": Pair(torch.zeros(2), "x")}, path)["w"].inner.tolist() == [1, 1]
