"""Keeps a program that was preempted, and never asked, from passing for one that has finished."""

from __future__ import annotations

import sys

from warmstart.errors import printable
from warmstart.runtime import exiting
from warmstart.runtime.forking import on_fork

TRY_AGAIN = 75  # the exit status that sysexits.h calls EX_TEMPFAIL
unnoticed: dict[str, tuple[int, int]] = {}  # by a run's folder, the step at which its loop stopped, and its last


def _report() -> None:
    if hasattr(sys, "last_value"):  # the program has failed since, and has a status that says so
        return
    for folder, (step, stop) in unnoticed.items():
        exiting.other_status = TRY_AGAIN
        print(
            f"warmstart: {printable(folder)} was preempted, and saved at step {step} of {stop}. The program went on "
            f"without reading run.preempted, so its exit status is {TRY_AGAIN}. Start it again to finish the training.",
            file=sys.stderr,
        )


exiting.last_hooks.append(_report)
on_fork(after_in_child=unnoticed.clear)
