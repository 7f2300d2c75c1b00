"""Starts a job again after each kill, in namespaces of its own.

The only network there is loopback, since some peers' servers cannot be told where to listen. /dev/shm starts empty, and
it and every process go when the first process ends.
"""

import os
import signal
import subprocess
import sys
import time

import recovery_jobs
from harness import ROOT
from recovery_jobs import LOOPBACK, Orders, lives_in

PEERS_PYTHON = ROOT / ".tools/recovery/bin/python"
PATIENCE_S = 600
MASTER_PORT = 19_000  # DLRover's. Every port is free in a new network
UNSHARE = "unshare --map-root-user --net --mount --pid --fork --kill-child --mount-proc"
SET_UP = 'PATH=$PATH:/usr/sbin:/sbin ip link set lo up && mount -t tmpfs tmpfs /dev/shm && exec "$@"'
SETTINGS = {
    "GLOO_SOCKET_IFNAME": "lo",
    "MASTER_ADDR": LOOPBACK,
    "POD_IP": LOOPBACK,
    "DLROVER_EVENT_ENABLE": "false",
    "DLROVER_LOG_LEVEL": "WARNING",
    "TORCHFT_USE_OTEL": "false",
}


def in_namespaces(module, function, folder, python=sys.executable):
    """Call a function with the folder. What it prints is shown only if it fails."""
    code = f"import pathlib, {module}; {module}.{function}(pathlib.Path({str(folder)!r}))"
    command = [*UNSHARE.split(), "sh", "-c", SET_UP, "sh", python, "-c", code]
    environment = {**os.environ, **SETTINGS, "TMPDIR": str(folder)}
    with (folder / "log").open("w") as log:
        try:
            options = {"cwd": ROOT / "benchmarks", "env": environment, "stdout": log, "stderr": log}
            subprocess.run(command, check=True, timeout=PATIENCE_S, **options)
        except subprocess.SubprocessError:
            sys.stderr.write((folder / "log").read_text()[-10_000:])
            raise


def until_killed(*arguments):
    status = subprocess.run([sys.executable, *arguments], start_new_session=True).returncode
    if status != -signal.SIGKILL:
        raise RuntimeError(f"{arguments} ended with status {status}, and not by its kill")


def restart_at_once(folder, orders):
    for _ in range(orders.lives):
        until_killed(recovery_jobs.__file__, folder)


def under_dlrover(folder, orders):
    """Its agent holds the description of the checkpoint, so only a worker that the agent has restarted can resume.

    The master is started apart, as on a cluster, because --standalone fails with this torch.
    """
    master = f"-m dlrover.python.master.main --platform local --node_num 1 --job_name bench --port {MASTER_PORT}"
    subprocess.Popen([sys.executable, *master.split()])
    options = f"--nnodes=1 --local-addr={LOOPBACK} --monitor-interval=0.02 --max-restarts={orders.lives - 1}"
    agent = subprocess.Popen(
        [sys.executable, "-m", "dlrover.trainer.torch.main", *options.split(), recovery_jobs.__file__, folder],
        env={**os.environ, "DLROVER_MASTER_ADDR": f"{LOOPBACK}:{MASTER_PORT}"},
    )
    last = folder / f"life-{orders.lives - 1:02}.json"
    while agent.poll() is None and not last.exists():
        time.sleep(0.2)


def beside_a_survivor(folder, orders):
    """The lighthouse waits 0.5 s for a heartbeat and not its usual 5 s, so a step hides the wait."""
    from torchft.coordination import LighthouseServer

    lighthouse = LighthouseServer(f"{LOOPBACK}:0", 1, join_timeout_ms=100, quorum_tick_ms=10, heartbeat_timeout_ms=500)
    orders.lighthouse = f"http://{LOOPBACK}:{lighthouse.address().rpartition(':')[2]}"
    recovery_jobs.write(folder / "orders.json", orders)
    survivor = subprocess.Popen([sys.executable, recovery_jobs.__file__, folder, "--survivor"], start_new_session=True)
    restart_at_once(folder, orders)
    survivor.wait()


PEERS_LAUNCHERS = {"DLRover": under_dlrover, "torchft": beside_a_survivor}


def supervise(folder):
    orders = recovery_jobs.read(folder / "orders.json", Orders)
    PEERS_LAUNCHERS.get(orders.tool, restart_at_once)(folder, orders)
    lives = lives_in(folder)
    if len(lives) != orders.lives or len({life.digest for life in lives}) != 1:
        raise AssertionError(f"{orders.lives} lives should have had one state: {[life.digest for life in lives]}")


def launch(folder, orders):
    folder.mkdir()
    recovery_jobs.write(folder / "orders.json", orders)
    python = PEERS_PYTHON if orders.tool in PEERS_LAUNCHERS else sys.executable
    in_namespaces("recovery_launcher", "supervise", folder, python)
    return lives_in(folder)
