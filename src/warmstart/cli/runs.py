"""A run's steps, and the health of each."""

from __future__ import annotations

import os

import warmstart as ws
from warmstart.cli import output
from warmstart.cli.rows import Row, note_failure

NODES_PART = "this node's part"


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


def report(path: str, *, quick: bool) -> list[Row]:
    run, rows = ws.Run(path), []
    for name, status in run.folders().items():
        step = int(name.partition(".")[0].removeprefix("step-"))
        row: Row = {"name": name, "step": step, "health": "damaged" if status == "no index" else status}
        if status == "no index":
            row["message"] = "it has shards but no index"
        elif status == "committed":
            try:
                _examine(path, run.path(step), row, quick=quick)
            except (ws.Error, OSError) as error:
                if step not in run.steps():  # pruned while we looked
                    continue
                note_failure(row, error)
        rows.append(row)
    return rows


def _examine(run: str, folder: str, row: Row, *, quick: bool) -> None:
    from warmstart.run import housekeeping

    if (part := housekeeping.part_of(run, row["step"])) is not None:
        row["time"], row["metrics"] = part.summary.time, part.summary.metrics()
        if not quick:
            part.verify()
        row["health"] = NODES_PART
        return
    with ws.open(folder) as checkpoint:
        details = checkpoint.details
        row["time"], row["metrics"] = details.get("time"), details.get("metrics")
        row["stored_bytes"], row["new_bytes"] = details.get("stored_bytes"), details.get("new_bytes")
        if not quick:
            verify(checkpoint, row["name"])
    row["health"] = "unchecked" if quick else "ok"


def report_both(path: str, mirror: str, *, quick: bool) -> list[Row]:
    homes = {"local": path, "mirror": mirror}
    rows: list[Row] = [{**row, "home": home} for home, where in homes.items() for row in report(where, quick=quick)]
    return sorted(rows, key=lambda row: (row["step"], row["name"]))
