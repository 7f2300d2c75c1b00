"""`warmstart ls`, and the checkpoints of a series: a run, a feed or a trainer's output folder."""

from __future__ import annotations

import argparse
import os

import warmstart as ws
from warmstart.cli import feeds, numbered, options, output, rows, runs, trainers
from warmstart.cli.rows import Row
from warmstart.errors import warn


def report(path: str, *, quick: bool, mirror: str | None = None) -> list[Row]:
    if feeds.is_feed(path):
        return feeds.report(path, quick=quick)
    if not runs.folders(path) and trainers.has_checkpoints(path):
        return trainers.report(path, quick=quick)
    if not runs.folders(path) and not (mirror and runs.folders(mirror)):
        if others := numbered.report(path):
            return others if quick else [_verified(path, row) for row in others]
        if "://" not in path:
            os.stat(path)
        raise ws.FormatError(f"{output.shown(path)} is not a run: it has no numbered checkpoints. Use inspect.")
    if mirror is None:
        return runs.report(path, quick=quick)
    if not runs.folders(mirror):
        warn(f"the mirror {output.shown(mirror)} has no steps, or is not there.")
    return runs.report_both(path, mirror, quick=quick)


def _verified(series: str, row: Row) -> Row:
    try:
        with ws.open(path_of(series, row)) as checkpoint:
            runs.verify(checkpoint, row["name"])
        row["health"] = "ok"
    except (ws.Error, OSError) as error:
        rows.note_failure(row, error)
    return row


def finished(path: str) -> list[Row]:
    """List what has been committed, be it sound or not, without reading its data."""
    return [row for row in report(path, quick=True) if row["health"] not in ("unfinished", "set aside")]


def path_of(series: str, row: Row) -> str:
    return f"{series.rstrip('/')}/{row['name']}"


def show(found: list[Row], as_json: bool) -> int:
    status = rows.exit_code(found)
    output.emit({"ok": not status, "steps": found}) if as_json else rows.show(found)
    return status


def _run(args: argparse.Namespace) -> int:
    """List a run's steps, or a feed's versions, with time, size, new bytes, health and metrics."""
    return show(report(args.path, quick=args.quick, mirror=args.mirror), args.json)


def _options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", help="the folder or URL of a run or a feed, or a trainer's output folder")
    parser.add_argument("--quick", action="store_true", help="read the indexes alone, and not the data")
    parser.add_argument("--mirror", metavar="URL", help="also list the run's mirror, a folder or URL")


COMMAND = options.Command("ls", _run, _options, ["runs/demo --quick", "runs/demo --mirror s3://team/demo"])
