"""Runs tests/simulation, which needs a process of its own."""

import json
import os
import subprocess
import sys

import pytest


def simulated(first_seed, count):
    return subprocess.Popen(
        [sys.executable, "-m", "simulation", str(first_seed), str(count)],
        cwd=os.path.dirname(os.path.dirname(__file__)),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


@pytest.mark.parametrize(
    "shares", [[600], pytest.param([50_000, 50_000], marks=[pytest.mark.slow, pytest.mark.timeout(7200)])], ids=str
)
def test_seeded_histories_agree_with_the_oracle(shares):
    for process in [simulated(10_000 * at, count) for at, count in enumerate(shares)]:
        report, stories = process.communicate()
        assert process.returncode == 0, stories
        assert json.loads(report)["seen"].keys() >= {"kill", "outage", "full disk", "freeze", "a_copy", "a_prune"}
