"""One row of a listing: a run's step, a feed's version or a trainer's checkpoint. `--json` prints it as it is."""

from __future__ import annotations

import datetime
from typing import Any, TypedDict

import warmstart as ws
from warmstart import log
from warmstart.cli import output

NOT_FINITE = "not finite"


class _Always(TypedDict):
    name: str
    step: int
    health: str


class Row(_Always, total=False):
    home: str
    stored_as: str
    time: float | None
    stored_bytes: int | None
    new_bytes: int | None
    metrics: dict[str, Any] | None
    message: str
    not_finite: dict[str, dict[str, int]]


def note_failure(row: Row, error: Exception) -> None:
    row["health"] = "damaged" if isinstance(error, ws.CorruptError) else "unreadable"
    row["message"] = str(error)


def exit_code(rows: list[Row]) -> int:
    healths = {row["health"] for row in rows}
    if healths & {"damaged", NOT_FINITE}:
        return output.DIFFERENT
    return output.UNREADABLE if "unreadable" in healths else 0


def show(rows: list[Row]) -> None:
    extras = [key for key in ("home", "stored_as") if any(key in row for row in rows)]
    lines = [["step", *(key.replace("_", " ") for key in extras), "time", "size", "new", "health", "metrics"]]
    for row in rows:
        time = row.get("time")
        when = datetime.datetime.fromtimestamp(time).strftime("%Y-%m-%d %H:%M:%S") if time else ""
        sizes = ["" if size is None else log.size(size) for size in (row.get("stored_bytes"), row.get("new_bytes"))]
        metrics = " ".join(f"{key}={_brief(value)}" for key, value in (row.get("metrics") or {}).items())
        lines.append([row["name"], *(str(row.get(key, "")) for key in extras), when, *sizes, row["health"], metrics])
    output.table(lines)
    for row in rows:
        if "message" in row:
            output.say(f"{row['name']}: {row['message']}")


def _brief(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)
