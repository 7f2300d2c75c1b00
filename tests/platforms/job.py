"""DDP with dropout and a shuffled loader. Files in its folder tell what it has done, and say what it is to do."""

import hashlib
import os
import pathlib
import signal
import sys
import time

FOLDER, RANK, STEPS = pathlib.Path(sys.argv[1]), int(os.environ["RANK"]), 40
(FOLDER / f"started-{RANK}").touch()
while (FOLDER / "hold the imports").exists():
    time.sleep(0.1)

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

import warmstart as ws  # noqa: E402


def obey(step):
    if (order := FOLDER / f"rank {RANK} dies at {step}").exists():
        order.unlink()
        os.kill(os.getpid(), signal.SIGKILL)
    if (FOLDER / f"rank {RANK} fails at {step}").exists():
        raise RuntimeError("a fault of the program")
    if step >= 5:
        (FOLDER / "training").touch()
    if step >= 5 and (FOLDER / "go slowly").exists():
        time.sleep(2)


def forget_gloos_addresses():
    """After a restart, gloo would read these from torchrun's store and fail. What warmstart writes there stays."""
    dist.barrier()
    if RANK == 0:
        store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        for key in store.list_keys():
            if "default_pg" in key and "warmstart" not in key:
                store.delete_key(key)


def main():
    dist.init_process_group("gloo")
    forget_gloos_addresses()
    torch.manual_seed(0)
    samples = torch.randn(100, 16)
    layers = torch.nn.Linear(16, 64), torch.nn.Dropout(0.1), torch.nn.Linear(64, 64), torch.nn.Linear(64, 1)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    torch.manual_seed(RANK + 1)
    optimizer = torch.optim.AdamW(model.parameters())
    loader = torch.utils.data.DataLoader(samples, 4, sampler=torch.utils.data.DistributedSampler(samples))
    options = {"every": 4, "keep": ws.keep.last(2), "signals": [signal.SIGTERM, signal.SIGUSR1], "timeout": 90}
    with ws.Run(FOLDER / "run", {"model": model, "optim": optimizer}, group=dist.group.WORLD, **options) as run:
        for step, batch in run.loop(STEPS, data=loader):
            obey(step)
            (model(batch) - batch.sin().sum(1, keepdim=True)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    if run.latest() == STEPS:
        weights = b"".join(each.detach().numpy().tobytes() for each in model.parameters())
        (FOLDER / f"result-{RANK}").write_text(hashlib.sha256(weights).hexdigest())
    else:
        (FOLDER / f"stopped-{RANK}").write_text(str(run.latest()))
    dist.destroy_process_group()


main()
