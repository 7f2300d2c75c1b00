"""Kernels become live only from where nobody else can write."""

import grp
import os
import pwd
import shutil
import types
import warnings

import pytest

import warmstart as ws
from warmstart.kernels import inductor, opencl, trust

BINARY = bytes(range(256)) * 300  # long enough to lie with the data


@pytest.fixture(autouse=True)
def private_umask_and_a_driver(monkeypatch):
    monkeypatch.setattr(opencl, "_local_drivers", lambda: {"driver"})
    earlier = os.umask(0o022)
    yield
    os.umask(earlier)


@pytest.fixture
def state(tmp_path):
    return {"step": 0, "kernels": ws.KernelCache(tmp_path / "cache")}


def saved():
    return {"step": 7, "kernels": {"opencl": {"a" * 64: {"driver": "driver", "binary": BINARY}}}}


def brings_kernels(state, read):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        read()
    has_kernels = bool(state["kernels"].state_dict()["opencl"])
    assert state["step"] == 7 and ["others may write" in str(each.message) for each in caught] == [True] * (
        not has_kernels
    )
    return has_kernels


def resume(state, folder, **options):
    with ws.Run(folder, state, **options) as run:
        run.resume()


def load(state, folder):
    loaded = ws.load(folder)
    state["step"] = loaded["step"]
    state["kernels"].load_state_dict(loaded["kernels"])


class Wrapper:
    def __init__(self, cache):
        self.state_dict, self.load_state_dict = cache.state_dict, cache.load_state_dict


def through_a_loader(state, folder):
    state["step"] = ws.restore({"step": 0, "kernels": Wrapper(state["kernels"])}, folder)["step"]


READERS = {
    "restore": ws.restore,
    "resume": resume,
    "mirror": lambda state, folder: resume(state, folder.parent.with_name("local"), mirror=folder),
    "load": load,
    "own loader": through_a_loader,
}
MODES = {
    "private": ("parent", 0o755, True),
    "sticky parent": ("parent", 0o1777, True),
    "parent": ("parent", 0o777, False),
    "run": ("parent/run", 0o757, False),
    "step": ("parent/run/step-*", 0o777, False),
    "index": ("parent/run/step-*/*.json", 0o666, False),
    "shard": ("parent/run/step-*/*.safetensors", 0o666, False),
}


@pytest.fixture
def folder(tmp_path):
    with ws.Run(tmp_path / "parent/run", saved()) as run:
        run.save(1)
    return tmp_path / "parent/run"


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("case", MODES)
def test_only_a_private_run_brings_its_kernels(case, reader, state, folder, tmp_path):
    pattern, mode, is_private = MODES[case]
    next(tmp_path.glob(pattern)).chmod(mode)
    assert brings_kernels(state, lambda: READERS[reader](state, folder)) == is_private


@pytest.mark.parametrize("mode", [0o755, 0o777])
def test_a_linked_step_is_judged_by_where_the_link_leads(mode, state, folder, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/step-000001").symlink_to("../parent/run/step-000001")
    folder.chmod(mode)
    assert brings_kernels(state, lambda: resume(state, tmp_path / "mine")) == (mode == 0o755)


def test_a_link_that_others_can_replace_brings_no_kernels(state, folder, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    shared.chmod(0o777)
    (shared / "latest").symlink_to(folder)
    assert not brings_kernels(state, lambda: ws.restore(state, shared / "latest"))


@pytest.mark.parametrize("mode", [0o644, 0o666])
@pytest.mark.parametrize("is_opened", [False, True])
def test_a_single_file_is_judged_by_its_mode(mode, is_opened, state, path):
    ws.save(saved(), path, compress=True)
    os.chmod(path, mode)
    with open(path, "rb") as file:
        assert brings_kernels(state, lambda: ws.restore(state, file if is_opened else path)) == (mode == 0o644)


@pytest.mark.parametrize("mode", [0o644, 0o666])
def test_a_feed_is_judged_by_every_file_on_the_route(mode, state, tmp_path):
    with ws.Publisher(tmp_path / "feed", saved()) as publisher:
        for version in range(3):
            publisher.publish(version)
    next(tmp_path.glob("feed/version-000001/*.delta")).chmod(mode)
    assert brings_kernels(state, ws.Subscriber(tmp_path / "feed", state).update) == (mode == 0o644)


def test_a_private_copy_of_a_shared_run_brings_its_kernels(state, folder, tmp_path):
    folder.chmod(0o777)
    shutil.copytree(folder / "step-000001", tmp_path / "copy")
    assert brings_kernels(state, lambda: ws.restore(state, tmp_path / "copy"))


def test_both_kinds_of_kernels_are_skipped_with_one_warning(state, path, monkeypatch):
    monkeypatch.setattr(inductor, "_environment", lambda: pytest.fail("the kernels were looked at"))
    compiled = {"environment": {"torch": "2"}, "artifacts": b"code", "libraries": {}, "probes": {}}
    ws.save({**saved(), "compiled": compiled}, path)
    os.chmod(path, 0o666)
    state["compiled"] = ws.CompiledKernels()
    assert not brings_kernels(state, lambda: ws.restore(state, path))
    with pytest.warns(UserWarning, match="others may write"):
        state["compiled"].load_state_dict(ws.load(path)["compiled"])


def test_a_shared_checkpoint_without_kernels_is_read_as_any_other(state, path):
    ws.save({**state, "step": 7, "config": {"opencl": {"platform": 0}}}, path)
    os.chmod(path, 0o666)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert ws.restore(state, path, ignore="config")["step"] == 7
    assert ws.load(path)["config"] == {"opencl": {"platform": 0}}


def test_an_arm_cache_that_others_can_write_has_no_programs(state, path):
    state["kernels"].export_programs(path)
    os.chmod(path, 0o666)
    with pytest.warns(UserWarning, match="others may write"):
        assert state["kernels"].import_programs(None, path) == {}


@pytest.mark.parametrize(
    ("owner", "mode", "group", "members", "is_writable"),
    [
        (1000, 0o664, "me", [], False),
        (0, 0o644, "root", [], False),
        (1000, 0o664, "me", ["you"], True),
        (1000, 0o664, "lab", [], True),
        (1001, 0o444, "me", [], True),
    ],
)
def test_only_root_and_a_private_group_count_as_nobody_else(owner, mode, group, members, is_writable, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    monkeypatch.setattr(os, "listxattr", lambda path: [])
    monkeypatch.setattr(pwd, "getpwuid", lambda uid: types.SimpleNamespace(pw_gid=5, pw_name="me"))
    monkeypatch.setattr(grp, "getgrgid", lambda gid: grp.struct_group((group, "", gid, members)))
    status = types.SimpleNamespace(st_uid=owner, st_gid=5, st_mode=mode)
    assert trust.others_may_write("file", status) == is_writable
