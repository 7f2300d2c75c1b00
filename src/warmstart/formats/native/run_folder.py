"""The steps in a run's folder, as anyone may list them while a writer is at work."""

from __future__ import annotations

import re
from collections.abc import Mapping

from warmstart.formats.native.folder_index import INDEX_NAME, SHARD_NAME
from warmstart.stores.draft import DRAFT_SUFFIX
from warmstart.stores.paths import Listed, ReadablePath

STEP_NAME = re.compile(r"step-(\d{6}|[1-9]\d{6,})")
# Without it, a folder that lacks its index has lost it, and is damage to keep and not litter to clear.
MARKER = ".unfinished"
COMMITTED, UNFINISHED, NO_INDEX, SET_ASIDE = "committed", "unfinished", "no index", "set aside"


def name_of(step: int) -> str:
    return f"step-{step:06}"


def is_named_as_step(folder: ReadablePath) -> bool:
    return STEP_NAME.fullmatch(folder.base_name) is not None


def numbers(run: ReadablePath) -> list[int]:
    names = [name for name, entry in run.entries().items() if entry.is_folder or entry.is_broken_link]
    return sorted(int(match[1]) for name in names if (match := STEP_NAME.fullmatch(name)))


def status(step: ReadablePath) -> str | None:
    """Tell what a step's folder holds. None is nothing of ours."""
    if step.child(INDEX_NAME).is_file():
        return COMMITTED
    if step.is_link() and not step.is_folder():
        return NO_INDEX
    found = _status_of(step.entries())
    # A listing is not one instant: it can miss the index that goes and the marker that comes.
    return _status_of(step.entries()) if found == NO_INDEX else found


def _status_of(names: Mapping[str, Listed]) -> str | None:
    if INDEX_NAME in names:
        return NO_INDEX if names[INDEX_NAME].is_broken_link else COMMITTED
    if MARKER in names or all(name.endswith(DRAFT_SUFFIX) for name in names):
        return UNFINISHED
    return NO_INDEX if any(map(SHARD_NAME.fullmatch, names)) else None


def statuses(run: ReadablePath) -> dict[int, str]:
    """Give each step's status, oldest first, including a step at least as new as any committed before the call.

    A step is pruned only after a later one is committed. So steps are looked at in order, and then any that have
    appeared meanwhile.
    """
    found = {step: status(run.child(name_of(step))) for step in numbers(run)}
    while appeared := [step for step in numbers(run) if step not in found]:
        found.update({step: status(run.child(name_of(step))) for step in appeared})
        if any(found[step] == COMMITTED for step in appeared):
            break
    return {step: kind for step, kind in sorted(found.items()) if kind is not None}


def newest(run: ReadablePath) -> int | None:
    for step in numbers(run)[-1:]:
        if run.child(name_of(step)).child(INDEX_NAME).is_file():  # the usual case, with no look at the older ones
            return step
    return max((step for step, kind in statuses(run).items() if kind == COMMITTED), default=None)
