"""Casts and means against quantized weights, masks, overflows and adapters."""

import os

import pytest
import torch
from support import assert_same, need
from support.commands import run

import warmstart as ws

FP8 = torch.float8_e4m3fn


def codes(dtype, *shape):
    return torch.randint(1, 100, shape).to(dtype)


def bitsandbytes_layer(kind, **options):
    layer = getattr(need("bitsandbytes").nn, kind)(64, 64, bias=False, **options)
    return {f"a.{name}": value for name, value in layer.to("cpu").state_dict().items()}


def torchao_layer():
    quantization, layer = need("torchao.quantization"), torch.nn.Sequential(torch.nn.Linear(8, 8, bias=False))
    quantization.quantize_(layer, quantization.Int8WeightOnlyConfig(version=2))
    return dict(layer.state_dict())


def flat_torchao_layer():
    return need("torchao.prototype.safetensors.safetensors_support").flatten_tensor_state_dict(torchao_layer())[0]


QUANTIZED = {
    "fp8 by blocks": lambda: {"a.weight": codes(FP8, 4, 4), "a.weight_scale_inv": torch.rand(1, 1) / 9000},
    "fp8 with a cache": lambda: {
        "a.weight": codes(FP8, 4, 4),
        "a.weight_scale": torch.rand(1),
        "k_scale": torch.rand(1),
    },
    "fp8 experts": lambda: {"a.gate_up_proj": codes(FP8, 2, 4, 4), "a.gate_up_proj_scale_inv": torch.rand(2, 1, 1)},
    "ComfyUI": lambda: {"a.weight": codes(FP8, 4, 4), "a.scale_weight": torch.rand(())},
    "GPTQ and AWQ": lambda: {
        "a.qweight": codes(torch.int32, 1, 8),
        "a.qzeros": codes(torch.int32, 1, 1),
        "a.scales": torch.rand(1, 8).half(),
    },
    "compressed-tensors": lambda: {
        "a.weight_packed": codes(torch.uint8, 4, 2),
        "a.weight_scale": codes(FP8, 4, 1),
        "a.weight_global_scale": torch.rand(1),
    },
    "MLX": lambda: {"a.weight": codes(torch.uint32, 4, 1), "a.scales": torch.rand(4, 1), "a.biases": torch.rand(4, 1)},
    "HQQ": lambda: {"a.W_q": codes(torch.uint8, 4, 2), "a.scale": torch.rand(4, 1), "a.zero": torch.rand(4, 1)},
    "quanto": lambda: {"a.weight._data": codes(torch.int8, 4, 4), "a.weight._scale": torch.rand(4, 1)},
    "4 bits as floats": lambda: bitsandbytes_layer("Linear4bit", quant_type="nf4", quant_storage=torch.float16),
    "LLM.int8": lambda: bitsandbytes_layer("Linear8bitLt", has_fp16_weights=False),
    "torchao": torchao_layer,
    "torchao in a file": flat_torchao_layer,
}


def stored(name):
    with ws.open(name) as checkpoint:
        return {name: checkpoint.read(name) for name in checkpoint.tensors if name != "norm.weight"}


@pytest.mark.parametrize("kind", QUANTIZED)
def test_a_quantized_weight_stays_whole_or_is_refused(kind):
    torch.manual_seed(0)
    first, second = QUANTIZED[kind](), QUANTIZED[kind]()
    for name, state, norm in (("first", first, 1.0), ("again", first, 2.0), ("second", second, 2.0)):
        ws.save(state | {"norm.weight": torch.full((2,), norm)}, name)

    ws.convert("first", "cast", dtype="bfloat16")
    ws.average(["first", "again"], "mean", dtype="bfloat16")
    ws.save(ws.load("first", dtype="bfloat16"), "loaded")
    with ws.Publisher("feed", ws.load("first"), dtype="bfloat16") as publisher:
        publisher.publish(1)
    for name, norm in (("cast", 1), ("mean", 1.5), ("loaded", 1), ("feed", 1)):
        assert_same(stored(name), stored("first"))
        assert_same(ws.load(name)["norm.weight"], torch.full((2,), norm).bfloat16())
    with pytest.raises(ws.MismatchError, match="quantized or sparse"):
        ws.average(["first", "second"], "refused")
    assert not os.path.exists("refused")


def test_packed_bits_are_not_taken_for_nan():
    torch.manual_seed(1)
    state = bitsandbytes_layer("Linear4bit", quant_type="nf4", quant_storage=torch.bfloat16)
    ws.save(state, "nf4")
    assert state["a.weight"].isnan().any() and "ok" in run("verify", "nf4", "--finite")


def test_sparse_weights_that_differ_have_no_mean():
    for shift in (0, 1):
        ws.save({"w": torch.ones(1), "s": torch.eye(3).roll(shift, 0).to_sparse()}, f"s{shift}")
    with pytest.raises(ws.MismatchError, match="quantized or sparse"):
        ws.average(["s0", "s1"], "mean")


def test_codes_are_not_cast_when_their_scales_are_left_out():
    ws.save(QUANTIZED["fp8 by blocks"](), "fp8")
    assert ws.load("fp8", exclude="*_scale_inv", dtype="bfloat16")["a.weight"].dtype == FP8
    for options in ({}, {"cast": True, "ignore": "*_scale_inv"}):
        with pytest.raises(ws.MismatchError, match="is quantized") as caught:
            ws.restore({"a.weight": torch.zeros(4, 4).bfloat16()}, "fp8", **options)
        assert "cast=True" not in str(caught.value)


def published(state, dtype):
    with ws.Publisher("out", state, dtype=dtype) as publisher:
        publisher.publish(1)


def by_convert(target):
    return lambda state, dtype: ws.convert("in", target, dtype=dtype)


WRITERS = {
    "out": by_convert("out"),
    "out/": by_convert("out/"),
    "out.pt": by_convert("out.pt"),
    "out mean": lambda state, dtype: ws.average(["in", "in", "in"], "out", dtype=dtype),
    "out feed": published,
}
LAYOUTS = {"plain": lambda tensor: tensor, "transposed": lambda tensor: tensor.t().contiguous().t()}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("writer", WRITERS)
def test_a_written_cast_keeps_a_mask_and_refuses_an_overflow(writer, layout, every_core):
    target = writer.split()[0]
    values = torch.ones(300, 200)
    values[299, 197:] = torch.tensor([torch.finfo(torch.float32).min, -torch.inf, -65519.0])
    too_large = {
        "mask": values,
        "variance": LAYOUTS[layout](torch.full((300, 200), 1.0).index_fill(0, torch.tensor(299), 65520)),
    }
    ws.save(too_large, "in")
    with pytest.raises(ws.MismatchError, match="variance holds 65520, and float16 reaches only 65504"):
        WRITERS[writer](too_large, "float16")
    assert not os.path.exists(target) or (
        writer == "out feed" and not any(name.startswith("version") for name in os.listdir(target))
    )
    assert ws.load("in", dtype="float16")["variance"].isinf().sum() == 200

    ws.save(state := {"mask": LAYOUTS[layout](values)}, "in")
    WRITERS[writer](state, "bfloat16")
    expected = values.bfloat16()
    expected[299, 197] = torch.finfo(torch.bfloat16).min
    assert torch.equal(ws.load(target)["mask"], expected)


def test_a_mean_that_leaves_the_range_is_refused():
    for name, value in (("a", 60_000), ("b", 0)):
        ws.save({"w": torch.tensor([value, 1.0]).half()}, name)
    with pytest.raises(ws.MismatchError, match="w holds 120000"):
        ws.average(["a", "b"], "mean", weights=[2, -1])


FACTORS = [
    ("q.lora_A.weight", "q.lora_B.weight"),
    ("model.q.lora_A.default.weight", "model.q.lora_B.default.weight"),
    ("e.lora_embedding_A", "e.lora_embedding_B"),
    ("lora_unet_q.lora_down.weight", "lora_unet_q.lora_up.weight"),
    ("unet.q.lora.down.weight", "unet.q.lora.up.weight"),
    ("q.hada_w1_a", "q.hada_w1_b"),
]


@pytest.mark.parametrize(("down", "up"), FACTORS)
def test_adapters_have_a_mean_only_if_one_factor_is_shared(down, up):
    shared, ups = torch.randn(2, 8), torch.randn(2, 8, 2)
    ws.save({down: shared, up: ups[0]}, "a")
    ws.save({down: shared, up: ups[1]}, "b")
    ws.save({down: shared + 1, up: ups[1]}, "c")
    ws.average(["a", "b"], "mean")
    mean = ws.load("mean")
    assert torch.allclose(mean[up] @ mean[down], (ups @ shared).mean(0), atol=1e-6)
    with pytest.raises(ws.MismatchError, match="merge=True"):
        ws.average(["a", "c"], "mean")


@pytest.mark.parametrize("order", [1, -1])
def test_a_tie_that_is_stored_under_one_name_averages_with_one_under_both(order):
    tied = torch.ones(2)
    ws.save({"embed": tied, "head": tied}, "both")
    ws.save({"embed": tied * 3}, "one")
    ws.average(["both", "one"][::order], "mean")
    assert_same(ws.load("mean"), dict.fromkeys(["embed", "head"], tied * 2))
