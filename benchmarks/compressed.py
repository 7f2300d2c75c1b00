"""Lossless compression of real weights, beside ZipNN. The disk is left out: nothing is written, and reads are warm."""

import io
import mmap

import harness
import huggingface_hub
import torch
import zipnn
from harness import GB, MB, WORK, Row

import warmstart as ws

MODELS = {
    "SmolLM2-135M in bfloat16": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "GPT-2 in float32": "openai-community/gpt2",
}


class Discard(io.RawIOBase):
    __module__ = "io"  # so that it is handed our buffers, as a file is, and not copies of them

    def write(self, data):
        return len(data)


def compression():
    for label, name in MODELS.items():
        state = ws.load(huggingface_hub.hf_hub_download(name, "model.safetensors"))
        masks = [key for key in state if key.endswith(".attn.bias")]  # which would flatter
        yield from beside_zipnn(label, {key: value for key, value in state.items() if key not in masks})


def beside_zipnn(label, state):
    """ZipNN gets the weights as one buffer, its fastest way. It overwrites that, so each turn has a copy."""
    whole = torch.cat([tensor.flatten() for tensor in state.values()])
    path, theirs = WORK / "compressed", WORK / "zipnn"
    codec = zipnn.ZipNN(bytearray_dtype=str(whole.dtype).removeprefix("torch."))
    given = bytearray(whole.nbytes)

    def before(name):
        given[:] = whole.view(torch.uint8).numpy().data
        harness.cache(path if name == "warmstart" else theirs)

    def unpack():
        with theirs.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as packed:
            return codec.decompress(packed)

    ws.save(state, path, compress=True)
    before("warmstart")
    theirs.write_bytes(codec.compress(given))
    stored_bytes = harness.size_of(path)
    sizes = f"ZipNN {harness.size_of(theirs) / MB:.0f} MB, plain {whole.nbytes / MB:.0f} MB"
    yield Row(f"compressed size, {label}", f"{stored_bytes / MB:.0f} MB", sizes, f"{stored_bytes / whole.nbytes:.3f}")
    jobs = {
        "compression": (lambda: ws.save(state, Discard(), compress=True), lambda: codec.compress(given)),
        "decompression": (lambda: ws.load(path), unpack),
    }
    for job, ways in jobs.items():
        times = harness.sprint(dict(zip(["warmstart", "ZipNN"], ways)), before, 1.2 * GB)
        yield harness.faster(f"{job}, {label}", times)
