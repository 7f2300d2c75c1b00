import json
import os
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from support import assert_same, need

import warmstart as ws

INDEX = "model.safetensors.index.json"
STATE = {"a": torch.ones(300), "b": torch.zeros(300)}


@pytest.mark.parametrize(
    ("index", "save"), [(INDEX, safetensors.torch.save_file), ("pytorch_model.bin.index.json", torch.save)]
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_hub_folder_opens_through_the_caches_links(index, save, encoding, tmp_path):
    (tmp_path / "snapshot").mkdir()
    for name, tensor in STATE.items():
        save({name: tensor}, tmp_path / f"blob-{name}")
        (tmp_path / f"snapshot/part-{name}").symlink_to(f"../blob-{name}")
    text = json.dumps({"metadata": {}, "weight_map": {name: f"part-{name}" for name in STATE}}, indent=1)
    (tmp_path / "snapshot" / index).write_text(text, encoding, newline="\r\n")
    for source in (tmp_path / "snapshot", tmp_path / "snapshot" / index):
        assert_same(ws.load(source, framework="torch"), STATE)
    (tmp_path / "blob-b").unlink()
    with pytest.raises(ws.CorruptError, match="part-b.*missing"):
        ws.load(tmp_path / "snapshot")


def test_a_folder_with_one_model_file_and_one_with_several(tmp_path):
    with pytest.raises(ws.FormatError, match="no checkpoint"):
        ws.load(tmp_path)
    torch.save("arguments", tmp_path / "training_args.bin")
    ws.save(STATE, tmp_path / "adapter.safetensors")
    assert_same(ws.load(tmp_path), STATE)
    ws.save(STATE, tmp_path / "other.safetensors")
    with pytest.raises(ws.FormatError, match="several"):
        ws.load(tmp_path)


@pytest.mark.parametrize("name", ["../outside", "/etc/passwd", "a/../../outside", "..\\outside", "C:outside", ""])
def test_an_index_cannot_name_files_outside_its_folder(name, tmp_path):
    ws.save(STATE, tmp_path / "outside")
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / INDEX).write_text(json.dumps({"weight_map": {"a": name}}))
    with pytest.raises(ws.FormatError, match="inside its folder"):
        ws.load(tmp_path / "in")
    ws.save(STATE, tmp_path / "in", shard_bytes=1000)
    assert (tmp_path / "outside").exists()


def test_an_overwrite_takes_new_names_and_spares_other_files(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    ws.save({"stale": np.ones(1)}, tmp_path / "model.safetensors")
    with pytest.warns(UserWarning, match="model.safetensors.superseded"):
        ws.save(STATE, tmp_path, shard_bytes=1200)
    assert ws.load(tmp_path / "model.safetensors.superseded") == {"stale": 1}
    (tmp_path / "model.safetensors.superseded").unlink()
    names = []
    for _ in range(3):
        ws.save(STATE, tmp_path, shard_bytes=1200)
        names.append(set(os.listdir(tmp_path)))
        assert_same(ws.load(tmp_path), STATE)
    assert [len(each) for each in names] == [4] * 3 and names[0] & names[1] == names[1] & names[2] == {
        "config.json",
        INDEX,
    }


def test_a_shard_from_another_save_is_noticed(tmp_path):
    ws.save(STATE, tmp_path / "one", shard_bytes=1200)
    ws.save({**STATE, "b": STATE["b"] + 2}, tmp_path / "two", shard_bytes=1200)
    first, second = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
    assert (tmp_path / "one" / first).read_bytes() == (tmp_path / "two" / first).read_bytes()
    shutil.copy(tmp_path / "two" / second, tmp_path / "one")
    with pytest.raises(ws.CorruptError, match="another save"):
        ws.load(tmp_path / "one")
    (tmp_path / "two" / INDEX).unlink()
    with pytest.raises(ws.CorruptError, match="no index"):
        ws.load(tmp_path / "two")


def test_from_pretrained_loads_our_folder(tmp_path):
    transformers = need("transformers")
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=50))
    for _ in range(2):
        ws.save(model, tmp_path, shard_bytes=2000)
    model.config.save_pretrained(tmp_path)
    assert_same(transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), model.state_dict())
