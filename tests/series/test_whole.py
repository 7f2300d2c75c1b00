"""A checkpoint is verified, copied and saved over as a whole, also while its job writes."""

import hashlib
import json
import os
import pathlib
import shutil
import stat

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import cli, contents, flip, need
from support.commands import run

import warmstart as ws
from warmstart.formats.feed.versions import Versions
from warmstart.series import copying, sealed, verifying
from warmstart.stores.local import LocalPath


class Job:
    """An accelerate job whose weights and optimizer both count its saves."""

    def __init__(self, library="warmstart.accelerate", **project):
        config = need("accelerate").utils.ProjectConfiguration(**project)
        self.accelerator = need(library).Accelerator(cpu=True, project_config=config)
        model = torch.nn.Linear(4, 4)
        self.model, self.optimizer = self.accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        self.saves = 0

    def save(self, folder=None):
        self.model(torch.ones(4)).sum().backward()
        self.optimizer.step()
        self.saves += 1
        torch.nn.init.constant_(self.model.weight, self.saves)
        return self.accelerator.save_state(folder)

    def counts_in(self, folder):
        self.accelerator.load_state(folder)
        return int(self.model.weight[0, 0]), int(self.optimizer.state[self.model.weight]["step"])


def at_open(monkeypatch, number, folder, action):
    """Act just before a reader's n-th opening of a file in a folder. Gives a list that is empty if it never came."""
    stock, opened, done = LocalPath.open, [], []

    def open_file(place):
        if place.path.startswith(str(folder)) and not done:
            opened.append(place)
            if len(opened) == number:
                done.append(True)
                action()
        return stock(place)

    monkeypatch.setattr(LocalPath, "open", open_file)
    return done


@pytest.mark.parametrize("library", ["warmstart.accelerate", "accelerate"])
@pytest.mark.parametrize("command", ["cp", "verify"])
def test_a_save_at_any_moment_of_a_command_leaves_it_one_whole_save(command, library, tmp_path, monkeypatch):
    job = Job(library)
    for number in range(1, 100):
        job.save(tmp_path / "state")
        with monkeypatch.context() as patch:
            came = at_open(patch, number, tmp_path / "state", lambda: job.save(tmp_path / "state"))
            run(command, tmp_path / "state", *[tmp_path / "copy"] * (command == "cp"))
        assert job.counts_in(tmp_path / ("copy" if command == "cp" else "state")) == (job.saves, job.saves)
        if not came:
            break
    assert 3 < number < 99


@pytest.mark.parametrize("kind", ["run", "feed", "accelerate"])
@pytest.mark.parametrize("command", ["cp", "verify", "ls", "history"])
def test_a_job_that_prunes_at_any_moment_of_a_command_fails_none(command, kind, tmp_path, monkeypatch):
    folder, state, steps = tmp_path / "checkpoints", {"layer": {"w": np.ones(9, "f4")}}, iter(range(1, 999))
    if kind == "accelerate":
        save = Job(project_dir=str(tmp_path), automatic_checkpoint_naming=True, total_limit=1).save
    elif kind == "run":
        writer = ws.Run(folder, state, keep=ws.keep.last(1))
        save = lambda: writer.save(next(steps)).result()  # noqa: E731
    else:
        writer = ws.Publisher(folder, state, keep=ws.keep.last(1), full_every=1)
        save = lambda: writer.publish(next(steps)).result()  # noqa: E731
    save()
    for number in range(1, 100):
        copy = tmp_path / f"copy{number}"
        with monkeypatch.context() as patch:
            came = at_open(patch, number, folder, save)
            out = run(command, folder, *[copy] * (command == "cp"), "--json")
        assert out["steps"]
        if command == "cp":
            assert {row["health"] for row in run("verify", copy, "--json")["steps"]} == {"ok"}
        if not came:
            break
    assert 1 < number < 99


def test_a_folder_of_ours_that_is_saved_over_at_any_moment_of_cp_is_copied_whole(tmp_path, monkeypatch):
    def save(value):
        ws.save({"a": np.full(99, value), "b": np.full(99, value)}, tmp_path / "folder", shard_bytes=100)

    for number in range(1, 100):
        save(-number)
        with monkeypatch.context() as patch:
            came = at_open(patch, number, tmp_path / "folder", lambda number=number: save(number))
            run("cp", tmp_path / "folder", tmp_path / "copy")
        assert {each[0] for each in ws.load(tmp_path / "copy").values()} == {number if came else -number}
        if not came:
            break
    assert 2 < number < 99


def test_a_folder_of_runs_is_copied_although_one_never_stops_saving(tmp_path, monkeypatch):
    ws.save({"w": np.ones(3)}, tmp_path / "runs/model.safetensors")
    with ws.Run(tmp_path / "runs/busy", {"w": np.ones(3)}) as busy:
        stock, steps = copying._SeriesCopy._series, iter(range(99))
        busy.save(next(steps)).result()
        monkeypatch.setattr(
            copying._SeriesCopy, "_series", lambda *args: (stock(*args), busy.save(next(steps)).result())
        )
        run("cp", tmp_path / "runs", tmp_path / "copy")
    assert ws.Run(tmp_path / "copy/busy").steps() == [0]


def test_a_checkpoint_that_is_copied_into_a_folder_leaves_the_models_there_alone(tmp_path):
    ws.save({"w": np.ones(3)}, tmp_path / "models/bert/model.safetensors")
    before = contents(tmp_path / "models")
    run("cp", Job().save(tmp_path / "state"), tmp_path / "models")
    assert before.items() <= contents(tmp_path / "models").items()


def test_a_checkpoint_is_not_poured_into_a_series(tmp_path):
    job = Job()
    job.save(tmp_path / "out/checkpoint-1")
    before = contents(tmp_path / "out")
    assert "out/checkpoint-2." in run("cp", job.save(tmp_path / "checkpoint-2"), tmp_path / "out", code=2)
    assert contents(tmp_path / "out") == before


@pytest.mark.parametrize("name", ["step_1.pt", "step_1/model.safetensors"])
def test_cp_sets_aside_another_series_step_of_the_same_name(name, tmp_path, root):
    for value in (1, 2):
        ws.save({"w": np.full(3, value)}, tmp_path / f"series{value}" / name)
        run("cp", tmp_path / f"series{value}", f"{root}/copy")
    assert [ws.load(f"{root}/copy/{each}")["w"][0] for each in (f"superseded-{name}", "")] == [1, 2]


def test_the_state_that_a_job_saves_beside_its_steps_stands_for_the_folder_and_is_verified(tmp_path):
    job = Job()
    for folder in ("step_1", "step_2", "."):
        job.save(tmp_path / folder)
    assert ws.load(tmp_path)["weight"][0, 0] == 3 and cli("verify", tmp_path)[0] == 0
    os.truncate(tmp_path / "optimizer.warmstart", 100)
    assert cli("verify", tmp_path)[0] == 1


@pytest.mark.parametrize("part", ["unet/diffusion_pytorch_model.safetensors", "iter_1/mp_rank_00/model.pt"])
def test_verify_reads_the_folders_in_and_beside_a_series(part, tmp_path):
    for name in (part, "iter_2/mp_rank_00/model.pt", "iter_2/mp_rank_01/model.pt"):
        ws.save({"w": np.ones(99)}, tmp_path / name)
    run("verify", tmp_path)
    os.truncate(tmp_path / part, 100)
    run("verify", tmp_path, code=1)


@pytest.mark.parametrize("format", ["zip", "gztar"])
def test_verify_reads_all_of_a_series_in_an_archive(format, tmp_path):
    for step in (1, 2):
        Job().save(tmp_path / f"out/checkpoint-{step}")
    run("verify", shutil.make_archive(tmp_path / "sound", format, tmp_path / "out"))
    os.truncate(tmp_path / "out/checkpoint-1/optimizer.warmstart", 100)
    run("verify", shutil.make_archive(tmp_path / "damaged", format, tmp_path / "out"), code=1)


def test_a_copy_over_a_stock_checkpoint_keeps_none_of_its_parts_in_force(tmp_path):
    Job("accelerate").save(tmp_path / "copy")
    job = Job()
    job.save(tmp_path / "state"), job.save(tmp_path / "state")
    run("cp", tmp_path / "state", tmp_path / "copy")
    assert job.counts_in(tmp_path / "copy") == (2, 2) and not (tmp_path / "copy/optimizer.bin").exists()
    assert (tmp_path / "copy/optimizer.bin.superseded").exists()


@pytest.mark.filterwarnings("ignore:.*goes back")
@pytest.mark.parametrize("again", [[2, 3], [2], [1], [3]], ids=str)
def test_the_copy_of_a_feed_follows_it_back(again, tmp_path, root):
    state = {"w": np.zeros(1000, "f4")}
    for sign, versions in ((1, [1, 2, 3]), (-1, again)):
        with ws.Publisher(tmp_path / "feed", state) as publisher:
            for version in versions:
                state["w"][0] = sign * version
                publisher.publish(version, full=sign > 0).result()
        run("cp", tmp_path / "feed", f"{root}/copy")
    served = {"w": np.zeros(1000, "f4")}
    assert ws.Subscriber(f"{root}/copy", served).update() == again[-1]
    assert served["w"][0] == ws.load(f"{root}/copy")["w"][0] == -again[-1]
    run("verify", f"{root}/copy")


def test_a_version_that_is_pruned_while_an_earlier_one_is_damaged_is_left_out(tmp_path, monkeypatch):
    with ws.Publisher(tmp_path, {"w": np.zeros(9, "f4")}) as publisher:
        for version in (1, 2):
            publisher.publish(version)
    flip(tmp_path / "version-000001/model.safetensors.index.json", 100)
    at_open(monkeypatch, 1, tmp_path, lambda: shutil.rmtree(tmp_path / "version-000002"))
    assert [row["step"] for row in run("ls", tmp_path, "--json", code=1)["steps"]] == [1]


def test_listing_a_feed_follows_each_delta_once(tmp_path, monkeypatch):
    with ws.Publisher(tmp_path, {"w": np.zeros(9, "f4")}, full_every=None) as publisher:
        for version in range(30):
            publisher.publish(version)
    stock, looks = Versions.stored, []
    monkeypatch.setattr(Versions, "stored", lambda *args: looks.append(args) or stock(*args))
    assert run("ls", tmp_path, "--quick").count("unchecked") == 30 and len(looks) < 3 * 30


@pytest.mark.parametrize("part", ["pytorch_model_fsdp_0", "optimizer_0"])
def test_verify_and_cp_read_the_folders_in_a_stock_trainers_checkpoint(part, tmp_path):
    folder = tmp_path / "checkpoint-4"
    for name in ("pytorch_model_fsdp_0", "optimizer_0"):
        dcp.save({name: torch.ones(64, 64)}, checkpoint_id=folder / name, no_dist=True)
    torch.save({"last_epoch": 4}, folder / "scheduler.pt")
    (folder / "trainer_state.json").write_text('{"global_step": 4}')
    assert list(ws.load(folder)) == ["pytorch_model_fsdp_0"] and verifying.verify(folder).files == 3
    os.truncate(next(folder.glob(f"{part}/*.distcp")), 1000)
    assert cli("verify", folder)[0] == cli("verify", tmp_path)[0] == cli("cp", folder, tmp_path / "copy")[0] == 1


@pytest.fixture
def adapter(tmp_path):
    """A sealed folder whose weights have no checksums of their own."""
    sealed.begin(draft := tmp_path / "draft")
    need("safetensors.numpy").save_file({"w": np.ones(9, "f4")}, draft / "adapter_model.safetensors")
    (draft / "trainer_state.json").write_text('{"global_step": 2}')
    sealed.seal(draft, [])
    (tmp_path / "out").mkdir()
    sealed.commit(draft, tmp_path / "out/checkpoint-2")
    return tmp_path / "out/checkpoint-2/adapter_model.safetensors"


@pytest.mark.parametrize("levels_up", [0, 1, 2])
def test_every_reader_notices_damage_in_a_sealed_file(levels_up, adapter, tmp_path):
    path = [adapter, *adapter.parents][levels_up]
    assert ws.load(path)["w"][8] == 1
    flip(adapter, -1)
    readers = [ws.load, lambda path: ws.restore({"w": np.zeros(9, "f4")}, path), lambda path: ws.open(path).read("w")]
    for read in [*readers, lambda path: ws.convert(path, tmp_path / "public.safetensors")]:
        with pytest.raises(ws.CorruptError, match="adapter_model.safetensors does not match"):
            read(path)
    assert ws.load(path, verify=False)["w"][8] != 1


def test_a_pipe_that_the_checksums_name_is_damage(adapter):
    adapter.unlink()
    os.mkfifo(adapter)
    assert "lacks adapter_model" in run("verify", adapter.parent, code=1)


@pytest.mark.parametrize("digest", [hashlib.sha256(b"x").hexdigest(), "0123456789abcdef"])
def test_a_save_keeps_another_tools_list_of_checksums_and_its_files(digest, tmp_path):
    (tmp_path / "data.jsonl").write_text("x")
    (tmp_path / "checksums.json").write_text(json.dumps({"data.jsonl": digest}))
    before = contents(tmp_path)
    with pytest.warns(UserWarning, match="checksums.json.superseded"):
        Job().save(tmp_path)
    assert set(before.values()) <= set(contents(tmp_path).values()) and (tmp_path / "data.jsonl").exists()


def test_save_state_returns_with_its_files_in_place(tmp_path):
    job = Job()
    for count in (1, 2):
        job.save(tmp_path / "state")
        shutil.copytree(tmp_path / "state", tmp_path / f"copy{count}")
        assert job.counts_in(tmp_path / f"copy{count}") == (count, count)


@pytest.mark.parametrize("in_background", [False, True])
@pytest.mark.parametrize("failing", ["hook", "file", "seal"])
def test_a_failed_save_state_leaves_only_the_checkpoint_before(failing, in_background, tmp_path, monkeypatch):
    def fail(*args, **kwargs):
        raise OSError(28, "No space left on device")

    job = Job()
    job.save(tmp_path)
    before, job.accelerator.background_saves, replace = contents(tmp_path), in_background, os.replace
    if failing == "hook":
        job.accelerator.register_save_state_pre_hook(lambda *args: fail(open(f"{args[2]}/mine", "w").close()))
    elif failing == "file":
        monkeypatch.setattr(os, "replace", lambda old, new: fail() if "optimizer" in str(new) else replace(old, new))
    else:
        monkeypatch.setattr(sealed, "seal", fail)
    with pytest.raises(OSError, match="No space"):
        job.save(tmp_path)
        job.accelerator.wait_for_everyone()
    assert contents(tmp_path) == before and not (tmp_path / ".unfinished-checkpoint").exists()


def test_an_empty_first_folder_does_not_block_automatic_naming(tmp_path):
    (tmp_path / "checkpoints/checkpoint_0").mkdir(parents=True)
    job = Job(project_dir=str(tmp_path), automatic_checkpoint_naming=True)
    with pytest.raises(FileNotFoundError, match="No checkpoint yet"):
        job.accelerator.load_state()
    assert job.counts_in(job.save()) == (1, 1)


@pytest.mark.parametrize("url", ["s3://bucket/state", pathlib.Path("s3://bucket/state")], ids=["text", "path"])
def test_a_trainer_takes_no_url_for_a_local_folder(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="local folder"):
        Job().save(url)
    assert os.listdir() == []


SAVERS = {
    "folder": lambda folder: ws.save({"a": np.ones(99), "b": np.ones(99)}, folder, shard_bytes=100),
    "accelerate": lambda folder: Job().save(folder),
    "dcp": lambda folder: dcp.save({"w": torch.ones(2)}, storage_writer=ws.dcp.StorageWriter(folder), no_dist=True),
}


@pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)
def test_a_private_checkpoint_stays_so_when_it_is_saved_over_or_copied(save, tmp_path):
    save(tmp_path / "folder")
    for path in (tmp_path / "folder").iterdir():
        path.chmod(0o600)
    save(tmp_path / "folder")
    copying.copy(str(tmp_path / "folder"), str(tmp_path / "copy"))
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob("*/*")} == {0o600}
