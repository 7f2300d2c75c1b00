"""save, restore and load beside their peers and beside the disk itself."""

import concurrent.futures
import importlib.util
import mmap
import os
import subprocess
import sys

import harness
import models
import numpy as np
import safetensors
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from harness import GB, WORK, Row, faster, race

import warmstart as ws


def bare_write(path, nbytes, block_bytes=4 << 20):
    """The disk's limit: one buffer of noise, written by direct I/O from eight threads, and flushed."""
    block = mmap.mmap(-1, block_bytes, flags=mmap.MAP_PRIVATE)
    block.madvise(mmap.MADV_HUGEPAGE)
    block[:] = os.urandom(block_bytes)
    descriptor = os.open(path, os.O_CREAT | os.O_WRONLY | os.O_DIRECT)
    os.posix_fallocate(descriptor, 0, nbytes)
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda at: os.pwrite(descriptor, block, at), range(0, nbytes, block_bytes)))
    os.close(descriptor)
    harness.flush(path)


def copy_into(live, loaded):
    for name, tensor in live.items():
        tensor.copy_(loaded[name])


def peers(tensors):
    """Give each peer's save, and its ways to restore and to load. The fastest way counts."""

    def mapped(path):
        return torch.load(path, mmap=True)

    def read(path):
        return safetensors.torch.load_file(path, backend="pread")

    def by_dcp(path, into):
        dcp.load(into, checkpoint_id=path, no_dist=True)
        return into

    def cloned(loaded):
        return {name: tensor.clone() for name, tensor in loaded.items()}

    found = {
        "torch.save": (
            lambda path: torch.save(tensors, path),
            [lambda path: copy_into(tensors, mapped(path))],
            [torch.load, lambda path: cloned(mapped(path))],
        ),
        "safetensors": (
            lambda path: safetensors.torch.save_file(tensors, path),
            [lambda path: copy_into(tensors, safetensors.torch.load_file(path))],
            [read, lambda path: cloned(safetensors.torch.load_file(path))],
        ),
        "DCP": (
            lambda path: dcp.save(tensors, storage_writer=dcp.FileSystemWriter(path, thread_count=2), no_dist=True),
            [lambda path: by_dcp(path, tensors)],
            [lambda path: by_dcp(path, {name: torch.empty_like(tensor) for name, tensor in tensors.items()})],
        ),
    }
    if importlib.util.find_spec("tensorizer"):
        import tensorizer

        def write(path):
            writer = tensorizer.TensorSerializer(str(path))
            writer.write_state_dict(tensors)
            writer.close()

        def lazy(path):
            with tensorizer.TensorDeserializer(str(path), device="cpu", num_readers=2) as reader:
                return dict(reader)

        found["tensorizer"] = (write, [lambda path: copy_into(tensors, lazy(path))], [lazy])
    return found


def durable(save, path):
    return lambda: (save(path), harness.flush(path))


def race_reads(ours, others, slot, prepare, touch):
    ways = {("warmstart", 0): ours}
    ways.update(
        {
            (name, at): lambda way=way, name=name: way(WORK / name)
            for name, peer in others.items()
            for at, way in enumerate(peer[slot])
        }
    )
    times = race(ways, lambda key: prepare(WORK / key[0]), touch)
    return {name: min(value for key, value in times.items() if key[0] == name) for name, _ in times}


def large():
    state = models.job()
    tensors, path = models.flat(state), WORK / "warmstart"
    others, nbytes = peers(tensors), sum(tensor.nbytes for tensor in tensors.values())
    saves = {"warmstart": lambda: ws.save(state, path), "disk": lambda: bare_write(WORK / "disk", nbytes)}
    saves.update({name: durable(peer[0], WORK / name) for name, peer in others.items()})
    times = race(saves, lambda name: harness.remove(WORK / name), 1.6 * GB)
    disk = times.pop("disk")
    yield faster("durable save", times, 2, chart=True)
    ratio = disk / times["warmstart"]
    limit = f"direct-I/O loop {nbytes / disk / GB:.2f} GB/s"
    yield Row(
        "durable save, against the disk",
        f"{nbytes / times['warmstart'] / GB:.2f} GB/s",
        limit,
        f"{ratio:.0%}",
        "80%",
        ratio >= 0.8,
    )
    for heat, prepare, goal in (("cold", harness.evict, 1.5), ("warm", harness.cache, 0.9)):
        touch = 1.6 * GB * (heat == "cold")
        yield faster(
            f"restore, {heat}",
            race_reads(lambda: ws.restore(state, path), others, 1, prepare, touch + 0.2 * GB),
            goal,
            chart=True,
        )
        yield faster(
            f"load, {heat}", race_reads(lambda: ws.load(path), others, 2, prepare, touch + 1.6 * GB), 1.3, chart=True
        )


def fresh_optimizer():
    state, theirs = models.job(), WORK / "torch.save"
    ws.save(state, WORK / "warmstart")
    durable(lambda path: torch.save(models.trees(state), path), theirs)()

    def renew():
        state["optim"] = torch.optim.AdamW(state["model"].parameters())

    def by_torch(mmap):
        tree = torch.load(theirs, mmap=mmap)
        for each in tree["optim"]["state"].values() if mmap else ():  # or the bytes would still be in the file
            each.update({key: value.clone() for key, value in each.items()})
        for name, part in state.items():
            part.load_state_dict(tree[name])

    others = {"torch.save": (None, [lambda _: by_torch(True), lambda _: by_torch(False)])}
    for heat, prepare, goal in (("cold", harness.evict, 1.5), ("warm", harness.cache, 0.9)):
        times = race_reads(
            lambda: ws.restore(state, WORK / "warmstart"),
            others,
            1,
            lambda path, prepare=prepare: (renew(), prepare(path)),
            3 * GB,
        )
        yield faster(f"restore into a fresh optimizer, {heat}", times, goal)
    yield harness.memory(
        "extra memory, restore into a fresh optimizer", harness.in_new_process("engine", "fresh_memory"), 128
    )


def fresh_memory():
    model = models.gpt2()
    state = {"model": model, "optim": torch.optim.AdamW(model.parameters())}
    harness.evict(WORK / "warmstart")
    return harness.extra_memory(lambda: ws.restore(state, WORK / "warmstart")) - 2 * sum(
        p.nbytes for p in model.parameters()
    )


def small():
    tensors, path = {f"layer.{at}.weight": torch.rand(256) for at in range(20_000)}, WORK / "warmstart"
    others = {name: peer for name, peer in peers(tensors).items() if name in ("torch.save", "safetensors")}
    saves = {
        "warmstart": lambda: ws.save(tensors, path),
        **{name: durable(peer[0], WORK / name) for name, peer in others.items()},
    }
    yield faster(
        "20,000 tensors of 1 KB, durable save", race(saves, lambda name: harness.remove(WORK / name), 0.3 * GB), 1
    )
    yield faster(
        "20,000 tensors of 1 KB, load, warm", race_reads(lambda: ws.load(path), others, 2, harness.cache, 0.3 * GB), 1
    )


def at_size(count, elements, repeats):
    """Give the seconds and the extra memory of a save and of a cold restore."""
    noise = np.random.default_rng(0).random(elements, np.float32)
    state, path = {str(at): noise + at for at in range(count)}, WORK / "scale"
    ways = {"save": lambda: ws.save(state, path), "restore": lambda: ws.restore(state, path)}
    peak = harness.extra_memory(lambda: [way() for way in ways.values()])
    times = {}
    for name, prepare in (("save", harness.remove), ("restore", harness.evict)):
        times |= race({name: ways[name]}, lambda _, prepare=prepare: prepare(path), 0.3 * GB, repeats)
    harness.remove(path)
    return times, peak


def scaling():
    for what, sizes in (
        ("bytes (1.5 to 15 GB)", ((150, 2_500_000, 5), (150, 25_000_000, 1))),
        ("tensors (20,000 to 200,000)", ((20_000, 256, 3), (200_000, 256, 3))),
    ):
        (base, low), (tenfold, high) = (harness.in_new_process("engine", "at_size", *size) for size in sizes)
        for name in base:
            ratio = tenfold[name] / base[name]
            ours = f"{harness.seconds(base[name])} to {harness.seconds(tenfold[name])}"
            yield Row(f"ten times the {what}, {name}", ours, "", f"{ratio:.1f}× the time", "about 10×", ratio < 13)
        if what.startswith("bytes"):
            yield harness.memory("extra memory in save and restore, 1.5 GB", low, 128)
            yield harness.memory("extra memory in save and restore, 15 GB", high, 128)


def start_up():
    def importing(statement):
        return lambda: subprocess.run([sys.executable, "-c", statement], check=True)

    statements = {
        "numpy": "import numpy",
        "import": "import warmstart",
        "use": "from warmstart import save, load, restore",
    }
    times = race({name: importing(statement) for name, statement in statements.items()}, repeats=9)
    for name, goal in (("import", "≤ 1.5×"), ("use", "")):
        ratio, theirs = times[name] / times["numpy"], f"import numpy {harness.seconds(times['numpy'])}"
        yield Row(
            f"`{statements[name]}`",
            harness.seconds(times[name]),
            theirs,
            f"{ratio:.2f}× the time",
            goal,
            ratio <= 1.5 if goal else None,
        )


def torch_zip():
    path = WORK / "theirs.pt"
    durable(lambda path: torch.save(models.trees(models.job()), path), path)()
    for heat, prepare in (("cold", harness.evict), ("warm", harness.cache)):
        times = race(
            {"warmstart": lambda: ws.load(path), "torch.load": lambda: torch.load(path)},
            lambda _, prepare=prepare: prepare(path),
            3 * GB,
        )
        yield faster(f"load a torch zip with its CRCs checked, {heat}", times, 1.2)
    commands = {"inspect": ["-m", "warmstart", "inspect", path], "torch": ["-c", "import torch"]}
    times = race(
        {
            name: lambda each=each: subprocess.run([sys.executable, *each], check=True, capture_output=True)
            for name, each in commands.items()
        }
    )
    yield harness.share("`warmstart inspect` on it", times["inspect"], "import torch", times["torch"], 0.25)
    torch.save(torch.zeros(500_000_000), WORK / "one.pt")
    jobs = [
        ("theirs.pt", "out.safetensors", None),
        ("one.pt", "out.safetensors", "bfloat16"),
        ("one.pt", "out.pt", None),
    ]
    peak = max(harness.in_new_process("conversion", "peak", *job) for job in jobs)
    yield harness.memory("`convert`, whole process, up to one tensor of 2 GB", peak, 256)
