"""`warmstart status`."""

from __future__ import annotations

import argparse

from warmstart.cli import output
from warmstart.cli.options import Command
from warmstart.errors import warn
from warmstart.series.outcome import OUTCOME_NAME, outcome_of
from warmstart.series.timesheet import TIMESHEET_NAME
from warmstart.stores import locate


def _options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", help="the folder or URL of a run, and not of its mirror")


def _status(args: argparse.Namespace) -> int:
    """Say how a run's last job ended, for a batch script. It prints "finished", "preempted" once the job has saved and
    stopped for a signal, or else "unfinished": the job has failed, has not begun or still runs. Within a SLURM job,
    only that job counts."""
    folder = locate.folder_of(output.source(args.path))
    outcome = outcome_of(folder)
    if not any(folder.child(name).is_file() for name in (OUTCOME_NAME, TIMESHEET_NAME)):
        why = "A job notes its end only in its own folder" if folder.entries() else "Nothing is there"
        warn(f"{folder.name} has no record of a job. {why}.")
    if args.json:
        output.emit({"status": outcome})
    else:
        output.say(outcome)
    return 0


COMMAND = Command("status", _status, _options, ["runs/demo"])
