"""`warmstart ls`, and the health of a checkpoint or of each step of a run."""

from __future__ import annotations

import datetime
import os
from typing import Any

import warmstart as ws
from warmstart import log
from warmstart.cli import output


def folders(path: str) -> dict[str, str]:
    """List a run's step folders. Anything that is not a run has none."""
    if not os.path.isdir(path) and "://" not in path:
        return {}
    try:
        run = ws.Run(path)
    except ws.UnsupportedError:  # a store that is only read, where a run stands for its newest step
        return {}
    return run.folders()


def newest(path: str) -> str:
    """Give a run's newest step, and any other path as it is."""
    committed = [name for name, status in folders(path).items() if status == "committed"]
    return f"{path.rstrip('/')}/{committed[-1]}" if committed else path


def verify(checkpoint: ws.Checkpoint, label: str) -> None:
    with output.progress(label) as advance:
        checkpoint.verify(advance)


def report(path: str, *, quick: bool) -> list[dict[str, Any]]:
    run, rows = ws.Run(path), []
    for name, status in run.folders().items():
        step = int(name.partition(".")[0].removeprefix("step-"))
        row: dict[str, Any] = {"name": name, "step": step, "health": "damaged" if status == "no index" else status}
        if status == "no index":
            row["message"] = "it has shards but no index"
        elif status == "committed":
            try:
                _examine(path, run.path(step), row, quick=quick)
            except (ws.Error, OSError) as error:
                if step not in run.steps():  # pruned while we looked
                    continue
                row.update(health="damaged" if isinstance(error, ws.CorruptError) else "unreadable", message=str(error))
        rows.append(row)
    return rows


def _examine(run: str, folder: str, row: dict[str, Any], *, quick: bool) -> None:
    from warmstart.run import housekeeping

    if (part := housekeeping.part_of(run, row["step"])) is not None:
        row.update(time=part.summary.time, metrics=part.summary.metrics())
        if not quick:
            part.verify()
        row["health"] = "this node's part"
        return
    with ws.open(folder) as checkpoint:
        row.update({key: checkpoint.details.get(key) for key in ("time", "stored_bytes", "new_bytes", "metrics")})
        if not quick:
            verify(checkpoint, row["name"])
    row["health"] = "unchecked" if quick else "ok"


def report_both(path: str, mirror: str, *, quick: bool) -> list[dict[str, Any]]:
    homes = {"local": path, "mirror": mirror}
    rows = [{**row, "home": home} for home, where in homes.items() for row in report(where, quick=quick)]
    return sorted(rows, key=lambda row: (row["step"], row["name"]))


def exit_code(rows: list[dict[str, Any]]) -> int:
    healths = {row["health"] for row in rows}
    return output.DIFFERENT if "damaged" in healths else output.UNREADABLE if "unreadable" in healths else 0


def show(rows: list[dict[str, Any]]) -> None:
    extras = [key for key in ("home", "stored_as") if any(key in row for row in rows)]
    lines = [["step", *(key.replace("_", " ") for key in extras), "time", "size", "new", "health", "metrics"]]
    for row in rows:
        when = datetime.datetime.fromtimestamp(row["time"]).strftime("%Y-%m-%d %H:%M:%S") if row.get("time") else ""
        sizes = ["" if row.get(key) is None else log.size(row[key]) for key in ("stored_bytes", "new_bytes")]
        metrics = [
            f"{key}={x:.6g}" if isinstance(x, float) else f"{key}={x}" for key, x in (row.get("metrics") or {}).items()
        ]
        lines.append(
            [row["name"], *(row.get(key, "") for key in extras), when, *sizes, row["health"], " ".join(metrics)]
        )
    output.table(lines)
    for row in rows:
        if "message" in row:
            output.say(f"{row['name']}: {row['message']}")
