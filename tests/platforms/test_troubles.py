"""A torchrun job on two machines, each with its own shared memory and folder, meets one trouble after another."""

import os
import pathlib
import random
import shutil
import signal
import sys
import time

import pytest
from support import flip, torchrun, wait_until
from support.machines import two_machines

import warmstart as ws

JOB, RANKS = pathlib.Path(__file__).with_name("troubled_job.py"), 4
TROUBLES = ["a killed worker"] * 4 + ["a lost node"] * 2 + ["a flipped bit"] * 2 + ["the mirror"] * 2


class Cluster:
    def __init__(self, folder, machines):
        self.folder, self.machines, self._launches = folder, machines, 0
        (folder / "local").mkdir()
        (folder / "mirrors/run").mkdir(parents=True)
        (folder / "troubled.told").touch()
        self.set_mirror(is_away=False)
        for machine in machines:
            for path in ("/dev/shm", folder / "local"):
                machine.run("mount", "-t", "tmpfs", "tmpfs", path)

    def set_mirror(self, *, is_away):
        (self.folder / "next").symlink_to("far" if is_away else "mirrors")
        (self.folder / "next").replace(self.folder / "far")
        self.is_mirror_away = is_away

    def launch(self):
        """torchrun restarts workers. After a lost node, a scheduler starts the whole job again."""
        self._launches += 1
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"]
        launcher += ["--max-restarts=999", "--rdzv-backend=c10d", f"--rdzv-endpoint=n1:{29400 + self._launches}"]
        command = [*launcher, "--rdzv-id=job", JOB, self.folder, "troubled"]
        self.agents = [each.start(*command, TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1) for each in self.machines]

    def told(self, word, name="troubled"):
        lines = [line.split() for line in (self.folder / f"{name}.told").read_text().splitlines()]
        return [(value, int(process)) for said, value, process in lines if said == word]

    def workers(self):
        return [process for _, process in self.told("resumed")[-RANKS:]]

    def steps_of(self, workers):
        return [int(step) for step, process in self.told("began") if process in workers]

    def wait(self, is_so):
        wait_until(is_so, explain=lambda: "\n".join(machine.log() for machine in self.machines))

    def lose(self, machine):
        machine.kill_all()
        for path in [*machine.path("/dev/shm").iterdir(), *machine.path(self.folder / "local").iterdir()]:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        time.sleep(0.3)  # in which the others fail
        for each in self.machines:
            each.kill_all()
        self.launch()


def meet(trouble, cluster, rng):
    """Give the number of steps that were begun and lost."""
    workers, machine = cluster.workers(), rng.choice(cluster.machines)
    if trouble == "the mirror":
        cluster.set_mirror(is_away=not cluster.is_mirror_away)
    if trouble == "a lost node" or (trouble == "the mirror" and rng.random() < 0.5):
        cluster.lose(machine)
    else:
        os.kill(rng.choice(workers), signal.SIGKILL)
    if trouble == "a flipped bit":
        time.sleep(0.5)
        for path in machine.path("/dev/shm").glob(f"warmstart-*/{rng.choice('01')}?-own.data"):  # on both sides
            flip(path, rng.randrange(path.stat().st_size * 9 // 10))
    cluster.wait(lambda: not {*workers} & {*cluster.workers()})
    (resumed,) = {int(step) for step, _ in cluster.told("resumed")[-RANKS:]}
    return max(cluster.steps_of(workers)) + 1 - resumed


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_a_job_that_meets_fifty_troubles_ends_as_an_unbroken_one(tmp_path):
    rng, lost = random.Random(0), {trouble: [] for trouble in TROUBLES}
    with two_machines(tmp_path) as machines:
        cluster = Cluster(tmp_path, machines)
        cluster.launch()
        for trouble in rng.sample(TROUBLES * 5, 50):
            count = rng.randint(3, 9)
            cluster.wait(lambda count=count: len({*cluster.steps_of(cluster.workers())}) >= count)
            time.sleep(rng.uniform(0, 0.3))
            lost[trouble].append(meet(trouble, cluster, rng))
            print(trouble, "with the mirror away" * cluster.is_mirror_away, "cost", lost[trouble][-1], flush=True)
        cluster.set_mirror(is_away=False)
        last = max(int(step) for step, _ in cluster.told("began")) + 30
        (tmp_path / f"end at {last}").touch()
        assert [each.wait() for each in cluster.agents] == [0, 0], [machine.log() for machine in machines]
        assert not [path for machine in machines for path in machine.path("/dev/shm").iterdir()]
    assert torchrun(RANKS, JOB, tmp_path, "unbroken").returncode == 0
    ends = [digest for name in ("troubled", "unbroken") for digest, _ in cluster.told("ended", name)]
    assert len(ends) == 2 * RANKS and len(set(ends)) == 1
    assert max(max(each) for each in lost.values()) <= 2, lost
    assert ws.Run(tmp_path / "far/run").latest() == last + 1
    logs = "".join((tmp_path / f"{machine.name}.log").read_text() for machine in machines)
    assert "has made up for damage" in logs and "DivergenceWarning" not in logs
