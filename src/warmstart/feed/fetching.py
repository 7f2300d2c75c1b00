"""Downloads and checks a route ahead of an update. It never looks at the state, which may be serving meanwhile."""

from __future__ import annotations

import contextlib
import os
import weakref
from typing import NamedTuple

from warmstart.engine.progress import ProgressCounter
from warmstart.engine.reader import Reader, contents_of
from warmstart.feed.open_route import OpenRoute
from warmstart.feed.receiver import Held
from warmstart.formats.feed.downloads import Downloads
from warmstart.formats.feed.versions import Publication, Route, Versions
from warmstart.kernels import trust


class Kept(NamedTuple):
    """Downloads that later fetches add to, for as long as their routes rest on the same first version."""

    downloads: Downloads
    first: Publication

    def shared(self) -> Kept:
        return Kept(Downloads(self.downloads), self.first)


class Fetched:
    """A route that can be taken without a request to the store."""

    def __init__(self, opened: OpenRoute, kept: Kept) -> None:
        self.opened, self.kept = opened, kept
        self.close = weakref.finalize(self, _close, opened, kept.downloads)

    @property
    def version(self) -> int:
        return self.opened.route.end.form.version


def _close(opened: OpenRoute, downloads: Downloads) -> None:
    opened.close()
    downloads.finish()
    downloads.close()


class Fetcher:
    """Stands in for the receiver in one search, and downloads the route that the receiver would take."""

    def __init__(self, held: Held | None, is_mixed: bool, waiting: Fetched | None, kept: Kept | None) -> None:
        """`waiting` is an earlier fetch that no update has used yet. It serves again for the same version."""
        self.held, self.is_mixed = held, is_mixed
        self._waiting, self._kept = waiting, kept
        self.fetched: Fetched | None = None

    def give_up_its_version(self) -> None:
        raise AssertionError("only an update looks for drift")

    def take(self, route: Route, versions: Versions) -> None:
        if self._waiting is not None and self._waiting.opened.route.end.publication == route.end.publication:
            self.fetched = self._waiting
            return
        first = self._first_needed(route, versions)
        downloads = Downloads(self._kept.downloads if self._kept and self._kept.first == first else None)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(downloads.abandon)
            opened = OpenRoute(route, versions, downloads)
            on_failure.callback(opened.close)
            self._read_what_an_update_would(opened)
            downloads.finish()
            _settle_trust(opened)
            self.fetched = Fetched(opened, Kept(downloads, first))
            on_failure.pop_all()

    def _first_needed(self, route: Route, versions: Versions) -> Publication:
        if route.start is None and self.held is not None and self.held.rebuilt:
            route = versions.route_from_full(route.end.form.version)
        return (route.start or route.deltas[0]).publication

    def _read_what_an_update_would(self, opened: OpenRoute) -> None:
        contents_of(opened.index)  # the header of every shard
        if self.held is not None and self.held.is_of(opened.route.end):  # it will only look for drift
            opened.check(self.held.rebuilt)
            return
        opened.chain.check_deltas()
        if opened.route.start is None:
            assert self.held is not None
            opened.check(self.held.rebuilt)
        else:
            Reader(opened.index).verify(ProgressCounter())
            opened.is_verified = True


def _settle_trust(opened: OpenRoute) -> None:
    """Files that others could write may be gone or private by the update, and their kernels must still be refused.

    So one more file is listed as read, which anyone may always write.
    """
    if any(map(trust.writable_place, opened.index.files)):
        opened.index.files = [*opened.index.files, os.devnull]
