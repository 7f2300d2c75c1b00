"""A run's folder: which steps it holds, and how one is begun, set aside and removed without risk."""

from __future__ import annotations

import contextlib
from typing import Any

from warmstart.errors import Error, parsing
from warmstart.formats.native import folder_index
from warmstart.formats.native.folder import metrics_of, plain_values
from warmstart.formats.native.folder_index import INDEX_NAME, SHARD_NAME
from warmstart.formats.opening import STEP_NAME
from warmstart.model.tree import unused_name
from warmstart.stores.draft import DRAFT_SUFFIX
from warmstart.stores.paths import StorePath

# Without it, a folder that lacks its index has lost it, and is damage to keep and not litter to clear.
MARKER = ".unfinished"
COMMITTED, UNFINISHED, NO_INDEX, SET_ASIDE = "committed", "unfinished", "no index", "set aside"


def name_of(step: int) -> str:
    return f"step-{step:06}"


class Steps:
    def __init__(self, root: StorePath) -> None:
        self.root = root
        self._metrics: dict[int, dict[str, Any]] = {}

    def folder(self, step: int) -> StorePath:
        return self.root.child(name_of(step))

    def numbers(self) -> list[int]:
        entries = self.root.entries().items()
        return sorted(
            int(match[1]) for name, entry in entries if entry.is_folder and (match := STEP_NAME.fullmatch(name))
        )

    def status(self, step: int) -> str | None:
        """Tell what a step's folder holds. None is nothing of ours."""
        names = self.folder(step).entries().keys()
        if INDEX_NAME in names:
            return COMMITTED
        if MARKER in names or all(name.endswith(DRAFT_SUFFIX) for name in names):
            return UNFINISHED
        return NO_INDEX if any(map(SHARD_NAME.fullmatch, names)) else None

    def having(self, *statuses: str) -> list[int]:
        return [step for step in self.numbers() if self.status(step) in statuses]

    def survey(self) -> dict[str, str]:
        found = {name_of(step): status for step in self.numbers() if (status := self.status(step))}
        aside = [name for name in self.root.entries() if "." in name and STEP_NAME.fullmatch(name.partition(".")[0])]
        return found | dict.fromkeys(sorted(aside), SET_ASIDE)

    def metrics(self) -> dict[int, dict[str, Any]]:
        """Give the metrics of the steps that we wrote and can read, which are the only ones ever pruned."""
        numbers = self.numbers()
        for step in numbers:
            if step not in self._metrics:
                place = self.folder(step).child(INDEX_NAME)
                with contextlib.suppress(FileNotFoundError, Error), parsing(place.name, "the metrics"):
                    manifest = folder_index.read(place).manifest
                    if manifest is not None and manifest.step == step:
                        self._metrics[step] = metrics_of(manifest)
        return {step: self._metrics[step] for step in numbers if step in self._metrics}

    def config(self, step: int) -> Any:
        """Give the config that a step records, or None."""
        place = self.folder(step).child(INDEX_NAME)
        with parsing(place.name, "the config"):
            manifest = folder_index.read(place).manifest
            return plain_values(manifest.config) if manifest is not None and manifest.config else None

    def begin(self, step: int) -> None:
        self._metrics.pop(step, None)
        self.folder(step).make_folder()
        self.folder(step).child(MARKER).write(b"")

    def end(self, step: int) -> None:
        with contextlib.suppress(OSError):  # beside an index, the marker means nothing
            self.folder(step).child(MARKER).remove()

    def abandon(self, step: int) -> None:
        """Clear a failed save. If it got as far as the index, that may not be durable, so the marker stays."""
        with contextlib.suppress(OSError):
            if self.status(step) == UNFINISHED:
                self._clear(step)

    def set_aside(self, step: int, reason: str) -> str:
        self._metrics.pop(step, None)
        name = unused_name(f"{name_of(step)}.{reason}", self.root.entries())
        self.folder(step).move_folder(self.root.child(name))
        return name

    def remove(self, step: int) -> None:
        """The index goes first, and durably, so that no crash leaves a step that looks whole and is not."""
        folder = self.folder(step)
        self.begin(step)
        folder.child(INDEX_NAME).remove()
        folder.flush_folder()
        self._clear(step)

    def clear_unfinished(self) -> None:
        for step in self.having(UNFINISHED):
            self._clear(step)

    def _clear(self, step: int) -> None:
        folder = self.folder(step)
        names = folder.entries()
        for name in filter(SHARD_NAME.fullmatch, names):
            folder.child(name).remove()
        if MARKER in names:
            folder.flush_folder()  # or shards could outlive the marker that explains them
        folder.clear_drafts()
        folder.child(MARKER).remove()
        folder.remove_folder()
