"""These run wherever a GPU is present."""

import pytest
import torch
from support import assert_same, flip, gpus, on_host, resident_bytes
from torch import nn

import warmstart as ws

gpu = gpus()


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


@gpu
@pytest.mark.parametrize("options", [{}, {"compress": True}, {"shard_bytes": 1 << 20}], ids=str)
def test_every_dtype_and_layout_comes_back(options, path):
    noise = torch.randint(256, (9 << 20,), dtype=torch.uint8, device="cuda")
    kinds = ("int8", "int64", "float16", "bfloat16", "float64", "float8_e4m3fn", "complex64", "complex128", "uint16")
    state = {kind: noise[64:].clone().view(getattr(torch, kind)) for kind in kinds}
    image, waves = torch.randn(4, 3, 50, 70, device="cuda"), torch.randn(9, dtype=torch.complex64, device="cuda")
    state |= {
        "bool": noise > 7,
        "odd slice": noise[3:1001],
        "empty": torch.empty(0, 3, device="cuda"),
        "scalar": torch.tensor(2.5, device="cuda"),
        "expanded": torch.arange(3, device="cuda").expand(1000, 3),
        "channels last": image.contiguous(memory_format=torch.channels_last),
        "gaps": image[::2, :, 5::7],
        "conjugated": waves.conj(),
        "sparse": torch.eye(4, device="cuda").to_sparse(),
        "on the host": torch.ones(2),
    }
    ws.save(state, path, **options)
    assert_same(ws.load(path), on_host(state))
    loaded = ws.load(path, device="cuda")
    assert all(tensor.is_cuda for tensor in loaded.values())
    assert_same(on_host(loaded), on_host(state))
    blanks = {name: torch.empty_like(tensor) for name, tensor in state.items()}
    assert_same(on_host(ws.restore(blanks, path)), on_host(state))


@gpu
def test_a_restore_is_in_place_after_queued_kernels_and_needs_no_gpu_memory(path):
    values = torch.randn(3000, 2000)
    ws.save({"whole": values, "columns": values[:, ::2] + 1}, path)
    with torch.cuda.stream(torch.cuda.Stream()):
        whole, wide = torch.empty(2, 3000, 2000, device="cuda")
        torch.cuda.reset_peak_memory_stats()
        torch.cuda._sleep(1 << 29)
        ws.restore({"whole": whole.zero_(), "columns": wide.fill_(7)[:, ::2]}, path)
        assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
    torch.cuda.synchronize()
    assert torch.equal(whole.cpu(), values) and torch.equal(wide[:, ::2].cpu(), values[:, ::2] + 1)
    assert (wide[:, 1::2] == 7).all()
    flip(path, -1)
    with pytest.raises(ws.CorruptError, match="partly overwritten"):
        ws.restore({"whole": whole, "columns": wide[:, ::2]}, path)


@gpu
@pytest.mark.parametrize("zipped", [True, False])
def test_what_torch_saved_from_a_gpu_opens_anywhere(zipped, path):
    base = torch.randn(50, 60, device="cuda")
    state = {"base": base, "part": base[3:, 5].detach(), "half": base.half().t()}
    torch.save(state, path, _use_new_zipfile_serialization=zipped)
    assert ws.open(path).tensors["base"].device == "cuda:0"
    assert_same(ws.load(path), on_host(state))
    assert_same(on_host(ws.load(path, device="cuda:0")), on_host(state))


@gpu
def test_a_generator_and_a_loss_scaler_come_back(path):
    def build():
        return {"generator": torch.Generator("cuda"), "scaler": torch.amp.GradScaler(init_scale=4)}

    saved, live = build(), build()
    saved["generator"].manual_seed(5)
    saved["scaler"].scale(torch.rand(1, device="cuda", generator=saved["generator"]))
    saved["scaler"].update(64.0)
    ws.save(saved, path)
    ws.restore(live, path)
    draws = [torch.rand(3, device="cuda", generator=each["generator"]) for each in (saved, live, ws.load(path))]
    assert torch.equal(draws[0], draws[1]) and torch.equal(draws[0], draws[2]) and live["scaler"].get_scale() == 64


@gpu
@pytest.mark.parametrize("overlap", [False, True])
def test_a_captured_graph_goes_on_from_a_restore(overlap, path):
    model, batch = nn.Linear(64, 64).cuda(), torch.randn(8, 64, device="cuda")
    state = {"model": model, "optim": torch.optim.AdamW(model.parameters(), capturable=True)}

    def step():
        model(batch).square().mean().backward()
        state["optim"].step()

    with torch.cuda.stream(torch.cuda.Stream()):
        step()
    torch.cuda.synchronize()
    state["optim"].zero_grad()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    pending = ws.save_async(state, path, overlap=overlap)
    graph.replay()
    expected = model.weight.detach().clone()
    graph.replay()
    pending.result()
    ws.restore(state, path)
    graph.replay()
    assert torch.equal(model.weight, expected)


@gpu
def test_graphs_can_be_captured_while_copies_run_in_the_background():
    weights = [torch.randn(256 if at % 20 else 1 << 22, device="cuda") for at in range(200)]
    counter, hosts = torch.zeros(1, device="cuda"), [torch.empty_like(each, device="cpu") for each in weights]
    for stream in [torch.cuda.Stream() for _ in range(32)]:  # all of torch's
        copies = [ws.copy(weights, hosts) for _ in range(4)]
        with torch.cuda.stream(stream):  # not torch.cuda.graph, which would first wait for the whole device
            (graph := torch.cuda.CUDAGraph()).capture_begin()
            counter.add_(1)
            for each in copies:
                each.result()
            graph.capture_end()
            graph.replay()
        stream.synchronize()
    assert counter.item() == 32 and all(torch.equal(host, each.cpu()) for host, each in zip(hosts, weights))


@gpu
def test_a_graph_can_be_captured_during_an_overlapped_save(path):
    model = nn.Sequential(*[nn.Linear(4096, 4096) for _ in range(8)]).cuda()
    counter = torch.zeros(1, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        pending = ws.save_async({"model": model, "optim": torch.optim.SGD(model.parameters())}, path, overlap=True)
        (graph := torch.cuda.CUDAGraph()).capture_begin()
        counter.add_(1)
        pending.result()
        graph.capture_end()
    graph.replay()
    assert counter.item() == 1
    assert_same(dict(ws.load(path, at="model")), on_host(model.state_dict()))


@gpu
def test_a_snapshot_pins_no_more_than_its_size_and_a_closed_run_gives_it_back(tmp_path):
    ws.save(torch.ones(1 << 24, device="cuda"), tmp_path / "first")
    weights, before = torch.ones(600_000_000, dtype=torch.uint8, device="cuda"), resident_bytes()
    with ws.Run(tmp_path / "run", {"weights": weights}) as run:
        run.save(1).result()
        assert resident_bytes() - before < weights.nbytes + 128e6
    assert resident_bytes() - before < 128e6


@gpus(2)
def test_peers_copy_directly():
    src, dst = torch.randn(1 << 22, device="cuda:0"), torch.empty(1 << 22, device="cuda:1")
    ws.copy(src, dst).result()
    assert torch.equal(src.cpu(), dst.cpu())
