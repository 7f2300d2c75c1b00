"""Keeps to a store's limit of one change a second to each object, which GCS and R2 have."""

from __future__ import annotations

import time
from typing import Literal

Change = Literal["put", "delete"]

GAP_S = 1.05


class Pacing:
    """No address tells which store has the limit, or whether a delete counts, so the first refusal teaches that."""

    def __init__(self) -> None:
        self._limited: set[Change] = set()
        self._changed_at: dict[str, float] = {}  # of the objects that this process has changed lately, oldest first

    def _left_s(self, url: str) -> float:
        changed_at = self._changed_at.get(url)
        return 0.0 if changed_at is None else max(changed_at + GAP_S - time.monotonic(), 0.0)

    def wait_for(self, change: Change, url: str) -> None:
        if change in self._limited:
            time.sleep(self._left_s(url))

    def note_refusal(self, change: Change, url: str) -> None:
        if self._left_s(url):
            self._limited.add(change)

    def note_change(self, url: str) -> None:
        self._changed_at.pop(url, None)
        self._changed_at[url] = time.monotonic()
        for old in list(self._changed_at):
            if self._left_s(old):
                break
            self._changed_at.pop(old, None)
