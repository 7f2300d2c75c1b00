"""Each way to install runs the README's example and the command line, in a new environment elsewhere."""

import glob
import os
import re
import subprocess
import sys

import pytest
from support import ROOT

pytestmark = pytest.mark.slow

CORE = """
import importlib.util, numpy, warmstart as ws
assert "site-packages" in ws.__file__ and not importlib.util.find_spec("torch")
state = {"w": numpy.arange(3e6)}
with ws.Run("run", state, compress=True) as run:
    run.save(1)
ws.convert(run.path(1), "ckpt.pt")
assert (ws.load("ckpt.pt")["w"] == state["w"]).all()
ws.testing.check_device("shared")
for extra, use in {
    "s3": lambda: ws.load("s3://bucket/key"),
    "jax": lambda: ws.load("ckpt.pt", framework="jax"),
    "opencl": lambda: ws.Storage(1, "opencl"),
    "torch": lambda: ws.dcp,
    "accelerate": lambda: ws.accelerate,
    "lightning": lambda: ws.lightning,
    "transformers": lambda: ws.transformers,
}.items():
    try:
        use()
    except ws.UnsupportedError as error:
        assert f'pip install ".[{extra}]"' in str(error), error
    else:
        raise SystemExit(extra)
"""


def run(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, env={**os.environ, "PYTHONPATH": ""})
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build(folder):
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT)
    return {"wheel": next(folder.glob("*.whl")), "sdist": next(folder.glob("*.tar.gz")), "git": f"git+{ROOT.as_uri()}"}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return build(tmp_path_factory.mktemp("dist"))


def install(python, folder, *packages):
    run(python, "-m", "venv", folder / "env")
    run(folder / "env/bin/pip", "install", "--no-compile", "--no-cache-dir", *packages)
    return folder / "env/bin"


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_an_install_runs_the_readme_example_and_the_command_line(kind, sources, tmp_path):
    programs = install(sys.executable, tmp_path, sources[kind], "torch==2.13.0")
    run(
        programs / "python",
        "-c",
        re.search(r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text())[1],
        cwd=tmp_path,
    )
    for command in ("ls", "inspect", "verify"):
        run(programs / "warmstart", command, "runs/demo", cwd=tmp_path)
    assert "compiled core" in run(programs / "warmstart", "--version")


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_without_a_compiler_an_install_uses_the_python_core(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", str(tmp_path / "no-such-compiler"))
    programs = install(sys.executable, tmp_path, build(tmp_path / "dist")[kind])
    assert "Python core" in run(programs / "warmstart", "--version")
    run(programs / "python", "-c", CORE, cwd=tmp_path)


@pytest.mark.parametrize("end", [min, max], ids=["oldest", "newest"])
def test_the_core_needs_no_extra_on_the_oldest_and_newest_python_here(end, sources, tmp_path):
    places = [os.path.expanduser("~/.pyenv/versions/*/bin"), *os.environ["PATH"].split(os.pathsep)]
    found = [path for place in places if "shims" not in place for path in glob.glob(f"{place}/python3.[1-9][0-9]")]
    programs = install(end(found, key=lambda path: path[-2:]), tmp_path, sources["wheel"])
    run(programs / "python", "-c", CORE, cwd=tmp_path)
    run(programs / "warmstart", "diff", "ckpt.pt", "run/step-000001", cwd=tmp_path)
