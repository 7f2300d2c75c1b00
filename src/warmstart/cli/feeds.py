"""`ls` and `verify` of a feed."""

from __future__ import annotations

import os
from typing import Any

from warmstart.cli import output


def is_feed(path: str) -> bool:
    if not os.path.isdir(path) and "://" not in path:
        return False
    from warmstart.feed import checking

    return checking.is_feed(path)


def report(path: str, *, quick: bool) -> list[dict[str, Any]]:
    from warmstart.feed import checking

    rows = []
    with output.progress("verifying") as advance:
        for found in checking.survey(path, reads_data=not quick, advance=advance):
            row: dict[str, Any] = {"name": f"version-{found.version:06}", "step": found.version, "health": "unfinished"}
            if found.stored:
                row["stored_as"] = " and ".join("delta" if each.form.is_delta else "full" for each in found.stored)
                row.update(time=found.stored[0].manifest.time, stored_bytes=sum(each.nbytes for each in found.stored))
                row["health"] = "unchecked" if quick else "ok"
            if found.faults:
                row.update(health="damaged", message=" ".join(found.faults))
            rows.append(row)
    return rows
