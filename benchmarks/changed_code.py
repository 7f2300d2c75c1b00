"""A restore into code that has changed: another dtype, other names, and shapes of state that were once slow."""

import time

import harness
import models
import numpy as np
import safetensors.torch
import torch
from harness import WORK, Row, faster, race, seconds
from peers import copy_into

import warmstart as ws


def cast():
    ours, theirs = WORK / "warmstart", WORK / "safetensors"
    half = models.gpt2().bfloat16()
    ws.save(half, ours)
    safetensors.torch.save_file({name: parameter.detach() for name, parameter in half.named_parameters()}, theirs)
    harness.flush(theirs)
    del half
    model = models.gpt2()
    live = {name: parameter.detach() for name, parameter in model.named_parameters()}
    contestants = {
        "warmstart": lambda: ws.restore(model, ours, cast=True),
        "safetensors": lambda: copy_into(live, safetensors.torch.load_file(theirs)),
    }
    job = "GPT-2 from bfloat16 into float32 with `cast=True`"
    harness.evict(ours)
    rows = [harness.memory(f"extra memory, {job}", harness.extra_memory(contestants["warmstart"]))]
    for label, prepare in (("cold", harness.evict), ("warm", harness.cache)):
        times = race(contestants, lambda name, prepare=prepare: prepare(WORK / name), repeats=3 * harness.REPEATS)
        rows.append(faster(f"{job}, {label}", times))
    return rows


def renamed_tensors(count):
    saved = {f"{prefix}.{at}": np.zeros(2) for at in range(count) for prefix in "ab"}
    live = {name.replace("a.", "x."): array for name, array in saved.items()}
    return saved, live, {"rename": {"a": "x"}}


def group_for_each_parameter(count):
    model = torch.nn.ParameterList([torch.zeros(2) for _ in range(count)])
    optimizer = torch.optim.Adam([{"params": [parameter]} for parameter in model])
    for parameter in model:
        parameter.grad = torch.ones(2)
    optimizer.step()
    state = {"model": model, "optim": optimizer}
    return state, state, {}


def columns_of_one_array(count):
    matrix = np.zeros((2000, count))
    state = {f"column{at}": matrix[:, at] for at in range(count)}
    return state, state, {}


def restore_seconds(build, count):
    saved, live, options = build(count)
    ws.save(saved, WORK / "state")
    times = []
    for _ in range(harness.REPEATS):
        start = time.perf_counter()
        ws.restore(live, WORK / "state", **options)
        times.append(time.perf_counter() - start)
    return sorted(times)[len(times) // 2]


def growth():
    cases = {
        "renamed tensors": renamed_tensors,
        "optimizer groups of one parameter": group_for_each_parameter,
        "columns of one array": columns_of_one_array,
    }
    rows = []
    for label, build in cases.items():
        small, large = (restore_seconds(build, count) for count in (2000, 8000))
        job = f"four times the {label} (2,000 to 8,000), restore"
        ratio = large / small
        rows.append(Row(job, f"{seconds(small)} to {seconds(large)}", "", f"{ratio:.1f}× the time"))
    return rows
