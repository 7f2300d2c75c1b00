"""What a run's steps are called, and what marks one that is being written."""

from __future__ import annotations

import re

from warmstart.stores.paths import ReadablePath

STEP_NAME = re.compile(r"step-(\d{6}|[1-9]\d{6,})")
# Without it, a folder that lacks its index has lost it, and is damage to keep and not litter to clear.
MARKER = ".unfinished"


def name_of(step: int) -> str:
    return f"step-{step:06}"


def is_named_as_step(folder: ReadablePath) -> bool:
    return STEP_NAME.fullmatch(folder.base_name) is not None
