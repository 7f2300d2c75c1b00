"""`warmstart prune`: plans what stays in a series of any kind, and why, and removes the rest."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

from warmstart.errors import NO_ROOM, CorruptError, FormatError
from warmstart.formats.contracts import listing_of
from warmstart.formats.native.run_folder import MARKER
from warmstart.keep import Policy
from warmstart.series import head, memory_folder, recorded
from warmstart.series.editing import WritableSeries
from warmstart.series.health import Examiner
from warmstart.series.history import Summary
from warmstart.series.kinds import COMMITTED, RUN, UNFINISHED, UNREADABLE
from warmstart.series.ledger import Ledger
from warmstart.series.locking import RunLock
from warmstart.series.pruning import count_not_finite_in, keeping_two_copies, remove
from warmstart.series.runs import RunFolder
from warmstart.series.series import Entry, Series
from warmstart.stores import locate

_ANOTHER_HISTORY, _GOES_WITH = "of another history", "another that stays needs it, or is of the same step"


class Pruning(NamedTuple):
    removed: dict[Entry, int]  # with the size of each, some of which other steps may share
    kept: dict[Entry, list[str]]  # with the reasons
    needed: list[Entry]  # are kept in the place of others, and so must be sound
    stuck: list[Entry]  # could not be removed
    memory_bytes: int = 0  # of the run's snapshots on this machine, which go too


def prune(listed: Series, policy: Policy, *, dry_run: bool) -> Pruning:
    """Never remove the newest, nor what the series' own tool holds on to, nor any in favour of a damaged one."""
    if listed.is_a_guess(listed.named()):
        raise FormatError(
            f"nothing was pruned, because the names in {listed.root.name} do not say that their numbers are steps, as "
            "step-100 or epoch_3.pt would. They may be parts of one model."
        )
    root = locate.folder_of(listed.root)
    series = RunFolder(root) if listed.kind is RUN else WritableSeries(root, listed.kind)
    folders = memory_folder.folders_at(root)
    memory_bytes = sum(folder.nbytes() for folder in folders)
    if dry_run:
        return plan_pruning(series, policy)._replace(memory_bytes=memory_bytes)
    if folders and not root.is_folder():  # the run has been deleted
        memory_folder.clear_orphans(root)
        return Pruning({}, {}, [], [], memory_bytes)
    with contextlib.closing(_PrunersLock(series)):
        plan = plan_pruning(series, policy)
        for entry in plan.needed if plan.removed else ():
            _check_is_sound(series, entry)
        with contextlib.ExitStack() as around:
            if isinstance(series, RunFolder) and plan.removed:
                staying = [entry.step for entry in reversed(plan.kept) if _ANOTHER_HISTORY not in plan.kept[entry]]
                around.enter_context(keeping_two_copies(series, staying, [entry.step for entry in plan.removed]))
            plan.stuck.extend(entry for entry, size in plan.removed.items() if not remove(series, entry.name, size))
        for folder in folders:
            folder.free()
            root.child(memory_folder.TOKEN_NAME).remove()
    for entry in plan.stuck:
        del plan.removed[entry]
        plan.kept[entry] = ["it cannot be removed"]
    return plan._replace(memory_bytes=memory_bytes)


class _PrunersLock:
    """Where there is no room to make the lock, no job holds it. It is then taken as soon as there is."""

    def __init__(self, series: WritableSeries) -> None:
        self._lock = RunLock(series.root, advice="Wait for that job to end, or give it `keep`.")
        if series.kind.is_ours:
            series.check_lock = self._check
            self._check()

    def _check(self) -> None:
        try:
            self._lock.take()
            self._lock.held.check()
        except OSError as error:
            if error.errno not in NO_ROOM:
                raise

    def close(self) -> None:
        self._lock.release()


def _check_is_sound(series: Series, entry: Entry) -> None:
    found = Examiner(series, reads_data=True).examine(entry, is_newest=True)
    if why := "it has gone." if found is None else found.message:
        raise CorruptError(
            f"nothing was pruned, because {entry.name}, which would be kept, is damaged, and another step may be "
            f"needed in its place: {why} Move it out of the run first."
        )


def plan_pruning(series: WritableSeries, policy: Policy) -> Pruning:
    """Each family is judged by itself. The entries of one step stay or go together."""
    standing = head.standing_of(series) if series.kind is RUN else None
    strays, statuses = head.strays_in(series) if standing is None else standing.strays, series.statuses()
    entries = [entry for entry in statuses if statuses[entry] == COMMITTED]
    summaries = {
        entry: summary for entry in entries if entry.step not in strays and (summary := series.summary_of(entry))
    }
    if standing is not None and (tip := standing.history.head) is not None:
        summaries = {
            entry: each for entry, each in summaries.items() if each.belongs_with(tip) or not each.is_related_to(tip)
        }
    kept = {entry: [_ANOTHER_HISTORY] for entry in entries if entry not in summaries}
    kept |= {entry: ["it cannot be read"] for entry in statuses if statuses[entry] == UNREADABLE}
    spared = _held_on_to(series, list(summaries)) if summaries else {}
    plan = Pruning({}, {}, [], [])
    for family in dict.fromkeys(entry.family for entry in summaries):
        members = {entry: summary for entry, summary in summaries.items() if entry.family == family}
        ledger = _ledger_of(series, members, policy)
        order = ledger.unwanted([entry.step for entry in members if entry.name in spared])
        places, reasons = {step: at for at, step in enumerate(order)}, ledger.reasons()
        for entry in sorted((entry for entry in members if entry.step in places), key=lambda entry: places[entry.step]):
            plan.removed[entry] = members[entry].nbytes
        for entry in members.keys() - plan.removed.keys():
            own = [spared[entry.name]] if entry.name in spared else []
            kept[entry] = [*reasons.get(entry.step, ["it has no sound index of this run's"]), *own] or [_GOES_WITH]
        plan.needed.extend(entry for entry in reversed(members) if entry.step in ledger.winners)
    plan.kept.update(sorted(kept.items()))
    for entry in () if series.kind.is_ours else series.having(UNFINISHED):
        if series.root.child(entry.name).child(MARKER).is_file():  # an earlier pruning was cut short
            plan.removed[entry] = 0
    return plan


def _ledger_of(series: Series, members: dict[Entry, Summary], policy: Policy) -> Ledger:
    """Of a step's entries, the one with the most metrics speaks for it."""
    entries = sorted(members, key=lambda entry: len(members[entry].metrics()))
    places = {entry.step: series.root.child(entry.name) for entry in entries}
    summaries = {entry.step: members[entry] for entry in entries}
    return Ledger(policy, summaries.values(), lambda step: count_not_finite_in(places[step]))


def _held_on_to(series: WritableSeries, entries: list[Entry]) -> dict[str, str]:
    """Name the entries that stay whatever the policy, each with the reason."""
    folder, held = listing_of(series.root), {}
    places = {entry.name: series.root.child(entry.name) for entry in entries}
    pointers = {} if series.kind.is_ours else {text: name for name, text in recorded.pointers(folder).items()}
    for entry in entries:
        with series.passing_over(entry.name, "read"):
            held[entry.name] = "it cannot be read"
            if pointer := pointers.get(entry.name) or pointers.get(str(entry.step)):
                held[entry.name] = f"the file {pointer} names it"
            elif entry.name.startswith("last") or not any(map(str.isdecimal, entry.name)):
                held[entry.name] = "its name is no step's"
            elif series.kind.descends(places[entries[-1].name], places[entry.name]) is False:
                held[entry.name] = _ANOTHER_HISTORY
            else:
                del held[entry.name]
    for newest in [entry for entry in entries if entry.step == entries[-1].step]:
        held |= dict.fromkeys(series.kind.best(places[newest.name]), f"{series.kind.name} records it as the best")
    root = f"{series.root.identity()}/"
    for link in filter(lambda place: place.is_link(), map(series.root.child, folder.entries)):
        if link.identity().startswith(root):
            held[link.identity().removeprefix(root).partition("/")[0]] = f"the link {link.base_name} leads to it"
    return held
