"""The health of each checkpoint in a series, for `ls`, `verify`, `prune` and `cp`."""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Iterator
from dataclasses import dataclass

from warmstart.engine.file_copy import check_shard
from warmstart.engine.progress import Progress, ProgressCounter
from warmstart.engine.reader import Reader
from warmstart.errors import CorruptError, Error, FormatError
from warmstart.formats.contracts import listing_of
from warmstart.formats.feed.chain import Chain, keeper
from warmstart.formats.feed.versions import Form, Route, Versions
from warmstart.formats.native import folder_index
from warmstart.formats.native.folder_index import INDEX_NAME, BaseVersion
from warmstart.series import head, sealed, verifying
from warmstart.series.choosing import exports_in
from warmstart.series.history import Summary
from warmstart.series.kinds import COMMITTED, FEED, NO_INDEX, SET_ASIDE, UNREADABLE
from warmstart.series.opening import Opened
from warmstart.series.series import Entry, Series

OK, UNCHECKED, DAMAGED, NODES_PART = "ok", "unchecked", "damaged", "this node's part"


@dataclass(slots=True)
class Health:
    entry: Entry
    health: str  # one of those, or the status of an entry that is not committed
    message: str = ""
    summary: Summary | None = None
    stored_as: str = ""  # a version's forms

    def note_failure(self, error: Exception) -> None:
        self.health, self.message = DAMAGED if isinstance(error, CorruptError) else UNREADABLE, str(error)


class Examiner:
    """Without `reads_data`, it reads only the indexes of our own kinds."""

    def __init__(self, series: Series, *, reads_data: bool, progress: Progress | None = None) -> None:
        self._series, self._reads_data, self._progress = series, reads_data, progress
        self._versions = Versions(series.root)
        self._route_faults: dict[BaseVersion, str] = {}  # empty for a version that can be rebuilt

    def survey(self) -> Iterator[Health]:
        """Go through the entries, oldest first. If the newest is pruned meanwhile, go on to those that came after."""
        waiting, seen = self._series.statuses(), set[Entry]()
        strays = head.strays_in(self._series)
        while waiting:
            newest = max((entry for entry, status in waiting.items() if status == COMMITTED), default=None)
            is_outdated = False
            for entry, status in waiting.items():
                if entry.step in strays:
                    yield Health(entry, SET_ASIDE)
                elif status == NO_INDEX:
                    yield Health(entry, DAMAGED, "it has shards but no index")
                elif status not in (COMMITTED, UNREADABLE):
                    yield Health(entry, status)
                elif (found := self.examine(entry, is_newest=entry == newest)) is not None:
                    seen.add(entry)
                    yield found
                else:
                    is_outdated |= entry == newest
            waiting = (
                {each: COMMITTED for each in self._series.having(COMMITTED) if each not in seen} if is_outdated else {}
            )
        yield from (Health(entry, SET_ASIDE) for entry in self._series.set_aside_entries())

    def examine(self, entry: Entry, *, is_newest: bool = False) -> Health | None:
        """None: it has been pruned."""
        found = Health(entry, OK if self._reads_data else UNCHECKED)
        try:
            found.summary = self._series.summary_of(entry)
            if self._series.kind is FEED:
                self._check_version(found, is_rebuilt=is_newest and self._reads_data)
            else:
                self._check(found)
        except (Error, OSError) as error:
            found.note_failure(error)
        is_sound = found.summary is not None and not found.message
        return found if is_sound or self._series.status_of(entry.name) in (COMMITTED, UNREADABLE) else None

    def _check(self, found: Health) -> None:
        place = self._series.root.child(found.entry.name)
        if found.summary is not None and found.summary.node_local:
            shards, present = folder_index.read(place.child(INDEX_NAME)).shards, place.entries()
            if shards.keys() - present.keys():
                found.health = NODES_PART
                for name in shards.keys() & present.keys() if self._reads_data else ():
                    check_shard(place.child(name), shards[name].checksum)
                return
        if self._reads_data:
            verifying.verify(place, self._progress)
        elif self._series.kind.is_ours:
            Opened(place).close()

    def _check_version(self, found: Health, *, is_rebuilt: bool) -> None:
        """Check a version's own files, and that a route leads to it. To rebuild each would take long."""
        versions, forms = self._versions, [Form(found.entry.step, is_delta) for is_delta in (True, False)]
        stored = list(filter(None, map(versions.stored, forms)))
        found.stored_as = " and ".join("delta" if each.form.is_delta else "full" for each in stored)
        if found.summary is not None:
            found.summary.nbytes, found.summary.new_bytes = sum(each.nbytes for each in stored), None
        for each in stored if self._reads_data else ():
            self._follow(Route(None, (each,)) if each.form.is_delta else Route(each))
        if faults := [versions.unusable[form] for form in forms if form in versions.unusable]:
            raise CorruptError(" ".join(faults))
        if not stored:
            raise FileNotFoundError(errno.ENOENT, "The version has been pruned", versions.folder(found.entry.step).path)
        base = stored[-1].manifest.base
        fault = None if base is None else self._route_faults.get(base)
        try:
            if fault:
                raise CorruptError(fault)
            if fault is None or is_rebuilt:
                route = versions.route_from_full(found.entry.step)
                if is_rebuilt and route.deltas and (why := self._follow(route)):
                    raise CorruptError(why)
            self._route_faults[stored[-1].identity] = ""
        except CorruptError as error:
            self._route_faults[stored[-1].identity] = str(error)
            raise

    def _follow(self, route: Route) -> str:
        try:
            with contextlib.ExitStack() as opened:
                chain = Chain(self._versions, route, keeper(opened))
                if route.start is None:
                    chain.check_deltas()
                else:
                    Reader(chain.index()).verify(ProgressCounter(self._progress))
        except (CorruptError, FormatError) as error:
            return self._versions.unusable.setdefault(route.end.form, str(error))
        return ""


def with_the_rest(series: Series, entries: list[Health], *, reads_data: bool) -> list[Health]:
    """Add what else a series' folder holds: exports, a last save of the whole state, or a tag that has no number."""
    folder, listed = listing_of(series.root), {each.entry.name for each in entries}
    names = exports_in(series, folder) if series.kind.is_ours else verifying.parts_of(folder)
    is_sealed, step = sealed.is_sealed(folder), max((each.entry.step for each in entries), default=0)
    found = list(entries)
    for name in ["."] if is_sealed else [name for name in names if name not in listed and ".superseded" not in name]:
        found.append(Health(Entry(step, name), OK if reads_data else UNCHECKED))
        try:
            if is_sealed:
                verifying.verify(series.root)
            elif reads_data:
                verifying.read_part(series.root.child(name))
        except (Error, OSError) as error:
            found[-1].note_failure(error)
    return found
