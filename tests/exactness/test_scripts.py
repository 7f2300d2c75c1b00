"""Six plain scripts, really killed. The right weights are those of the same script's unbroken run."""

import pytest
from exactness.jobs import RANKS, Job, complaints
from support import forked  # noqa: F401, by which conftest.py gives these tests to the worker that has the server

slow = pytest.mark.slow


def has_logged(start, words):
    return any(words in line for line in start.log)


@pytest.mark.parametrize("name", [pytest.param(name, marks=slow if name == "jax_mlp" else ()) for name in RANKS])
def test_a_script_that_is_killed_once_ends_bit_for_bit_and_says_so(name, unbroken, tmp_path):
    job = Job(name, tmp_path)
    killed, resumed = job.run_through([11])
    assert not complaints([killed, resumed])
    assert resumed.steps[0] == 9 and has_logged(resumed, "bit for bit")
    assert job.weights() == unbroken(name)


@slow
@pytest.mark.parametrize("name", RANKS)
def test_a_script_that_is_resumed_from_every_step_ends_bit_for_bit(name, unbroken, tmp_path):
    job = Job(name, tmp_path, every=1)
    starts = job.run_through(range(job.steps))
    assert not complaints(starts)
    assert [start.steps[0] for start in starts] == [0, *range(job.steps)]
    assert job.weights() == unbroken(name)


@slow
@pytest.mark.parametrize("name", RANKS)
def test_a_script_that_is_killed_at_every_step_whatever_its_saves_are_doing_ends_bit_for_bit(name, unbroken, tmp_path):
    job = Job(name, tmp_path)
    assert not complaints(job.run_through(range(job.steps), waits=False))
    assert job.weights() == unbroken(name)


@slow
@pytest.mark.parametrize("name", RANKS)
def test_check_finds_a_whole_script_exact(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, report = Job(name, tmp_path).check()
    assert status == 0, report


@pytest.mark.parametrize("name", [name if name == "gan" else pytest.param(name, marks=slow) for name in RANKS])
def test_noise_at_the_size_of_rounding_gives_no_warning(name, tmp_path):
    job = Job(name, tmp_path)
    job.start(kill_at=11)
    resumed = job.start(noise=2)
    assert not complaints([resumed])
    assert has_logged(resumed, "within rounding")
