"""Writes a script into the working folder, and runs `warmstart check` on it."""

import pathlib
import sys
import textwrap

from support import s3
from support.commands import run


def write(*parts):
    pathlib.Path("train.py").write_text("\n".join(map(textwrap.dedent, parts)) + "\n")


def torchrun():
    return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={s3.free_port()}"]


def check(*parts, status, options=(), launcher=(sys.executable,)):
    """Give the report."""
    write(*parts)
    return run("check", "--json", *options, "--", *launcher, "train.py", code=status)
