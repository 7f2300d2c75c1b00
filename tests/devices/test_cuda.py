"""These run wherever a GPU is present."""

import pytest
import torch
from support import assert_same
from torch import nn

import warmstart as ws

gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def on_host(tree):
    return {name: tensor.detach().cpu() for name, tensor in tree.items()}


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_asking_for_a_missing_gpu_says_so(trip):
    with pytest.raises(ws.UnsupportedError, match="no device cuda:0"):
        trip(torch.ones(1), device="cuda:0")


@gpu
def test_tensors_keep_values_ties_and_strides(trip, path):
    base = torch.randn(3000, 2000, device="cuda")
    state = {"base": base, "row": base[7], "turned": torch.randn(2000, 900, device="cuda").bfloat16().t()}
    assert_same(trip(state), on_host(state))
    loaded = ws.load(path, device="cuda:0")
    assert_same(on_host(loaded), on_host(state))
    assert loaded["row"].data_ptr() == loaded["base"][7].data_ptr() and loaded["turned"].stride() == (1, 900)


@gpu
@pytest.mark.parametrize("save", [ws.save, lambda state, path: ws.save_async(state, path).result()])
def test_a_save_waits_for_the_producers_stream(save, path):
    with torch.cuda.stream(torch.cuda.Stream()):
        weights = torch.zeros(1 << 22, device="cuda")
        torch.cuda._sleep(1 << 29)
        save(weights.add_(1), path)
    assert ws.load(path).min() == 1


@gpu
@pytest.mark.parametrize("options", [{}, {"fused": True}, {"capturable": True}], ids=str)
def test_training_resumes_exactly_from_an_overlapped_save(options, path):
    def build():
        model = nn.Sequential(nn.Linear(512, 512), nn.Dropout(), nn.Linear(512, 1)).cuda()
        return {"model": model, "optim": torch.optim.AdamW(model.parameters(), **options), "rng": ws.RandomState()}

    def step(state):
        state["optim"].zero_grad()
        (loss := state["model"](torch.randn(8, 512, device="cuda")).square().mean()).backward()
        state["optim"].step()
        return loss.item()

    saved, live = build(), build()
    step(saved)
    pending = ws.save_async(saved, path, overlap=True)
    losses = [step(saved) for _ in range(3)]
    pending.result()
    ws.restore(live, path)
    assert [step(live) for _ in range(3)] == losses


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_peers_copy_directly():
    src, dst = torch.randn(1 << 22, device="cuda:0"), torch.empty(1 << 22, device="cuda:1")
    ws.copy(src, dst).result()
    assert torch.equal(src.cpu(), dst.cpu())
