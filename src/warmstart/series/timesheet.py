"""Where a run's time has gone, over all its jobs.

Each step has the sheet as it stood then. A job also notes each training step in the run's folder, since the steps that
it has not saved are the very ones that the next job does again.

In a bucket it does that once a minute, so some redone steps are not counted there.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence

import msgspec

from warmstart.errors import Error
from warmstart.series.history import Summary
from warmstart.series.outcome import Outcome
from warmstart.series.recorded import small_file
from warmstart.stores.paths import ReadablePath

TIMESHEET_NAME = ".timesheet"


class Cost(msgspec.Struct, array_like=True):
    """Of one save or snapshot."""

    lost_s: float  # to training
    duration_s: float


class Timesheet(msgspec.Struct, omit_defaults=True):
    time: float = 0.0
    step: int = 0
    outcome: Outcome = "unfinished"
    has_steps: bool = False
    restarts: int = 0
    redone_steps: int = 0
    training_s: float = 0.0  # of the steps that lead up to this one
    redone_s: float = 0.0  # of those that were lost or rolled back
    saving_s: float = 0.0  # for which training stood still
    restarting_s: float = 0.0  # from a job's last step to the first of the next, unless it had finished
    # The last few failures, each as the uptime by then. A loss is one after which no snapshot was left in memory.
    failures: list[float] = []
    losses: list[float] = []
    costs: dict[str, Cost] = {}  # by the option for which they were measured

    @property
    def uptime_s(self) -> float:
        return self.training_s + self.redone_s + self.saving_s

    @property
    def total_s(self) -> float:
        return self.uptime_s + self.restarting_s


def decoded(text: bytes) -> Timesheet | None:
    """Nothing but a report depends on a sheet, so one that is torn or missing is none."""
    with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return msgspec.json.decode(text, type=Timesheet)
    return None


def sheet_in(run: ReadablePath) -> Timesheet | None:
    with contextlib.suppress(OSError, Error):
        return decoded(small_file(run.child(TIMESHEET_NAME)))
    return None


def newest_sheet(noted: Iterable[Timesheet | None], steps: Sequence[Summary]) -> Timesheet | None:
    """A sheet that speaks of steps, in a run that has none, is what is left of a run that was deleted."""
    sheets = [each for each in noted if each is not None and (steps or not each.has_steps)]
    sheets += filter(None, (decoded(step.timesheet) for step in steps))
    return max(sheets, key=lambda sheet: sheet.time, default=None)
