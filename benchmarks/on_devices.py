"""Time to the first result in a new process, with every cache empty but the one under test."""

import os
import tempfile
import time

import harness
import numpy as np
from harness import GB, WORK, faster

import warmstart as ws

ELEMENTWISE = {
    "relu": "fmax(x, 0.0f)",
    "gelu": "0.5f * x * (1 + erf(x * 0.7071f))",
    "silu": "x / (1 + exp(-x))",
    "mish": "x * tanh(log1p(exp(x)))",
    "axpy": "2.5f * x + b[i]",
    "adam": "x - 1e-3f * b[i] / (sqrt(fabs(out[i])) + 1e-8f)",
    "rotary": "x * cos(i * 0.01f) - a[i ^ 1] * sin(i * 0.01f)",
    "quantize": "clamp(rint(x * 127), -128.0f, 127.0f) / 127",
    "dropout": "((i * 2654435761u) >> 28) ? x * 1.07f : 0",
    "transpose": "a[(i % 64) * 64 + i / 64]",
}
OVER_A_ROW = {
    "matmul": ("s += a[row + k] * b[k * 64 + i % 64]", "s"),
    "softmax": ("s += exp(a[row + k])", "exp(x) / s"),
    "log_softmax": ("s += exp(a[row + k])", "x - log(s)"),
    "rms_norm": ("s += a[row + k] * a[row + k]", "x * rsqrt(s / 64 + 1e-6f)"),
    "center": ("s += a[row + k]", "x - s / 64"),
    "max_pool": ("s = fmax(s, a[row + k])", "s"),
    "conv": ("s += a[(i + k) % 4096] * b[k]", "s"),
    "scan": ("s += k <= i % 64 ? a[row + k] : 0", "s"),
    "distance": ("s += pown(a[row + k] - b[row + k], 2)", "sqrt(s)"),
    "fourier": ("s += a[row + k] * cospi(k * (i % 64) / 32.0f)", "s"),
}
OPENING = """__kernel void run(__global float *a, __global float *b, __global float *out) {
    int i = get_global_id(0); float x = a[i];"""
SOURCES = [f"{OPENING} out[i] = {value}; }}" for value in ELEMENTWISE.values()]
SOURCES += [
    f"{OPENING} int row = i & ~63; float s = 0; for (int k = 0; k < 64; k++) {step}; out[i] = {value}; }}"
    for step, value in OVER_A_ROW.values()
]


def fresh(function, *args, **kept):
    with tempfile.TemporaryDirectory(dir=WORK) as empty:
        caches = dict.fromkeys(("TMPDIR", "XDG_CACHE_HOME", "POCL_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"), empty)
        return harness.in_new_process("on_devices", function, *args, **{**caches, **kept})


def first_results(cache_folder):
    import pyopencl as cl

    context = cl.create_some_context(interactive=False)
    queue, values = cl.CommandQueue(context), np.ones(4096, np.float32)
    buffers = [cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=values) for _ in range(3)]
    kind, start = ws.KernelCache, time.perf_counter()
    cache = cache_folder and kind(cache_folder)
    for source in SOURCES:
        program = cache.build(context, source) if cache else cl.Program(context, source).build()
        cl.Kernel(program, "run")(queue, (4096,), None, *buffers)
        cl.enqueue_copy(queue, values, buffers[2])
    return time.perf_counter() - start


def opencl():
    ours, driver = str(WORK / "kernel-cache"), {"POCL_CACHE_DIR": str(WORK / "driver-cache")}
    fresh("first_results", ours)
    source = fresh("first_results", None, **driver)
    pairs = [(fresh("first_results", ours), fresh("first_results", None, **driver)) for _ in range(3)]
    cached, warm = np.median(pairs, axis=0)
    yield faster("first results of 20 OpenCL kernels", {"warmstart": cached, "from source": source})
    yield faster("the same, against the driver's own cache", {"warmstart": cached, "PoCL's cache warm": warm})


def first_step(path):
    import torch

    layer = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    state = {"model": model, "optim": torch.optim.AdamW(model.parameters()), "kernels": ws.CompiledKernels()}
    start = time.perf_counter()
    if carried := os.path.exists(path):
        ws.restore(state, path)
    torch.compile(model)(torch.randn(8, 16, 64)).square().mean().backward()
    state["optim"].step()
    elapsed = time.perf_counter() - start
    if not carried:
        ws.save(state, path)
    return elapsed


def compiled():
    cold, *carried = (fresh("first_step", str(WORK / "compiled")) for _ in range(3))
    yield faster("first step under `torch.compile`, restore included", {"warmstart": np.median(carried), "cold": cold})


def device_race(host, on_device, label):
    path = WORK / "device"
    for job, operation, prepare in (
        ("save from", ws.save, harness.remove),
        ("restore, cold, to", ws.restore, harness.evict),
        ("restore, warm, to", ws.restore, harness.cache),
    ):
        ways = {
            "warmstart": lambda operation=operation: operation(on_device, path),
            "host path": lambda operation=operation: operation(host, path),
        }
        yield faster(f"{job} {label}", harness.race(ways, lambda _, prepare=prepare: prepare(path), 0.3 * GB))


def opencl_state():
    import pyopencl as cl
    import pyopencl.array

    queue, noise = (
        cl.CommandQueue(cl.create_some_context(interactive=False)),
        np.random.default_rng(0).random(2_500_000, np.float32),
    )
    host = [noise + at for at in range(150)]
    on_device = [pyopencl.array.to_device(queue, array) for array in host]
    peak = harness.extra_memory(lambda: (ws.save(on_device, WORK / "device"), ws.restore(on_device, WORK / "device")))
    yield from device_race(host, on_device, "OpenCL buffers")
    yield harness.memory("extra memory with OpenCL buffers", peak)
