"""The health of each version in a feed, for `warmstart ls` and `warmstart verify`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from warmstart.engine.progress import ProgressCounter
from warmstart.engine.reader import Reader
from warmstart.errors import CorruptError, FormatError
from warmstart.formats.feed import names
from warmstart.formats.feed.chain import Chain, keeper
from warmstart.formats.feed.versions import Form, Route, Stored, Versions
from warmstart.stores import locate


@dataclass(slots=True)
class Health:
    version: int
    stored: list[Stored] = field(default_factory=list)  # its forms that have a sound index
    faults: list[str] = field(default_factory=list)


def is_feed(location: str) -> bool:
    root = locate.readable_of(location)
    return root is not None and root.can_list and root.is_folder() and bool(names.numbers_in(root.entries()))


def survey(location: str, *, reads_data: bool, advance: Callable[[int, int], object] | None = None) -> Iterator[Health]:
    """Check each version's own files, and that it can be rebuilt. The newest is rebuilt, and its result checked."""
    root = locate.readable_of(location)
    assert root is not None
    versions = Versions(root)
    numbers = versions.numbers()
    newest = max(filter(versions.is_committed, numbers), default=None)
    for version in numbers:
        forms = [Form(version, is_delta) for is_delta in (True, False)]
        health = Health(version, [stored for form in forms if (stored := versions.stored(form)) is not None])
        for stored in health.stored if reads_data else ():
            _check(versions, Route(None, (stored,)) if stored.form.is_delta else Route(stored), advance)
        health.faults = [versions.unusable[form] for form in forms if form in versions.unusable]
        if health.stored and not health.faults:
            health.faults = _faults_of_route(versions, version, is_rebuilt=reads_data and version == newest)
        if not health.faults or names.is_committed(versions.folder(version).entries()):  # or it was pruned meanwhile
            yield health


def _faults_of_route(versions: Versions, version: int, *, is_rebuilt: bool) -> list[str]:
    try:
        route = versions.route_from_full(version)
    except CorruptError as error:
        return [str(error)]
    fault = _check(versions, route, None) if is_rebuilt and route.deltas else None
    return [] if fault is None else [fault]


def _check(versions: Versions, route: Route, advance: Callable[[int, int], object] | None) -> str | None:
    try:
        with contextlib.ExitStack() as opened:
            chain = Chain(versions, route, keeper(opened))
            if route.start is None:
                chain.check_deltas()
            else:
                Reader(chain.index()).verify(ProgressCounter(advance))
    except (CorruptError, FormatError) as error:
        return versions.unusable.setdefault(route.end.form, str(error))
    return None
