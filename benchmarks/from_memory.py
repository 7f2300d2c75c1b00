"""A snapshot in shared memory, beside a bare copy of the state: its stall, its size, and a resume from it."""

import os
import shutil
import signal
import statistics
import time

import harness
import limits
import recovery_jobs
from harness import GB, REPEATS, WORK, Row, seconds
from recovery_launcher import in_namespaces, until_killed

import warmstart as ws

FIRST_STEPS = 3  # in which both copies are first written
STEPS = FIRST_STEPS + 3 * REPEATS


def timed(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def report_and_die(path, **figures):
    """A process that ended in order would free the snapshot."""
    recovery_jobs.write(path, figures)
    os.kill(os.getpid(), signal.SIGKILL)


def take_snapshots(folder):
    import lost_time

    weights, work, stalls_s, copies_s = recovery_jobs.Weights(), lost_time.bound_by_the_interpreter(), [], []
    tensors = weights.tensors().values()
    copy = limits.memcpy_snapshot(tensors)
    with ws.Run(folder / "run", weights.state, memory_every=1) as run:
        ended = time.perf_counter()
        for step in run.loop(STEPS + 1):
            stalls_s.append(time.perf_counter() - ended)
            if step == STEPS:
                run.wait()
                report_and_die(
                    folder / "snapshots.json",
                    stall_s=min(stalls_s[FIRST_STEPS + 1 :]),
                    copy_s=min(copies_s[FIRST_STEPS:]),
                    held_bytes=shutil.disk_usage("/dev/shm").used,
                    state_bytes=sum(tensor.nbytes for tensor in tensors),
                    digest=weights.checked_digest(step),
                )
            lost_time.calm_steps(work, 0.5)
            run.wait()
            copies_s.append(timed(copy))
            lost_time.calm_steps(work, 0.1)
            weights.update()
            ended = time.perf_counter()


def resume(folder):
    weights = recovery_jobs.Weights()
    copy, run = (
        limits.memcpy_snapshot(weights.tensors().values()),
        ws.Run(folder / "run", weights.state, memory_every=1),
    )
    copy_s = min(timed(copy) for _ in range(REPEATS))  # a first one can take three times as long
    resume_s = timed(run.resume)
    digest = weights.checked_digest(STEPS)
    report_and_die(folder / f"resume-{os.getpid()}.json", resume_s=resume_s, copy_s=copy_s, digest=digest)


def in_turn(folder):
    for function in ["take_snapshots", *["resume"] * REPEATS]:
        until_killed("-c", f"import pathlib, from_memory; from_memory.{function}(pathlib.Path({str(folder)!r}))")


def beside_a_copy(job, ours_s, copy_s):
    return Row(job, seconds(ours_s), f"a bare copy {seconds(copy_s)}", f"{ours_s / copy_s:.2f}× that")


def from_memory():
    harness.touch_memory(7 * GB)
    in_namespaces("from_memory", "in_turn", WORK)
    taken = recovery_jobs.read(WORK / "snapshots.json", dict)
    resumes = [recovery_jobs.read(path, dict) for path in WORK.glob("resume-*.json")]
    if {each["digest"] for each in resumes} != {taken["digest"]}:
        raise AssertionError("a resume gave another state than the snapshot's")
    resume_s, copy_s = (statistics.median(each[name] for each in resumes) for name in ("resume_s", "copy_s"))
    yield beside_a_copy("`Run.resume` from memory, in a new process", resume_s, copy_s)
    yield beside_a_copy("stall of a snapshot", taken["stall_s"], taken["copy_s"])
    held_bytes, state_bytes = taken["held_bytes"], taken["state_bytes"]
    copies = f"{held_bytes / state_bytes:.2f} copies of the state"
    yield Row("shared memory held for snapshots", f"{held_bytes / GB:.2f} GB", "", copies)
