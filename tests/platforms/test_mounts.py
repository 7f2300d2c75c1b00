"""Mounts that lack what a local disk has. NFS and SMB are real, in a virtual machine. Others are imitated."""

import errno
import fcntl
import itertools
import math
import os
import pathlib
import shutil
import types

import numpy as np
import psutil
import pytest
from support import contents, guest

import warmstart as ws
from warmstart.series import kinds, sealed
from warmstart.stores import file_lock, lease
from warmstart.stores.local import LocalPath

pytestmark = pytest.mark.filterwarnings("ignore:warmstart", "ignore:os.fork")
CRASHED = 3
SCENARIOS = pathlib.Path(__file__).with_name("on_a_mount.py")


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_runs_and_saves_hold_on_real_nfs_and_smb(tmp_path):
    said = guest.run(SCENARIOS, tmp_path)
    assert said.count("holds on") == len(guest.MOUNTS), said[-6000:]


def test_writing_a_shard_lists_no_folder(tmp_path, monkeypatch):
    counts = []
    for real in (os.listdir, os.scandir):
        monkeypatch.setattr(os, real.__name__, lambda path, real=real: counts.append(0) or real(path))

    def listings(shards):
        counts.clear()
        ws.save({str(at): np.ones(8) for at in range(shards)}, f"{tmp_path}/{shards}", shard_bytes=64)
        return len(counts)

    assert listings(40) == listings(2)


def test_a_lock_that_keeps_out_other_descriptors_does_not_stop_a_save(path, monkeypatch):
    holders, flock, pwrite = {}, fcntl.flock, os.pwrite

    def locking(descriptor, operation):
        holders[os.fstat(descriptor).st_ino] = descriptor
        flock(descriptor, operation)

    def writing(descriptor, *rest):
        if holders.get(os.fstat(descriptor).st_ino, descriptor) != descriptor:
            raise PermissionError(errno.EACCES, "Permission denied")
        return pwrite(descriptor, *rest)

    monkeypatch.setattr(fcntl, "flock", locking)
    monkeypatch.setattr(os, "pwrite", writing)
    ws.save({"w": np.arange(1 << 20)}, path)
    assert (ws.load(path)["w"] == np.arange(1 << 20)).all()


@pytest.mark.parametrize(("kind", "option"), [("nfs", "nolock"), ("cifs", "nobrl"), ("lustre", "localflock")])
def test_where_locks_stay_on_their_machine_a_second_writer_is_still_refused(kind, option, tmp_path, monkeypatch):
    mount = types.SimpleNamespace(mountpoint=str(tmp_path), fstype=kind, opts=f"rw,{option}")
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: [mount])
    monkeypatch.setattr(file_lock, "_lock", lambda *_: True)
    monkeypatch.setattr(lease, "RENEW_S", 0.05)
    monkeypatch.setattr("warmstart.stores.locks._holders", type("Forgetful", (dict,), {"get": lambda *_: None})())
    (anothers_draft := tmp_path / "folder/.x.warmstart-draft").parent.mkdir()
    anothers_draft.touch()
    ws.save({"n": 1}, f"{tmp_path}/folder/")
    assert anothers_draft.exists()
    with ws.Run(tmp_path / "run"), pytest.raises(ws.Error, match="being written by another"):
        ws.Run(tmp_path / "run").resume()


@pytest.fixture
def on_nfs(tmp_path, monkeypatch):
    """Give a function that makes this process another machine, with or without locks."""
    mount, lock = types.SimpleNamespace(mountpoint=str(tmp_path), fstype="nfs", opts="rw"), file_lock._lock
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: [mount])
    monkeypatch.setattr(file_lock, "_lock", lambda *args: "nolock" in mount.opts or lock(*args))
    monkeypatch.setattr(lease, "RENEW_S", 0.05)
    monkeypatch.setattr(lease, "_this_machine", lambda: "")
    monkeypatch.setattr("warmstart.stores.locks._holders", type("Forgetful", (dict,), {"get": lambda *_: None})())
    return lambda options: setattr(mount, "opts", options)


@pytest.mark.parametrize(("first", "second"), [("rw", "rw,nolock"), ("rw,nolock", "rw")])
def test_machines_with_and_without_locks_see_one_another(first, second, tmp_path, on_nfs):
    on_nfs(first)
    with ws.Run(tmp_path, {"n": 1}) as run:
        on_nfs(second)
        with pytest.raises(ws.Error, match="being written by another"):
            ws.Run(tmp_path, {"n": 0}).resume()
        run.save(1)
    with ws.Run(tmp_path, {"n": 0}) as run:
        assert run.resume() == 1


def test_a_machine_with_locks_does_not_wait_for_the_lease_of_another_that_had_them(tmp_path, on_nfs, monkeypatch):
    if not (child := os.fork()):
        try:
            (run := ws.Run(tmp_path, {"n": 1})).save(1).result()
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    monkeypatch.setattr("time.sleep", lambda seconds: not seconds or pytest.fail("it has waited"))
    with ws.Run(tmp_path, {"n": 0}) as run:
        assert os.listdir(tmp_path / ".lock.lease") and run.resume() == 1


@pytest.mark.parametrize("trouble", ["a crash", "an error"])
@pytest.mark.parametrize("name", ["file", "folder/"])
def test_on_smb_an_overwrite_that_is_cut_short_between_its_renames_still_loads(name, trouble, tmp_path, monkeypatch):
    mount = types.SimpleNamespace(mountpoint=str(tmp_path), fstype="cifs", opts="rw")
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: [mount])
    ws.save({"w": np.zeros(3)}, target := f"{tmp_path}/{name}")

    def fail(old, new):
        if trouble == "a crash":
            os._exit(CRASHED)
        raise OSError(errno.EIO, "Input/output error")

    def move_away(old, new, real=os.rename):
        real(old, new)
        if ".lease" not in new:
            os.replace = fail

    if not (child := os.fork()):
        try:
            os.rename = move_away
            ws.save({"w": np.ones(3)}, target)
        finally:
            os._exit(0)
    has_crashed = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == CRASHED
    assert has_crashed == (trouble == "a crash") and (ws.load(target)["w"] == has_crashed).all()
    ws.save({"w": np.full(3, 2)}, target)
    assert (ws.load(target)["w"] == 2).all() and not list(tmp_path.rglob("*-draft"))


@pytest.fixture(params=["gcsfuse", "Mountpoint"])
def without_renames(request, monkeypatch):
    """gcsfuse renames only files, and Mountpoint nothing. Neither links. Set `left` to crash after so many changes."""
    mount = types.SimpleNamespace(left=math.inf)

    def wrap(name, real):
        def call(path, *rest, **options):
            mount.left -= 1
            if mount.left < 0:
                os._exit(CRASHED)
            if name in ("rename", "replace") and (request.param == "Mountpoint" or os.path.isdir(path)):
                code = errno.ENOSYS if request.param == "Mountpoint" else errno.EMFILE
                raise OSError(code, os.strerror(code), path, None, rest[0])
            if name == "link":
                raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
            return real(path, *rest, **options)

        return call

    for name in ("rename", "replace", "link", "unlink", "rmdir", "mkdir"):
        monkeypatch.setattr(os, name, wrap(name, getattr(os, name)))
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    return mount


def test_without_renames_a_run_resumes_prunes_and_passes_over_damage(without_renames, tmp_path):
    with ws.Run(tmp_path, state := {"w": np.zeros(9)}, keep=ws.keep.last(2), every=1) as run:
        for _ in run.loop(4):
            state["w"] += 1
    next((tmp_path / "step-000004").glob("*.safetensors")).write_bytes(b"damage")
    with ws.Run(tmp_path, state := {"w": np.zeros(9)}) as run:
        assert run.resume() == 3 and (state["w"] == 3).all()
        run.save(4)
    assert run.steps() == [3, 4] and len(list(tmp_path.glob("step-000004.*/*.safetensors"))) == 1


def drafted(parent, text):
    sealed.begin(draft := parent / "draft")
    for name in ("trainer_state.json", f"only in {text}", "pieces/a", "pieces/b"):
        (draft / name).parent.mkdir(exist_ok=True)
        (draft / name).write_text(text)
    sealed.seal(draft, ["pieces"], marked=True)
    return draft


def visible(folder):
    return {name: data for name, data in contents(folder).items() if not str(name).endswith("-draft")}


def crashes_in_a_commit(draft, final, mount, changes):
    if not (child := os.fork()):
        try:
            mount.left = changes
            sealed.commit(draft, final)
        finally:
            os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == CRASHED


def test_without_renames_a_trainers_folder_is_the_old_or_the_new_after_a_crash_anywhere(without_renames, tmp_path):
    final, outcomes = tmp_path / "final", []
    old, new = (visible(drafted(tmp_path, text)) for text in ("old", "new"))
    for changes in itertools.count():
        shutil.rmtree(final, ignore_errors=True)
        shutil.copytree(drafted(tmp_path, "old"), final)
        if not crashes_in_a_commit(drafted(tmp_path, "new"), final, without_renames, changes):
            break
        sealed.finish(final)
        outcomes.append([old, new].index(visible(final)))
    assert visible(final) == new and outcomes == sorted(outcomes) and set(outcomes) == {0, 1}


def test_without_renames_a_trainers_new_folder_is_listed_only_if_it_can_be_finished(without_renames, tmp_path):
    final, outcomes = tmp_path / "out/checkpoint-2", []
    final.parent.mkdir()
    new = visible(drafted(tmp_path, "new"))
    for changes in itertools.count():
        shutil.rmtree(final, ignore_errors=True)
        if not crashes_in_a_commit(drafted(tmp_path, "new"), final, without_renames, changes):
            break
        is_listed = kinds.TRANSFORMERS.status(LocalPath(str(final))) == kinds.COMMITTED
        sealed.finish(final)
        assert visible(final) == (new if is_listed else {})
        outcomes.append(is_listed)
    assert outcomes == sorted(outcomes) and set(outcomes) == {False, True}
