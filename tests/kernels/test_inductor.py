import importlib
import shutil

import numpy as np
import pytest
from support import missing, python, slow
from support.compiling import JOB

import warmstart as ws


@pytest.fixture(scope="module")
def first_machine(tmp_path_factory):
    if not shutil.which("g++"):
        missing("g++")
    folder = tmp_path_factory.mktemp("first")
    output = python(JOB, folder / "ckpt", TMPDIR=folder, TORCHINDUCTOR_CACHE_DIR=folder / "cache").stdout.split()
    return folder / "ckpt", output


@pytest.mark.parametrize("machines", [["second"], slow(["second", "third"])], ids=len)
def test_a_new_machine_runs_without_building_anything(machines, first_machine, tmp_path, path):
    checkpoint, (builds, gradient) = first_machine
    shutil.copy(checkpoint, path)
    for name in machines:
        (tmp_path / name).mkdir()
        output = python(
            JOB, path, TMPDIR=tmp_path / name, TORCHINDUCTOR_CACHE_DIR=tmp_path / name / "cache"
        ).stdout.split()
        assert int(builds) > 0 and output == ["0", gradient]
        assert all("cache" in each.parts for each in (tmp_path / name).rglob("*") if each.is_file())


def test_other_versions_are_skipped_and_no_name_leads_out_of_the_cache(first_machine, path, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    kernels = ws.load(first_machine[0])["kernels"]
    ws.save({"w": np.ones(1), "kernels": {**kernels, "environment": {**kernels["environment"], "torch": "1.0"}}}, path)
    live = {"w": np.zeros(1), "kernels": ws.CompiledKernels()}
    with pytest.warns(UserWarning, match="torch was 1.0"):
        ws.restore(live, path)
    assert live["w"] == 1
    ws.save({**kernels, "libraries": {"CppCodeCache": {"../../escaped": b"x"}}}, path)
    with pytest.raises(ws.FormatError, match="out of the cache"):
        ws.restore(ws.CompiledKernels(), path)
    assert not list(tmp_path.rglob("*.so"))


def test_a_torch_whose_inner_workings_have_changed_costs_only_the_kernels(path, monkeypatch):
    importlib.import_module("torch._inductor.codecache")
    monkeypatch.delattr("torch.compiler.save_cache_artifacts")
    with pytest.warns(UserWarning, match="saved no torch.compile kernels"):
        ws.save({"step": 3, "kernels": ws.CompiledKernels()}, path)
    assert ws.restore({"step": 0, "kernels": ws.CompiledKernels()}, path)["step"] == 3
