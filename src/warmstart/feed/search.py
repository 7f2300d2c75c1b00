"""Finds the route to a version, and another if that one fails. An update and a fetch search in the same way."""

from __future__ import annotations

import contextlib
import errno
import time
from dataclasses import dataclass, field
from typing import Protocol

from warmstart.errors import CorruptError, FormatError, listing, warn
from warmstart.feed import patching
from warmstart.feed.newest import Newest, find_newest
from warmstart.feed.receiver import Held
from warmstart.formats.contracts import FolderListing
from warmstart.formats.feed.versions import Form, Route, Versions
from warmstart.restoring.restore import PARTLY
from warmstart.series.kinds import FEED, holds_weights
from warmstart.series.series import Series, series_in
from warmstart.stores import underway
from warmstart.stores.paths import ReadablePath

_MOST_LOOKS = 20  # at a feed whose publisher prunes the route each time
_REMEMBERED_S = 60


class Taker(Protocol):
    """Takes a route, or raises because of what it has found on it."""

    held: Held | None
    is_mixed: bool

    def take(self, route: Route, versions: Versions) -> None: ...

    def give_up_its_version(self) -> None: ...


@dataclass(slots=True)
class Damage:
    """The full versions that failed on the way to one newest version. They are not downloaded again at each poll."""

    newest: Newest | None = None
    forms: dict[Form, str] = field(default_factory=dict)
    until: float = field(default_factory=lambda: time.monotonic() + _REMEMBERED_S)


class Search:
    """One call's search. `damage` is what the one before has found, and is replaced when it is out of date."""

    def __init__(self, root: ReadablePath, taker: Taker, damage: Damage, *, goes_part_way: bool) -> None:
        self._root, self._taker, self.damage, self._goes_part_way = root, taker, damage, goes_part_way

    @property
    def _version(self) -> int | None:
        return None if self._taker.held is None else self._taker.held.identity.version

    def run(self, wanted: int | None) -> int | None:
        """Have a route taken to a version, by default the newest. Give its number, or None if it was held already."""
        underway.settle(self._root)
        for _ in range(_MOST_LOOKS - 1):
            with contextlib.suppress(_Outdated):
                return self._look(wanted, may_look_again=True)
        return self._look(wanted, may_look_again=False)

    def _look(self, wanted: int | None, *, may_look_again: bool) -> int | None:
        versions, held = Versions(self._root), self._taker.held
        numbers = self._numbers() if wanted is None else [wanted]
        newest = find_newest(versions, numbers)

        def check_is_current() -> None:
            if may_look_again and wanted is None and self._has_changed(numbers, newest):
                raise _Outdated

        if newest is None:
            if numbers or held is not None:
                check_is_current()
            self._check_may_be_empty(versions, wanted)
            return None
        is_held = held is not None and held.is_of(versions.either(newest.version))
        if wanted is None and is_held:
            return None
        if newest.remains or (held is not None and newest.version < held.identity.version):
            check_is_current()
        self._recall_damage(versions, newest, wanted)
        if self._reach(newest.version, versions):
            if reasons := " ".join(versions.unusable.values()):
                warn(f"{self._root.name}: this took another route to version {newest.version}. {reasons}")
            return None if is_held and self._taker.held is held else newest.version
        check_is_current()
        for version in reversed(numbers[: numbers.index(newest.version)]) if self._goes_part_way else ():
            if self._version is not None and version <= self._version:
                break
            if versions.is_committed(version) and self._reach(version, versions):
                break
        raise self._out_of_reach(f"version {newest.version} cannot be reached", " ".join(versions.unusable.values()))

    def _numbers(self) -> list[int]:
        try:
            return Series(self._root, FEED).numbers()
        except OSError as error:
            if self._version is None:
                raise
            raise self._out_of_reach("the feed cannot be listed", str(error)) from error

    def _has_changed(self, numbers: list[int], newest: Newest | None) -> bool:
        """Look again. A publisher removes nothing that its newest version needs, so otherwise a fault is real."""
        return self._numbers() != numbers or find_newest(Versions(self._root), numbers) != newest

    def _recall_damage(self, versions: Versions, newest: Newest, wanted: int | None) -> None:
        if wanted is not None or self.damage.newest != newest or time.monotonic() > self.damage.until:
            self.damage = Damage(newest)
        versions.unusable.update(self.damage.forms)

    def _check_may_be_empty(self, versions: Versions, wanted: int | None) -> None:
        """Only a feed that is yet to begin has no version. A publisher never removes its last one."""
        _check_is_no_checkpoint(self._root)
        if wanted is not None or self._taker.is_mixed:
            raise FileNotFoundError(errno.ENOENT, "No such version", versions.folder(wanted or 0).path)
        if self._version is not None:
            raise self._out_of_reach("the feed has no version any more", "It has been removed, moved or unmounted.")

    def _out_of_reach(self, what: str, why: str) -> CorruptError:
        holds = "no version" if self._version is None else f"version {self._version}"
        return CorruptError(f"{self._root.name}: {what}, and the state holds {holds}. {why}")

    def _reach(self, version: int, versions: Versions) -> bool:
        """Try the routes to a version, cheapest first, until one has held."""
        while (route := self._cheapest(version, versions)) is not None:
            known_faults = len(versions.unusable)
            try:
                self._taker.take(route, versions)
                return True
            except patching.Drift as drift:
                give_up_for_drift(self._taker, drift, self._root)
            except (CorruptError, FormatError, OSError) as error:
                if not is_fault_of_route(error):
                    raise
                if len(versions.unusable) == known_faults:  # each delta checks itself, so it was none of them
                    form = (route.start or route.end).form
                    versions.unusable[form] = self.damage.forms[form] = str(error).removesuffix(PARTLY)
        return False

    def _cheapest(self, version: int, versions: Versions) -> Route | None:
        own = None if self._taker.held is None else self._taker.held.identity
        reads = 1 if own is None else 2  # a state that is whole is given up only for a version that has been checked
        best: Route | None = None
        best_bytes = 0
        for route in versions.routes_to(version):
            if best is not None and route.delta_bytes >= best_bytes:
                break
            if route.start is None and route.deltas[0].manifest.base == own:
                return route
            if route.start is not None and best is None:
                best, best_bytes = route, reads * route.start.nbytes + route.delta_bytes
                if own is None or own.version > route.start.form.version:
                    break
        return best


def give_up_for_drift(taker: Taker, drift: patching.Drift, root: ReadablePath) -> None:
    was = None if taker.held is None else taker.held.identity.version
    taker.give_up_its_version()
    warn(
        f"{root.name}: the state has drifted from version {was}, in or beside {listing(drift.names)}, so this goes "
        "back to a full version."
    )


def is_fault_of_route(error: Exception) -> bool:
    """Tell whether another route could succeed where this was raised."""
    if isinstance(error, OSError):
        return error.errno in (errno.ENOENT, errno.ESTALE)
    return isinstance(error, (CorruptError, FormatError))


def _check_is_no_checkpoint(root: ReadablePath) -> None:
    """A folder with no version may be a feed that is yet to begin, but not if it holds other weights."""
    folder = FolderListing(root, {} if root.is_file() else root.entries())
    series = series_in(folder)
    if root.is_file() or (series.kind is not FEED if series else holds_weights(folder, depth=0)):
        raise FormatError(f"{root.name} is a checkpoint or a run, and not a feed. Use warmstart.restore for it.")


class _Outdated(Exception):
    """The publisher has changed the feed since it was listed."""
