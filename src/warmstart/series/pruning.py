"""Removes the checkpoints that a policy does not keep: for the job that writes a series, or from outside any job."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from warmstart import log
from warmstart.errors import CorruptError, FormatError
from warmstart.formats.contracts import listing_of
from warmstart.formats.native.run_folder import MARKER, name_of
from warmstart.keep import Policy
from warmstart.series import recorded
from warmstart.series.editing import WritableSeries
from warmstart.series.health import Examiner
from warmstart.series.history import Ledger
from warmstart.series.kinds import COMMITTED, UNFINISHED
from warmstart.series.locking import RunLock
from warmstart.series.runs import RunFolder
from warmstart.series.series import Entry, Series
from warmstart.stores import locate
from warmstart.stores.locks import Lock

_MOST_CHECKED = 16
Spared = Callable[[Ledger], Collection[int]]


def remove(series: WritableSeries, name: str, nbytes: int, lock: Lock | None = None) -> None:
    started = time.monotonic()
    if lock is not None:
        lock.check()
    series.remove(name)
    log.done("prune", f"of {series.root.child(name).name}", nbytes, time.monotonic() - started)


def rotate(series: WritableSeries, oldest_first: Sequence[str], limit: int, spared: Collection[str]) -> None:
    """Leave as many checkpoints as a trainer's own limit allows."""
    for name in [name for name in oldest_first if name not in spared][: max(0, len(oldest_first) - limit)]:
        remove(series, name, 0)


class Pruner:
    """Lists a run's folder once. After that it goes by what the writer has done, since nobody else may write there."""

    def __init__(self, steps: RunFolder, policy: Policy) -> None:
        self._steps, self._policy = steps, policy
        self._ledger: Ledger | None = None

    def forget(self) -> None:
        self._ledger = None

    def prune(self, added: Collection[int], lock: Lock, spared: Spared) -> None:
        ledger, self._ledger = self._ledger, None  # a failure leaves it to be listed again
        unread = self._steps.numbers() if ledger is None else added
        ledger = ledger or Ledger()
        for summary in self._steps.summaries(unread).values():
            ledger.add(summary)
        self.prune_from(ledger, lock, spared(ledger))
        self._ledger = ledger

    def prune_from(self, ledger: Ledger, lock: Lock, spared: Collection[int]) -> None:
        while unwanted := ledger.unwanted(self._policy, spared):
            # A step that someone has deleted by hand must not cost another its place.
            winners = sorted(ledger.winners_of(self._policy) - {max(ledger.summaries)})[:_MOST_CHECKED]
            gone = [step for step in winners if not self._steps.index(step).is_file()]
            if not gone:
                break
            for step in gone:
                ledger.drop(step)
        for step in unwanted:
            remove(self._steps, name_of(step), ledger.summaries[step].nbytes, lock)
            ledger.drop(step)


class Pruning(NamedTuple):
    removed: dict[Entry, int]  # with the size of each, some of which other steps may share
    kept: list[Entry]
    needed: list[Entry]  # are kept in the place of others, and so must be sound


def prune(listed: Series, policy: Policy, *, dry_run: bool) -> Pruning:
    """Never remove the newest, nor what the series' own tool holds on to, nor any in favour of a damaged one."""
    if listed.is_a_guess(listed.named()):
        raise FormatError(
            f"nothing was pruned, because the names in {listed.root.name} do not say that their numbers are steps, as "
            "step-100 or epoch_3.pt would. They may be parts of one model."
        )
    series = WritableSeries(locate.folder_of(listed.root), listed.kind)
    lock = RunLock(series.root, advice="Wait for that job to end, or give it `keep`.")
    is_locked = series.kind.is_ours and not dry_run
    with contextlib.ExitStack() as held:
        if is_locked:
            held.callback(lock.release)
            lock.take()
        plan = plan_pruning(series, policy)
        if dry_run:
            return plan
        for entry in plan.needed if plan.removed else ():
            _check_is_sound(series, entry)
        for entry, nbytes in plan.removed.items():
            remove(series, entry.name, nbytes, lock.held if is_locked else None)
    return plan


def _check_is_sound(series: Series, entry: Entry) -> None:
    found = Examiner(series, reads_data=True).examine(entry, is_newest=True)
    if why := "it has gone." if found is None else found.message:
        raise CorruptError(
            f"nothing was pruned, because {entry.name}, which would be kept, is damaged, and another step may be "
            f"needed in its place: {why} Move it out of the run first."
        )


def plan_pruning(series: WritableSeries, policy: Policy) -> Pruning:
    """Each family is judged by itself. The entries of one step stay or go together."""
    entries = series.having(COMMITTED)
    summaries = {entry: summary for entry in entries if (summary := series.summary_of(entry))}
    spared = _held_on_to(series, entries)
    plan = Pruning({}, [], [])
    for family in dict.fromkeys(entry.family for entry in summaries):
        members = [entry for entry in summaries if entry.family == family]
        ledger = Ledger(sorted((summaries[entry] for entry in members), key=lambda each: len(each.metrics())))
        newest = sorted(ledger.summaries)[-1:]
        order = ledger.unwanted(policy, [*newest, *(entry.step for entry in members if entry.name in spared)])
        places = {step: at for at, step in enumerate(order)}
        unwanted = sorted((entry for entry in members if entry.step in places), key=lambda entry: places[entry.step])
        plan.removed.update({entry: summaries[entry].nbytes for entry in unwanted})
        needed = {*newest, *ledger.winners_of(policy)}
        plan.needed.extend(entry for entry in reversed(members) if entry.step in needed)
    plan.kept.extend(entry for entry in summaries if entry not in plan.removed)
    for entry in () if series.kind.is_ours else series.having(UNFINISHED):
        if series.root.child(entry.name).child(MARKER).is_file():  # an earlier pruning was cut short
            plan.removed[entry] = 0
    return plan


def _held_on_to(series: WritableSeries, entries: list[Entry]) -> set[str]:
    """Name what the tool records as its best or latest, what a link leads into, what was named by hand, and what
    another training has left there."""
    folder = listing_of(series.root)
    newest = [entry for entry in entries if entry.step == entries[-1].step]
    names = {name for entry in newest for name in series.kind.best(series.root.child(entry.name))}
    pointers = {*([] if series.kind.is_ours else recorded.pointers(folder).values())}
    names.update(entry.name for entry in entries if pointers & {entry.name, str(entry.step)})
    names.update(
        entry.name for entry in entries if entry.name.startswith("last") or not any(map(str.isdecimal, entry.name))
    )
    places = {entry.name: series.root.child(entry.name) for entry in entries}
    names.update(name for name in places if series.kind.descends(places[entries[-1].name], places[name]) is False)
    root = f"{series.root.identity()}/"
    targets = [place.identity() for place in map(series.root.child, folder.entries) if place.is_link()]
    return names | {target.removeprefix(root).partition("/")[0] for target in targets if target.startswith(root)}
