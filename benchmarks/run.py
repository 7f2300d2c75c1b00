"""Runs the benchmarks, prints their table, and draws the README's chart.

    python benchmarks/run.py [--publish] [name ...]

Each benchmark has a process of its own. --publish puts the newest results into docs/, and without
a GPU leaves the GPU's rows there as they are.
"""

import argparse
import dataclasses
import importlib
import json
import re
import shutil
import warnings

import harness
from harness import ROOT, WORK, Row

BENCHMARKS = {
    "engine": ["large", "fresh_optimizer", "small", "scaling", "start_up", "torch_zip"],
    "changed_code": ["cast", "growth"],
    "on_devices": ["opencl", "compiled", "opencl_state"],
    "background": ["stalls", "snapshot", "unchanged"],
    "compressed": ["compression"],
    "scale_out": ["ranks", "bucket", "planning"],
    "trainers": ["lightning_job", "transformers_job", "jax_job"],
    "on_gpu": ["cuda_state", "cuda_overheads", "cuda_stalls"],
}
RESULTS = ROOT / "build/bench"


def collect(module, name):
    warnings.simplefilter("ignore")
    rows = getattr(importlib.import_module(module), name)()
    return [dataclasses.asdict(row) for row in rows]


def table(rows):
    lines = ["| job | warmstart | peers in the same run | result |", "|---|---|---|---|"]
    for row in rows:
        lines.append(f"| {row.job} | {row.ours} | {row.peers} | {row.result} |")
    return "\n".join(lines)


def chart(rows, path):
    from matplotlib.figure import Figure

    rows = [row for row in rows if row.seconds]
    names = list(rows[-1].seconds)
    figure = Figure(figsize=(11, 2.4), layout="constrained")
    figure.suptitle("GPT-2 124M with AdamW, 1.5 GB: seconds, so shorter is better")
    for axes, row in zip(figure.subplots(1, len(rows), sharey=True), rows):
        bars = axes.barh(
            names, [row.seconds.get(name, 0) for name in names], color=["#d9480f", *["#adb5bd"] * (len(names) - 1)]
        )
        axes.bar_label(bars, fmt="%.2f", padding=2)
        axes.set(title=row.job, xticks=[], xlim=(0, 1.3 * max(row.seconds.values())), ylim=(len(names) - 0.5, -0.5))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main():
    modules = {name: module for module, names in BENCHMARKS.items() for name in names}
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("names", nargs="*", default=list(modules), help=f"any of: {' '.join(modules)}")
    options.add_argument("--publish", action="store_true")
    args = options.parse_args()
    RESULTS.mkdir(parents=True, exist_ok=True)
    for name in args.names:
        WORK.mkdir(parents=True, exist_ok=True)
        try:
            rows = harness.in_new_process("run", "collect", modules[name], name, PYTHONDONTWRITEBYTECODE="")
        finally:
            shutil.rmtree(WORK)
        (RESULTS / f"{name}.json").write_text(json.dumps(rows))
        print(table([Row(**row) for row in rows]), flush=True)
    saved = [RESULTS / f"{name}.json" for name in modules]
    rows = [Row(**row) for path in saved if path.exists() for row in json.loads(path.read_text())]
    if any(row.seconds for row in rows):
        chart(rows, (ROOT / "docs" if args.publish else RESULTS) / "chart.png")
    if args.publish:
        page = ROOT / "docs/performance.md"
        text = page.read_text()
        kept = [] if any(row.job.startswith("GPU") for row in rows) else re.findall(r"(?m)^\| GPU.*\n", text)
        page.write_text(re.sub(r"(?m)^\| job \|.*\n(\|.*\n)*", lambda _: "".join([table(rows), "\n", *kept]), text))


if __name__ == "__main__":
    main()
