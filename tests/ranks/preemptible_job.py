"""FSDP2 with dropout and loader workers, a local folder for each rank, and a mirror. It prints each step."""

import hashlib
import os
import signal
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torchdata.stateful_dataloader import StatefulDataLoader

import warmstart as ws


class Samples(torch.utils.data.Dataset):
    def __init__(self, rank):
        self.rank = rank

    def __len__(self):
        return 10**6

    def __getitem__(self, number):
        return torch.randn(64, generator=torch.Generator().manual_seed(2 * number + self.rank))


def say(*words):
    os.write(1, " ".join(map(str, words)).encode() + b"\n")


def main(folder, mirror, stop):
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(0)
    layers = [torch.nn.Linear(64, 512), torch.nn.Linear(512, 512), torch.nn.Dropout(0.1), torch.nn.Linear(512, 1)]
    model = fully_shard(torch.nn.Sequential(*layers))
    torch.manual_seed(rank + 1)
    optimizer = torch.optim.AdamW(model.parameters())
    loader = StatefulDataLoader(Samples(rank), batch_size=8, num_workers=2, generator=torch.Generator())
    state = {"model": model, "optim": optimizer, "data": loader, "rng": ws.RandomState()}
    options = {"every": timedelta(seconds=0.2), "keep": ws.keep.last(2), "signals": [signal.SIGTERM]}
    say("rank", rank, os.getpid())
    with ws.Run(f"{folder}/node{rank}", state, mirror=mirror, group=dist.group.WORLD, **options) as run:
        for step, batch in zip(run.loop(stop), loader):
            loss = (model(batch) - batch.sin().sum(1, keepdim=True)).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            time.sleep(0.02)
            say("loss", rank, step, loss.item().hex())
    if run.preempted:
        say("preempted", rank, step + 1)
    else:
        digest = hashlib.sha256()
        for parameter in model.parameters():
            for tensor in (parameter, optimizer.state[parameter]["exp_avg"], optimizer.state[parameter]["exp_avg_sq"]):
                digest.update(tensor.detach().to_local().numpy().tobytes())
        say("finished", rank, digest.hexdigest())
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
