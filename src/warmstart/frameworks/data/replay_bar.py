"""Shows how far a long replay has come: as a bar on a terminal, and as a line now and then anywhere else."""

from __future__ import annotations

import sys
import time
from typing import Any

from warmstart import log
from warmstart.core.job import rank_in_job
from warmstart.errors import printable

PATIENCE_S = 2.0
_BETWEEN_LINES_S = 30.0


class ReplayBar:
    def __init__(self, name: str, total: int) -> None:
        self._label, self._total, self._done = f"warmstart: replaying {printable(name)}", total, 0
        self._due = time.monotonic() + PATIENCE_S
        self._bar: Any = None

    def advance(self, count: int) -> None:
        self._done += count
        if not count or rank_in_job():
            return
        if self._bar is None and self._done < self._total and time.monotonic() >= self._due:
            self._show()
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=self._done)
        if self._done >= self._total:
            self.__exit__()

    def _show(self) -> None:
        if not sys.stderr.isatty():
            log.logger.warning("%s to its saved position: %d of %d", self._label, self._done, self._total)
            self._due = time.monotonic() + _BETWEEN_LINES_S
            return
        from rich.console import Console
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

        columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn())
        self._bar = Progress(*columns, TimeRemainingColumn(), console=Console(stderr=True), redirect_stdout=False)
        self._bar.add_task(self._label, total=self._total, completed=self._done)
        self._bar.start()

    def __enter__(self) -> ReplayBar:
        return self

    def __exit__(self, *details: object) -> None:
        bar, self._bar = self._bar, None
        if bar is not None:
            bar.stop()
