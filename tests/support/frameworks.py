"""Runs the scripts in tests/makers, which need DeepSpeed, TRL or TensorFlow, in the environment that has those."""

import os
import subprocess

from support import ROOT, environment, missing, s3

BIN = ROOT / ".tools/frameworks/bin"
FIXTURES = ROOT / "tests/fixtures"


def make(script, *args, ranks=None, status=0):
    if not (BIN / "python").exists():
        missing("the environment that `make soak` sets up")
    launcher = []
    if ranks is not None:
        launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
        launcher.append(f"--master-port={s3.free_port()}")
    command = [BIN / "python", *launcher, ROOT / "tests/makers" / script, *map(str, args)]
    env = environment(DS_ACCELERATOR="cpu", PATH=f"{BIN}{os.pathsep}{os.environ['PATH']}")
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == status, done.stdout[-3000:] + done.stderr[-6000:]
