"""Runs the benchmarks, prints each row as it is measured, and draws the manual's charts.

    python benchmarks/run.py [--publish] [name ...]

Each benchmark has a process of its own. --publish gives each row of docs/performance.md the newest result of the
job that it names.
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
CHARTS = {
    "lost_time.png": [
        "training time lost to a save, bound by the interpreter",
        "training time lost to a save, on every core",
        "the same with 20,000 tensors, bound by the interpreter",
    ],
    "chart.png": ["durable save", "`Run.resume`, cold", "restore, cold", "restore, warm", "load, cold", "load, warm"],
}
RESULTS = ROOT / "build/bench"
HEADING = "| job | warmstart | beside it, in the same run | result |\n|---|---|---|---|\n"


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


def published(page, newest):
    """Give the page with fresh figures in each table that has our heading, and the three best peers in each row."""

    def fresh(old):
        if old[1] not in newest:
            sys.exit(f"Nothing was published, since this has no result: {old[1]}")
        row = newest[old[1]]
        return line(dataclasses.replace(row, peers=", ".join(row.peers.split(", ")[:3])))

    tables = re.escape(HEADING) + r"((?:\|.*\n)*)"
    return re.sub(tables, lambda table: HEADING + re.sub(r"(?m)^\| (.*?) \|.*\n", fresh, table[1]), page)


def publish():
    newest = {row["job"]: Row(**row) for path in RESULTS.glob("*.json") for row in json.loads(path.read_text())}
    page = ROOT / "docs/performance.md"
    page.write_text(published(page.read_text(), newest))
    for picture, jobs in CHARTS.items():
        chart([newest[job] for job in jobs], ROOT / "docs" / picture)


def main():
    modules = {name: module for module, names in BENCHMARKS.items() for name in names}
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("names", nargs="*", default=list(modules), help=f"any of: {' '.join(modules)}")
    options.add_argument("--publish", action="store_true")
    args = options.parse_args()
    if unknown := set(args.names) - modules.keys():
        options.error(f"no such benchmark: {' '.join(unknown)}")
    print(HEADING, end="", flush=True)
    failed = []
    for name in args.names:
        try:
            measure(modules[name], name)
        except subprocess.CalledProcessError:
            failed.append(name)
    if failed:
        sys.exit(f"These benchmarks failed: {' '.join(failed)}")
    if args.publish:
        publish()


if __name__ == "__main__":
    main()
