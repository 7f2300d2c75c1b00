"""Shared memory of a test's own, and jobs that are killed and leave their snapshots there."""

import contextlib
import os
import pathlib
import signal
import sys
import tempfile
import traceback
from unittest import mock

import pytest

from warmstart.series import memory_folder

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's shared memory")


@contextlib.contextmanager
def own_memory():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder, mock.patch.object(memory_folder, "ROOT", folder):
        yield pathlib.Path(folder)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def killed(job, *args, **options):
    """Run a function in a forked process, which it must end with `die`."""
    if not (child := os.fork()):
        try:
            job(*args, **options)
        except BaseException:
            traceback.print_exc()
        os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL


def held_bytes(memory):
    return sum(512 * path.stat().st_blocks for path in pathlib.Path(memory).rglob("*") if path.is_file())


def slot_of(memory, step, kind="own"):
    """Give a file of data that has some of this step's snapshot."""
    for path in sorted(pathlib.Path(memory).glob(f"*/*-{kind}.shards")):
        if memory_folder.MemoryFolder(path.parent).read(path.name, memory_folder.SlotRecord).save[0] == step:
            return path.with_suffix(".data")
    raise AssertionError(f"no slot has step {step}")
