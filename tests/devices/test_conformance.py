import io
import logging
import runpy
import threading

import numpy as np
import pytest
import torch
from support import ROOT, assert_same, gpus, need

import warmstart as ws
import warmstart.testing
from warmstart.devices import torch as torch_devices


class OpaqueTorchAllocator(ws.Allocator):
    """Host tensors that hide their address, so that the route for mps and xpu runs without either."""

    def allocate(self, nbytes):
        return torch_devices.Buffer(torch.empty(nbytes, dtype=torch.uint8))


@pytest.fixture(scope="module", autouse=True)
def third_parties():
    runpy.run_path(ROOT / "examples/custom_device.py")
    torch_devices.install("plain_torch")
    ws.register_device("plain_torch", OpaqueTorchAllocator, replace=True)


@pytest.mark.parametrize("check", ws.testing.CHECKS, ids=lambda check: check.__name__)
@pytest.mark.parametrize(
    "device", ["cpu", "shared", "opencl", "paged", "plain_torch", pytest.param("cuda:0", marks=gpus())]
)
def test_every_device_keeps_the_contract(device, check, request):
    if device == "opencl":
        request.getfixturevalue("queue")
    check(device)


def test_the_suite_fails_a_device_that_ignores_offsets():
    class Flat(ws.Allocator):
        def allocate(self, nbytes):
            return np.zeros(nbytes, np.uint8)

    ws.register_device("careless", Flat)
    ws.register_copy("cpu", "careless", lambda src, _, dst, __, n: np.copyto(dst.buffer[:n], src.numpy()[:n]))
    ws.register_copy("careless", "cpu", lambda src, _, dst, __, n: np.copyto(dst.numpy()[:n], src.buffer[:n]))
    with pytest.raises(AssertionError, match="careless fails"):
        ws.testing.check_device("careless")


def small_arrays():
    """Two bundles' worth, in all sizes, with large ones between them."""
    rng = np.random.default_rng(0)
    return [rng.integers(256, size=70_001 if at % 200 == 99 else rng.integers(9000), dtype="u1") for at in range(600)]


@pytest.mark.parametrize("device", ["plain_torch", pytest.param("cuda:0", marks=gpus())])
def test_small_tensors_reach_a_torch_device_together(device, path, monkeypatch):
    ws.save(small_arrays(), path)
    crossings, view = [], torch.frombuffer
    monkeypatch.setattr(
        torch, "frombuffer", lambda data, dtype: (crossings.append(len(data)), view(data, dtype=dtype))[1]
    )
    ws.save(ws.load(path, device=device), path)
    assert len(crossings) < 100 and max(crossings) <= 1 << 20
    assert_same(ws.load(path, framework="numpy"), small_arrays())


def test_small_tensors_travel_alone_when_the_device_is_full(path, monkeypatch):
    refusals = []

    def full(*args):
        refusals.append(args)
        raise torch.OutOfMemoryError

    ws.save(small_arrays(), path)
    monkeypatch.setattr(torch, "cat", full)
    monkeypatch.setattr(torch.Tensor, "new_empty", full)
    ws.save(ws.load(path, device="plain_torch"), path)
    assert refusals
    assert_same(ws.load(path, framework="numpy"), small_arrays())


def test_a_pair_is_registered_once():
    for pair in (("cpu", "paged"), ("cpu", "cpu"), ("cuda", "cpu")):
        with pytest.raises(ValueError, match="replace=True"):
            ws.register_copy(*pair, print)
    with pytest.raises(ValueError, match="replace=True"):
        ws.register_device("shared", ws.Allocator)


def test_the_opencl_pair_is_registered_once():
    need("pyopencl")
    with pytest.raises(ValueError, match="replace=True"):
        ws.register_copy("opencl", "cpu", print)


def test_with_no_direct_route_blocks_are_bounded_and_double_buffered():
    sizes, overlapped = [], threading.Barrier(2, timeout=60)

    def download(src, src_offset, dst, dst_offset, nbytes):
        sizes.append(nbytes)
        overlapped.wait()  # passes only while two blocks are under way
        dst.numpy()[:nbytes] = src_offset >> 22

    class Nothing(ws.Allocator):
        def allocate(self, nbytes):
            return None

    ws.register_device("counter", Nothing)
    ws.register_copy("counter", "cpu", download)
    paged, host = ws.Storage(16 << 20, "paged"), np.zeros((4, 4 << 20), np.uint8)
    ws.copy(ws.Storage(16 << 20, "counter"), paged)
    ws.copy(paged, host).result()
    assert sizes == [4 << 20] * 4 and (host == np.arange(4)[:, None]).all()
    with pytest.raises(ws.UnsupportedError, match="'up'.*no copy from 'cpu' to 'counter'"):
        ws.copy(b"x", ws.Storage(1, "counter"), name="up").result()


def test_a_tree_copies_as_one_operation(caplog):
    src = {"a": torch.randn(3, 4).t(), "b": [np.arange(4, dtype=">i2")]}
    dst, calls = {"a": torch.zeros(4, 3), "b": [np.zeros(4, "<i2")]}, []
    with caplog.at_level(logging.DEBUG, "warmstart.copy"):
        ws.copy(src, dst, name="tree", done=calls.append).result()
    assert_same(dst, {"a": src["a"], "b": [np.arange(4, dtype="<i2")]})
    assert calls == [None] and "'tree'" in caplog.text
    with pytest.raises(ws.MismatchError, match="b.0 is on one side only"):
        ws.copy(src, {"a": dst["a"]})


def test_records_pass_through_the_host():
    stream, values = io.BytesIO(), np.arange(1_100_000)
    ws.records.write_storage(stream, values)
    storage, echo = ws.records.read_storage(io.BytesIO(stream.getvalue()), "int64", device="paged"), io.BytesIO()
    ws.records.write_storage(echo, storage, "int64")
    assert storage.device == ws.Device("paged") and echo.getvalue() == stream.getvalue()
