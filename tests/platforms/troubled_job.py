"""A sharded model and a replicated one, with a snapshot at each step. Each rank tells of its steps in a file."""

import hashlib
import os
import pathlib
import sys
import time

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import warmstart as ws

FOLDER, RANK, IS_TROUBLED = pathlib.Path(sys.argv[1]), int(os.environ["RANK"]), sys.argv[2] == "troubled"


def tell(*words):
    with (FOLDER / f"{sys.argv[2]}.told").open("a") as file:
        file.write(" ".join(map(str, [*words, os.getpid()])) + "\n")


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    samples = torch.randn(100, 16)
    body = fully_shard(torch.nn.Sequential(torch.nn.Linear(16, 512), torch.nn.Dropout(0.1), torch.nn.Linear(512, 512)))
    head = torch.nn.parallel.DistributedDataParallel(
        torch.nn.Sequential(torch.nn.Linear(512, 256), torch.nn.Linear(256, 1))
    )
    torch.manual_seed(RANK + 1)
    optimizers = [torch.optim.AdamW(each.parameters()) for each in (body, head)]
    loader = torch.utils.data.DataLoader(samples, 4, sampler=torch.utils.data.DistributedSampler(samples))
    state, options = {"body": body, "head": head, "optim": optimizers}, {"group": dist.group.WORLD, "timeout": 90}
    if IS_TROUBLED:
        options |= {"every": 7, "memory_every": 1, "keep": ws.keep.last(2), "mirror": FOLDER / "far/run"}
    with ws.Run(FOLDER / ("local" if IS_TROUBLED else "unbroken"), state, **options) as run:
        steps = run.loop(10**6, data=loader)
        tell("resumed", 10**6 - len(steps))
        for step, batch in steps:
            tell("began", step)
            time.sleep(0.1 * IS_TROUBLED)
            (head(body(batch)) - batch.sin().sum(1, keepdim=True)).square().mean().backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            if (FOLDER / f"end at {step}").exists():
                run.finish()
    weights = [each.full_tensor() for each in body.parameters()] + list(head.parameters())
    tell("ended", hashlib.sha256(b"".join(each.detach().numpy().tobytes() for each in weights)).hexdigest())
    dist.destroy_process_group()


main()
