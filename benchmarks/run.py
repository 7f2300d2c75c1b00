"""Runs the benchmarks, prints each row as it is measured, and draws the manual's charts.

    python benchmarks/run.py [--publish] [name ...]

Each benchmark has a process of its own. --publish puts the newest results for the manual's rows into docs/.
"""

import argparse
import dataclasses
import importlib
import json
import os
import re
import shutil
import subprocess
import sys
import warnings

from harness import ROOT, WORK, Row

BENCHMARKS = {
    "lost_time": ["lost_time", "lost_to_many", "first_stall"],
    "from_memory": ["from_memory"],
    "recovery": ["recovery"],
    "goodput": ["goodput"],
    "engine": ["large", "fresh_optimizer", "small", "scaling", "start_up", "torch_zip"],
    "changed_code": ["cast", "growth"],
    "on_devices": ["opencl", "compiled", "opencl_state"],
    "background": ["stalls", "snapshot", "unchanged"],
    "finite": ["finite_check"],
    "exactness": ["step_overhead", "save_overhead", "check_time"],
    "loading": ["batch_rate", "resume_in_an_epoch"],
    "cluster": ["mirror", "mirror_growth", "mirror_memory", "due"],
    "feeds": ["deltas", "feed_latency"],
    "compressed": ["compression"],
    "editing": ["editing"],
    "exporting": ["export"],
    "limited_bucket": ["limited_bucket"],
    "scale_out": ["ranks", "replicas", "bucket", "planning"],
    "trainers": ["accelerate_job", "transformers_job", "lightning_job", "sharded_trainers"],
    "on_jax": ["jax_job", "jax_hosts"],
    "other_formats": ["zero", "orbax", "gguf", "tensorflow"],
}
WHAT_A_JOB_LOSES = [
    "training time lost to a save, bound by the interpreter",
    "training time lost to a save, on every core",
    "the same with 20,000 tensors, bound by the interpreter",
    "stall of a job's first save",
    "four replicas: memory that each holds for a save",
    "four replicas: bytes fetched by all on resume",
    "1 GB to a bucket, at 10 MB/s for each connection",
    "1 GB from a bucket, at 10 MB/s for each connection",
    "20,000 tensors of 1 KB, load, warm",
    "20,000 tensors of 1 KB, restore, warm",
]
SAVES_AND_LOADS = [
    "durable save",
    "durable save, against the disk",
    "`Run.resume`, cold",
    "restore, cold",
    "restore, warm",
    "load, cold",
    "load, warm",
    "stall of `Run.save`",
    "extra memory in save and restore, 15 GB",
    "compression, SmolLM2-135M in bfloat16",
    "decompression, SmolLM2-135M in bfloat16",
    "two ranks, FSDP2, restore, cold",
    "load from MinIO on loopback",
    "JAX, restore, cold",
    "first step under `torch.compile`, restore included",
]
TABLES = {"lost_time.png": WHAT_A_JOB_LOSES, "chart.png": SAVES_AND_LOADS}  # the manual's first two, by their charts
RESULTS = ROOT / "build/bench"
HEADING = "| job | warmstart | peers in the same run | result |\n|---|---|---|---|\n"


def line(row):
    return f"| {row.job} | {row.ours} | {row.peers} | {row.result} |\n"


def collect(module, name):
    warnings.simplefilter("ignore")
    rows = []
    for row in getattr(importlib.import_module(module), name)():
        print(line(row), end="", flush=True)
        rows.append(dataclasses.asdict(row))
    RESULTS.mkdir(parents=True, exist_ok=True)
    (RESULTS / f"{name}.json").write_text(json.dumps(rows))


def measure(module, name, timeout_s=None):
    WORK.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-c", f"import run; run.collect({module!r}, {name!r})"]
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}  # or `import` would be timed with its compiling
    try:
        subprocess.run(command, cwd=ROOT / "benchmarks", env=environment, check=True, timeout=timeout_s)
    finally:
        shutil.rmtree(WORK)


def chart(rows, path):
    from matplotlib.figure import Figure

    columns = 1 if len(rows) % 2 else 2
    figure = Figure(figsize=(10, 5.2), layout="constrained")
    figure.suptitle("A state of 1.5 GB, beside the fastest peers: seconds, so shorter is better")
    for axes, row in zip(figure.subplots(3, columns).flat, rows, strict=True):
        names = ["warmstart", *sorted(row.seconds.keys() - {"warmstart"}, key=row.seconds.get)[:4]]
        seconds = [row.seconds[name] for name in names]
        bars = axes.barh(names, seconds, color=["#d9480f", *["#adb5bd"] * (len(names) - 1)])
        axes.bar_label(bars, fmt="%.2f", padding=2)
        axes.set(title=row.job.replace("`", ""), xticks=[], xlim=(0, 1.2 * max(seconds)))
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=100)


def publish(rows, number, picture):
    page = ROOT / "docs/performance.md"
    text = page.read_text()
    shortened = [dataclasses.replace(row, peers=", ".join(row.peers.split(", ")[:3])) for row in rows]
    old = list(re.finditer(r"(?m)^\| job \|.*\n(\|.*\n)*", text))[number]
    page.write_text(text[: old.start()] + HEADING + "".join(map(line, shortened)) + text[old.end() :])
    chart([row for row in rows if row.seconds], ROOT / "docs" / picture)


def main():
    modules = {name: module for module, names in BENCHMARKS.items() for name in names}
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("names", nargs="*", default=list(modules), help=f"any of: {' '.join(modules)}")
    options.add_argument("--publish", action="store_true")
    args = options.parse_args()
    if unknown := set(args.names) - modules.keys():
        options.error(f"no such benchmark: {' '.join(unknown)}")
    print(HEADING, end="", flush=True)
    for name in args.names:
        measure(modules[name], name)
    if args.publish:
        saved = [RESULTS / f"{name}.json" for name in modules]
        newest = {row["job"]: Row(**row) for path in saved if path.exists() for row in json.loads(path.read_text())}
        for number, (picture, jobs) in enumerate(TABLES.items()):
            if missing := [job for job in jobs if job not in newest]:
                print(f"Table {number + 1} was not published, as these have no result: {missing}", file=sys.stderr)
            else:
                publish([newest[job] for job in jobs], number, picture)


if __name__ == "__main__":
    main()
