"""Whole training jobs on a GPU. These run wherever one is present."""

import pytest
from devices import gpu_jobs
from integrations import jobs
from support import assert_same, gpus, need, on_host, python, s3, torchrun
from support.training import OPTIMIZERS, Job

import warmstart as ws

pytestmark = [gpus(), pytest.mark.filterwarnings("ignore")]
RUN_A_JOB = "import runpy; runpy.run_module('devices.gpu_jobs', run_name='__main__')"


@pytest.mark.parametrize("name", gpu_jobs.JOBS)
def test_a_job_ends_as_an_unbroken_one(name, tmp_path):
    python(RUN_A_JOB, name, tmp_path)


@pytest.mark.parametrize("allocator", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_so_it_does_with_torchs_other_allocators(allocator, tmp_path):
    python(RUN_A_JOB, "overlapped_snapshots", tmp_path, PYTORCH_CUDA_ALLOC_CONF=allocator)


@pytest.mark.parametrize("name", ["ddp_on_gloo", "ddp_on_nccl", "fsdp_on_nccl"])
def test_so_do_two_ranks_that_share_the_gpu(name, tmp_path):
    done = torchrun(2, gpu_jobs.__file__, name, tmp_path)
    assert done.returncode == 0, done.stderr[-6000:]


@pytest.mark.parametrize("kind", [kind for kind in OPTIMIZERS if kind != "fused Adagrad"])  # that one is CPU only
def test_every_optimizer_resumes_exactly_beside_forked_workers(kind, tmp_path):
    first = Job(kind, device="cuda", workers=kind == "AdamW")
    with ws.Run(tmp_path, first.state, overlap=True) as run:
        for step in range(1, 21):
            first.step()
            if step in (5, 10):
                run.save(step)
    second = Job(kind, device="cuda", workers=kind == "AdamW", seed=1)
    with ws.Run(tmp_path, second.state) as run:
        for _ in range(run.resume(), 20):
            second.step()
    assert_same(on_host(second.weights()), on_host(first.weights()))


@pytest.mark.parametrize("overlap", [False, True])
def test_a_job_comes_back_from_pinned_shared_memory(overlap, tmp_path):
    first, second = Job(device="cuda"), Job(device="cuda", seed=1)
    with ws.Run(tmp_path, first.state, memory_every=1, overlap=overlap) as run:
        for step in range(run.resume() + 1, 6):
            first.step()
            run.due(step)
        run.state = second.state
        assert run.resume() == 5 and not run.steps()
    assert_same(on_host(second.weights()), on_host(first.weights()))


@pytest.mark.parametrize(("saved_on", "restored_on"), [("cuda", "cpu"), ("cpu", "cuda")])
@pytest.mark.parametrize("kind", ["AdamW", "fused AdamW"])
def test_a_job_moves_between_the_gpu_and_the_cpu(kind, saved_on, restored_on, path):
    first, second = Job(kind, device=saved_on), Job(kind, device=restored_on, seed=1)
    first.step()
    ws.save(first.state, path)
    ws.restore(second.state, path)
    assert_same(on_host(second.weights()), on_host(first.weights()))
    assert_same(*(on_host(job.optimizer.state[job.model.first.weight]) for job in (first, second)))
    assert second.step() > 0


def test_lightning_resumes_in_mixed_precision(tmp_path):
    need("lightning")
    hardware = {"accelerator": "cuda", "devices": 1, "precision": "16-mixed"}
    jobs.lightning_job(tmp_path / "broken", epochs=2, hardware=hardware)
    ends = [jobs.lightning_job(tmp_path / name, epochs=4, hardware=hardware) for name in ("broken", "unbroken")]
    assert_same(*map(on_host, ends))


def test_transformers_resumes_in_mixed_precision(tmp_path):
    need("transformers")
    options = {"use_cpu": False, "fp16": True, "steps": 6}
    unbroken = jobs.transformers_job(tmp_path, **options)
    (tmp_path / "checkpoint-6").rename(tmp_path / "lost")
    assert_same(on_host(jobs.transformers_job(tmp_path, **options)), on_host(unbroken))


def test_jax_resumes_on_the_gpu(tmp_path):
    need("optax")
    code = """
        import pathlib, shutil, sys, jax, warmstart as ws
        from integrations.jobs import optax_job
        if jax.default_backend() != "gpu":
            sys.exit(print("no plug-in"))
        folder = pathlib.Path(sys.argv[1])
        ws.save(optax_job(folder / "run"), folder / "want")
        for step in range(7, 13):
            shutil.rmtree(folder / f"run/step-{step:06}")
        ws.save(state := optax_job(folder / "run"), folder / "got")
        assert state["train"].params["params"]["kernel"].device.platform == "gpu"
        loaded = ws.load(folder / "got", select="*.params.params.kernel")["train"].state["params"]["params"]["kernel"]
        assert loaded.device.platform == "cpu" and not loaded.committed
    """
    if "no plug-in" in python(code, tmp_path, JAX_PLATFORMS="", XLA_PYTHON_CLIENT_PREALLOCATE="false").stdout:
        pytest.skip("needs JAX's CUDA plug-in")
    assert (tmp_path / "got").read_bytes() == (tmp_path / "want").read_bytes()


def test_fsdp_under_nccl_resumes_from_a_background_save(tmp_path):
    code = """
        import sys, torch, torch.distributed as dist, warmstart as ws
        from torch.distributed.fsdp import fully_shard
        dist.init_process_group("nccl", f"tcp://127.0.0.1:{sys.argv[2]}", world_size=1, rank=0)

        def job():
            model = fully_shard(torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Dropout()).cuda())
            state = {"model": model, "optim": torch.optim.AdamW(model.parameters()), "rng": ws.RandomState()}
            with ws.Run(sys.argv[1], state, group=dist.group.WORLD, overlap=True) as run:
                for step in range(run.resume(), 6):
                    model(torch.randn(4, 64, device="cuda")).square().mean().backward()
                    state["optim"].step()
                    state["optim"].zero_grad()
                    if step == 2:
                        run.save(3)
            return model[0].weight.full_tensor()

        print(torch.equal(job(), job()))
        dist.destroy_process_group()
    """
    assert python(code, tmp_path, s3.free_port(), NCCL_SOCKET_IFNAME="lo").stdout.split()[-1] == "True"


def test_triton_kernels_travel_in_the_checkpoint(tmp_path, path):
    code = """
        import os, sys, torch, warmstart as ws
        from torch._dynamo.utils import counters
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU(), torch.nn.LayerNorm(8)).cuda()
        state = {"model": model, "kernels": ws.CompiledKernels()}
        if os.path.exists(sys.argv[1]):
            ws.restore(state, sys.argv[1])
        torch.compile(model)(torch.ones(2, 8, device="cuda")).square().sum().backward()
        ws.save(state, sys.argv[1])
        print(counters["inductor"]["fxgraph_cache_miss"], model[0].weight.grad.abs().sum().item())
    """
    (misses, gradient), second = (
        python(code, path, TORCHINDUCTOR_CACHE_DIR=tmp_path / name, TRITON_CACHE_DIR=tmp_path / name).stdout.split()
        for name in ("first", "second")
    )
    assert int(misses) > 0 and second == ["0", gradient]
