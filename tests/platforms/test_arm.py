"""The compiled core is built for aarch64, and its tests run there under QEMU."""

import os
import re
import shutil
import subprocess

import pytest
from support import ROOT, missing

PREFIX = (ROOT / ".tools/aarch64").resolve()
# It names itself as the program, so that the processes which the tests start are emulated too.
PYTHON = f"""#!/bin/sh
PYTHONHOME={PREFIX} exec qemu-aarch64 -cpu cortex-a72 -L /usr/aarch64-linux-gnu -0 "$0" {PREFIX}/bin/python3.11 "$@"
"""
TESTS = [f"tests/memory/test_{name}.py" for name in ("core", "differences", "guard")]


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_the_compiled_core_builds_and_passes_its_tests(tmp_path):
    if not (shutil.which("qemu-aarch64") and (PREFIX / "packages").exists()):
        missing("a Python for aarch64")
    for folder in ("src", "tests"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("*.so"))
    for file in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, tmp_path)
    (python := tmp_path / "python").write_text(PYTHON)
    python.chmod(0o755)
    env = {"PATH": os.environ["PATH"], "PYTHONPATH": f"{tmp_path}/src:{PREFIX}/packages"}
    env |= {"CC": "aarch64-linux-gnu-gcc", "LDSHARED": "aarch64-linux-gnu-gcc -shared"}

    def run(*arguments):
        done = subprocess.run([python, *arguments], cwd=tmp_path, env=env, capture_output=True, text=True, check=False)
        assert done.returncode == 0, (done.stdout + done.stderr)[-8000:]
        return done.stdout + done.stderr

    built = run("setup.py", "build_ext", "--inplace")
    assert "compiled core" in run("-m", "warmstart", "--version"), built
    assert int(re.search(r"(\d+) passed", run("-m", "pytest", "-q", "--tb=short", *TESTS))[1]) > 50
