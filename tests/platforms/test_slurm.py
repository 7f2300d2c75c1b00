"""The manual's batch script on a real SLURM. Four ranks on two machines must end as an unbroken job does."""

import pathlib

import pytest
from support import ROOT, slurm, torchrun, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
JOB = pathlib.Path(__file__).with_name("job.py")
LAUNCHERS = {
    "srun": ("--ntasks-per-node=2", ["python"]),
    "srun torchrun": ("--ntasks-per-node=1", ["torchrun", "--nproc-per-node=2"]),
}


def results(folder):
    return [path.read_text() for path in sorted(folder.glob("result-*"))]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    done = torchrun(4, JOB, folder)
    assert len(results(folder)) == 4, done.stderr
    return results(folder)


@pytest.fixture(scope="module")
def cluster():
    with slurm.cluster() as made:
        yield made


class Job:
    def __init__(self, cluster, launcher, folder):
        self.cluster, self.launcher, self.folder, self.number = cluster, launcher, folder, None

    def submit(self, order, *options):
        (self.folder / order).touch()
        tasks, program = LAUNCHERS[self.launcher]
        script = [ROOT / "examples/slurm.sh", self.folder / "run", *program, JOB, self.folder]
        self.number = self.cluster.submit("--nodes=2", tasks, f"--output={self.folder}/log", *options, *script)

    def about(self):
        about = self.cluster.about(self.number)
        return about["JobState"], int(about["Restarts"])

    def wait_until(self, is_so):
        wait_until(is_so, explain=lambda: f"{self.about()} {(self.folder / 'log').read_text()[-5000:]}")

    def wait_for(self, *files):
        self.wait_until(lambda: all((self.folder / name).exists() for name in files))

    def lift_once_requeued(self, order):
        self.wait_until(lambda: self.about() != ("RUNNING", 0))
        (self.folder / order).unlink()

    def end(self):
        self.wait_until(lambda: self.about()[0] in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT"))
        return self.about()

    def preempt(self):
        self.cluster.submit("--partition=high", "--nodes=2", "--ntasks=16", "--output=/dev/null", "--wrap=sleep 1")


@pytest.fixture(params=LAUNCHERS)
def job(request, cluster, tmp_path):
    yield (made := Job(cluster, request.param, tmp_path))
    cluster.run("scancel", "--quiet", made.number)


@pytest.mark.parametrize("blow", ["time limit", "preemption with grace", "preemption", "USR1"])
def test_a_job_saves_is_requeued_and_ends_as_an_unbroken_one(blow, job, unbroken):
    job.submit("go slowly", "--time=60", f"--partition={'grace' if 'grace' in blow else 'low'}")
    job.wait_for("training")
    if blow == "time limit":
        job.cluster.run("scontrol", "update", f"JobId={job.number}", "TimeLimit=5")
    elif blow == "USR1":
        job.cluster.run("scancel", "--signal=USR1", job.number)
    else:
        job.preempt()
    job.wait_for(*(f"stopped-{rank}" for rank in range(4)))
    job.lift_once_requeued("go slowly")
    if blow == "time limit":
        job.cluster.run("scontrol", "update", f"JobId={job.number}", "TimeLimit=60")
    assert job.end() == ("COMPLETED", 1) and results(job.folder) == unbroken


@pytest.mark.parametrize("blow", ["time limit", "preemption with grace", "USR1"])
def test_a_signal_during_the_imports_does_not_end_the_job_for_good(blow, job, unbroken):
    job.submit("hold the imports", f"--partition={'grace' if 'grace' in blow else 'low'}")
    job.wait_for(*(f"started-{rank}" for rank in range(4)))
    if blow == "USR1":
        job.cluster.run("scancel", "--signal=USR1", job.number)
        (job.folder / "hold the imports").unlink()
    else:
        job.cluster.run("scancel", "--batch", "--signal=USR1", job.number) if blow == "time limit" else job.preempt()
        job.lift_once_requeued("hold the imports")
    assert job.end()[0] == "COMPLETED" and results(job.folder) == unbroken


def test_a_job_that_fails_is_shown_so_and_not_requeued(job):
    job.submit("rank 3 fails at 6")
    assert job.end() == ("FAILED", 0)


def test_a_job_that_is_cancelled_saves_and_stays_so(job):
    job.submit("go slowly")
    job.wait_for("training")
    job.cluster.run("scancel", job.number)
    assert job.end() == ("CANCELLED", 0) and len(list(job.folder.glob("stopped-*"))) == 4
