"""What a reader can learn of a run and its mirror. Nothing here takes a lock or changes anything."""

from __future__ import annotations

import math
import time
from collections.abc import Collection, Iterator
from typing import NamedTuple

from warmstart.errors import warn
from warmstart.series import head
from warmstart.series.history import History, Summary
from warmstart.series.runs import RunFolder

_FIRST_PAUSE_S = 0.02
_LONGEST_PAUSE_S, _LONGEST_PAUSE_WITH_A_BUCKET_S = 0.25, 3.0


class Found(NamedTuple):
    summary: Summary
    home: RunFolder


class RunCopies:
    """The homes of a run that answer just now."""

    def __init__(self, local: RunFolder, mirror: RunFolder | None) -> None:
        self._homes = [local]
        self._has_mirror = mirror is not None
        self._history = History()  # is needed only to compare two homes
        self._strays: dict[RunFolder, Collection[int]] = {}
        self.records = [head.read_record(local)]  # they change when a step may have been saved anew
        if mirror is None:
            self._strays[local] = head.strays_in(local)
            return
        self._history, self._strays[local], _ = head.standing_of(local)
        try:
            mirror.root.check_is_mounted()
            self.records.append(head.read_record(mirror))
            history, self._strays[mirror], _ = head.standing_of(mirror)
            self._history |= history
            self._homes.append(mirror)
        except OSError as error:
            warn(f"this leaves out the mirror {mirror.root.name}, which cannot be read: {error}")

    def numbers(self) -> list[int]:
        return sorted({step for home in self._homes for step in home.numbers()})

    def find(self, step: int) -> Found | None:
        return self._best_of([Found(summary, home) for home in self._homes if (summary := home.summary_at(step))])

    def find_all(self) -> dict[int, Found]:
        copies: dict[int, list[Found]] = {}
        for home in self._homes:
            for step, summary in home.summaries(home.numbers()).items():
                copies.setdefault(step, []).append(Found(summary, home))
        return {step: found for step in sorted(copies) if (found := self._best_of(copies[step]))}

    def _best_of(self, copies: list[Found]) -> Found | None:
        """Take the latest save that is whole in one place. Of equals, the local one is first."""
        live = [copy for copy in copies if copy.summary.step not in self._strays[copy.home]]
        live = [copy for copy in live if self._history.includes(copy.summary)]
        if self._has_mirror and live and live[0].home is self._homes[0]:
            local = live[0]
            if (len(live) > 1 or local.summary.node_local) and not local.home.is_whole(local.summary):
                live.remove(local)
        return max(live, key=lambda copy: (copy.summary.time, copy.summary.revision), default=None)

    def latest(self) -> int | None:
        if not self._has_mirror:
            newest = head.head_entry(self._homes[0])
            return None if newest is None else newest.step
        while True:  # a step is pruned only after a later one has come
            numbers = self.numbers()
            found = next((step for step in reversed(numbers) if self.find(step)), None)
            if [found] == numbers[-1:] or self.numbers() == numbers:
                return found

    def set_aside_names(self) -> set[str]:
        return {entry.name for home in self._homes for entry in home.set_aside_entries()}


def follow(local: RunFolder, mirror: RunFolder | None, timeout_s: float = math.inf) -> Iterator[int]:
    """Yield each step once, oldest first. After a run has gone back, one number may stand for a new step."""
    seen: dict[int, str] = {}  # fingerprints
    signs: object = None  # that the run has gone back
    is_far = not all(home.root.can_link for home in (local, mirror) if home)
    longest_pause_s = _LONGEST_PAUSE_WITH_A_BUCKET_S if is_far else _LONGEST_PAUSE_S
    deadline, pause_s = time.monotonic() + timeout_s, _FIRST_PAUSE_S
    while True:
        homes, has_yielded = RunCopies(local, mirror), False
        signs, signs_before = (homes.records, homes.set_aside_names()), signs
        numbers = homes.numbers()
        for step in numbers:
            if step in seen and signs == signs_before:
                continue
            found = homes.find(step)  # only now, since the reader may have been busy for long
            if found is None:
                seen.pop(step, None)
            elif seen.get(step) != found.summary.fingerprint:
                seen[step], has_yielded = found.summary.fingerprint, True
                yield step
        if signs != signs_before:
            seen = {step: seen[step] for step in numbers if step in seen}
        if has_yielded:
            deadline, pause_s = time.monotonic() + timeout_s, _FIRST_PAUSE_S
        elif (left_s := deadline - time.monotonic()) > 0:
            time.sleep(min(pause_s, left_s))
            pause_s = min(2 * pause_s, longest_pause_s)
        else:
            return
