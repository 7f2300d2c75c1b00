"""A real job under torchrun is preempted, killed and robbed of its local folders, and must end as an unbroken one."""

import contextlib
import os
import pathlib
import random
import shutil
import signal
import subprocess
import sys
import time

import pytest
from support import environment, s3

import warmstart as ws

SCRIPT = pathlib.Path(__file__).with_name("preemptible_job.py")
PREEMPTIONS = ["torchrun", "one rank", "one rank's group"]
KILLS = ["kill one", "kill all"]


class Attempt:
    def __init__(self, folder, mirror, stop):
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
        command = [*launcher, f"--master-port={s3.free_port()}", SCRIPT, folder, mirror, str(stop)]
        self.errors = folder / "errors"
        folder.mkdir(exist_ok=True)
        with self.errors.open("w") as errors:
            self.process = subprocess.Popen(
                command, stdout=subprocess.PIPE, stderr=errors, text=True, env=environment()
            )
        self.lines = []

    def said(self, word):
        return sorted(line[1:] for line in self.lines if line[0] == word)

    def read_until(self, word, count):
        while len(self.said(word)) < count:
            self.lines.append(self.process.stdout.readline().split())
            assert self.lines[-1], self.errors.read_text()[-4000:]

    def strike(self, how, rank):
        pids = [int(pid) for _, pid in self.said("rank")]
        if how == "torchrun":
            self.process.terminate()
        elif how in PREEMPTIONS:
            (os.kill if how == "one rank" else os.killpg)(pids[rank], signal.SIGTERM)
        else:
            for pid in pids if how == "kill all" else [pids[rank]]:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(pid, signal.SIGKILL)

    def finish(self):
        self.lines += [line.split() for line in self.process.stdout]  # the workers hold this pipe too
        self.process.wait()
        return self


@pytest.mark.timeout(3000)
@pytest.mark.slow
def test_a_job_that_is_preempted_killed_and_robbed_ends_as_an_unbroken_one(port, tmp_path, monkeypatch):
    mirror, folder, rng = s3.point_at(port, monkeypatch), tmp_path / "job", random.Random(0)
    losses = set()
    for blow in range(30):
        how = (PREEMPTIONS + KILLS)[blow % 5]
        attempt = Attempt(folder, mirror, 10**5)
        attempt.read_until(*(("rank", 2) if how in KILLS and rng.random() < 0.25 else ("loss", 2)))
        time.sleep(rng.uniform(0, 1))
        attempt.strike(how, rng.randrange(2))
        losses.update(map(tuple, attempt.finish().said("loss")))
        if how in PREEMPTIONS:
            stops = [int(step) for _, step in attempt.said("preempted")]
            assert stops == [ws.Run(mirror).latest()] * 2, attempt.errors.read_text()[-4000:]
        for rank in [[0], [], [1], [0, 1]][blow % 4]:
            shutil.rmtree(folder / f"node{rank}", ignore_errors=True)
    stop = max(int(step) for _, step, _ in losses) + 10
    last = Attempt(folder, mirror, stop).finish()
    unbroken = Attempt(tmp_path / "unbroken", tmp_path / "unbroken mirror", stop).finish()
    assert len(last.said("finished")) == 2, last.errors.read_text()[-4000:]
    assert last.said("finished") == unbroken.said("finished")
    assert len(last.said("loss")) < len(unbroken.said("loss"))
    assert losses | {*map(tuple, last.said("loss"))} == {*map(tuple, unbroken.said("loss"))}
