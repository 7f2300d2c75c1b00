"""Inputs that the fuzzer found to crash or hang a parser, with their neighbours."""

import io
import pickle
import subprocess
import sys

import numpy as np
import pytest
from support import ROOT

import warmstart as ws


def npy(descr, shape="(1,)"):
    header = f"{{'descr': {descr!r}, 'fortran_order': False, 'shape': {shape}}}".encode()
    return b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header + bytes(8)


def zero_unit():
    data = pickle.dumps(np.array([1], "M8[7s]"), 3)
    assert b"K\x07" in data
    return data.replace(b"K\x07", b"K\x00")


@pytest.mark.parametrize(
    "data",
    [
        zero_unit(),
        npy("<M8[0s]"),
        npy("<M8[s/0]"),
        npy([("t", "<m8[0s]")]),
        npy("<U0", f"({2**40},)"),
        npy([], f"({2**40},)"),
    ],
    ids=range(6),
)
def test_dtypes_that_crash_numpy_or_allocate_for_nothing_are_refused(data):
    with pytest.raises(ws.FormatError):
        ws.load(io.BytesIO(data))


@pytest.mark.slow
def test_a_short_run_of_the_fuzzer_finds_nothing(tmp_path):
    command = [sys.executable, ROOT / "fuzz/fuzz.py", "--seconds=3", f"--folder={tmp_path}"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count(" 0 findings") == len(done.stdout.splitlines()) == 22
