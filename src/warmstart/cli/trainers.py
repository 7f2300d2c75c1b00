"""`ls` and `verify` of the local folders that transformers' Trainer and accelerate write."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path
from typing import Any

import warmstart as ws
from warmstart.cli import output
from warmstart.cli.rows import Row, note_failure


def has_checkpoints(path: str) -> bool:
    if not os.path.isdir(path):
        return False
    from warmstart.integrations import checking

    found = checking.numbered_in(Path(path)).values()
    return any(checking.is_checkpoint(folder) or checking.is_unfinished(folder) for folder in found)


def is_checkpoint(path: str) -> bool:
    if not os.path.isdir(path):
        return False
    from warmstart.integrations import checking

    return checking.is_checkpoint(Path(path)) or checking.is_unfinished(Path(path))


def tensor_files(path: str) -> list[str]:
    from warmstart.integrations import checking

    return [str(file) for file in checking.tensor_files(Path(path))]


def verify(path: str) -> tuple[int, bool]:
    """Give the number of files, and whether all of them have checksums."""
    from warmstart.integrations import checking

    with output.progress(os.path.basename(path)) as advance:
        return checking.verify(Path(path), progress=advance), checking.is_ours(Path(path))


def report(path: str, *, quick: bool) -> list[Row]:
    from warmstart.integrations import checking

    rows = []
    for step, folder in checking.numbered_in(Path(path)).items():
        row: Row = {"name": folder.name, "step": step, "health": "unchecked" if quick else "ok"}
        try:
            files = [file.stat() for file in folder.rglob("*") if file.is_file()]
            row["time"], row["stored_bytes"] = folder.stat().st_mtime, sum(file.st_size for file in files)
            row["metrics"] = _metrics(folder, step)
            if checking.is_unfinished(folder):
                row["health"] = "unfinished"
            elif not quick:
                verify(str(folder))
        except (ws.Error, OSError) as error:
            if not folder.exists():  # pruned while we looked
                continue
            note_failure(row, error)
        rows.append(row)
    return rows


def _metrics(folder: Path, step: int) -> dict[str, Any]:
    """Give the losses that the Trainer logged at this step. Damage is for `verify` to report."""
    with contextlib.suppress(FileNotFoundError, ValueError, TypeError, KeyError, AttributeError):
        history = json.loads((folder / "trainer_state.json").read_bytes())["log_history"]
        logged = [entry for entry in history if entry.get("step") == step]
        return {name: value for entry in logged for name, value in entry.items() if name.endswith("loss")}
    return {}
