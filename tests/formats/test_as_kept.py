"""Files as people keep them: compressed, archived, pickled by other libraries, or with more after their end."""

import bz2
import gzip
import lzma
import pickle
import shutil
import tarfile
import zipfile

import numpy as np
import pytest
import torch
import zstandard
from support import assert_same, flip, need

import warmstart as ws

pytestmark = pytest.mark.filterwarnings("error:warmstart")
STATE = {"w": torch.arange(3000.0), "step": 3}
PACKERS = {"gzip": gzip.compress, "xz": lzma.compress, "bzip2": bz2.compress, "zstd": zstandard.compress}


@pytest.fixture(params=[ws.save, torch.save])
def plain(request, tmp_path):
    (tmp_path / "model").mkdir()
    request.param(STATE, tmp_path / "model/model_weights.ckpt")
    return tmp_path / "model/model_weights.ckpt"


@pytest.mark.parametrize("packer", PACKERS)
def test_a_file_compressed_in_several_streams_reads_as_the_plain_one(plain, path, packer):
    data = plain.read_bytes()
    path.write_bytes(PACKERS[packer](data[:5000]) + PACKERS[packer](data[5000:]))
    assert_same(ws.load(path), STATE)


@pytest.mark.parametrize("packer", PACKERS)
def test_a_compressed_file_that_is_cut_short_says_so(plain, path, packer):
    path.write_bytes(PACKERS[packer](plain.read_bytes())[:-3])
    with pytest.raises(ws.CorruptError, match="cut short"):
        ws.open(path)


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "xztar"])
@pytest.mark.parametrize("inside", [".", "model"])
def test_a_checkpoint_in_an_archive_is_found(plain, tmp_path, kind, inside):
    (plain.parent / "model_config.yaml").write_text("a: 1")
    (plain.parent / "._model_weights.ckpt").write_text("from macOS")
    archive = shutil.make_archive(tmp_path / "packed", kind, plain.parent if inside == "." else tmp_path, inside)
    assert_same(ws.load(archive), STATE)
    assert [name.rpartition("/")[2] for name in ws.open(archive).details["unread"]] == ["model_config.yaml"]


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_a_sharded_folder_in_an_archive_is_joined(tmp_path, kind):
    ws.save({**STATE, "v": torch.ones(3000)}, tmp_path / "model", shard_bytes=12_000)
    assert_same(ws.load(shutil.make_archive(tmp_path / "packed", kind, tmp_path, "model")), ws.load(tmp_path / "model"))


def test_several_checkpoints_in_an_archive_are_its_branches(plain, path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("data", "{}")
        for name in ("policy.optimizer.pth", "policy.pth"):
            archive.write(plain, name)
    assert_same(ws.load(path), {"policy.optimizer": STATE, "policy": STATE})
    assert_same(ws.load(path, at="policy"), STATE)


@pytest.mark.parametrize("count", [100, 5_000_000])
def test_a_zips_crc_guards_a_member_that_has_none(path, count):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model.safetensors", need("safetensors.numpy").save({"w": np.ones(count, "f4")}))
    flip(path, 300)
    with pytest.raises(ws.CorruptError, match="CRC"):
        ws.load(path)


def test_a_damaged_header_does_not_end_a_tar_early(plain, path):
    with tarfile.open(path, "w", format=tarfile.GNU_FORMAT) as archive:
        archive.add(plain, "a.pt")
        second = archive.offset
        archive.add(plain, "b.pt")
    flip(path, second)
    with pytest.raises(ws.CorruptError, match="damaged"):
        ws.open(path)


ARRAYS = {
    "plain": np.arange(6.0).reshape(2, 3),
    "fortran": np.asfortranarray(np.arange(6).reshape(2, 3)),
    "records": np.ones(2, [("a", "i2"), ("b", "f4")]),
    "scalar": np.array(1.5),
    "empty": np.ones((0, 2)),
    "objects": np.array([{"a": 1}, None]),
    "after": "the end",
}


@pytest.mark.parametrize("compress", [0, 3, "gzip", "bz2", "lzma", "xz"])
@pytest.mark.parametrize("protocol", [2, 4])
def test_joblibs_files_give_joblibs_values(path, compress, protocol):
    need("joblib").dump(ARRAYS, path, compress, protocol)
    assert_same(ws.load(path), need("joblib").load(path))


def test_dills_classes_are_named_and_their_tensors_found(path):
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.activation = torch.nn.Linear(2, 2), lambda x: x

    class Marked(np.ndarray):
        pass

    saved, live = Net(), Net()
    torch.save({"net": saved, "array": np.ones(2).view(Marked), "kinds": {1}}, path, pickle_module=need("dill"))
    tree = ws.load(path)
    assert tree["net"].type_name.endswith(".Net") and tree["array"].tolist() == [1, 1] and tree["kinds"] == {1}
    ws.restore(live, path, at="net")
    assert_same(live.layer.weight, saved.layer.weight)


def test_a_pickled_omegaconf_config_is_its_plain_values(path):
    plain = {"lr": 0.1, "layers": [1, {"kind": None}], "copy": "${lr}", "open": "???", "none": {}}
    torch.save({"config": need("omegaconf").OmegaConf.create(plain)}, path)
    assert_same(ws.load(path), {"config": plain})


@pytest.mark.parametrize("dump", [np.save, lambda file, array: pickle.dump(array, file)])
def test_values_in_a_row_are_all_read(path, dump):
    arrays = [np.ones(2), np.array([{"a": 1}]), np.arange(3)]
    with path.open("wb") as file:
        for array in arrays:
            dump(file, array)
    assert_same(ws.load(path), arrays)
    with path.open("rb") as file:
        assert_same([ws.load(file) for _ in arrays], arrays)


@pytest.mark.parametrize(
    "dump",
    [
        np.save,
        lambda file, array: pickle.dump(array, file),
        lambda file, array: torch.save(array, file, _use_new_zipfile_serialization=False),
    ],
)
def test_other_bytes_after_the_end_are_reported(path, dump):
    with path.open("wb") as file:
        dump(file, np.ones(2))
        file.write(b"and more")
    with pytest.warns(UserWarning, match="8 bytes from byte"):
        assert ws.load(path).tolist() == [1, 1]


def test_a_variant_stands_for_its_folder_only_where_the_original_is_absent(tmp_path):
    ws.save({"w": np.ones(1, "f2")}, tmp_path / "diffusion_pytorch_model.fp16.safetensors")
    assert ws.load(tmp_path)["w"].dtype == "f2"
    ws.save({"w": np.ones(1, "f4")}, tmp_path / "diffusion_pytorch_model.safetensors")
    assert ws.load(tmp_path)["w"].dtype == "f4"


def test_a_sharded_variant_opens_by_its_folder_or_its_index(tmp_path):
    transformers = need("transformers")
    sizes = {"vocab_size": 32, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes))
    model.save_pretrained(tmp_path, variant="fp16", max_shard_size=1500)
    for source in (tmp_path, tmp_path / "model.safetensors.index.fp16.json"):
        assert_same(dict(sorted(ws.load(source).items())), dict(sorted(model.state_dict().items())))


@pytest.mark.parametrize(("head", "name"), [(b"\x1c\0\0\0TFL3", "TensorFlow Lite"), (b"\x04\x22\x4d\x18", "lz4")])
def test_a_sound_file_of_another_kind_is_named(path, head, name):
    path.write_bytes(head + bytes(range(100)))
    with pytest.raises(ws.UnsupportedError, match=name):
        ws.open(path)


@pytest.mark.parametrize("suffix", [".gguf", ".ONNX", ".h5", ".msgpack", ".npy", ".tflite", ".pt.gz"])
def test_convert_refuses_the_suffix_of_a_format_that_it_does_not_write(plain, tmp_path, suffix):
    with pytest.raises(ws.UnsupportedError, match="does not write"):
        ws.convert(plain, tmp_path / f"out{suffix}")
    assert not (tmp_path / f"out{suffix}").exists()


@pytest.mark.parametrize("names", [("a/m.pt", "b/m.pt"), ("top.pt", "a/m.pt"), ("data.pkl", "model.pt")])
def test_no_checkpoint_in_an_archive_hides_another(plain, path, names):
    with zipfile.ZipFile(path, "w") as archive:
        for name in names:
            archive.write(plain, f"run/{name}")
    assert_same(ws.load(path), {name.partition(".")[0]: STATE for name in names})
