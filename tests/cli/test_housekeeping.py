import json
import os
import time

import numpy as np
import pytest
import safetensors.numpy
import torch
from support import assert_same, cli, contents, flip

import warmstart as ws
from warmstart.engine import file_copy
from warmstart.series import folder_copy


def fill(folder, steps=range(1, 7), **options):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(500, 500).requires_grad_(False), torch.nn.Linear(500, 1, bias=False))
    with ws.Run(folder, model, **options) as run:
        for step in steps:
            model[1].weight.data += 1
            run.save(step, {"loss": abs(step - 2)})
    return run


def report(*args):
    status, out, errors = cli(*args, "--json")
    assert status == 0, errors
    return json.loads(out)


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        ("--last 2", [5, 6]),
        ("--every 4 --every 3", [3, 4, 6]),
        ("--best loss", [2, 6]),
        ("--best loss --mode max --top 3", [4, 5, 6]),
        ("--best lose", [1, 2, 3, 4, 5, 6]),
        ("--within 1h", [1, 2, 3, 4, 5, 6]),
        ("--keep-last 1 --keep-best loss", [2, 6]),
    ],
)
def test_prune_keeps_the_newest_step_and_what_any_policy_keeps(flags, kept, tmp_path):
    run = fill(tmp_path)
    assert report("prune", tmp_path, *flags.split(), "--dry-run")["kept"] == kept and len(run.steps()) == 6
    assert report("prune", tmp_path, *flags.split())["kept"] == kept == run.steps()


def test_prune_by_age_in_any_store(root, monkeypatch):
    with monkeypatch.context() as patch:
        now = time.time()
        patch.setattr(time, "time", lambda: now - 7200)
        fill(f"{root}/run", [1, 2])
    run = fill(f"{root}/run", [3, 4])
    assert cli("prune", f"{root}/run", "--within", "90m")[0] == 0 and run.steps() == [3, 4]


@pytest.mark.parametrize("flags", ["", "--last 0", "--top 2", "--within soon", "--within 0s"])
def test_prune_removes_nothing_without_a_sound_policy(flags, tmp_path):
    run = fill(tmp_path)
    assert cli("prune", tmp_path, *flags.split())[0] == 2 and len(run.steps()) == 6


def test_prune_refuses_while_a_writer_is_at_work(tmp_path):
    with fill(tmp_path) as run:
        status, _, errors = cli("prune", tmp_path, "--last", 1)
    assert status == 2 and "being written" in errors and len(run.steps()) == 6


def test_prune_removes_nothing_if_the_newest_step_is_damaged(tmp_path):
    run = fill(tmp_path, link=False)
    flip(next((tmp_path / "step-000006").glob("*.safetensors")), -1)
    status, _, errors = cli("prune", tmp_path, "--last", 1)
    assert status == 1 and "step-000006, which would be kept, is damaged" in errors and len(run.steps()) == 6


def test_prune_makes_no_folder_where_there_is_no_run(tmp_path):
    assert cli("prune", tmp_path / "typo", "--last", 1)[0] == cli("prune", tmp_path, "--last", 1)[0] == 2
    assert os.listdir(tmp_path) == []


def copies_within_itself(root):
    return not root.startswith("az://")


@pytest.mark.parametrize("compress", [False, True])
def test_a_run_goes_to_any_store_and_back_with_its_metrics_and_links(compress, root, tmp_path):
    run = fill(tmp_path / "run", [1, 2, 3], compress=compress)
    (tmp_path / "run/logs").mkdir()
    (tmp_path / "run/logs/empty.txt").write_text("")
    (tmp_path / "run/step-000002/config.json").write_text("{}")
    there = report("cp", tmp_path / "run", f"{root}/copy")
    assert there["steps"] == [1, 2, 3]
    assert (there["reused_bytes"] > 1.8 * there["sent_bytes"]) == copies_within_itself(root)
    assert ws.Run(f"{root}/copy").metrics() == run.metrics()
    report("cp", f"{root}/copy", tmp_path / "back")
    assert contents(tmp_path / "back") == contents(tmp_path / "run")
    assert max((tmp_path / "back/step-000003").iterdir(), key=os.path.getsize).stat().st_nlink == 2
    assert report("cp", tmp_path / "run", f"{root}/copy")["sent_bytes"] == 0


def test_cp_goes_on_where_it_stopped(root, tmp_path, monkeypatch):
    run, copy_shard, calls = fill(tmp_path / "run", [1, 2]), folder_copy.copy_shard, []

    def fail_the_second(*args):
        calls.append(args)
        if len(calls) == 2:
            raise OSError("the link is down")
        copy_shard(*args)

    monkeypatch.setattr(folder_copy, "copy_shard", fail_the_second)
    assert cli("cp", tmp_path / "run", f"{root}/copy")[0] == 2 and ws.Run(f"{root}/copy").steps() == []
    sent_bytes = report("cp", tmp_path / "run", f"{root}/copy")["sent_bytes"]
    assert sent_bytes < (50_000 if copies_within_itself(root) else 1_050_000)  # the second step shares a shard
    assert_same(ws.load(f"{root}/copy"), ws.load(run.path(2)))


def test_cp_mends_a_copy_that_has_decayed(tmp_path):
    fill(tmp_path / "run", [1, 2])
    report("cp", tmp_path / "run", tmp_path / "copy")
    flip(max((tmp_path / "copy/step-000001").iterdir(), key=os.path.getsize), -1)
    report("cp", tmp_path / "run", tmp_path / "copy")
    assert contents(tmp_path / "copy") == contents(tmp_path / "run")


def test_cp_leaves_out_a_damaged_step_and_says_so(tmp_path):
    fill(tmp_path / "run", [1, 2, 3], link=False)
    flip(next((tmp_path / "run/step-000002").glob("*.safetensors")), -1)
    status, _, errors = cli("cp", tmp_path / "run", tmp_path / "copy")
    assert status == 1 and "step-000002" in errors
    assert ws.Run(tmp_path / "copy").folders() == {"step-000001": "committed", "step-000003": "committed"}


def test_cp_sets_aside_another_step_of_the_same_number(tmp_path):
    fill(tmp_path / "run", [2])
    other = ws.load(fill(tmp_path / "copy", [1, 2]).path(2))
    assert "another history" in report("cp", tmp_path / "run", tmp_path / "copy")["warnings"][0]
    assert_same(ws.load(tmp_path / "copy"), ws.load(tmp_path / "run"))
    assert_same(ws.load(tmp_path / "copy/step-000002.superseded"), other)


def test_cp_keeps_a_link_within_the_run_and_follows_any_other(tmp_path):
    fill(tmp_path / "old", [1])
    fill(tmp_path / "run", [2])
    os.symlink("../old/step-000001", tmp_path / "run/step-000001")
    os.symlink(tmp_path / "run/step-000002", tmp_path / "run/best")
    report("cp", tmp_path / "run", tmp_path / "copy")
    assert os.readlink(tmp_path / "copy/best") == "step-000002" and not (tmp_path / "copy/step-000001").is_symlink()
    assert ws.Run(tmp_path / "copy").steps() == [1, 2]


SAVERS = {
    "a.safetensors": ws.save,
    "a.wsz": lambda state, path: ws.save(state, path, compress=True),
    "a.pt": torch.save,
    "folder": lambda state, path: ws.save(state, path, shard_bytes=1),
}


@pytest.mark.parametrize("name", SAVERS)
def test_cp_replaces_a_checkpoint_of_any_kind_but_never_with_a_damaged_one(name, root, tmp_path):
    target = f"{root}/copies/{name}"
    for value in (1, 2):
        state = {"w": torch.rand(50_000) + value, "b": torch.ones(1)}
        source = tmp_path / str(value) / name
        source.parent.mkdir()
        SAVERS[name](state, source)
        report("cp", source, target)
    flip(max(source.iterdir(), key=os.path.getsize) if source.is_dir() else source, 100_000)
    assert cli("cp", source, f"{root}/copies/other")[0] == 1
    assert_same(ws.load(target), state)
    with pytest.raises((FileNotFoundError, ws.FormatError)):
        ws.load(f"{root}/copies/other")


def test_cp_takes_another_tools_folder_as_it_is(tmp_path):
    (tmp_path / "model/tokenizer").mkdir(parents=True)
    np.savez(tmp_path / "model/weights.npz", w=np.ones(3))
    (tmp_path / "model/tokenizer/vocab.txt").write_text("a")
    report("cp", tmp_path / "model", tmp_path / "copy")
    assert contents(tmp_path / "copy") == contents(tmp_path / "model")


def test_cp_refuses_a_target_within_its_source(tmp_path):
    fill(tmp_path, [1])
    before = contents(tmp_path)
    assert cli("cp", tmp_path, tmp_path / "backup")[0] == cli("cp", tmp_path, tmp_path)[0] == 2
    assert contents(tmp_path) == before


def test_ls_shows_both_homes_even_on_a_new_machine(tmp_path):
    fill(tmp_path / "run", [1, 2], mirror=tmp_path / "far", keep=ws.keep.last(1), mirror_keep=ws.keep.last(2))
    lines = cli("ls", tmp_path / "run", "--mirror", tmp_path / "far")[1].splitlines()
    assert [line.split()[1] for line in lines] == ["home", "mirror", "local", "mirror"]
    assert len(report("ls", tmp_path / "new", "--mirror", tmp_path / "far")["steps"]) == 2


def hub_folder(folder, value, shards):
    folder.mkdir()
    names = [f"model-0000{n}-of-0000{shards}.safetensors" for n in range(1, shards + 1)] if shards else []
    for number, name in enumerate(names or ["model.safetensors"]):
        safetensors.numpy.save_file({f"w{number}": np.full(3, value)}, folder / name)
    if shards:
        weight_map = {f"w{number}": name for number, name in enumerate(names)}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


def test_cp_leaves_no_older_weights_that_a_reader_would_prefer(tmp_path):
    for value, shards in enumerate([0, 2, 0]):
        report("cp", hub_folder(tmp_path / str(value), value, shards), tmp_path / "copy")
        assert (tmp_path / "copy/model.safetensors").exists() != bool(shards)
        assert_same(ws.load(tmp_path / "copy"), ws.load(tmp_path / str(value)))


def test_a_cp_that_is_cut_short_leaves_no_mix_of_two_models_that_loads(tmp_path, monkeypatch):
    report("cp", hub_folder(tmp_path / "old", 1, 2), tmp_path / "copy")
    write = file_copy._write

    def fail_the_second(source, *args):
        if "00002-of" in source.name:
            raise OSError("the link is down")
        write(source, *args)

    monkeypatch.setattr(file_copy, "_write", fail_the_second)
    assert cli("cp", hub_folder(tmp_path / "new", 2, 2), tmp_path / "copy")[0] == 2
    with pytest.raises(ws.CorruptError, match="no index"):
        ws.load(tmp_path / "copy")


@pytest.mark.parametrize("name", ["a.safetensors", "a.pt"])
def test_cp_replaces_nothing_with_a_folder_in_which_any_checkpoint_is_damaged(name, tmp_path):
    (tmp_path / "job").mkdir()
    hub_folder(tmp_path / "job/checkpoint-1", 1, 0)
    SAVERS[name]({"w": torch.rand(50_000)}, tmp_path / "job/checkpoint-1" / name)
    report("cp", tmp_path / "job", tmp_path / "copy")
    before = contents(tmp_path / "copy")
    flip(tmp_path / "job/checkpoint-1" / name, 100_000)
    assert cli("cp", tmp_path / "job", tmp_path / "copy")[0] == 1 and contents(tmp_path / "copy") == before


def test_cp_takes_the_users_own_files_as_they_are(tmp_path):
    fill(tmp_path / "run", [2])
    for name in ("eval/step-000001/score.json", "step-000001/notes.txt", "back\\slash"):
        (tmp_path / "run" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "run" / name).write_text(name)
    (tmp_path / "run/back\\slash").chmod(0o700)
    os.symlink(".", tmp_path / "run/here")
    report("cp", tmp_path / "run", tmp_path / "copy")
    assert contents(tmp_path / "copy") == contents(tmp_path / "run") and os.readlink(tmp_path / "copy/here") == "."
    assert (tmp_path / "copy/back\\slash").stat().st_mode & 0o777 == 0o700


def test_cp_stays_out_of_the_steps_of_a_run_that_is_being_written(tmp_path):
    source = fill(tmp_path / "a", [1]).path(1)
    with fill(tmp_path / "b", [1]) as run:
        assert cli("cp", source, run.path(1))[0] == 2


def test_prune_removes_nothing_in_favour_of_a_damaged_best_step(tmp_path):
    run = fill(tmp_path, link=False)
    next((tmp_path / "step-000002").glob("*.safetensors")).unlink()
    assert cli("prune", tmp_path, "--best", "loss")[0] == 1 and len(run.steps()) == 6
