"""GGUF, against the gguf library."""

import numpy as np
import pytest
import torch
from support import assert_same, cli, need

import warmstart as ws

pytestmark = pytest.mark.filterwarnings("error:warmstart", "ignore::RuntimeWarning")
gguf = need("gguf")
KINDS = [kind for kind in gguf.quants._type_traits if kind.name != "BF16"]
Q4_K = gguf.GGMLQuantizationType.Q4_K


def write(path, tensors, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_array("tokenizer.ggml.tokens", ["a", "é", ""])
    writer.add_array("nested", [[1, 2], [3]])
    writer.add_float32("scale", 0.5)
    writer.add_bool("flag", True)
    for name, (array, kind) in tensors.items():
        writer.add_tensor(name, array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def blocks(kind, rows=3):
    return np.random.default_rng(kind.value).integers(256, size=(rows, 2 * gguf.GGML_QUANT_SIZES[kind][1]), dtype="u1")


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)
def test_each_quantized_type_is_listed_and_reads_as_the_librarys_values(path, kind):
    write(path, {"w": (blocks(kind), kind)})
    right = gguf.dequantize(blocks(kind), kind)
    with ws.open(path) as checkpoint:
        info = checkpoint.tensors["w"]
        assert (info.dtype, info.shape, info.nbytes) == (kind.name, right.shape, blocks(kind).nbytes)
        assert_same(checkpoint.read("w"), right)
        assert_same(checkpoint.read("w", np.s_[1:, 5:40]), right[1:, 5:40].copy())


def test_a_large_quantized_tensor_converts_block_by_block(path, tmp_path):
    raw = gguf.quantize(np.random.default_rng(0).random((3000, 1024), np.float32), gguf.GGMLQuantizationType.Q5_0)
    write(path, {"w": (raw, gguf.GGMLQuantizationType.Q5_0)})
    ws.convert(path, tmp_path / "out", dtype="float16")
    assert_same(ws.load(tmp_path / "out")["w"], gguf.dequantize(raw, gguf.GGMLQuantizationType.Q5_0).astype("f2"))


@pytest.mark.parametrize("order", list(gguf.GGUFEndian))
def test_plain_tensors_and_metadata_come_back(path, order):
    arrays = {dtype: np.arange(6).astype(dtype).reshape(2, 3) for dtype in ("f2", "f4", "f8", "i1", "i2", "i4", "i8")}
    write(path, {name: (array.copy(), None) for name, array in arrays.items()}, endianess=order)
    values = {"general.architecture": "llama", "tokenizer.ggml.tokens": ["a", "é", ""], "nested": [[1, 2], [3]]}
    assert_same(ws.load(path), {**values, "scale": 0.5, "flag": True, **arrays})


def test_a_module_is_restored_without_a_place_for_the_metadata(path):
    write(path, {"weight": (np.ones((2, 3), "f4"), None)})
    layer = torch.nn.Linear(3, 2, bias=False)
    ws.restore(layer, path)
    assert layer.weight.eq(1).all()


@pytest.fixture
def split(tmp_path):
    write(tmp_path / "m.gguf", {f"w{at}": (np.full(4, at, "f4"), None) for at in range(5)}, split_max_tensors=2)
    return sorted(tmp_path.iterdir())


def test_any_part_of_a_split_model_or_its_folder_gives_all(split):
    for source in (*split, split[0].parent):
        assert [each[0] for each in ws.load(source, select="w*").values()] == [0, 1, 2, 3, 4]


def test_a_lost_part_is_named(split):
    split[2].unlink()
    with pytest.raises(ws.CorruptError, match="00003-of-00003"):
        ws.open(split[0])


def test_statistics_are_of_the_values(path):
    write(path, {"w": (blocks(Q4_K), Q4_K)})
    status, out, _ = cli("inspect", "--stats", path)
    assert status == 0 and "Q4_K" in out and "mean" in out


def test_a_count_of_parts_that_is_no_number_is_refused_with_its_type(path):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_string("split.count", "two")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    with pytest.raises(ws.FormatError, match=f"{path.name}: it has a value of type str where int is needed"):
        ws.load(path)
