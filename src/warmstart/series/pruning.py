"""Removes the checkpoints that a policy does not keep, for the job that writes a series."""

from __future__ import annotations

import contextlib
import heapq
import itertools
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from warmstart import log
from warmstart.engine.finite import count_not_finite
from warmstart.errors import CorruptError, Error
from warmstart.formats.native.run_folder import name_of
from warmstart.keep import Policy
from warmstart.series import links
from warmstart.series.editing import WritableSeries
from warmstart.series.kinds import COMMITTED, FEED
from warmstart.series.ledger import Ledger, last_finite
from warmstart.series.opening import Opened
from warmstart.series.runs import RunFolder
from warmstart.stores.paths import ReadablePath

_MOST_CHECKED = 16


def count_not_finite_in(place: ReadablePath) -> int | None:
    with contextlib.suppress(OSError, Error), Opened(place) as index:
        return count_not_finite(index)
    return None


def remove(series: WritableSeries, name: str, nbytes: int) -> bool:
    """False: it cannot be removed, which has been reported."""
    started = time.monotonic()
    with series.passing_over(name, "removed"):
        series.remove(name)
        log.done("prune", f"of {series.root.child(name).name}", nbytes, time.monotonic() - started)
        return True
    return False


def rotate(series: WritableSeries, oldest_first: Sequence[str], limit: int, spared: Collection[str]) -> None:
    """Leave as many checkpoints as a trainer's own limit allows, and beyond that the newest with finite weights."""
    unwanted = [name for name in oldest_first if name not in spared][: max(0, len(oldest_first) - limit)]
    counts = [series.kind.not_finite(series.root.child(name)) for name in oldest_first] if unwanted else []
    finite = {oldest_first[at] for at in last_finite(reversed(list(enumerate(counts))))}
    for name in unwanted:
        if name not in finite:
            remove(series, name, 0)


class Pruner:
    """Prunes for the one writer of a series, who tells the ledger of each step, so that the folder is not listed."""

    def __init__(self, series: WritableSeries, policy: Policy | None, name_of: Callable[[int], str] = name_of) -> None:
        self._series, self._name_of = series, name_of
        self.ledger = Ledger(policy, count=(lambda step: None) if series.kind is FEED else self._count)
        self._stuck: dict[int, None] = {}  # the steps that could not be removed, in the order of their next tries

    def _count(self, step: int) -> int | None:
        return count_not_finite_in(self._series.root.child(self._name_of(step)))

    def unwanted(self, spared: Collection[int] = ()) -> list[int]:
        """A step that someone has deleted by hand must not cost another its place."""
        while unwanted := self.ledger.unwanted(spared):
            winners = heapq.nsmallest(_MOST_CHECKED, self.ledger.winners)
            gone = [step for step in winners if self._series.status_of(self._name_of(step)) != COMMITTED]
            if not gone:
                break
            for step in gone:
                self.ledger.drop(step)
        return unwanted

    def remove(self, steps: Sequence[int]) -> list[int]:
        """Give those that have gone. Of those that have failed before, only one is tried unless it now works."""
        fresh = [step for step in steps if step not in self._stuck]
        unwanted = set(steps)
        self._stuck = {step: None for step in self._stuck if step in unwanted}
        removed = list(itertools.takewhile(self._remove, list(self._stuck)))
        return removed + list(filter(self._remove, fresh))

    def _remove(self, step: int) -> bool:
        self._stuck.pop(step, None)
        if has_gone := remove(self._series, self._name_of(step), self.ledger.summaries[step].nbytes):
            self.ledger.drop(step)
        else:
            self._stuck[step] = None
        return has_gone


@contextlib.contextmanager
def keeping_two_copies(steps: RunFolder, newest_first: Iterable[int], leaving: Sequence[int]) -> Iterator[None]:
    """Around a removal, see that the shards which the newest step shares with those that stay exist twice."""
    staying = list(itertools.islice((step for step in newest_first if step not in leaving), links.LOOKED_AT))
    shards = {}
    if steps.root.can_link and len(staying) > 1:
        with steps.passing_over("a shared shard", "stored a second time"):
            shards = links.double(steps, staying, leaving)
    yield
    with steps.passing_over("a shared shard", "stored a second time", also=CorruptError):
        links.write_again(shards)  # only now, since it needs room
