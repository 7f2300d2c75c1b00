"""The processor time that a run's save spends on finding out whether its tensors are finite."""

import itertools
import time

import harness
import ml_dtypes
import numpy as np
from harness import WORK, Measured, Row

import warmstart as ws
from warmstart.run.step_draft import StepDraft
from warmstart.series import pruning

STATES = {
    "512 MB of float32": (64, 2_000_000, np.float32),
    "512 MB of bfloat16": (64, 4_000_000, ml_dtypes.bfloat16),
    "5,000 tensors of 1 KB": (5000, 256, np.float32),
}


def finite_check():
    for label, (count, size, dtype) in STATES.items():
        values = np.random.default_rng(0).standard_normal(size).astype(dtype)
        times = with_and_without({f"w{number}": values.copy() for number in range(count)})
        ours, theirs = times["with"], times["without"]
        job = f"processor time of `Run.save` with the check for NaN, {label}"
        yield Row(job, f"{ours * 1000:.1f} ms", f"without it {theirs * 1000:.1f} ms", f"{ours / theirs - 1:+.1%}")


def with_and_without(state):
    steps = itertools.count(1)

    def before(name):
        StepDraft.checks_finite = name == "with"
        for values in state.values():
            values[0] += 1  # so that no shard is linked

    def save():
        start = time.process_time()
        run.save(next(steps)).result()
        return Measured(time.process_time() - start)

    pruning.count_not_finite_in = lambda place: 0  # or each step that has no count would be read through for one
    harness.remove(WORK / "finite")
    with ws.Run(WORK / "finite", state, keep=ws.keep.last(1)) as run:
        return harness.race({"with": save, "without": save}, before, repeats=60, ours=2, summary=min)
