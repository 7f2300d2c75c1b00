"""Runs random cases through the compiled core, built with AddressSanitizer and UndefinedBehaviorSanitizer.

python fuzz/core.py [--seconds 600] [--seed 0]
"""

import argparse
import importlib.util
import itertools
import os
import pathlib
import subprocess
import sys
import sysconfig
import tempfile
import time

ROOT = pathlib.Path(__file__).parents[1]
NAME = "warmstart.memory._core"
FLAGS = "-O2 -g -std=gnu11 -fPIC -shared -fsanitize=address,undefined -fno-sanitize-recover=all"


def build(library):
    sources = sorted((ROOT / "src/warmstart/memory/csrc").glob("*.c"))
    subprocess.run(["gcc", *FLAGS.split(), f"-I{sysconfig.get_path('include')}", *sources, "-o", library], check=True)


def sanitizer_environment():
    # The runtime looks for C++'s exceptions when it starts, and ml_dtypes throws some.
    runtimes = [
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so.6")
    ]
    return {**os.environ, "LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0", "PYTHONMALLOC": "malloc"}


def fuzz(library, seconds, first_seed):
    sys.modules[NAME] = importlib.util.module_from_spec(importlib.util.spec_from_file_location(NAME, library))
    sys.path.insert(0, str(ROOT / "tests"))
    import numpy as np
    from support import core_cases

    assert core_cases.core.compiled is sys.modules[NAME], "unset WARMSTART_CORE"
    deadline = time.monotonic() + seconds
    with tempfile.TemporaryFile() as file, library.with_name("seed").open("w") as note:
        for seed in itertools.count(first_seed):
            os.pwrite(note.fileno(), str(seed).encode(), 0)
            rng = np.random.default_rng(seed)
            sys.modules[NAME].allow_avx2(seed % 2 == 0)
            for check in [*core_cases.CHECKS, *core_cases.ARITHMETIC]:
                check(rng)
            core_cases.check_scatter(rng, file)
            if time.monotonic() > deadline:
                print(f"core: {seed + 1 - first_seed} seeds in {seconds:.0f} s, 0 findings", flush=True)
                return


def main():
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--seconds", type=float, default=600)
    options.add_argument("--seed", type=int, default=0)
    options.add_argument("--child", type=pathlib.Path, help=argparse.SUPPRESS)
    args = options.parse_args()
    if args.child:
        return fuzz(args.child, args.seconds, args.seed)
    with tempfile.TemporaryDirectory() as folder:
        build(library := pathlib.Path(folder, "_core.so"))
        status = subprocess.call([sys.executable, *sys.argv, f"--child={library}"], env=sanitizer_environment())
        if status and (note := library.with_name("seed")).exists():
            print(f"core: a finding, which --seed {note.read_text()} repeats")
    return bool(status)


if __name__ == "__main__":
    sys.exit(main())
