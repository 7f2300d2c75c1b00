"""How everything here is measured: interleaved, as medians, on memory that has just been touched."""

import contextlib
import ctypes
import dataclasses
import gc
import json
import mmap
import os
import pathlib
import re
import shutil
import statistics
import subprocess
import sys
import time

ROOT = pathlib.Path(__file__).parents[1]
WORK = pathlib.Path(os.environ.get("BENCH_DIR", ROOT / "build")) / "bench-files"
REPEATS = int(os.environ.get("BENCH_REPEATS", 5))
GB, MB = 1e9, 1e6


@dataclasses.dataclass
class Row:
    job: str
    ours: str
    peers: str
    result: str
    seconds: dict | None = None  # for the chart


@dataclasses.dataclass
class Measured:
    """The result of a contestant that times itself."""

    seconds: float


def touch_memory(nbytes, trim=True):
    """On a virtual machine, memory that has lain free is many times slower at its first touch."""
    gc.collect()
    if trim:  # or a contestant would inherit the last one's pages from the heap
        ctypes.CDLL(None).malloc_trim(0)
    with mmap.mmap(-1, max(int(nbytes), 1), flags=mmap.MAP_PRIVATE) as memory:
        with contextlib.suppress(OSError, AttributeError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        memory[::4096] = bytes([1]) * -(-len(memory) // 4096)


def files(path):
    return [each for each in path.rglob("*") if each.is_file()] if path.is_dir() else [path]


def flush(path):
    for each in [*files(path), *[path] * path.is_dir(), path.parent]:
        descriptor = os.open(each, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def evict(path):
    for each in files(path):
        with open(each, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cache(path):
    block = bytearray(1 << 24)
    for each in files(path):
        with open(each, "rb", buffering=0) as file:
            while file.readinto(block):
                pass


def remove(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    os.sync()


def size_of(path):
    return sum(each.stat().st_size for each in files(path))


def race(contestants, before=lambda name: None, touch=0, repeats=None, ours=1, summary=statistics.median):
    """Give each contestant's median seconds. The first `ours` are not peers. A result is dropped outside the timing."""
    times = {name: [] for name in contestants}
    for turn in range(repeats or REPEATS):
        names = list(contestants)
        if turn and len(names) > ours + 1:  # a peer that is far behind the best peer drops out
            limit_s = (3 if turn == 1 else 1.5) * min(min(times[name]) for name in names[ours:])
            names = names[:ours] + [name for name in names[ours:] if min(times[name]) < limit_s]
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            before(name)
            touch_memory(touch)
            start = time.perf_counter()
            result = contestants[name]()
            times[name].append(result.seconds if isinstance(result, Measured) else time.perf_counter() - start)
            del result
    print({name: [round(each, 3) for each in values] for name, values in times.items()}, file=sys.stderr)
    return {name: summary(values) for name, values in times.items()}


def sprint(contestants, before=lambda name: None, touch=0, ours=1):
    """Race what is short and uses no disk, by its best run: a VM can lose half its speed for seconds."""
    return race(contestants, before, touch, 3 * REPEATS, ours, min)


def seconds(value):
    return f"{value:.2f} s" if value >= 1 else f"{value * 1000:.0f} ms"


def faster(job, times, chart=False):
    """Compare warmstart with the fastest peer."""
    peers = {name: value for name, value in sorted(times.items(), key=lambda item: item[1]) if name != "warmstart"}
    ratio = min(peers.values()) / times["warmstart"]
    listed = ", ".join(f"{name} {seconds(value)}" for name, value in peers.items())
    return Row(job, seconds(times["warmstart"]), listed, f"{ratio:.2f}×", times if chart else None)


def share(job, ours, peer, theirs):
    return Row(job, seconds(ours), f"{peer} {seconds(theirs)}", f"{ours / theirs:.1%} of the time")


def beside_limit(job, nbytes, ours, limit, theirs):
    rate = f"{limit} {nbytes / theirs / GB:.2f} GB/s"
    return Row(job, f"{nbytes / ours / GB:.2f} GB/s", rate, f"{theirs / ours:.0%} of its speed")


def memory(job, nbytes):
    return Row(job, f"{nbytes / MB:.0f} MB", "", "")


def bytes_from_disk():
    return int(re.search(r"read_bytes: (\d+)", pathlib.Path("/proc/self/io").read_text())[1])


def _status(field):
    lines = pathlib.Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def peak_memory():
    return _status("VmHWM")


def extra_memory(action):
    """Give how far the process's peak rose during an action."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    pathlib.Path("/proc/self/clear_refs").write_text("5")
    before = _status("VmRSS")
    action()
    return peak_memory() - before


def in_new_process(module, function, *args, **env):
    """Call a function of a benchmark in a process of its own, and give its JSON result."""
    code = f"import json, {module}; print(json.dumps({module}.{function}(*{args!r})))"
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=ROOT / "benchmarks",
        env={**os.environ, **env},
        stdout=subprocess.PIPE,
        check=True,
    )
    return json.loads(done.stdout.splitlines()[-1])
