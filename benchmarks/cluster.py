"""What a mirror and a schedule cost the training loop."""

import contextlib
import dataclasses
import itertools
import json
import os
import pathlib
import signal
import statistics
import sys
import tempfile
import time
from datetime import timedelta

import harness
from harness import ROOT, WORK, Row, seconds

import warmstart as ws

sys.path.insert(0, str(ROOT / "tests"))

SAVES = 4  # in each turn


def timed_saves(run, first_step):
    """Give each save's stall, and its time to the local commit."""
    times = []
    for step in range(first_step, first_step + SAVES):
        time.sleep(0.5)
        start = time.perf_counter()
        pending = run.save(step)
        stalled = time.perf_counter()
        pending.result()
        times.append((stalled - start, time.perf_counter() - start))
    return times


def throttle(folder, bytes_per_s):
    """Make the writes under a folder as slow as a link of this speed."""
    from warmstart.stores.draft import Draft

    write_at, free_at = Draft.write_at, [0.0]

    def slowly(draft, offset_bytes, data):
        if draft.name.startswith(folder):
            free_at[0] = until = max(free_at[0], time.monotonic()) + len(data) / bytes_per_s
            time.sleep(max(0, until - time.monotonic()))
        write_at(draft, offset_bytes, data)

    Draft.write_at = slowly


def mirror():
    """The mirror is in memory, so that it takes nothing from the local disk but the reads."""
    import models

    state, times = models.job(), {"with": [], "without": []}
    options = {"keep": ws.keep.last(1), "link": False}
    with ws.Run(WORK / "speed", state, **options) as run:
        disk_s = statistics.median(commit for _, commit in timed_saves(run, 1))
    bytes_per_s = harness.size_of(WORK / "speed") / disk_s / 10
    with tempfile.TemporaryDirectory(dir="/dev/shm") as far:
        throttle(far, bytes_per_s)
        for turn in range(harness.REPEATS):
            for name in sorted(times, reverse=bool(turn % 2)):
                harness.remove(WORK / "run")
                second_home = f"{far}/{turn}" if name == "with" else None
                try:
                    with ws.Run(WORK / "run", state, mirror=second_home, **options) as run:
                        run.save(1).result()  # finds the snapshot's memory, and sets the copy going
                        times[name] += timed_saves(run, 2)
                        raise KeyboardInterrupt  # which does not wait for the copy
                except KeyboardInterrupt:
                    harness.remove(pathlib.Path(far) / str(turn))
    print(times, file=sys.stderr)
    for column, job in enumerate(("stall of `Run.save`", "local commit")):
        ours, alone = (statistics.median(each[column] for each in times[name]) for name in ("with", "without"))
        job += ", beside a mirror at a tenth of the disk's speed"
        yield Row(job, seconds(ours), f"no mirror {seconds(alone)}", f"{ours / alone:.0%} of the time")


def mirror_growth():
    """The state is tiny, so that only the upkeep is measured. Each run is open throughout, and they take turns."""
    import numpy as np

    def filled(name, count, **options):
        run = ws.Run(folder / name, {"w": np.zeros(10)}, **options)
        for step in range(count):
            run.state["w"] += 1
            run.save(step, {"loss": 1 / (step + 1)})
        run.close()
        return run

    def saves_of(run):
        steps = itertools.count(run.resume() + 1)

        def save_and_copy():
            start, step = time.process_time(), next(steps)
            run.state["w"] += 1
            run.save(step, {"loss": 1 / (step + 1)}), run.wait()
            return harness.Measured(time.process_time() - start)

        save_and_copy()
        return save_and_copy

    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        folder, backlog_s = pathlib.Path(name), {}
        for count in (20, 500, 5000):
            filled(f"{count}", count)
            start = time.process_time()
            with ws.Run(folder / f"{count}", mirror=folder / f"far{count}"):
                pass
            backlog_s[count] = (time.process_time() - start) / count
        ours, theirs = (f"{backlog_s[count] * 1000:.1f} ms" for count in (5000, 500))
        job = "processor time for each step of a backlog of 5,000"
        yield Row(job, ours, f"of 500 {theirs}", f"{backlog_s[5000] / backlog_s[500]:.0%} of the time")
        for keep in (None, ws.keep.every(1) | ws.keep.last(2) | ws.keep.best("loss")):
            with contextlib.ExitStack() as runs:
                contestants = {}
                for count in (5000, 20):
                    run = ws.Run(folder / f"{count}", {"w": np.zeros(10)}, mirror=folder / f"far{count}", keep=keep)
                    contestants[count] = saves_of(runs.enter_context(run))
                times = harness.race(contestants, repeats=40, ours=2)
            job = f"processor time of a save and its copy at 5,000 kept steps, {'with' if keep else 'without'} `keep`"
            ours, theirs = (f"{times[count] * 1000:.1f} ms" for count in (5000, 20))
            yield Row(job, ours, f"at 20 steps {theirs}", f"{times[5000] / times[20]:.0%} of the time")


def mirror_memory():
    import models
    from support import s3

    state = models.job()
    with s3.server(WORK / "minio") as port:
        os.environ.update(s3.settings(port))
        for name, far in (("a folder", WORK / "far"), ("MinIO", f"s3://{s3.BUCKET}/far")):
            with ws.Run(WORK / name, state) as run:
                run.save(1)
            with ws.Run(WORK / name, mirror=far) as run:
                yield harness.memory(f"extra memory of a copy to a mirror, {name}", harness.extra_memory(run.wait))


def due():
    import support

    support.torchrun(2, __file__, GLOO_SOCKET_IFNAME="lo").check_returncode()
    yield from (Row(**row) for row in json.loads((WORK / "rows.json").read_text()))


def due_on_two_ranks():
    """Count the processor's time of all the threads too, since one of them asks the store."""
    import torch
    import torch.distributed as dist

    def per_step(ask, steps, pause_s):
        dist.barrier()
        asking_s, processor_s = 0.0, time.process_time()
        for step in steps:
            time.sleep(pause_s) if pause_s else None
            start = time.perf_counter()
            ask(step)
            asking_s += time.perf_counter() - start
        return 1e6 * asking_s / len(steps), 1e6 * (time.process_time() - processor_s) / len(steps)

    flag = torch.zeros(1)
    options = {"every": timedelta(hours=1), "signals": [signal.SIGTERM], "group": dist.group.WORLD}
    for pause_s, count in ((0, 5000), (0.005, 1000)):
        _, idle_us = per_step(lambda step: None, range(count), pause_s)
        theirs_us, _ = per_step(lambda step: dist.all_reduce(flag), range(count), pause_s)
        with ws.Run(WORK / "run", {}, **options) as run:
            run.due(0)
            ours_us, busy_us = per_step(run.due, range(1, count), pause_s)
        ours = f"{ours_us:.0f} µs, and {busy_us - idle_us:.0f} µs of processor on all threads"
        job = f"`due` on two ranks, steps of {pause_s * 1000:.0f} ms"
        yield Row(job, ours, f"an all-reduce {theirs_us:.0f} µs", f"{theirs_us / ours_us:.0f}×")


if __name__ == "__main__":
    import torch.distributed

    torch.distributed.init_process_group("gloo")
    rows = [dataclasses.asdict(row) for row in due_on_two_ranks()]
    if not torch.distributed.get_rank():
        (WORK / "rows.json").write_text(json.dumps(rows))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
