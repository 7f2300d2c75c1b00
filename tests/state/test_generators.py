"""RandomState. With no GPU at hand, torch's own CUDA module runs with CPU generators in the place of the driver's."""

import random

import numpy as np
import pytest
import torch

import warmstart as ws
from warmstart.core.values import without_arrays


def draws():
    return [random.gauss(0, 1), random.random(), np.random.randn(), np.random.rand()]


@pytest.mark.parametrize("kind", ["MT19937", "Philox", "PCG64"])
def test_each_of_numpys_generators_comes_back(kind, path, request):
    stock = np.random.get_bit_generator()
    request.addfinalizer(lambda: np.random.set_bit_generator(stock))
    np.random.set_bit_generator(getattr(np.random, kind)(1))
    draws()
    ws.save(ws.RandomState(), path)
    right = draws()
    np.random.set_bit_generator(np.random.SFC64(2))
    ws.restore(ws.RandomState(), path)
    assert draws() == right


def test_a_state_in_lists_that_names_no_rank_goes_to_any_rank(path, monkeypatch):
    ws.save({"python": random.getstate(), "numpy": without_arrays(np.random.get_state(legacy=False))}, path)
    right = draws()
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    ws.restore(ws.RandomState(), path)
    assert draws() == right


def test_a_rank_knows_its_own_generators_before_it_has_joined_the_others(path, monkeypatch):
    ws.save(ws.RandomState(), path)
    rank_0s = draws()
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    with pytest.warns(UserWarning, match="rank 1 keeps its own random state"):
        ws.restore(ws.RandomState(), path)
    assert draws() != rank_0s


@pytest.fixture
def new_process(monkeypatch):
    """Give a function that makes torch.cuda as it is in a new process that has called manual_seed."""

    def start(count, current, in_use):
        gpus = tuple(torch.Generator() for _ in range(count))
        driver = {"default_generators": gpus, "_cudart": object(), "_initialized": False, "_queued_calls": []}
        driver |= {"device_count": lambda: count, "current_device": lambda: current}
        driver |= {"is_current_stream_capturing": lambda: False}
        driver |= {"memory_reserved": in_use.count, "_lazy_seed_tracker": torch._utils._LazySeedTracker()}
        for name, value in driver.items():
            monkeypatch.setattr(torch.cuda, name, value)
        monkeypatch.setattr(torch.cuda.random, "device_count", lambda: count)
        for name in ("_cuda_init", "_cuda_getDeviceCount"):
            monkeypatch.setattr(torch._C, name, lambda: count, raising=False)
        torch.manual_seed(0)
        return gpus

    return start


@pytest.mark.parametrize(
    ("then", "now", "moves"),
    [
        pytest.param((1, 0, [0]), (1, 0, []), {0: 0}, id="before CUDA's first use"),
        pytest.param((2, 1, [1]), (2, 0, [0]), {0: 1}, id="another index"),
        pytest.param((4, 3, [3]), (1, 0, [0]), {0: 3}, id="the only one that is visible"),
        pytest.param((1, 0, [0]), (4, 0, []), {2: 0}, id="before the device is chosen"),
        pytest.param((3, 0, [1]), (3, 0, [2]), {2: 1}, id="without set_device"),
        pytest.param((2, 1, [0, 1]), (2, 0, []), {0: 0, 1: 1}, id="a model on two"),
        pytest.param((4, 0, [0, 1]), (4, 2, [2, 3]), {2: 0, 3: 1}, id="a model on two others"),
    ],
)
@pytest.mark.filterwarnings("error:warmstart")
def test_a_gpus_stream_follows_its_work(then, now, moves, new_process, path):
    gpus = new_process(*then)
    torch.cuda.init()
    for index in then[2]:
        torch.rand(10 + index, generator=gpus[index])
    ws.save(ws.RandomState(), path)
    right = {index: torch.rand(1, generator=gpus[source]) for index, source in moves.items()}
    gpus = new_process(*now)
    ws.restore(ws.RandomState(), path)
    torch.cuda.init()
    assert {index: torch.rand(1, generator=gpus[index]) for index in moves} == right
