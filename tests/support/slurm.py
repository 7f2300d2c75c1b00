"""A real SLURM on two machines."""

import contextlib
import os
import pathlib
import shutil
import sys
import tempfile

from support import missing, wait_until
from support.machines import two_machines

SETTINGS = """
ClusterName=test
SlurmctldHost=n1
SlurmUser=root
AuthInfo=socket={folder}/munge/socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
KillOnBadExit=1
ReturnToService=2
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0,bf_interval=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=n[1-2] CPUs=8
PartitionName=low Nodes=ALL Default=YES PriorityTier=1
PartitionName=grace Nodes=ALL PriorityTier=1 GraceTime=60
PartitionName=high Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""


class Cluster:
    def __init__(self, head, folder):
        path = f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}"
        self.head, self.env = head, {"SLURM_CONF": folder / "slurm.conf", "PATH": path}

    def run(self, *command):
        return self.head.run(*command, **self.env).strip()

    def submit(self, *arguments):
        return self.run("sbatch", "--parsable", *arguments)

    def about(self, job):
        return dict(word.partition("=")[::2] for word in self.run("scontrol", "show", "job", job).split())


@contextlib.contextmanager
def cluster():
    if not all(map(shutil.which, ("slurmctld", "slurmd", "munged"))):
        missing("SLURM")
    with tempfile.TemporaryDirectory() as name, two_machines(folder := pathlib.Path(name)) as machines:
        head, munge = machines[0], folder / "munge"
        for each in (folder, munge):  # munge refuses a socket that not everyone can reach
            each.mkdir(exist_ok=True)
            each.chmod(0o755)
        (folder / "slurm.conf").write_text(SETTINGS.format(folder=folder))
        head.run("mungekey", "--create", f"--keyfile={munge}/key")
        files = [f"--{kind}-file={munge}/{kind}" for kind in ("key", "pid", "log", "seed")]
        head.start("munged", "--foreground", f"--socket={munge}/socket", *files)
        wait_until((munge / "socket").exists, 20, head.log)
        made = Cluster(head, folder)
        head.start("slurmctld", "-D", **made.env)
        for machine in machines:
            machine.start("slurmd", "-D", **made.env)
        wait_until(lambda: made.run("sinfo", "-h", "-p", "low", "-o", "%D %t") == "2 idle", 60, head.log)
        yield made
