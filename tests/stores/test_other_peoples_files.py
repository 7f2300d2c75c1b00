"""Links into other checkpoints, and folders that other tools also write."""

import errno
import itertools
import os
import shutil
import time
import warnings

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import contents, need

import warmstart as ws
import warmstart.dcp
from warmstart.run.step_draft import StepDraft
from warmstart.stores import locate
from warmstart.stores.local import LocalPath
from warmstart.stores.paths import Listed

INDEX = "model.safetensors.index.json"
LINKS = {
    "folder": os.symlink,
    "symlinks": lambda old, new: shutil.copytree(old, new, copy_function=os.symlink),
    "hard links": lambda old, new: shutil.copytree(old, new, copy_function=os.link),
}


@pytest.fixture(params=LINKS)
def forked(request, tmp_path):
    """A run whose step 5 is made of links into another, which must stay as it is."""
    with ws.Run(tmp_path / "old", {"w": np.full(3, 5)}) as old:
        old.save(5)
    before = contents(tmp_path / "old")
    (tmp_path / "new").mkdir()
    LINKS[request.param](old.path(5), tmp_path / "new/step-000005")
    yield ws.Run(tmp_path / "new", {"w": np.zeros(3, int)}, keep=ws.keep.last(1))
    assert contents(tmp_path / "old") == before


def test_pruning_a_linked_step_removes_the_link(forked):
    with forked:
        forked.save(forked.resume() + 1)
    assert forked.folders() == {"step-000006": "committed"} and (ws.load(forked.path(6))["w"] == 5).all()


def test_saving_a_linked_step_again_replaces_the_link(forked):
    with forked:
        forked.resume()
        forked.state["w"] += 1
        forked.save(5)
    assert (ws.load(forked.path(5))["w"] == 6).all() and len(os.listdir(forked.path(5))) == 2


@pytest.mark.parametrize(
    "read", [lambda run: run.path(5), lambda run: os.path.dirname(run.path(5))], ids=["step", "run"]
)
def test_a_read_waits_for_the_save_that_replaces_a_linked_step(read, forked, monkeypatch):
    begin = StepDraft.begin
    monkeypatch.setattr(StepDraft, "begin", lambda *args: time.sleep(0.3) or begin(*args))
    with forked:
        forked.resume()
        forked.state["w"] += 1
        forked.save(5)
        assert (ws.load(read(forked))["w"] == 6).all()


def test_a_read_of_the_run_hears_that_the_save_over_a_linked_step_failed(forked, monkeypatch):
    monkeypatch.setattr(StepDraft, "begin", lambda *args: 1 / 0)
    with pytest.raises(ZeroDivisionError), forked:
        forked.resume()
        forked.save(5)
        with pytest.warns(UserWarning, match="before the last background save") as heard:
            assert (ws.load(os.path.dirname(forked.path(5)))["w"] == 5).all()
    assert len(heard) == 1


def test_superseding_a_linked_step_keeps_it(forked):
    with forked, pytest.warns(UserWarning, match="another history"):
        forked.save(5)
    assert [ws.load(forked.path(5) + suffix)["w"][0] for suffix in ("", ".superseded")] == [0, 5]


@pytest.mark.parametrize("renames", [True, False])
@pytest.mark.filterwarnings("ignore:.*not atomic")
def test_a_plain_save_over_a_linked_step_replaces_the_link(forked, renames, monkeypatch):
    if not renames:
        monkeypatch.setattr(os, "replace", lambda *_: (_ for _ in ()).throw(OSError(errno.ENOSYS, "Not implemented")))
    ws.save("new", forked.path(5) + "/")
    assert ws.load(forked.path(5)) == "new"


def test_a_link_to_another_runs_unfinished_step_is_left_alone(tmp_path):
    ws.save({"w": np.ones(1)}, f"{tmp_path}/theirs/")
    (tmp_path / "theirs" / INDEX).rename(tmp_path / "theirs/.unfinished")
    before = contents(tmp_path / "theirs")
    (tmp_path / "run").mkdir()
    (tmp_path / "run/step-000001").symlink_to("../theirs")
    with ws.Run(tmp_path / "run", {"w": np.zeros(1)}) as run:
        run.save(run.resume() + 1)
    assert contents(tmp_path / "theirs") == before and ws.load(run.path(1)) == {"w": 0}


def test_a_dangling_link_is_not_written_through(tmp_path):
    (tmp_path / "ckpt").mkdir()
    for name in (INDEX, "model-00001-of-00001.safetensors", ".saving.lock"):
        (tmp_path / "ckpt" / name).symlink_to(tmp_path / name)
    ws.save({"w": np.ones(1)}, f"{tmp_path}/ckpt/")
    assert os.listdir(tmp_path) == ["ckpt"] and ws.load(tmp_path / "ckpt") == {"w": 1}


def test_a_folder_that_the_caller_names_by_a_link_is_written_through(tmp_path):
    (tmp_path / "scratch").mkdir()
    (tmp_path / "out").symlink_to("scratch")
    ws.save(1, f"{tmp_path}/out/")
    assert ws.load(tmp_path / "scratch") == 1


@pytest.mark.parametrize("after", [INDEX, ".safetensors"])
@pytest.mark.parametrize("harm", [os.unlink, lambda file: os.truncate(file, 9)], ids=["removed", "cut"])
def test_a_step_whose_files_have_gone_prunes_nothing(after, harm, tmp_path, monkeypatch):
    def replace(source, target, real=os.replace):
        real(source, target)
        if "step-000002" in target and target.endswith(after):
            harm(next((tmp_path / "step-000002").glob("*.safetensors")))

    monkeypatch.setattr(os, "replace", replace)
    with ws.Run(tmp_path, {"w": np.ones(1)}, keep=ws.keep.last(1), link=False) as run:
        run.save(1)
        with pytest.raises(ws.CorruptError, match="model-00001"):
            run.save(2).result()
    assert run.steps() == [1] and ws.load(run.path(1)) == {"w": 1}


HEAD = "lm_head.weight"
WRITERS = {
    "ours": lambda model, folder: ws.save(model, folder, shard_bytes=1500),
    "our DCP": lambda model, folder: dcp.save(model.state_dict(), storage_writer=ws.dcp.StorageWriter(folder)),
    "one file": lambda model, folder: model.save_pretrained(folder),
    "shards": lambda model, folder: model.save_pretrained(folder, max_shard_size=1500),
    "pickle": lambda model, folder: torch.save(model.state_dict(), folder / "pytorch_model.bin"),
    "stock DCP": lambda model, folder: dcp.save(model.state_dict(), checkpoint_id=folder),
}
OURS, THEIRS = list(WRITERS)[:2], list(WRITERS)[2:]


@pytest.fixture
def model(tmp_path):
    transformers = need("transformers")
    sizes = {"vocab_size": 32, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_attention_heads=2, **sizes))
    model.config.save_pretrained(tmp_path)
    return model


def write(writer, model, folder, value):
    model.lm_head.weight.data.fill_(value)
    WRITERS[writer](model, folder)


@pytest.mark.parametrize(("theirs", "ours"), list(itertools.product(THEIRS, OURS)))
def test_after_our_save_no_reader_gets_the_other_tools_weights_and_none_are_lost(theirs, ours, model, tmp_path):
    write(theirs, model, tmp_path, 1)
    before = contents(tmp_path)
    with pytest.warns(UserWarning, match="held other weights"):
        write(ours, model, tmp_path, 2)
    assert set(before.values()) <= set(contents(tmp_path).values())
    with warnings.catch_warnings(action="error"):
        assert ws.load(tmp_path)[HEAD][0, 0] == 2
    assert type(model).from_pretrained(tmp_path).lm_head.weight[0, 0] == 2
    with pytest.raises(OSError, match="pytorch_model.bin"):
        type(model).from_pretrained(tmp_path, use_safetensors=False)
    with pytest.raises(dcp.CheckpointException):
        dcp.load({HEAD: torch.zeros(32, 8)}, checkpoint_id=tmp_path)


@pytest.mark.parametrize("earlier", [["ours"], ["ours", "ours"], ["our DCP"], ["shards"], ["one file"]], ids=str)
@pytest.mark.parametrize("theirs", ["one file", "shards", "pickle"])
def test_after_another_tools_save_we_read_what_its_library_reads(earlier, theirs, model, tmp_path):
    for writer in earlier:
        write(writer, model, tmp_path, 1)
    write(theirs, model, tmp_path, 2)
    is_hidden = theirs == "pickle" or (earlier, theirs) == (["one file"], "shards")
    assert ws.load(tmp_path)[HEAD][0, 0] == (1 if is_hidden else 2)
    assert type(model).from_pretrained(tmp_path).lm_head.weight[0, 0] == (1 if is_hidden else 2)


@pytest.mark.parametrize("earlier", [["ours"], ["ours", "ours"], ["our DCP"]], ids=str)
def test_a_stock_dcp_save_beside_our_index_is_the_later_one(earlier, model, tmp_path):
    for writer in earlier:
        write(writer, model, tmp_path, 1)
    write("stock DCP", model, tmp_path, 2)
    assert ws.load(tmp_path)[HEAD][0, 0] == 2


@pytest.mark.parametrize(("earlier", "name"), [("shards", INDEX), ("one file", "model.safetensors")])
def test_a_folder_with_two_libraries_saves_is_refused_and_either_can_be_named(earlier, name, model, tmp_path):
    write(earlier, model, tmp_path, 1)
    write("stock DCP", model, tmp_path, 2)
    with pytest.raises(ws.FormatError, match=f"{name}, .metadata. Name one"):
        ws.load(tmp_path)
    assert [ws.load(tmp_path / each)[HEAD][0, 0] for each in (name, ".metadata")] == [1, 2]


def test_a_published_model_in_two_forms_opens_without_a_word(model, tmp_path):
    write("one file", model, tmp_path, 1)
    write("pickle", model, tmp_path, 1)
    with warnings.catch_warnings(action="error"):
        assert ws.open(tmp_path).format == "safetensors"


def test_a_save_spares_another_tools_file_that_has_the_name_of_a_ranks_shard(tmp_path):
    (theirs := tmp_path / "rank-00003-00001.safetensors").write_text("theirs")
    ws.save({"w": np.ones(1)}, f"{tmp_path}/")
    assert theirs.read_text() == "theirs"


def test_pruning_spares_a_file_that_only_has_a_shards_name(tmp_path):
    with ws.Run(tmp_path, {"w": np.ones(1)}, keep=ws.keep.last(1)) as run:
        run.save(1).result()
        ws.save("theirs", theirs := tmp_path / "step-000001/model-00007-of-00009.safetensors")
        run.save(2)
    with run:
        assert run.resume() == 2 and ws.load(theirs) == "theirs"


@pytest.mark.parametrize("link", ["folder", "symlinks"])
def test_a_link_to_a_step_that_is_gone_does_not_start_the_run_afresh(link, tmp_path):
    with ws.Run(tmp_path / "old", {"w": np.ones(1)}) as old:
        old.save(5)
    (tmp_path / "new").mkdir()
    LINKS[link](old.path(5), tmp_path / "new/step-000005")
    shutil.rmtree(old.path(5))
    with ws.Run(tmp_path / "new", {}) as run, pytest.raises(ws.CorruptError, match="checkpoint that is gone"):
        run.resume()


def test_an_export_stands_for_its_run_until_there_is_a_newer_step(tmp_path):
    with ws.Run(tmp_path, {"n": 1}) as run:
        run.save(1).result()
        ws.save("exported", tmp_path / "model.safetensors")
        os.utime(tmp_path / "model.safetensors", (0, 0))
        assert ws.load(tmp_path) == "exported"
        run.save(2)
    os.utime(tmp_path / "model.safetensors", (2**32, 2**32))
    assert ws.load(tmp_path) == {"n": 1}


@pytest.mark.parametrize("earlier", ["ours", "one file", "shards"])
def test_a_pickle_of_ours_sets_aside_the_weights_that_would_hide_it(earlier, model, tmp_path):
    write(earlier, model, tmp_path, 1)
    write("one file", model, tmp_path / "tuned", 2)
    with pytest.warns(UserWarning, match="held other weights"):
        ws.convert(tmp_path / "tuned", tmp_path / "pytorch_model.bin")
    assert ws.load(tmp_path)[HEAD][0, 0] == type(model).from_pretrained(tmp_path).lm_head.weight[0, 0] == 2


def test_a_second_format_of_the_same_weights_sets_nothing_aside(model, tmp_path):
    write("one file", model, tmp_path, 1)
    ws.convert(tmp_path, tmp_path / "pytorch_model.bin")
    assert not list(tmp_path.glob("*.superseded")) and (tmp_path / "model.safetensors").exists()


@pytest.mark.parametrize("name", ["model-00001-of-00009.safetensors", "pytorch_model.bin"])
@pytest.mark.usefixtures("no_other_warnings")
def test_a_file_that_is_listed_after_its_removal_is_not_set_aside(name, root, monkeypatch):
    ws.save({"w": np.zeros(3)}, target := f"{root}/folder/")
    store = type(locate.folder_of(target))
    entries = store.entries
    monkeypatch.setattr(store, "entries", lambda folder: entries(folder) | {name: Listed(False, 9)})
    ws.save({"w": np.ones(3)}, target)
    assert ws.load(target)["w"].all() and len(entries(locate.folder_of(target))) == 2


def test_weights_that_are_still_there_after_a_failed_move_are_not_passed_over(tmp_path, monkeypatch):
    torch.save({"w": torch.zeros(3)}, tmp_path / "pytorch_model.bin")
    monkeypatch.setattr(LocalPath, "move_file", lambda *_: os.stat(tmp_path / "the copy's draft"))
    with pytest.raises(FileNotFoundError):
        ws.save({"w": np.ones(3)}, f"{tmp_path}/")
