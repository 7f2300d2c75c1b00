"""save, restore and load beside their peers and beside the disk itself."""

import functools
import subprocess
import sys
import threading

import harness
import limits
import models
import numpy as np
import peers
import torch
from harness import GB, WORK, Row, faster, race
from peers import durable, race_reads

import warmstart as ws

OURS = WORK / "warmstart"


def large():
    state = models.job()
    tensors = models.flat(state)
    others, nbytes = peers.for_tensors(tensors), sum(tensor.nbytes for tensor in tensors.values())
    yield from saving(state, others, nbytes)
    yield from restoring(state, others)
    yield from loading(others, nbytes)


def saving(state, others, nbytes):
    fio = {each: functools.partial(limits.fio_write, WORK / "fio", nbytes, each) for each in limits.FIO_SETTINGS}
    tuning = race(fio, lambda _: harness.remove(WORK / "fio"), repeats=2, ours=len(fio))
    saves = {"warmstart": lambda: ws.save(state, OURS), "fio": fio[min(tuning, key=tuning.get)], **peers.saves(others)}
    times = race(saves, lambda name: harness.remove(WORK / name), 1.6 * GB, ours=2)
    disk = times.pop("fio")
    harness.remove(WORK / "fio")
    yield faster("durable save", times, chart=True)
    yield harness.beside_limit("durable save, against the disk", nbytes, times["warmstart"], "fio", disk)


def restoring(state, others):
    def resume():
        run = ws.Run(WORK / "run", state)
        run.resume()
        return run

    with ws.Run(WORK / "run", state) as run:
        run.save(1)
    ours = {"warmstart": lambda: ws.restore(state, OURS), "run": resume}
    for heat, prepare in (("cold", harness.evict), ("warm", harness.cache)):
        times = race_reads(ours, others, "restores", prepare, 3.2 * GB)
        resumed = times.pop("run")
        yield faster(f"restore, {heat}", times, chart=True)
        yield faster(f"`Run.resume`, {heat}", {**times, "warmstart": resumed}, chart=heat == "cold")
    harness.evict(WORK / "run")
    before = harness.bytes_from_disk()
    resume().close()
    ratio = (harness.bytes_from_disk() - before) / harness.size_of(WORK / "run")
    yield Row("bytes that `Run.resume` reads for each byte", f"{ratio:.2f}", "", "")


def loading(others, nbytes):
    (WORK / "disk").hardlink_to(OURS)
    ours = {"warmstart": lambda: ws.load(OURS)}
    times = race_reads({**ours, "disk": lambda: limits.direct_read(OURS)}, others, "loads", harness.evict, 3.2 * GB)
    disk = times.pop("disk")
    yield faster("load, cold", times, chart=True)
    yield harness.beside_limit("load, cold, against the disk", nbytes, times["warmstart"], "bare direct reads", disk)
    yield faster("load, warm", race_reads(ours, others, "loads", harness.cache, 1.6 * GB), chart=True)


def fresh_optimizer():
    state, theirs = models.job(), WORK / "torch.save"
    ws.save(state, OURS)
    durable(lambda path: torch.save(models.trees(state), path), theirs)()

    def renew():
        state["optim"] = torch.optim.AdamW(state["model"].parameters())

    def by_torch(mmap):
        tree = torch.load(theirs, mmap=mmap)
        for each in tree["optim"]["state"].values() if mmap else ():  # or the bytes would still be in the file
            each.update({key: value.clone() for key, value in each.items()})
        for name, part in state.items():
            part.load_state_dict(tree[name])

    ours = {"warmstart": lambda: ws.restore(state, OURS)}
    others = {"torch.save": peers.Peer(None, [lambda _: by_torch(True), lambda _: by_torch(False)], [])}
    for heat, prepare in (("cold", harness.evict), ("warm", harness.cache)):
        times = race_reads(ours, others, "restores", lambda path, prepare=prepare: (renew(), prepare(path)), 3 * GB)
        yield faster(f"restore into a fresh optimizer, {heat}", times)
    peak = harness.in_new_process("engine", "fresh_memory")
    yield harness.memory("extra memory, restore into a fresh optimizer", peak)


def fresh_memory():
    model = models.gpt2()
    state = {"model": model, "optim": torch.optim.AdamW(model.parameters())}
    harness.evict(WORK / "warmstart")
    return harness.extra_memory(lambda: ws.restore(state, WORK / "warmstart")) - 2 * sum(
        p.nbytes for p in model.parameters()
    )


def small():
    tensors, job = {f"layer.{at}.weight": torch.rand(256) for at in range(20_000)}, "20,000 tensors of 1 KB"
    threading.Thread(target=threading.Event().wait, daemon=True).start()  # as every real job has
    others = peers.for_tensors(tensors, ["torch.save", "safetensors"])
    saves = {"warmstart": lambda: ws.save(tensors, OURS), **peers.saves(others)}
    yield faster(f"{job}, durable save", race(saves, lambda name: harness.remove(WORK / name), 0.3 * GB))
    for kind, way in (("load", lambda: ws.load(OURS)), ("restore", lambda: ws.restore(tensors, OURS))):
        times = race_reads({"warmstart": way}, others, f"{kind}s", harness.cache, 0.3 * GB, is_short=True)
        yield faster(f"{job}, {kind}, warm", times)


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
            yield Row(f"ten times the {what}, {name}", ours, "", f"{ratio:.1f}× the time")
        if what.startswith("bytes"):
            yield harness.memory("extra memory in save and restore, 1.5 GB", low)
            yield harness.memory("extra memory in save and restore, 15 GB", high)


def start_up():
    def importing(statement):
        return lambda: subprocess.run([sys.executable, "-c", statement], check=True)

    statements = {
        "numpy": "import numpy",
        "import": "import warmstart",
        "use": "from warmstart import save, load, restore",
    }
    times = race({name: importing(statement) for name, statement in statements.items()}, repeats=9)
    for name in ("import", "use"):
        ratio, theirs = times[name] / times["numpy"], f"import numpy {harness.seconds(times['numpy'])}"
        yield Row(f"`{statements[name]}`", harness.seconds(times[name]), theirs, f"{ratio:.2f}× the time")


def torch_zip():
    path = WORK / "theirs.pt"
    durable(lambda path: torch.save(models.trees(models.job()), path), path)()
    for heat, prepare in (("cold", harness.evict), ("warm", harness.cache)):
        times = race(
            {"warmstart": lambda: ws.load(path), "torch.load": lambda: torch.load(path)},
            lambda _, prepare=prepare: prepare(path),
            3 * GB,
        )
        yield faster(f"load a torch zip with its CRCs checked, {heat}", times)
    commands = {"inspect": ["-m", "warmstart", "inspect", path], "torch": ["-c", "import torch"]}
    times = race(
        {
            name: lambda each=each: subprocess.run([sys.executable, *each], check=True, capture_output=True)
            for name, each in commands.items()
        }
    )
    yield harness.share("`warmstart inspect` on it", times["inspect"], "import torch", times["torch"])
    torch.save(torch.zeros(500_000_000), WORK / "one.pt")
    jobs = [
        ("theirs.pt", "out.safetensors", None),
        ("one.pt", "out.safetensors", "bfloat16"),
        ("one.pt", "out.pt", None),
    ]
    peak = max(harness.in_new_process("conversion", "peak", *job) for job in jobs)
    yield harness.memory("memory of `convert`, whole process, up to one tensor of 2 GB", peak)
