"""How long training waits for a save, and how many bytes it writes."""

import itertools
import statistics
import time

import harness
import limits
import models
import torch
import torch.distributed.checkpoint as dcp
from harness import GB, WORK, Row, seconds

import warmstart as ws
from warmstart.frameworks.torch import guard


def timed(action):
    start = time.perf_counter()
    result = action()
    return time.perf_counter() - start, result


def stalls(device="cpu", turns=4):
    state, waits, real_wait = models.job(device, fused=True), [], guard._before_step
    guard._before_step = lambda *args: waits.append(timed(lambda: real_wait(*args))[0])
    stager = dcp.FileSystemWriter(WORK / "async_save", thread_count=2, cache_staged_state_dict=device != "cpu")
    saves = {
        "torch.save": lambda path: (torch.save(models.trees(state), path), harness.flush(path))[1],
        "async_save": lambda path: dcp.async_save(models.trees(state), storage_writer=stager, no_dist=True),
        "default": lambda path: ws.save_async(state, path),
        "overlap": lambda path: ws.save_async(state, path, overlap=True),
    }
    stalled, behind, alone = {name: [] for name in saves}, {name: [] for name in saves}, []
    for turn in range(turns):
        for name, save in saves.items():
            harness.remove(WORK / name)
            models.train_step(state)  # or the next would pay for the pages that the last trim gave back
            alone.append(timed(lambda: models.train_step(state))[0])
            harness.touch_memory(3 * GB, trim=False)
            waits.clear()
            call, pending = timed(lambda save=save, name=name: save(WORK / name))
            while pending is not None and not pending.done():
                elapsed, _ = timed(lambda: models.train_step(state))
                if turn:  # the first reaches the steady state
                    behind[name].append(elapsed)
            stalled[name].append(call + sum(waits))
            if pending is not None:
                pending.result()
    stall = {name: statistics.median(values[1:]) for name, values in stalled.items()}  # the steady state
    yield harness.share(
        "training stalled by a background save", stall["default"], "durable torch.save", stall["torch.save"]
    )
    yield harness.faster("the same, against DCP", {"warmstart": stall["default"], "async_save": stall["async_save"]})
    yield harness.share(
        "stalled with `overlap=True`, the step's wait included",
        stall["overlap"],
        "durable torch.save",
        stall["torch.save"],
    )
    base, slow = (
        statistics.median(alone),
        {name: statistics.mean(values) / statistics.median(alone) - 1 for name, values in behind.items() if values},
    )
    ours = f"{slow['default']:+.0%}; with overlap {slow['overlap']:+.0%}"
    yield Row(
        f"time of a training step ({seconds(base)}) while a save runs behind it",
        ours,
        f"async_save {slow['async_save']:+.0%}",
        "",
    )


def snapshot():
    state = models.job()
    with ws.Run(WORK / "run", state, keep=ws.keep.last(1)) as run:
        steps = itertools.count(1)
        run.save(next(steps))
        ways = {
            "warmstart": lambda: run.save(next(steps)),
            "`memcpy` on two threads": limits.memcpy_snapshot(models.flat(state).values()),
        }
        yield harness.faster("stall of `Run.save`", harness.sprint(ways, lambda _: run.wait()))


def unchanged():
    model = models.gpt2().requires_grad_(False)
    trained = [block.attn.c_proj.weight.requires_grad_() for block in model.transformer.h[-2:]]
    state = {"model": model, "optim": torch.optim.AdamW(trained)}
    with ws.Run(WORK / "run", state) as run:
        for step in (1, 2):
            models.train_step(state)
            run.save(step)
    details = ws.open(run.path(2)).details
    ratio, full = details["new_bytes"] / details["stored_bytes"], f"full save {details['stored_bytes'] / 1e6:.0f} MB"
    yield Row(
        "bytes written per step when 1% of the weights train",
        f"{details['new_bytes'] / 1e6:.0f} MB",
        full,
        f"{ratio:.1%}",
    )
