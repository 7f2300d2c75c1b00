"""Other frameworks' checkpoints, beside each one's own library. Files are in the page cache."""

import os
import subprocess
import sys

import harness
import numpy as np
from harness import GB, ROOT, WORK, Measured, race

import warmstart as ws

FRAMEWORKS = ROOT / ".tools/frameworks/bin"
ENVIRONMENT = {**os.environ, "DS_ACCELERATOR": "cpu", "PATH": f"{FRAMEWORKS}{os.pathsep}{os.environ['PATH']}"}
TURNS = 3


def weights():
    """1.1 GB, with one array that is larger than all the memory that `convert` may take."""
    rng = np.random.default_rng(0)
    shapes = [(80_000, 1024), *[(2048, 2048)] * 48]
    return {f"w{at}": rng.standard_normal(shape, np.float32) for at, shape in enumerate(shapes)}


def converted(source, options):
    ws.convert(source, f"{WORK}/converted/", **options)
    return harness.peak_memory()


def memory_of_convert(label, source, **options):
    peak_bytes = harness.in_new_process("other_formats", "converted", str(source), options)
    harness.remove(WORK / "converted")
    return harness.memory(f"memory of `convert` of {label}, whole process", peak_bytes)


def with_frameworks(function, launcher=()):
    command = [FRAMEWORKS / "python", *launcher, __file__, function]
    return subprocess.run(command, env=ENVIRONMENT, check=True, stdout=subprocess.PIPE, text=True).stdout


def save_zero():
    import deepspeed
    import torch

    deepspeed.init_distributed("gloo")
    model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(64)))
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3, "reduce_bucket_size": 10**7}}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
    engine.backward(engine(torch.ones(1, 2048)).sum())
    engine.step()
    engine.save_checkpoint(WORK / "zero")


def zero():
    with_frameworks("save_zero", ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"])
    source, target = WORK / "zero", WORK / "published"
    harness.flush(source)

    def theirs():
        script = [FRAMEWORKS / "python", source / "zero_to_fp32.py", source, target, "--safe_serialization"]
        subprocess.run(script, env=ENVIRONMENT, check=True, capture_output=True)
        harness.flush(target)

    def ours():
        command = [sys.executable, "-m", "warmstart", "convert", source, f"{target}/", "--at", "model"]
        subprocess.run(command, check=True, capture_output=True)

    def before(name):
        harness.remove(target)
        harness.cache(source)

    times = race({"warmstart": ours, "zero_to_fp32.py": theirs}, before, 3 * GB, TURNS)
    yield harness.faster("ZeRO-3 to a Hugging Face folder, 1.1 GB, whole process", times)
    yield memory_of_convert("ZeRO-3", source, at="model")


def orbax():
    import jax
    import orbax.checkpoint

    path, theirs = WORK / "orbax", orbax.checkpoint.StandardCheckpointer()
    theirs.save(path, jax.device_put(weights()))
    theirs.wait_until_finished()
    loads = {
        "warmstart": lambda: jax.block_until_ready(ws.load(path)),
        "Orbax": lambda: jax.block_until_ready(theirs.restore(path)),
    }
    yield harness.faster("load of Orbax, 1.1 GB", race(loads, lambda _: harness.cache(path), 3 * GB, TURNS))
    yield memory_of_convert("Orbax", path)


def gguf():
    import gguf

    path, kinds = WORK / "model.gguf", [gguf.GGMLQuantizationType.Q8_0, gguf.GGMLQuantizationType.Q4_0]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_token_list([f"token {at}" for at in range(32_000)])
    for at, (name, array) in enumerate(weights().items()):
        writer.add_tensor(name, gguf.quantize(array, kinds[at % 2]), raw_dtype=kinds[at % 2])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    loads = {
        "warmstart": lambda: ws.load(path),
        "gguf": lambda: [gguf.dequantize(each.data, each.tensor_type) for each in gguf.GGUFReader(path).tensors],
    }
    yield harness.faster(
        "load of GGUF, dequantized to 1.1 GB", race(loads, lambda _: harness.cache(path), 3 * GB, TURNS)
    )
    yield memory_of_convert("GGUF", path)


def save_tensorflow():
    import tensorflow as tf

    tf.train.Checkpoint(**{name: tf.Variable(array) for name, array in weights().items()}).write(f"{WORK}/tf/ckpt")


def load_tensorflow():
    import time

    import tensorflow as tf

    harness.touch_memory(3 * GB)
    start = time.perf_counter()
    reader = tf.train.load_checkpoint(f"{WORK}/tf/ckpt")
    arrays = [reader.get_tensor(key) for key in reader.get_variable_to_shape_map()]
    print(len(arrays), time.perf_counter() - start)


def tensorflow():
    with_frameworks("save_tensorflow")
    path = WORK / "tf"
    loads = {
        "warmstart": lambda: ws.load(path),
        "TensorFlow": lambda: Measured(float(with_frameworks("load_tensorflow").split()[-1])),
    }
    yield harness.faster("load of TensorFlow, 1.1 GB", race(loads, lambda _: harness.cache(path), 3 * GB, TURNS))
    yield memory_of_convert("TensorFlow", path)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
