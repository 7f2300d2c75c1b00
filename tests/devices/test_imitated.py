"""What torch's source says of devices that CI lacks, imitated with host tensors in a process of their own."""

import pytest
import torch
from support import assert_same, forked, samples

import warmstart as ws


def pointers_are_handles(path):
    """On Apple's GPU, data_ptr is the address of a small object, and not that of the data."""
    saved, live = (torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64)) for _ in range(2))
    ws.save(saved, path)
    handles = {each.untyped_storage()._cdata: 4096 + 64 * at for at, each in enumerate(live.parameters())}
    stock, empty = torch._C.TensorBase, torch.empty

    def handle(tensor):
        return handles.get(tensor.untyped_storage()._cdata)

    torch.Tensor.is_cpu = property(lambda self: not handle(self))
    torch.Tensor.device = property(lambda self: torch.device("mps:0") if handle(self) else stock.device.__get__(self))
    torch.Tensor.data_ptr = lambda self: handle(self) or stock.data_ptr(self)
    torch.empty = lambda *shape, device=None, **rest: empty(
        *shape, device="meta" if device == "meta" else "cpu", **rest
    )
    ws.restore(live, path)
    assert all(map(torch.equal, saved.parameters(), live.parameters()))


def one_thread_at_a_time(path):
    import time

    empty, copy, inside, most = torch.empty, torch._foreach_copy_, [], []

    def counted(*args, **options):
        inside.append(None)
        time.sleep(0.01)
        most.append(len(inside))
        copy(*args, **options)
        inside.pop()

    torch.empty, torch._foreach_copy_ = lambda *shape, device=None, **rest: empty(*shape, **rest), counted
    torch.mps.is_available, torch.mps.device_count = lambda: True, lambda: 1
    ws.save({"w": ws.Storage(32 << 20, "mps")}, path)
    ws.load(path, device="mps")
    assert len(most) > 2 and set(most) == {1}


def pinning_is_refused(path):
    import contextlib
    import threading
    from unittest import mock

    asked_by, empty, cuda, driver = [], torch.empty, torch.cuda, mock.Mock()
    driver.cudaHostRegister = lambda *_: asked_by.append(threading.get_ident()) or 2  # out of memory
    torch.empty = lambda *shape, device=None, **rest: empty(*shape, **rest)
    cuda.cudart, cuda.is_available, cuda.device_count = lambda: driver, lambda: True, lambda: 1
    cuda.device = cuda.stream = lambda which: contextlib.nullcontext()
    cuda.current_stream = cuda.Stream = lambda gpu=None: mock.Mock()
    ws.copy(torch.full((1 << 20,), 7, dtype=torch.uint8), weights := ws.Storage(1 << 20, "cuda:0")).result()
    ws.save_async({"w": weights}, path).result()
    assert (ws.load(path, framework="numpy")["w"] == 7).all()
    assert asked_by and threading.get_ident() not in asked_by and not driver.cudaHostUnregister.called


@pytest.mark.parametrize("scenario", [pointers_are_handles, one_thread_at_a_time, pinning_is_refused])
def test_a_save_comes_back(scenario, path):
    assert forked.alone(scenario, path) == 0


def test_load_ignores_torchs_default_device(path):
    dense = torch.eye(4)
    state = {
        **samples.torch_tensors(),
        "generator": torch.Generator().get_state(),
        "parameter": torch.nn.Parameter(dense),
    }
    state |= {"coo": dense.to_sparse(), "csr": dense.to_sparse_csr(), "bsc": dense.to_sparse_bsc((2, 2))}
    state["per tensor"] = torch.quantize_per_tensor(dense, 0.1, 0, torch.qint8)
    state["per channel"] = torch.quantize_per_channel(dense, torch.ones(4), torch.zeros(4, dtype=int), 0, torch.qint8)
    for save in (ws.save, torch.save):
        save(state, path)
        expected = ws.load(path)
        with torch.device("meta"):
            loaded = ws.load(path)
        assert_same(loaded, expected)
