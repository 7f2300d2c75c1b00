"""Exporting 3 GB of float32 as bfloat16, beside loading the model and calling its save_pretrained."""

import shutil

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


def memory_of_an_export(name):
    transformers.AutoModelForCausalLM._model_mapping[type(MODELS[name])]  # imports the class
    return harness.extra_memory(by_warmstart)


def export():
    transformers.logging.disable_progress_bar()
    for name in MODELS:
        label = f"{name}, {harness.in_new_process('exporting', 'prepare', name) / GB:.1f} GB"
        for cache, settle in (("cold", harness.evict), ("warm", harness.cache)):

            def before(contestant, settle=settle):
                harness.remove(TARGET)
                settle(RUN if contestant == "warmstart" else SAVED)

            times = harness.race({"warmstart": by_warmstart, "transformers": by_transformers}, before, touch=3 * GB)
            yield harness.share(
                f"`export` of {label}, {cache}", times["warmstart"], "transformers", times["transformers"]
            )
        harness.remove(TARGET)
        yield harness.memory(
            f"`export` of {label}, beyond the imports", harness.in_new_process("exporting", "memory_of_an_export", name)
        )
        for folder in (RUN, SAVED, TARGET):
            shutil.rmtree(folder)
