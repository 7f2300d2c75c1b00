"""`warmstart status` tells a batch script how the last job ended."""

import contextlib
import signal

import pytest
from support import cli

import warmstart as ws


def status(folder):
    code, printed, *_ = cli("status", folder)
    assert code == 0
    return printed.strip()


def job(folder, *, signal_at=None, fail_at=None, then=None):
    with contextlib.suppress(ZeroDivisionError, SystemExit), ws.Run(folder, {"n": 0}, signals=[signal.SIGTERM]) as run:
        assert status(folder) == "unfinished"
        for stop in (3, 6):
            for step in run.loop(stop):
                if step == signal_at:
                    signal.raise_signal(signal.SIGTERM)
                if step == fail_at:
                    raise ZeroDivisionError
        if then is not None:
            raise then


@pytest.mark.parametrize(
    ("course", "expected"),
    [
        ({}, "finished"),
        ({"signal_at": 1}, "preempted"),
        ({"signal_at": 4}, "preempted"),
        ({"signal_at": 4, "then": SystemExit(75)}, "preempted"),
        ({"signal_at": 4, "then": ZeroDivisionError()}, "preempted"),
        ({"fail_at": 4}, "unfinished"),
        ({"signal_at": 4, "fail_at": 4}, "unfinished"),
        ({"then": ZeroDivisionError()}, "unfinished"),
    ],
    ids=str,
)
def test_each_end_of_a_job_is_told_and_the_next_job_finishes(course, expected, root):
    assert status(root) == "unfinished"
    job(root, **course)
    assert status(root) == expected
    job(root)
    assert status(root) == "finished"


def test_under_slurm_an_earlier_jobs_preemption_does_not_count(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    job(tmp_path, signal_at=1)
    assert status(tmp_path) == "preempted"
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert status(tmp_path) == "unfinished"


def test_a_folder_without_a_record_is_explained(tmp_path):
    job(tmp_path / "run")
    assert cli("cp", tmp_path / "run", tmp_path / "copy")[0] == 0
    assert "Nothing is there" in cli("status", tmp_path / "typo")[2]
    assert "only in its own folder" in cli("status", tmp_path / "copy")[2] and not cli("status", tmp_path / "run")[2]


@pytest.mark.parametrize("has_own_loop", [False, True])
@pytest.mark.parametrize("fails", [False, True])
def test_a_job_without_signals_is_told_too_however_it_is_closed(fails, has_own_loop, tmp_path):
    job(tmp_path)
    with contextlib.suppress(ZeroDivisionError), contextlib.closing(ws.Run(tmp_path, {"n": 0}, every=1)) as run:
        for step in range(run.resume(), 9) if has_own_loop else run.loop(9):
            if has_own_loop and run.due(step + 1):
                run.save(step + 1)
            assert status(tmp_path) == "unfinished"
            if fails and step == 7:
                raise ZeroDivisionError
    assert status(tmp_path) == ("unfinished" if fails else "finished") and not cli("status", tmp_path)[2]


@pytest.mark.parametrize("fails", [False, True])
def test_a_second_try_in_an_except_block_is_told_by_its_own_end(fails, tmp_path):
    try:
        raise MemoryError
    except MemoryError:
        with contextlib.suppress(ZeroDivisionError), contextlib.closing(ws.Run(tmp_path, {"n": 0}, every=1)) as run:
            run.due(1)
            if fails:
                raise ZeroDivisionError from None
    assert status(tmp_path) == ("unfinished" if fails else "finished")


@pytest.mark.parametrize(("course", "expected"), [({}, "finished"), ({"fail_at": 4}, "unfinished")], ids=str)
def test_a_run_that_only_resumes_leaves_the_outcome_as_it_is(course, expected, tmp_path):
    job(tmp_path, **course)
    with ws.Run(tmp_path, {"n": 0}) as run:
        run.resume()
    assert status(tmp_path) == expected
