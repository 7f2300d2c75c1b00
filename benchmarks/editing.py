"""Averaging and diagnosing five steps of the benchmarks' job, and writing more than memory holds."""

import contextlib
import io

import harness
import numpy as np
from harness import GB, WORK

import warmstart as ws
from warmstart.cli import main

RUN, STEPS = WORK / "run", range(1, 6)


def train():
    """Save five steps that differ in every tensor. Each shard is also a plain safetensors file."""
    import models

    state = models.job()
    with ws.Run(RUN, state) as run:
        for step in STEPS:
            for parameter in state["model"].parameters():
                parameter.grad = parameter.detach() * step
            state["optim"].step()
            run.save(step)
    return [run.path(step) for step in STEPS]


def by_safetensors(folders, target):
    """Add each step to the first in place, which is quicker than stacking them, and takes less memory."""
    import safetensors.torch

    total = {}
    for folder in folders:
        for shard in sorted(WORK.joinpath(folder).glob("*.safetensors")):
            for name, tensor in safetensors.torch.load_file(shard).items():
                total[name] = total[name].add_(tensor) if name in total else tensor
    safetensors.torch.save_file({name: tensor.div_(len(folders)) for name, tensor in total.items()}, target)
    harness.flush(target)


def peak_of_average(folders):
    ws.average(folders, WORK / "peak")
    return harness.peak_memory()


def peak_of_lazy(count, elements):
    state = [ws.Lazy(np.float32, [elements], lambda: np.ones(elements, np.float32)) for _ in range(count)]
    ws.save(state, WORK / "lazy")
    return harness.peak_memory()


def command(*args):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(SystemExit):
        main([*args, str(RUN)])


def diagnosis(label, prepare):
    jobs = {"verify": ["verify"], "verify --finite": ["verify", "--finite"], "history": ["history"]}
    times = harness.race({name: lambda args=args: command(*args) for name, args in jobs.items()}, prepare, ours=3)
    for name in list(jobs)[1:]:
        yield harness.beside_limit(f"`{name}`, {label}", harness.size_of(RUN), times[name], "`verify`", times["verify"])


def editing():
    folders, target = harness.in_new_process("editing", "train"), WORK / "mean"
    means = {"warmstart": lambda: ws.average(folders, target), "safetensors": lambda: by_safetensors(folders, target)}
    for label, settle in (("cold", harness.evict), ("warm", harness.cache)):

        def prepare(_, settle=settle):
            harness.remove(target)
            settle(RUN)

        yield harness.faster(f"`average` of five steps, {label}", harness.race(means, prepare, touch=3 * GB, repeats=3))
        yield from diagnosis(label, prepare)
    harness.evict(RUN)
    yield harness.memory(
        "memory of `average`, whole process", harness.in_new_process("editing", "peak_of_average", folders)
    )
    peak = harness.in_new_process("editing", "peak_of_lazy", 16, 64_000_000)
    yield harness.memory("memory of a save of sixteen `Lazy` tensors of 256 MB, whole process", peak)
