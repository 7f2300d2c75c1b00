"""Runs tests/simulation, which needs a process of its own."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

TROUBLES = {"kill", "outage", "full disk", "freeze", "a_lost_node", "a_copy", "a_prune", "a_fork"}
TROUBLES |= {"a_reboot", "resume from memory", "rescue"}


def simulate(first_seed, count):
    command = [sys.executable, "-m", "simulation", str(first_seed), str(count)]
    tests = os.path.dirname(os.path.dirname(__file__))
    done = subprocess.run(command, cwd=tests, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["seen"].keys()


def test_seeded_histories_agree_with_the_oracle():
    assert simulate(0, 250) >= TROUBLES - {"freeze"}  # which is rare, and has the test below


@pytest.mark.parametrize("seed", [455, 696])
def test_a_resume_takes_no_earlier_save_for_a_head_that_another_job_prunes_meanwhile(seed):
    assert "freeze" in simulate(seed, 50)


def test_a_job_that_begins_afresh_beside_the_mark_of_a_turn_cut_short_is_the_head():
    assert "kill" in simulate(121, 50)


@pytest.mark.slow
@pytest.mark.timeout(7200)
def test_a_hundred_thousand_histories_agree_with_the_oracle():
    with ThreadPoolExecutor(2) as pool:
        seen = pool.map(simulate, range(0, 2000, 50), [2500] * 40)  # a seed has fifty histories
        assert all(each >= TROUBLES for each in seen)
