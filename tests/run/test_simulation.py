"""Runs tests/simulation, which needs a process of its own."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

TROUBLES = {"kill", "outage", "full disk", "freeze", "a_lost_node", "a_copy", "a_prune", "a_fork"}


def simulate(first_seed, count):
    command = [sys.executable, "-m", "simulation", str(first_seed), str(count)]
    tests = os.path.dirname(os.path.dirname(__file__))
    done = subprocess.run(command, cwd=tests, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["seen"].keys() >= TROUBLES


def test_seeded_histories_agree_with_the_oracle():
    simulate(0, 600)


@pytest.mark.slow
@pytest.mark.timeout(7200)
def test_a_hundred_thousand_histories_agree_with_the_oracle():
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(simulate, range(0, 2000, 50), [2500] * 40))  # a seed has fifty histories
