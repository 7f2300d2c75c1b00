"""`warmstart ls`, and the rows that it shares with `verify`."""

from __future__ import annotations

import argparse
import dataclasses
import datetime
from typing import Any, TypedDict

from warmstart import log
from warmstart.cli import options, output, sources
from warmstart.errors import warn
from warmstart.series import choosing, forks, memory_folder, timesheet
from warmstart.series.health import DAMAGED, Examiner, Health
from warmstart.series.history import Summary
from warmstart.series.kinds import RUN, UNREADABLE
from warmstart.series.memory_listing import snapshots_in
from warmstart.series.series import Series
from warmstart.series.timesheet import Timesheet

NOT_FINITE = "not finite"


class _Always(TypedDict):
    name: str
    step: int
    health: str


class Row(_Always, total=False):
    """`--json` prints it as it is."""

    home: str
    stored_as: str
    time: float | None
    stored_bytes: int | None
    new_bytes: int | None
    metrics: dict[str, Any] | None
    message: str
    not_finite: dict[str, dict[str, int]]


def survey(series: Series, *, quick: bool) -> list[Health]:
    with output.progress("verifying") as advance:
        return list(Examiner(series, reads_data=not quick, progress=advance).survey())


def row_of(found: Health) -> Row:
    row = Row(name=found.entry.name, step=found.entry.step, health=found.health)
    if (summary := found.summary) is not None and summary.time:
        row["time"], row["metrics"] = summary.time, summary.metrics()
        row["stored_bytes"], row["new_bytes"] = summary.nbytes, summary.new_bytes
    if found.stored_as:
        row["stored_as"] = found.stored_as
    if found.message:
        row["message"] = found.message
    return row


def exit_code(rows: list[Row]) -> int:
    healths = {row["health"] for row in rows}
    if healths & {DAMAGED, NOT_FINITE}:
        return output.DIFFERENT
    return output.UNREADABLE if UNREADABLE in healths else 0


def show(rows: list[Row], as_json: bool = False, **more: object) -> int:
    if as_json:
        output.emit({"ok": not exit_code(rows), "steps": rows, **more})
        return exit_code(rows)
    extras = [key for key in ("home", "stored_as") if any(key in row for row in rows)]
    lines = [["step", *(key.replace("_", " ") for key in extras), "time", "size", "new", "health", "metrics"]]
    for row in rows:
        time = row.get("time")
        when = _clock(time) if time else ""
        sizes = ["" if size is None else log.size(size) for size in (row.get("stored_bytes"), row.get("new_bytes"))]
        metrics = " ".join(f"{key}={_brief(value)}" for key, value in (row.get("metrics") or {}).items())
        lines.append([row["name"], *(str(row.get(key, "")) for key in extras), when, *sizes, row["health"], metrics])
    output.table(lines)
    for row in rows:
        if "message" in row:
            output.say(f"{row['name']}: {row['message']}")
    return exit_code(rows)


def _clock(time: float) -> str:
    return datetime.datetime.fromtimestamp(time).strftime("%Y-%m-%d %H:%M:%S")


def _show_with_history(rows: list[Row], homes: list[Series], snapshots: list[Summary], as_json: bool) -> int:
    head, branches = forks.head_and_branches(homes)
    steps = [*filter(None, [head]), *snapshots]
    sheet = timesheet.newest_sheet([timesheet.sheet_in(home.root) for home in homes], steps)
    has_finished = head is not None and head.finished
    about = {"head": head and head.step, "finished": has_finished, "forks": list(map(dataclasses.asdict, branches))}
    status = show(rows, as_json, **about, time=sheet and _time_spent(sheet))
    if sheet is not None and sheet.total_s > 0 and not as_json:
        output.say(_time_told(sheet))
    for branch in () if as_json else branches:
        where = "another history" if branch.after_step is None else f"fork after step {branch.after_step}"
        when = "" if branch.time is None else f", {_clock(branch.time)}"
        output.say(f"{where}{when}" + (f": left behind {', '.join(branch.left_behind)}" if branch.left_behind else ""))
    remark = ", at which the run has finished" if has_finished else ""
    if head is not None and head.is_partial:
        remark = ", which is partial, so that a resume passes over it"
    if head is not None and (branches or remark) and not as_json:
        output.say(f"head: step {head.step}{remark}")
    return status


def _time_spent(sheet: Timesheet) -> dict[str, float]:
    names = ("restarts", "redone_steps", "total_s", "training_s", "saving_s", "redone_s", "restarting_s")
    share = sheet.training_s / sheet.total_s if sheet.total_s > 0 else 1.0
    return {**{name: getattr(sheet, name) for name in names}, "training_share": share}


def _time_told(sheet: Timesheet) -> str:
    restarts = f"{sheet.restarts} restart{'s' * (sheet.restarts != 1)}"
    redone = f"{sheet.redone_steps} step{'s' * (sheet.redone_steps != 1)} redone"
    parts = {
        "training": sheet.training_s,
        "saving": sheet.saving_s,
        "redone": sheet.redone_s,
        "restarting": sheet.restarting_s,
    }
    shares = ", ".join(f"{seconds / sheet.total_s:.1%} {name}" for name, seconds in parts.items() if seconds)
    return f"{restarts}, {redone}. Of {log.duration(sheet.total_s)}: {shares}"


def _brief(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _run(args: argparse.Namespace) -> int:
    """List the steps of a run, a feed or another tool's folder, with time, size, new bytes, health and metrics.
    Of a run, also show its snapshots in this machine's memory, its forks, and where its time has gone."""
    far = None if args.mirror is None else choosing.series_at(args.mirror)
    near = sources.run_in_memory(args.path) or (sources.series_at if far is None else choosing.series_at)(args.path)
    if args.mirror is not None and far is None:
        warn(f"the mirror {output.shown(args.mirror)} has no steps, or is not there.")
    rows: list[Row] = []
    for home, series in (("local", near), ("mirror", far)):
        found = survey(series, quick=args.quick) if series else []
        counts = {each.entry: each.summary.not_finite or 0 for each in found if each.summary is not None}
        fewest = min(counts.values(), default=0)
        for each in found:
            row = row_of(each)
            if counts.get(each.entry, 0) > fewest:
                row.setdefault("message", "some of its tensors have turned to NaN or infinity")
            rows.append(row if args.mirror is None else {**row, "home": home})
    runs = [series for series in (near, far) if series is not None and series.kind is RUN]
    folder = memory_folder.folder_for(near.root) if near in runs and near else None
    snapshots = list(snapshots_in(folder, runs, reads_data=not args.quick)) if folder else []
    if snapshots:
        rows = [{"home": "local", **row} for row in rows]
        rows += [{**row_of(each), "home": "memory"} for each in snapshots]
    if snapshots or args.mirror is not None:
        rows.sort(key=lambda row: (row["step"], row["name"]))
    summaries = [each.summary for each in snapshots if each.summary]
    return _show_with_history(rows, runs, summaries, args.json) if runs else show(rows, args.json)


def _options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", help=options.SERIES)
    parser.add_argument("--quick", action="store_true", help="read the indexes alone, and not the data")
    parser.add_argument("--mirror", metavar="URL", help="also list the run's mirror, a folder or URL")


COMMAND = options.Command("ls", _run, _options, ["runs/demo --quick", "runs/demo --mirror s3://team/demo"])
