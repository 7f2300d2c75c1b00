"""The same state on a GPU. Without one, these give no rows."""

import dataclasses
import functools

import background
import engine
import harness
import models
import safetensors.torch
import torch
from harness import GB, WORK, faster, race
from on_devices import device_race

import warmstart as ws


def on_a_gpu(benchmark):
    @functools.wraps(benchmark)
    def rows():
        for row in benchmark() if torch.cuda.is_available() else ():
            yield dataclasses.replace(row, job=f"GPU: {row.job}")

    return rows


def beside_peers(label, state, tensors, heats):
    path, others = WORK / "warmstart", engine.peers(tensors)
    others["safetensors"][1].append(lambda path: engine.copy_into(tensors, safetensors.torch.load_file(path, "cuda")))
    others = {name: others[name] for name in ("torch.save", "safetensors")}
    saves = {name: engine.durable(peer[0], WORK / name) for name, peer in others.items()}
    saves = {"warmstart": lambda: ws.save(state, path), **saves}
    yield faster(f"{label}durable save", race(saves, lambda name: harness.remove(WORK / name), 2 * GB), None)
    for heat, prepare in heats.items():
        times = engine.race_reads(lambda: ws.restore(state, path), others, 1, prepare, 2 * GB)
        yield faster(f"{label}restore, {heat}", times, None)


@on_a_gpu
def cuda_state():
    state = models.job("cuda")
    return beside_peers("", state, models.flat(state), {"cold": harness.evict, "warm": harness.cache})


@on_a_gpu
def cuda_overheads():
    tensors = models.flat(models.job("cuda"))
    peak = harness.extra_memory(lambda: (ws.save(tensors, WORK / "first"), ws.restore(tensors, WORK / "first")))
    yield from device_race({name: tensor.cpu() for name, tensor in tensors.items()}, tensors, "its memory", None)
    yield harness.memory("extra host memory in save and restore", peak, 128)
    small = {f"layer.{at}.weight": torch.rand(256, device="cuda") for at in range(5000)}
    yield from beside_peers("5,000 tensors of 1 KB, ", small, small, {"warm": harness.cache})


@on_a_gpu
def cuda_stalls():
    return background.stalls("cuda")
