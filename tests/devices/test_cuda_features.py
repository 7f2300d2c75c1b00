"""Each feature that reads or writes live tensors, with those on a GPU. The right values are torch's own."""

import copy

import pytest
import torch
from support import assert_same, gpus, models, need, on_host
from support.checking import check
from torch import nn

import warmstart as ws

pytestmark = [gpus(), pytest.mark.filterwarnings("error:warmstart")]


def layers(dtype=torch.float32):
    return nn.Sequential(nn.Linear(1500, 1500), nn.LayerNorm(1500), nn.Linear(1500, 3)).to("cuda", dtype)


def weights(model):
    return on_host(model.state_dict())


def behind_a_slow_kernel():
    torch.cuda._sleep(1 << 28)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_a_cast_rounds_as_torch_does(dtype, path):
    saved, live = layers(), layers(dtype)
    ws.save(saved, path)
    ws.restore(live, path, cast=True)
    assert_same(weights(live), weights(saved.to(dtype)))
    assert_same(on_host(ws.load(path, device="cuda", dtype=dtype)), weights(saved))


@pytest.mark.parametrize("save", [ws.save, lambda state, path: ws.save_async(state, path).result()])
def test_a_save_waits_for_a_copy_to_pinned_memory(save, path):
    host, ones = torch.zeros(1 << 20, pin_memory=True), torch.ones(1 << 20, device="cuda")
    save(host, path)
    behind_a_slow_kernel()
    save(host.copy_(ones, non_blocking=True), path)
    assert ws.load(path).min() == 1


def test_a_restore_waits_for_a_copy_to_pinned_memory(path):
    host, ones = torch.zeros(1 << 20, pin_memory=True), torch.ones(1 << 20, device="cuda")
    ws.save({"w": torch.full_like(host, 2)}, path)
    ws.restore({"w": host}, path)
    behind_a_slow_kernel()
    ws.restore({"w": host.copy_(ones, non_blocking=True)}, path)
    torch.cuda.synchronize()
    assert host.min() == 2


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, pytest.param(torch.float32, marks=pytest.mark.filterwarnings("ignore:.*take a delta"))]
)
def test_a_feed_keeps_a_server_up_to_date(dtype, tmp_path):
    trained, served = layers(), layers(dtype)
    with ws.Publisher(tmp_path, trained, dtype="bfloat16") as publisher:
        subscriber = ws.Subscriber(tmp_path, served, cast=True)
        for version in range(1, 5):
            behind_a_slow_kernel()
            trained[0].weight.data[version::50] += 0.01
            publisher.publish(version).result()
            assert subscriber.update() == version
            assert_same(weights(served), weights(copy.deepcopy(trained).bfloat16().to(dtype)))


@pytest.mark.filterwarnings("ignore:warmstart.*(NaN|finite)")
@pytest.mark.parametrize("overlap", [False, True])
def test_the_last_step_with_finite_weights_is_kept(overlap, tmp_path):
    model = layers()
    state = {"model": model, "optim": torch.optim.SGD(model.parameters())}
    with ws.Run(tmp_path, state, every=1, keep=ws.keep.last(1), overlap=overlap) as run:
        for step in run.loop(5):
            model[0].weight.grad = torch.ones_like(model[0].weight)
            model[0].weight.grad[700, 700] = float("nan") if step == 2 else 1
            state["optim"].step()
            state["optim"].zero_grad()
    assert run.steps() == [2, 5]


@pytest.mark.filterwarnings("ignore")
def test_a_note_ranks_only_the_weights_that_it_is_of(tmp_path):
    model = layers()
    with ws.Run(tmp_path, {"model": model}, every=1) as run:
        for step in run.loop(3):
            model[2].bias.data += 1
            run.note(loss=torch.tensor([2.0, 1.0, 3.0], device="cuda")[step])
            if step == 1:
                model[2].bias.data += 1
    assert run.best("loss") == 1


@pytest.mark.parametrize("config", ["Int8WeightOnlyConfig", "Float8DynamicActivationFloat8WeightConfig"])
def test_quantized_weights_are_filled_in_place(config, path):
    quantization = need("torchao.quantization")
    saved, live = (nn.Sequential(nn.Linear(64, 64)).to("cuda", torch.bfloat16) for _ in range(2))
    for model in (saved, live):
        quantization.quantize_(model, getattr(quantization, config)())
    ws.save(saved, path)
    ws.restore(live, path)
    batch = torch.randn(32, 64, device="cuda", dtype=torch.bfloat16)
    assert type(live[0].weight) is not nn.Parameter and torch.equal(live(batch), saved(batch))


def test_a_model_is_exported_and_comes_back_from_that_folder(tmp_path):
    saved, live = models.mixtral().cuda(), models.mixtral(seed=1).cuda()
    ws.export(models.run_of(saved, tmp_path / "run"), tmp_path / "ours")
    saved.save_pretrained(tmp_path / "theirs")
    models.assert_same_folder(tmp_path / "ours", tmp_path / "theirs")
    ws.restore(live, tmp_path / "theirs")
    assert_same(weights(live), weights(saved))


@pytest.mark.parametrize(("is_in_the_state", "status"), [(True, 0), (False, 1)])
def test_check_finds_a_generator_that_the_state_lacks(is_in_the_state, status, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = f"""
        import torch, warmstart as ws
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout()).cuda()
        optimizer, own_noise = torch.optim.AdamW(model.parameters()), torch.Generator("cuda").manual_seed(0)
        state = dict(model=model, optim=optimizer, noise=own_noise if {is_in_the_state} else None)
        with ws.Run("run", state) as run:
            for step in run.loop(100):
                model(torch.randn(4, 8, device="cuda", generator=own_noise)).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
    """
    assert ("own_noise" in str(check(script, status=status))) != is_in_the_state
