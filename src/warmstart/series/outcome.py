"""How the last job of a run ended. A launcher loses that from the exit status, so a batch script asks the run."""

from __future__ import annotations

import contextlib
import os
from typing import Literal

import msgspec

from warmstart.errors import parsing, warn
from warmstart.series.recorded import small_file
from warmstart.stores.paths import ReadablePath, StorePath

OUTCOME_NAME = ".outcome"

Outcome = Literal["finished", "preempted", "unfinished"]


class _Record(msgspec.Struct):
    outcome: Outcome
    job: str = ""


def _this_job() -> str:
    """A job that SLURM has requeued keeps its number."""
    number = os.environ.get("SLURM_JOB_ID")
    return f"{number}.{os.environ.get('SLURM_RESTART_COUNT', '0')}" if number else ""


def outcome_of(root: ReadablePath) -> Outcome:
    """Within a SLURM job, only that job's word counts, since it may have failed before it opened the run."""
    place = root.child(OUTCOME_NAME)
    if not place.is_file():
        return "unfinished"
    with parsing(place.name, "the record of how a job ended"):
        record = msgspec.json.decode(small_file(place), type=_Record)
    return record.outcome if _this_job() in ("", record.job) else "unfinished"


class OutcomeWriter:
    def __init__(self, root: StorePath) -> None:
        self._place = root.child(OUTCOME_NAME)
        self.noted: Outcome | None = None

    def note(self, outcome: Outcome) -> None:
        if outcome == self.noted:
            return
        self.noted = outcome
        if outcome == "unfinished":
            with contextlib.suppress(OSError):
                self._place.remove()
            return
        try:
            self._place.write(msgspec.json.encode(_Record(outcome, _this_job())))
        except OSError as error:
            warn(f"the run could not note that it is {outcome}, so `warmstart status` will not say so: {error}")
