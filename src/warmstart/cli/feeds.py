"""`ls` and `verify` of a feed."""

from __future__ import annotations

import os

from warmstart.cli import output
from warmstart.cli.rows import Row


def is_feed(path: str) -> bool:
    if not os.path.isdir(path) and "://" not in path:
        return False
    from warmstart.feed import checking

    return checking.is_feed(path)


def report(path: str, *, quick: bool) -> list[Row]:
    from warmstart.feed import checking

    rows = []
    with output.progress("verifying") as advance:
        for found in checking.survey(path, reads_data=not quick, advance=advance):
            row: Row = {"name": f"version-{found.version:06}", "step": found.version, "health": "unfinished"}
            if found.stored:
                row["stored_as"] = " and ".join("delta" if each.form.is_delta else "full" for each in found.stored)
                row["time"] = found.stored[0].manifest.time
                row["stored_bytes"] = sum(each.nbytes for each in found.stored)
                row["health"] = "unchecked" if quick else "ok"
            if found.faults:
                row["health"], row["message"] = "damaged", " ".join(found.faults)
            rows.append(row)
    return rows
