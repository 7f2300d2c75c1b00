"""Training jobs as people write them for a GPU. Each is stopped and resumed, and must end as an unbroken one does.

Each runs in a process of its own, since a capture that fails leaves CUDA unusable.
"""

import contextlib
import dataclasses
import os
import pathlib
import sys
import warnings
from collections.abc import Callable

import torch
from support import assert_same, on_host
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import warmstart as ws

WIDTH, STEPS, STOPS = 64, 14, (4, 10)
JOBS = {}


@dataclasses.dataclass
class Job:
    state: dict
    step: Callable  # takes the step's number and its batch
    data: object = None
    options: dict = dataclasses.field(default_factory=dict)


def job(build):
    JOBS[build.__name__] = build
    return build


def small_model():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Dropout(0.1), nn.Linear(WIDTH, WIDTH)).cuda()


def noise():
    return torch.randn(8, WIDTH, device="cuda")


def rows():
    return torch.arange(48.0 * WIDTH, device="cpu").sin().view(48, WIDTH)


def loss_of(model, batch):
    return (model(batch) - batch).float().square().mean()


def plain(model=None, data=None, forward=None, optimizer=None, **options):
    model = model or small_model()
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), 0.01, fused=True)

    def step(number, batch):
        loss_of(forward or model, noise() if batch is None else batch.cuda(non_blocking=True)).backward()
        optimizer.step()
        optimizer.zero_grad()

    return Job({"model": model, "optim": optimizer}, step, data, options)


@job
def overlapped_snapshots():
    return plain(memory_every=1, overlap=True)


@job
def compressed():
    return plain(compress=True)


@job
def accumulation_in_float16():
    model, scaler = small_model(), torch.amp.GradScaler(init_scale=2.0**22, growth_interval=2)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=True)

    def step(number, batch):
        with torch.autocast("cuda", torch.float16):
            loss = loss_of(model, noise())
        scaler.scale(loss).backward()
        if number % 2:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

    return Job({"model": model, "optim": optimizer, "scaler": scaler}, step)


@job
def channels_last():
    layers = [nn.Unflatten(1, (4, 4, 4)), nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Flatten()]
    return plain(nn.Sequential(*layers).to("cuda", memory_format=torch.channels_last))


class Recurrent(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.lstm = nn.LSTM(WIDTH, WIDTH, num_layers=2, dropout=dropout)

    def forward(self, batch):
        return self.lstm(batch)[0]


@job
def cudnns_flat_weights():
    return plain(Recurrent(0.0).cuda())


@job
def cudnns_own_dropout():
    return plain(Recurrent(0.3).cuda())


@job
def on_a_stream_of_its_own():
    torch.cuda.synchronize()
    torch.cuda.set_stream(torch.cuda.Stream())
    inner = plain(overlap=True)
    return dataclasses.replace(inner, step=lambda *args: (torch.cuda._sleep(1 << 25), inner.step(*args)))


@job
def an_average_on_the_host():
    """As diffusers offloads one: the copy is still queued when the step ends."""
    inner = plain()
    weight, average = inner.state["model"][0].weight, torch.zeros(WIDTH, WIDTH, pin_memory=True)

    def step(number, batch):
        inner.step(number, batch)
        torch.cuda._sleep(1 << 27)
        average.copy_(average.cuda(non_blocking=True).lerp(weight.detach(), 0.5), non_blocking=True)

    return Job({"average": average, **inner.state}, step)


@job
def an_optimizer_on_the_host():
    from torchao.optim import CPUOffloadOptimizer

    model = small_model()
    return plain(model, optimizer=CPUOffloadOptimizer(model.parameters(), torch.optim.AdamW, minimal_size=WIDTH + 1))


class Stream(IterableDataset):
    def __init__(self, device="cpu"):
        self.device = device

    def __iter__(self):
        return (row.to(self.device) + torch.randn(WIDTH, device=self.device) for row in rows())


def augmented_on_the_gpu(samples):
    return torch.stack(samples).cuda() + noise()


@job
def pinned_batches():
    return plain(data=DataLoader(rows(), 8, shuffle=True, num_workers=2, pin_memory=True))


@job
def pinned_batches_of_a_stream():
    return plain(data=DataLoader(Stream(), 8, num_workers=2, pin_memory=True, persistent_workers=True))


@job
def a_collator_that_draws_on_the_gpu():
    return plain(data=DataLoader(rows(), 8, shuffle=True, collate_fn=augmented_on_the_gpu))


@job
def a_stream_that_draws_on_the_gpu():
    return plain(data=DataLoader(Stream("cuda"), 8))


class ShuffledOnTheGpu:
    def __iter__(self):
        return iter(rows().cuda()[torch.randperm(48, device="cuda")].split(8))


@job
def data_that_is_shuffled_on_the_gpu():
    return plain(data=ShuffledOnTheGpu())


class SamplerOnTheGpu:
    def __iter__(self):
        return iter(torch.randperm(48, device="cuda").tolist())


@job
def a_sampler_that_draws_on_the_gpu():
    return plain(data=DataLoader(rows(), 8, sampler=SamplerOnTheGpu()))


@job
def the_gpu_as_default_device():
    torch.set_default_device("cuda")
    return plain(data=DataLoader(rows(), 8, shuffle=True, generator=torch.Generator("cuda").manual_seed(0)))


def captured(work, optimizer):
    """Warm up and capture, as torch's manual says to."""
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(2):
            optimizer.zero_grad()
            work()
    torch.cuda.synchronize()
    optimizer.zero_grad()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        work()
    return graph


@job
def a_graph_of_the_whole_step():
    model = small_model()
    optimizer = torch.optim.AdamW(model.parameters(), torch.tensor(0.01, device="cuda"), capturable=True)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    graph = captured(lambda: (loss_of(model, noise()).backward(), optimizer.step()), optimizer)
    state = {"model": model, "optim": optimizer, "sched": scheduler}
    return Job(state, lambda *_: (graph.replay(), scheduler.step()))


@job
def a_graph_that_leaves_its_gradients_to_the_optimizer():
    model, scaler = small_model(), torch.amp.GradScaler(growth_interval=2)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    graph = captured(lambda: scaler.scale(loss_of(model, noise())).backward(), optimizer)
    state = {"model": model, "optim": optimizer, "scaler": scaler}
    return Job(state, lambda *_: (graph.replay(), scaler.step(optimizer), scaler.update()))


@job
def a_graph_that_accumulates():
    model = small_model()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    with torch.cuda.stream(torch.cuda.Stream()):
        loss_of(model, noise()).backward()
    torch.cuda.synchronize()
    optimizer.zero_grad(set_to_none=False)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        loss_of(model, noise()).backward()

    def step(number, batch):
        graph.replay()
        if number % 2:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)

    return Job({"model": model, "optim": optimizer}, step)


@job
def a_graph_that_is_captured_anew_in_each_step():
    model = small_model()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, capturable=True)
    captured(work := lambda: (loss_of(model, noise()).backward(), optimizer.step()), optimizer)

    def step(number, batch):
        optimizer.zero_grad()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            work()
        graph.replay()
        torch.cuda.synchronize()

    return Job({"model": model, "optim": optimizer}, step)


@job
def compiled_into_graphs():
    torch.compiler.reset()
    return plain(model := small_model(), forward=torch.compile(model, mode="reduce-overhead"), overlap=True)


def on_ranks(wrap, backend):
    """The model is large enough for each rank to copy only its share."""
    import torch.distributed as dist

    if not dist.is_initialized():
        # NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
        os.environ |= {"NCCL_HOSTID": f"host{os.environ['RANK']}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
        dist.init_process_group(backend)
    model = wrap(nn.Sequential(nn.Linear(WIDTH, 1 << 15), nn.Dropout(0.1), nn.Linear(1 << 15, WIDTH)).cuda())
    torch.cuda.manual_seed(torch.cuda.initial_seed() + dist.get_rank())
    return plain(model, group=dist.group.WORLD, memory_every=2)


def ddp_on_gloo():
    return on_ranks(nn.parallel.DistributedDataParallel, "gloo")


def ddp_on_nccl():
    return on_ranks(nn.parallel.DistributedDataParallel, "nccl")


def fsdp_on_nccl():
    from torch.distributed.fsdp import fully_shard

    return on_ranks(fully_shard, "nccl")


class Stopped(Exception):
    pass


def train(build, folder, *, seed, every=None, stop=None):
    """Give the weights and the tensors that are left at the end."""
    torch.manual_seed(seed)
    made = build()
    with contextlib.suppress(Stopped), ws.Run(folder, made.state, every=every, **made.options) as run:
        for item in run.loop(STEPS, data=made.data):
            number, batch = (item, None) if made.data is None else item
            made.step(number, batch)
            if number == stop:
                raise Stopped
    torch.cuda.synchronize()
    tensors = {**made.state["model"].state_dict(), **made.state}
    tensors = {name: each for name, each in tensors.items() if torch.is_tensor(each)}
    return on_host({name: getattr(each, "_local_tensor", each) for name, each in tensors.items()})


def check(build, folder):
    warnings.filterwarnings("error", "warmstart")
    unbroken = train(build, folder / "unbroken", seed=0)
    for seed, stop in enumerate([*STOPS, None]):
        resumed = train(build, folder / "broken", seed=seed, every=3, stop=stop)
    assert all(each.isfinite().all() for each in unbroken.values())
    assert_same(resumed, unbroken)


if __name__ == "__main__":
    check(globals()[sys.argv[1]], pathlib.Path(sys.argv[2]))
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
