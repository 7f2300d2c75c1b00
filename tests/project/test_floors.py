"""The oldest release of each library that pyproject.toml allows, on the oldest Python, and each torch since."""

import re
import shutil
import subprocess
import sys

import pytest
from support import ROOT, command, environment, missing, need
from support.compiling import JOB

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

FOR_THE_TESTS = "pytest pytest-timeout pytest-xdist hypothesis peft torchdata omegaconf optax flax equinox safetensors"
TESTS = """
    integrations state/test_round_trip.py state/test_restore.py state/test_resume.py state/test_modules.py
    stores/test_stores.py stores/test_reading.py ranks/test_jax_hosts.py devices cli formats/test_gguf.py
    formats/test_onnx.py formats/test_tensorflow.py formats/test_torch.py run/test_run.py
"""
LEFT_OUT = "not (trainer and fsdp)"  # that accelerate runs the Trainer's FSDP only on GPUs


def floors():
    """Give each requirement that has a floor as a pin, by its name."""
    project = need("tomllib").loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = [line for group in (project["dependencies"], *project["optional-dependencies"].values()) for line in group]
    return {re.match(r"[\w-]+", line)[0]: line.replace(">=", "==", 1) for line in lines if ">=" in line}


def run(*arguments, **env):
    done = subprocess.run(arguments, capture_output=True, text=True, env=environment(**env), cwd=ROOT / "tests")
    assert done.returncode == 0, done.stdout[-9000:] + done.stderr[-3000:]
    return done


def install(folder, python, torch, *packages):
    """conda-forge has each torch without CUDA. pip is held to that one, so it fetches no other."""
    conda = shutil.which("micromamba") or missing("micromamba")
    wanted = f"python={python}", "pip", f"pytorch-cpu={torch}"
    run(conda, "create", "--yes", "--prefix", folder, "--override-channels", "-c", "conda-forge", *wanted)
    run(folder / "bin/python", "-c", "import torch")
    run(folder / "bin/pip", "install", f"torch=={torch}", ROOT, *packages)
    return folder / "bin/python"


def test_the_oldest_releases_pass(tmp_path):
    pins = floors()
    torch = pins.pop("torch").partition("==")[2] + ".0"
    del pins["huggingface-hub"]  # transformers has a higher floor of its own
    python = install(tmp_path / "env", "3.10", torch, *pins.values(), *FOR_THE_TESTS.split())
    settings = {"CI": "", "JAX_ENABLE_EMPTY_ARRAYS": "1"}  # a test has arrays that leave a process out
    run(python, "-m", "pytest", "-q", "-n2", "--tb=short", "-k", LEFT_OUT, *TESTS.split(), **settings)


def test_the_oldest_tensorstore_reads_orbax(tmp_path):
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path, floors()["tensorstore"])
    run(sys.executable, "-m", "pytest", "-q", "formats/test_jax_formats.py", PYTHONPATH=tmp_path)


@pytest.mark.parametrize("torch", ["2.7.0", "2.8.0", "2.9.1", "2.10.0", "2.12.1", "2.14.1"])
def test_compiled_kernels_are_carried_or_a_warning_says_why_not(torch, tmp_path):
    def builds_with(cache):
        shutil.rmtree(tmp_path / cache, ignore_errors=True)
        places = {"TORCHINDUCTOR_CACHE_DIR": tmp_path / cache, "CONDA_PREFIX": tmp_path / "env"}
        done = run(python, *command(JOB, tmp_path / "ckpt")[1:], **places)
        return int(done.stdout.split()[0]), "warmstart:" in done.stderr

    python = install(tmp_path / "env", "3", torch)
    cold, _ = builds_with("cache")
    warm, has_warned = builds_with("cache")
    assert warm < cold and not has_warned
    elsewhere, has_warned = builds_with("another")
    assert elsewhere == warm or has_warned
    shutil.rmtree(tmp_path / "env")
