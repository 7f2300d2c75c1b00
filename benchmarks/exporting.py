"""Exporting 3 GB of float32 as bfloat16, beside loading the model and calling its save_pretrained."""

import functools
import mmap
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import harness
import torch
import transformers
from harness import GB, WORK

import warmstart as ws

SHARED = {"hidden_size": 1536, "num_attention_heads": 12, "num_key_value_heads": 4, "vocab_size": 32_000}
MODELS = {
    "Llama": transformers.LlamaConfig(**SHARED, intermediate_size=6144, num_hidden_layers=19),
    "Mixtral": transformers.MixtralConfig(**SHARED, intermediate_size=4096, num_hidden_layers=4),
}
RUN, SAVED, TARGET = WORK / "run", WORK / "saved", WORK / "release"


def prepare(name):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(MODELS[name])
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.uniform_(-0.1, 0.1)
    with ws.Run(RUN, {"model": model}) as run:
        run.save(1)
    model.save_pretrained(SAVED)
    return harness.size_of(SAVED)


def by_warmstart():
    ws.export(RUN, TARGET, dtype="bfloat16")


def by_transformers():
    """It is given its own folder, which it loads faster than any checkpoint, and casts as it loads."""
    transformers.AutoModelForCausalLM.from_pretrained(SAVED, dtype=torch.bfloat16).save_pretrained(TARGET)
    harness.flush(TARGET)


def by_the_disk(nbytes):
    """Write as many bytes as the export has, with no reading and no arithmetic."""
    block = mmap.mmap(-1, 1 << 24)
    block.write(os.urandom(len(block)))
    descriptor = os.open(TARGET, os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
    os.posix_fallocate(descriptor, 0, nbytes)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda offset: os.pwrite(descriptor, block, offset), range(0, nbytes, len(block))))
    os.fsync(descriptor)
    os.close(descriptor)


def memory_of_an_export(name):
    transformers.AutoModelForCausalLM._model_mapping[type(MODELS[name])]  # imports the class
    return harness.extra_memory(by_warmstart)


def export():
    transformers.logging.disable_progress_bar()
    for name in MODELS:
        nbytes = harness.in_new_process("exporting", "prepare", name)
        label = f"`export` of {name}, {nbytes / GB:.1f} GB"
        contestants = {"warmstart": by_warmstart, "the disk": functools.partial(by_the_disk, nbytes // 2)}
        contestants["transformers"] = by_transformers
        for cache, settle in (("cold", harness.evict), ("warm", harness.cache)):

            def before(contestant, settle=settle):
                harness.remove(TARGET)
                settle(SAVED if contestant == "transformers" else RUN)

            times = harness.race(contestants, before, touch=3 * GB, ours=2)
            row = harness.share(f"{label}, {cache}", times["warmstart"], "transformers", times["transformers"])
            row.peers += f", the write alone {harness.seconds(times['the disk'])}"
            yield row
        harness.remove(TARGET)
        peak = harness.in_new_process("exporting", "memory_of_an_export", name)
        yield harness.memory(f"{label}, memory beyond the imports", peak)
        for folder in (RUN, SAVED, TARGET):
            shutil.rmtree(folder)
