"""`make gpu`: the tests and the benchmarks that need a GPU, within eight minutes, the most wanted first.

With BENCH_DEVICE=cpu the same code runs on the host, which only shows that it runs.
"""

import importlib.util
import os
import subprocess
import sys
import time

import background
import harness
import limits
import models
import peers
import run
import torch
from harness import GB, ROOT, WORK, faster, race

import warmstart as ws

DEVICE = os.environ.get("BENCH_DEVICE", "cuda")
OURS = WORK / "warmstart"
WHOLE_S = 450
TESTS_S = 200
MOST_WORKERS = 12  # which share the GPU
BENCHMARKS = {"gpu_stalls": 130, "gpu_small": 50, "gpu_large": WHOLE_S}  # and the seconds that each may take


def finished(action):
    """A copy counts once the device has done it."""
    return lambda *args: (action(*args), DEVICE != "cpu" and torch.cuda.synchronize())


def others_for(tensors):
    names = [name for name in ("safetensors", "fastsafetensors") if importlib.util.find_spec(name)]
    others = peers.for_tensors(tensors, names)
    for peer in others.values():
        peer.restores = list(map(finished, peer.restores))
    return others


def save_race(state, others):
    saves = {"warmstart": lambda: ws.save(state, OURS), **peers.saves(others)}
    return race(saves, lambda name: harness.remove(WORK / name))


def gpu_stalls():
    return background.stalls(DEVICE, turns=3)


def gpu_small():
    tensors = {f"layer.{at}.weight": torch.rand(256, device=DEVICE) for at in range(5000)}
    others, ours = others_for(tensors), {"warmstart": finished(lambda: ws.restore(tensors, OURS))}
    yield faster("5,000 tensors of 1 KB, durable save", save_race(tensors, others))
    yield faster("5,000 tensors of 1 KB, restore, warm", peers.race_reads(ours, others, "restores", harness.cache, 0))


def gpu_large():
    state = models.job(DEVICE)
    tensors = models.flat(state)
    others, nbytes = others_for(tensors), sum(tensor.nbytes for tensor in tensors.values())
    peak = harness.extra_memory(lambda: (ws.save(state, OURS), ws.restore(state, OURS)))
    yield harness.memory("extra host memory in save and restore", peak)
    for save in peers.saves(others).values():
        save()
    (WORK / "limit").hardlink_to(OURS)
    pinned = torch.zeros(nbytes, dtype=torch.uint8, pin_memory=DEVICE != "cpu")
    on_device = torch.zeros_like(pinned, device=DEVICE)
    for heat, prepare, limit, bare in (
        ("warm", harness.cache, "one copy from pinned memory", finished(lambda: on_device.copy_(pinned))),
        ("cold", harness.evict, "bare direct reads", lambda: limits.direct_read(OURS)),
    ):
        ours = {"warmstart": finished(lambda: ws.restore(state, OURS)), "limit": bare}
        times = peers.race_reads(ours, others, "restores", prepare, 2 * GB)
        limit_s = times.pop("limit")
        yield faster(f"restore, {heat}", times)
        yield harness.beside_limit(f"restore, {heat}, against its limit", nbytes, times["warmstart"], limit, limit_s)
    yield faster("durable save", save_race(state, others))


def attempt(name, action, most_s, deadline):
    """Tell whether a stage passed. One that fails or runs out of time does not stop the later ones."""
    try:
        action(name, max(1, min(most_s, deadline - time.monotonic())))
    except subprocess.SubprocessError as error:
        print(f"{name}: {'ran out of time' if isinstance(error, subprocess.TimeoutExpired) else 'failed'}", flush=True)
        return False
    return True


def main():
    def test(name, timeout_s):
        options = ["-v", "-k", "cuda", "--tb=short", "--numprocesses=auto", f"--maxprocesses={MOST_WORKERS}"]
        options.append(f"--timeout={timeout_s // 2}")  # so that one that hangs does not cost the others' reports
        subprocess.run([sys.executable, "-u", "-m", "pytest", *options, name], cwd=ROOT, check=True, timeout=timeout_s)

    def benchmark(name, timeout_s):
        run.measure("on_gpu", name, timeout_s)

    deadline = time.monotonic() + WHOLE_S
    if DEVICE != "cpu" and not torch.cuda.is_available():
        sys.exit("This torch finds no GPU. Name a Python whose torch does: make gpu PYTHON=path/to/python")
    os.environ.setdefault("BENCH_REPEATS", "3")
    passed = [attempt("tests/devices", test, TESTS_S, deadline)]
    print(run.HEADING, end="", flush=True)
    passed += [attempt(name, benchmark, most_s, deadline) for name, most_s in BENCHMARKS.items()]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
