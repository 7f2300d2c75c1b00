"""One conversion, in a process that has imported nothing else."""

import harness

import warmstart as ws


def peak(source, target, dtype):
    harness.evict(harness.WORK / source)
    ws.convert(harness.WORK / source, harness.WORK / target, dtype=dtype)
    return harness.peak_memory()
