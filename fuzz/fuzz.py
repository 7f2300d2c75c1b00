"""Feeds mutated files to each parser. Only warmstart.Error may come out, and quickly.

    python fuzz/fuzz.py [--seconds 600] [--jobs 2] [parser ...]

Checksums are made right again after a mutation, so that it reaches the code behind them. Each parser runs
in a process of its own, without torch and under a memory cap. Findings are kept in build/fuzz.
The name `core` runs core.py.
"""

import argparse
import concurrent.futures
import contextlib
import faulthandler
import io
import json
import os
import pathlib
import pickle
import random
import re
import resource
import shutil
import signal
import struct
import subprocess
import sys
import tempfile
import time
import traceback
import warnings

import numpy as np
import xxhash
import zstandard

import warmstart as ws
from warmstart.formats.tensorflow import crc32c, wire

ROOT = pathlib.Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))
from support import examples, frameworks, samples  # noqa: E402

MEMORY_BYTES, PATIENCE_S = 2 << 30, 5
NUMBERS = [0, 1, -1, 2, 7, 64, 65, 255, 4096, 2**31 - 1, 2**31, 2**32, 2**40, 2**62, 2**63 - 1, -(2**63)]
ZSTD = bytes.fromhex("28b52ffd")
INDEX = "model.safetensors.index.json"


def mutate(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 3, 8])):
        at, other, length = (
            rng.randrange(len(data) + 1),
            rng.randrange(len(data) + 1),
            rng.choice([1, 2, 4, 8, 30, 200]),
        )
        kind = rng.randrange(8)
        if kind < 2:
            data[at : at + 1] = bytes([rng.randrange(256)])
        elif kind == 2 and at < len(data):
            data[at] ^= 1 << rng.randrange(8)
        elif kind == 3:
            width = rng.choice([1, 2, 4, 8])
            data[at : at + width] = struct.pack("<q", rng.choice(NUMBERS))[:width]
        elif kind == 4:
            del data[at : at + length]
        elif kind == 5:
            data[at:at] = data[other : other + length] * rng.choice([1, 1, 2, 300])
        elif kind == 6:
            data[at : at + length] = data[other : other + length]
        elif rng.random() < 0.3:
            del data[at:]
        elif numbers := list(re.finditer(rb"\d+", data)):
            found = rng.choice(numbers)
            data[found.start() : found.end()] = str(rng.choice(NUMBERS)).encode()
    return bytes(data)


def mutate_json(rng, document):
    slots = []

    def collect(node):
        for key in list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
            slots.append((node, key))
            collect(node[key])

    collect(document)
    for _ in range(rng.choice([1, 1, 2, 4]) if slots else 0):
        (node, key), (other, other_key) = rng.choice(slots), rng.choice(slots)
        with contextlib.suppress(LookupError):
            if rng.random() < 0.15:
                del node[key]
            else:
                copied = json.loads(json.dumps(other[other_key]))
                node[key] = rng.choice(
                    [copied, copied, rng.choice(NUMBERS), rng.choice([None, "", "../x", [], {}, 1.5, True])]
                )
    return document


def mutate_manifest(rng, document, key):
    metadata = document[key]
    if "warmstart.manifest" in metadata and rng.random() < 0.7:
        metadata["warmstart.manifest"] = json.dumps(mutate_json(rng, json.loads(metadata["warmstart.manifest"])))
        return document
    return mutate_json(rng, document)


def safetensors_case(rng, seed):
    length = int.from_bytes(seed[:8], "little")
    if rng.random() < 0.2:
        text = mutate(rng, seed[8 : 8 + length].rstrip())
    else:
        text = json.dumps(
            mutate_manifest(rng, json.loads(seed[8 : 8 + length]), "__metadata__"), separators=(",", ":")
        ).encode()
    header = bytearray(len(text).to_bytes(8, "little") + text)
    if b"header_xxh3" in header[:50]:
        header[50:66] = xxhash.xxh3_64_hexdigest(header[:50] + header[66:]).encode()
    return bytes(header) + seed[8 + length :]


def compressed_case(rng, seed):
    """The seed has one frame: a first page, the frame, the header, one table row and the footer."""
    stored, header_bytes, data_bytes = struct.unpack("<QQQ", seed[-32:-8])
    frame, header, sizes = seed[4096 : -44 - stored], seed[-44 - stored : -44], [header_bytes, data_bytes]
    choice = rng.random()
    if choice < 0.7:
        cut = rng.choice([20, len(frame)])
        frame = mutate(rng, frame[:cut]) + frame[cut:]
    elif choice < 0.9:
        header = mutate(rng, header)
    else:
        sizes[rng.randrange(2)] = abs(rng.choice(NUMBERS))
    tail = header + struct.pack("<IQQQQ", len(frame), xxhash.xxh3_64_intdigest(frame), len(header), *sizes)
    whole = seed[:4096] + frame + tail + xxhash.xxh3_64_digest(seed[:4096] + tail)
    return mutate(rng, whole) if rng.random() < 0.1 else whole


def index_case(rng, seed):
    if rng.random() < 0.2:
        return mutate(rng, seed)
    document = mutate_manifest(rng, json.loads(seed), "metadata")
    with contextlib.suppress(AttributeError, KeyError, TypeError):
        metadata = document["metadata"]
        parts = [metadata.get(key) for key in ("warmstart.version", "warmstart.manifest", "total_size")]
        parts += [text for pair in sorted(document["weight_map"].items()) for text in pair]
        if "warmstart.index_xxh3" in metadata:
            metadata["warmstart.index_xxh3"] = xxhash.xxh3_64_hexdigest("\0".join(map(str, parts)).encode())
    return json.dumps(document).encode()


def zip_case(rng, seed):
    if rng.random() < 0.4:
        return mutate(rng, seed)
    return samples.rezip(seed, lambda name, body: mutate(rng, body) if name.endswith(("data.pkl", ".npy")) else body)


def tar_case(rng, seed):
    at = rng.choice([1536, 2560, 3584] * 3 + [0, 1024])
    return seed[:at] + mutate(rng, seed[at : at + 170]).ljust(512, b"\0")[:512] + seed[at + 512 :]


def json_case(rng, seed):
    return mutate(rng, seed) if rng.random() < 0.2 else json.dumps(mutate_json(rng, json.loads(seed))).encode()


def pieces_case(rng, seed):
    length = int.from_bytes(seed[:8], "little")
    header = json.loads(seed[8 : 8 + length])
    places = header["__metadata__"]["DCP_SHARDING_INFO"]
    header["__metadata__"]["DCP_SHARDING_INFO"] = json_case(rng, places.encode()).decode(errors="replace")
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + seed[8 + length :]


def bundle_case(rng, seed):
    """The seeds have one block of entries, which ends where the footer's first handle starts."""
    if rng.random() < 0.1:
        return mutate(rng, seed)
    stop = wire.varint(seed[-48:], 0)[0] - 5
    block = mutate(rng, seed[:stop]).ljust(stop, b"\0")[:stop] + b"\0"
    crc = crc32c.of(block)
    return block + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF) + seed[stop + 5 :]


def delta_case(rng, seed):
    if rng.random() < 0.05:
        return mutate(rng, seed)
    if seed[8:12] == ZSTD:  # the index
        stored = zstandard.compress(index_case(rng, zstandard.decompress(seed[8:-8])))
        return seed[:8] + stored + struct.pack("<Q", xxhash.xxh3_64_intdigest(stored))
    end = len(seed) - 16 - int.from_bytes(seed[-16:-8], "little")
    codes, trailer, choice = seed[8:end], json.loads(zstandard.decompress(seed[end:-16])), rng.random()
    if choice < 0.5:
        codes = mutate(rng, codes).ljust(len(codes), b"\0")[: len(codes)]
        trailer["pages"] = [xxhash.xxh3_64_hexdigest(codes)]
    elif choice < 0.75:
        header = trailer["header"].encode()
        trailer["header"] = safetensors_case(rng, struct.pack("<Q", len(header)) + header)[8:].decode(errors="replace")
    else:
        mutate_json(rng, trailer)
    stored = zstandard.compress(json.dumps(trailer).encode())
    return seed[:8] + codes + stored + struct.pack("<QQ", len(stored), xxhash.xxh3_64_intdigest(stored))


def follow_feed(path):
    subscriber = ws.Subscriber(path)
    for version in (0, 1, None):
        with contextlib.suppress(ws.Error):
            subscriber.update(version)
    read_checkpoint(path)


def read_records(path):
    with path.open("rb") as stream:
        ws.records.read_tensor_metadata(stream)
        ws.records.read_storage(stream, "float32")


def read_checkpoint(path):
    with ws.open(path) as checkpoint:
        _ = checkpoint.tensors, checkpoint.values
        checkpoint.verify()
    ws.load(path)


# Each parser's mutation, and for a folder the files in it that are mutated.
PARSERS = {
    "safetensors": (safetensors_case, None),
    "compressed": (compressed_case, None),
    "index": (index_case, INDEX),
    "pickle": (mutate, None),
    "legacy": (mutate, None),
    "tar": (tar_case, None),
    "zip": (zip_case, None),
    "npy": (mutate, None),
    "records": (mutate, None),
    "dcp": (mutate, "*.metadata"),
    "dcp_pieces": (pieces_case, "shard-*"),
    "deepspeed": (zip_case, "*.pt"),
    "megatron": (zip_case, "**/*.pt"),
    "t5x": (mutate, "checkpoint"),
    "per_rank": (zip_case, "*.pt"),
    "gguf": (mutate, None),
    "msgpack": (mutate, None),
    "tensorflow": (bundle_case, "*.index"),
    "orbax": (json_case, "**/[._]*[aA][yA]"),  # _METADATA and .zarray
    "archive": (mutate, None),
    "delta": (delta_case, "*/*delta*"),
}


def make_seeds(folder):
    import safetensors.numpy
    import torch
    import torch.distributed.checkpoint as dcp

    def seed(parser, name):
        (folder / parser).mkdir(parents=True, exist_ok=True)
        return folder / parser / name

    values, arrays, tensors = samples.plain_values(), samples.numpy_arrays(), samples.torch_tensors()
    arrays["generator"] = np.random.default_rng(0)
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.rand(3, 2)).sum().backward()
    optimizer.step()
    states = {"values": values, "arrays": arrays, "tensors": tensors, "job": {"model": model, "optim": optimizer}}
    for name, state in states.items():
        ws.save(state, seed("safetensors", name))
        ws.save(state, seed("index", name), shard_bytes=200)
    safetensors.numpy.save_file({"a": arrays["base"], "b": arrays["empty"]}, seed("safetensors", "plain"), {"k": "v"})
    ws.save({"w": np.linspace(0, 1, 3000, dtype=np.float32)}, seed("compressed", "one"), compress=True)
    shutil.copytree(ROOT / "tests/golden/v1/ranks", seed("index", "ranks"))
    shutil.copytree(ROOT / "tests/golden/feed1/feed", seed("delta", "feed"))
    foreign = shutil.copytree(seed("index", "job"), seed("index", "foreign")) / INDEX
    foreign.write_text(json.dumps({**json.loads(foreign.read_text()), "metadata": {"total_size": 1}}))
    for protocol in (0, 2, 5):
        for name, state in (("values", values), ("arrays", arrays), ("tensor", {"t": torch.ones(2)})):
            seed("pickle", f"{name}{protocol}").write_bytes(pickle.dumps(state, protocol))
    for name, state in (("tensors", tensors), ("module", model)):
        torch.save(state, seed("zip", name))
        state = {k: v for k, v in state.items() if k != "unsigned"} if state is tensors else state
        torch.save(state, seed("legacy", name), _use_new_zipfile_serialization=False)
    seed("zip", "deflated").write_bytes(samples.rezip(seed("zip", "tensors").read_bytes(), compression=8, zip64=True))
    torch.jit.script(model).save(seed("zip", "script"))
    ws.libtorch.save(optimizer, seed("zip", "libtorch"))
    del arrays["generator"]
    np.savez_compressed(seed("zip", "arrays.npz"), **arrays)
    for name, array in {**arrays, "objects": np.array([{"a": 1}, None])}.items():
        np.save(seed("npy", name), array)
    seed("tar", "old").write_bytes(samples.torch_tar())
    stream = io.BytesIO()
    ws.records.write_tensor_metadata(stream, (2, 3))
    ws.records.write_storage(stream, arrays["base"])
    seed("records", "stream").write_bytes(stream.getvalue())
    for word in "IQ":  # the Arm kernel cache is a run of records too
        seed("records", f"arm{word}").write_bytes((struct.pack(f"<2{word}", 4, 6) + b"namebinary") * 2)
    dcp.save({"model": model.state_dict(), "step": 3}, checkpoint_id=seed("dcp", "model"), no_dist=True)
    make_foreign_seeds(seed)


def make_foreign_seeds(seed):
    import orbax.checkpoint
    from support.ranks import Ranks

    by_parser = {
        "gguf": ["GGUF"],
        "msgpack": ["msgpack"],
        "pickle": ["joblib"],
        "archive": ["zip", "tar", "compressed"],
    }
    for parser, names in by_parser.items():
        for name in names:
            examples.FILES[name](seed(parser, name))
    for parser, name in (("megatron", "Megatron"), ("megatron", "Megatron rank"), ("t5x", "T5X")):
        examples.FOLDERS[name](seed(parser, name).absolute())
    for name in ("stage0-bfloat16", "stage0-bfloat16-fused", "stage1-float32", "stage3-bfloat16"):
        shutil.copytree(frameworks.FIXTURES / "zero" / name / "global_step3", seed("deepspeed", name))
    for name in ("sliced", "shards", "saved_model/variables"):
        shutil.copytree(frameworks.FIXTURES / "tensorflow" / name, seed("tensorflow", name.replace("/", "-")))
    shutil.copytree(
        frameworks.FIXTURES / "tensorflow/manager",
        seed("tensorflow", "manager"),
        ignore=lambda _, names: [name for name in names if "ckpt-1" in name],
    )
    with seed("npy", "several").open("wb") as file:
        for array in (examples.WEIGHT, np.array(1)):
            np.save(file, array)
    tree = {"a": [examples.WEIGHT, None], "step": 3, "name": "text"}
    orbax.checkpoint.PyTreeCheckpointer(use_ocdbt=False).save(seed("orbax", "tree").absolute(), tree)
    with tempfile.TemporaryDirectory() as folder:
        ranks = Ranks(ROOT / "tests/ranks/foreign_scenarios.py", pathlib.Path(folder))
        for parser, layout in (
            ("per_rank", "per rank"),
            ("dcp_pieces", "hugging face"),
            ("dcp", "by rank"),
            ("dcp", "zstd"),
        ):
            seed(parser, layout).mkdir()
            ranks.call("random_placements", seed(parser, layout), layout, 0)
        ranks.stop()


def put(file, data):
    file.unlink()  # a rewrite in place would wait for the disk
    file.write_bytes(data)


class TooSlow(BaseException):
    pass


def fuzz(parser, folder, seconds, rng):
    def give_up(*_):
        raise TooSlow

    faulthandler.enable()
    sys.modules.update(torch=None, jax=None)
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    signal.signal(signal.SIGPROF, give_up)
    make_case, member = PARSERS[parser]
    paths = sorted((folder / parser).iterdir())
    seeds = [(path, file, file.read_bytes()) for path in paths for file in (path.glob(member) if member else [path])]
    found, cases, accepted, deadline = set(), 0, 0, time.monotonic() + seconds
    while time.monotonic() < deadline:
        path, file, seed = rng.choice(seeds)
        case = make_case(rng, seed)
        put(file, case)
        cases += 1
        signal.setitimer(signal.ITIMER_PROF, PATIENCE_S)
        try:
            {"stream": read_records, "feed": follow_feed}.get(path.name, read_checkpoint)(path)
            accepted += 1
        except ws.Error:
            pass
        except (Exception, TooSlow) as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            if (kind := f"{parser}-{type(error).__name__}-{frame.name}-{frame.lineno}") not in found:
                found.add(kind)
                (folder / kind).write_bytes(case)
                print(f"{folder / kind} (from {path.name})\n{traceback.format_exc(-4)}", flush=True)
        signal.setitimer(signal.ITIMER_PROF, 0)
        put(file, seed)
    print(f"{parser}: {cases} cases in {seconds:.0f} s, {accepted} accepted, {len(found)} findings", flush=True)
    return bool(found)


def main():
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("parsers", nargs="*", default=[*PARSERS, "core"])
    options.add_argument("--seconds", type=float, default=600)
    options.add_argument("--jobs", type=int, default=2)
    options.add_argument("--seed", type=int, default=0)
    options.add_argument("--folder", type=pathlib.Path, default=ROOT / "build/fuzz")
    options.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = options.parse_args()
    warnings.simplefilter("ignore")
    if args.child:
        return fuzz(args.parsers[0], args.folder, args.seconds, random.Random(args.seed))
    for parser in PARSERS:
        shutil.rmtree(args.folder / parser, ignore_errors=True)
    make_seeds(args.folder)
    shared = ["--child", f"--seconds={args.seconds}", f"--seed={args.seed}", f"--folder={args.folder}"]

    def run(parser):
        if parser == "core":
            return subprocess.call(
                [sys.executable, ROOT / "fuzz/core.py", f"--seconds={args.seconds}", f"--seed={args.seed}"]
            )
        few_arenas = {**os.environ, "MALLOC_ARENA_MAX": "2"}  # each takes address space, which the cap counts
        status = subprocess.call([sys.executable, __file__, parser, *shared], env=few_arenas)
        if status < 0:
            print(f"{parser}: crashed with signal {-status}, on the newest file in {args.folder / parser}")
        return status

    with concurrent.futures.ThreadPoolExecutor(args.jobs) as pool:
        return any(list(pool.map(run, args.parsers)))


if __name__ == "__main__":
    sys.exit(main())
