"""Other tools' numbered checkpoints in a local folder: Orbax's and DeepSpeed's folders, and Lightning's files."""

from __future__ import annotations

import os
import re

from warmstart.cli.rows import Row

_FOLDER = re.compile(r"(?:(?:global_)?step|checkpoint|ckpt)?[_-]?(\d{1,18})")
_LIGHTNING = [re.compile(rf".*\b{counter}=(\d{{1,18}})\b.*\.ckpt") for counter in ("step", "epoch")]


def report(path: str) -> list[Row]:
    """List them oldest first, unchecked. A folder that has weights of its own is one checkpoint, and gives none."""
    if not os.path.isdir(path):
        return []
    with os.scandir(path) as listed:
        entries = list(listed)
    if any(entry.name.endswith((".safetensors", ".index.json", "_METADATA")) for entry in entries):
        return []
    kinds = [(_FOLDER, [entry for entry in entries if entry.is_dir()]), *((each, entries) for each in _LIGHTNING)]
    for pattern, candidates in kinds:
        matches = [match for entry in candidates if (match := pattern.fullmatch(entry.name))]
        if matches:
            rows = [Row(name=match[0], step=int(match[1]), health="unchecked") for match in matches]
            return sorted(rows, key=lambda row: (row["step"], len(row["name"]), row["name"]))
    return []
