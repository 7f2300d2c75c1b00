"""What a GPU adds to a job, imitated on the host in a process of its own. gpu_jobs.py has the real ones."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import forked
from torch.utils.data import DataLoader, IterableDataset

import warmstart as ws


def start_cuda(**more):
    """Give the GPU's generator."""
    driver = {"default_generators": (torch.Generator().manual_seed(0),), "_initialized": True}
    driver |= {"device_count": lambda: 1, "current_device": lambda: 0, "is_current_stream_capturing": lambda: False}
    vars(torch.cuda).update(driver | more)
    return torch.cuda.default_generators[0]


def drawn_on_the_gpu():
    return torch.rand(1, generator=torch.cuda.default_generators[0]).item()


class Stream(IterableDataset):
    def __iter__(self):
        return (drawn_on_the_gpu() for _ in range(5))


class Sampler:
    def __iter__(self):
        return iter(sorted(range(5), key=lambda _: drawn_on_the_gpu()))


LOADERS = {
    "an iterable": Stream,
    "a stream": lambda: DataLoader(Stream()),
    "a sampler": lambda: DataLoader(range(5), sampler=Sampler()),
    "a collator": lambda: DataLoader(range(5), collate_fn=lambda _: drawn_on_the_gpu()),
}


def data_draws_on_the_gpu(folder, kind):
    def train(name, stop):
        with ws.Run(folder / name, {"seen": []}) as run:
            for _, batch in run.loop(stop, data=LOADERS[kind]()):
                run.state["seen"] = [*run.state["seen"], float(batch), drawn_on_the_gpu()]
        return run.state["seen"]

    generator, ends = start_cuda(), []
    for name, stop, seed in [("unbroken", 12, 0), ("broken", 3, 0), ("broken", 7, 1), ("broken", 12, 2)]:
        for seed_with in (torch.default_generator.manual_seed, generator.manual_seed, random.seed, np.random.seed):
            seed_with(seed)
        ends.append(train(name, stop))
    assert ends[-1] == ends[0] and len(ends[0]) == 24


@pytest.mark.parametrize("kind", LOADERS)
def test_data_that_draws_on_the_gpu_resumes_exactly(kind, tmp_path):
    assert forked.alone(data_draws_on_the_gpu, tmp_path, kind) == 0


def a_copy_to_pinned_memory_is_queued(folder):
    queued, host = [], torch.zeros(4)
    start_cuda(current_stream=lambda: SimpleNamespace(synchronize=lambda: queued and host.fill_(queued.pop())))
    torch.Tensor.is_pinned, torch.backends.cuda.is_built = lambda self: self is host, lambda: True
    queued.append(1)
    ws.save({"w": host}, folder / "file")
    assert ws.load(folder / "file")["w"].tolist() == [1] * 4
    queued.append(2)
    ws.restore({"w": host}, folder / "file")
    torch.cuda.current_stream().synchronize()
    assert host.tolist() == [1] * 4


def a_graph_writes_the_gradients(folder):
    """Torch does not count a replay's writes, as it does not count NumPy's."""
    segments = []
    start_cuda(memory_snapshot=lambda: segments, get_allocator_backend=lambda: "native")
    torch.Tensor.is_cuda = True

    def train(name, stop, every):
        model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(model.weight)
        optimizer, grad = torch.optim.SGD(model.parameters(), 1.0), torch.zeros(1, 1)
        with ws.Run(folder / name, {"model": model, "optim": optimizer}) as run:
            optimizer.zero_grad()
            model.weight.grad = grad
            segments[:] = [{"segment_pool_id": (0, 1), "address": grad.data_ptr(), "total_size": 512}]
            for step in run.loop(stop):
                grad.numpy()[:] = step + (grad.numpy() if every > 1 else 0)
                if (step + 1) % every == 0:
                    optimizer.step()
                    if every > 1:
                        optimizer.zero_grad(set_to_none=False)
        return model.weight.item()

    for every in (1, 2):
        train(str(every), 3, every)
        assert train(str(every), 6, every) == -sum(range(6))


def a_step_is_captured_after_a_save(folder):
    capturing, to_host = [], torch.Tensor.cpu
    start_cuda(is_current_stream_capturing=lambda: bool(capturing))
    torch.Tensor.cpu = lambda self: pytest.fail("a capture cannot wait") if capturing else to_host(self)
    model = torch.nn.Linear(1, 1)
    with ws.Run(folder, {"model": model, "optim": torch.optim.SGD(model.parameters())}, every=1) as run:
        for _ in run.loop(3):
            capturing.append(True)
            model(torch.ones(1)).backward()
            run.state["optim"].step()
            capturing.clear()
    assert run.steps() == [1, 2, 3]


def a_graph_steps_during_an_overlapped_save(folder):
    model = torch.nn.Linear(4096, 4096, bias=False)
    torch.nn.init.zeros_(model.weight)
    state = {"model": model, "optim": torch.optim.AdamW(model.parameters(), capturable=True)}
    pending = ws.save_async(state, folder / "file", overlap=True)
    model.weight.detach().numpy()[-1] = 1
    pending.result()
    assert not ws.load(folder / "file")["model"]["weight"].any()


@pytest.mark.parametrize(
    "scenario",
    [
        a_copy_to_pinned_memory_is_queued,
        a_graph_writes_the_gradients,
        a_step_is_captured_after_a_save,
        a_graph_steps_during_an_overlapped_save,
    ],
)
def test_the_values_are_right_when(scenario, tmp_path):
    assert forked.alone(scenario, tmp_path) == 0
