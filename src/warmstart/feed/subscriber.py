"""Subscriber."""

from __future__ import annotations

import contextlib
import errno
import functools
import operator
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from warmstart.core.patterns import Globs, Patterns
from warmstart.core.tensor import Tensor
from warmstart.core.tree import Opaque
from warmstart.errors import CorruptError, Error, FormatError, UnsupportedError, listing, printable, warn
from warmstart.feed import patching
from warmstart.feed.naming import tensors_by_name
from warmstart.feed.newest import Newest, find_newest
from warmstart.feed.receiver import Receiver
from warmstart.formats.contracts import FolderListing
from warmstart.formats.feed.versions import Form, Route, Versions
from warmstart.frameworks import arrays
from warmstart.restoring.build import Builder
from warmstart.restoring.restore import PARTLY, Options
from warmstart.saving.capture import capture
from warmstart.series.kinds import FEED, holds_weights
from warmstart.series.series import Series, series_in
from warmstart.stores import locate, underway
from warmstart.stores.local import LocalPath
from warmstart.stores.paths import ReadablePath, StorageOptions
from warmstart.transforms.renaming import Rename

_MOST_LOOKS = 20  # at a feed whose publisher prunes the route each time
_REMEMBERED_S = 60
_MIXED = "The state holds no whole version now. Do not serve it until an update has returned."


@dataclass(slots=True)
class _Damage:
    """The full versions that failed on the way to one newest version. They are not downloaded again at each poll."""

    newest: Newest
    forms: dict[Form, str] = field(default_factory=dict)
    until: float = field(default_factory=lambda: time.monotonic() + _REMEMBERED_S)


class Subscriber:
    """Keeps a state equal to a feed's newest version, bit for bit, and fetches only what has changed.

    `source` is the feed's folder or URL, which need not exist yet, and `storage_options` are for the store of a URL.
    `state` is filled in place, as by `restore`. Arrays that cannot be written, such as JAX's, are replaced in
    `subscriber.state`. Without a state it keeps one copy of the tensors on the host, for `changes`. Threads that update
    one subscriber take turns.

    The rest are as in `restore`: `at` reads from a branch of each version, `rename` maps the names under it to the
    state's, `optional` is globs over names that need no partner, `ignore` over those that are always left alone, and
    `cast` converts floating tensors to the live ones' dtypes.

    Raises TypeError if `source` is a stream, or in a store that cannot list a folder.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        state: Any = None,
        *,
        at: str | None = None,
        rename: Rename | None = None,
        ignore: Globs = (),
        optional: Globs = (),
        cast: bool = False,
        storage_options: StorageOptions | None = None,
    ) -> None:
        root = locate.readable_of(locate.with_options(source, storage_options))
        if root is None or not root.can_list:
            raise TypeError("a feed is a folder, or a URL of a store that can list one")
        self._root = root.absolute() if isinstance(root, LocalPath) else root
        self._series = Series(self._root, FEED)
        self._options = Options(
            at=at, rename=rename, cast=cast, ignore=Patterns(ignore).globs, optional=Patterns(optional).globs
        )
        self._receiver = Receiver(state, self._options)
        self._damage = _Damage(Newest(-1, None))
        self._turn = threading.RLock()
        self._is_updating = False

    @property
    def state(self) -> Any:
        """What the last update gave. If you assign another, it holds no version until the next update."""
        return self._receiver.state

    @state.setter
    def state(self, state: Any) -> None:
        with self._turn:
            if state is not self._receiver.state:
                self._receiver = Receiver(state, self._options)

    @property
    def version(self) -> int | None:
        """The version that the state holds: None before the first update, and while it holds no whole one."""
        held = self._receiver.held
        return None if held is None else held.identity.version

    def update(self, version: int | None = None) -> int | None:
        """Bring the state to a version, and return its number. None means that nothing was new.

        `version` is by default the newest. Naming the one that the state holds checks the state against it.

        The deltas and the state are checked before anything changes. If a delta is damaged or missing, or the state has
        drifted, this goes by way of a full version, with a warning.

        Raises FileNotFoundError if a version that is named does not exist, and CorruptError if it cannot be reached.
        Raises CorruptError too if the newest cannot be reached, after going as far towards it as any route leads, and
        if the state holds a version of a feed that has vanished or cannot be listed. Raises MismatchError if the
        version does not fit the state, and FormatError if the source is not a feed. After any error the state holds
        `self.version`. If that has become None, the error says so.
        """
        version = None if version is None else operator.index(version)
        with self._turn:
            if self._is_updating:
                raise Error("update was called in the middle of an update, perhaps by a signal handler or a load hook.")
            try:
                self._is_updating = True
                return self._look_until_settled(version)
            except Exception as error:
                if self._receiver.is_mixed:
                    _add_to_message(error, _MIXED)
                raise
            finally:
                self._is_updating = False

    def changes(self, version: int | None = None) -> Iterator[tuple[str, Any]]:
        """Update, and yield a copy of each tensor that has changed since it was last yielded, with its name.

        `version` is as in `update`. The first call yields them all. If you stop early, the next call yields the last
        one again, and the rest.

        The iteration raises what `update` does, and UnsupportedError for a tensor whose class has not been imported.
        If the update raises, nothing is yielded, and the next call makes up for it.
        """
        self.update(version)
        while self._receiver.held is not None:
            with self._turn:
                receiver, held, captured = self._receiver, self._receiver.held, capture(self.state)
            nodes = [(name, node) for name, node in tensors_by_name(captured.tree) if name not in receiver.sent]
            arrays_by_view = {id(view): array for array, view in captured.live}
            builder = Builder(self._root.name, functools.partial(_copy_of, arrays_by_view))
            for name, node in nodes:
                with self._turn:
                    if receiver.held is not held:  # it has been updated since, so all of it is looked at again
                        break
                    tensor = builder.build(node)
                if type(tensor) is Opaque:
                    raise UnsupportedError(
                        f"{printable(name)} is a tensor of a class that is not known here. Import its library."
                    )
                yield name, tensor
                with self._turn:
                    if receiver.held is held:
                        receiver.sent.add(name)
            if self._receiver.held is held:
                return
        if self._receiver.is_mixed:
            raise Error(f"an update failed while its changes were being yielded. {_MIXED}")

    def _look_until_settled(self, version: int | None) -> int | None:
        underway.settle(self._root)
        for _ in range(_MOST_LOOKS - 1):
            with contextlib.suppress(_Outdated):
                return self._update(version, may_look_again=True)
        return self._update(version, may_look_again=False)

    def __repr__(self) -> str:
        return f"<Subscriber {self._root.name}, at version {self.version}>"

    def _update(self, wanted: int | None, *, may_look_again: bool) -> int | None:
        versions, held = Versions(self._root), self._receiver.held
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
        if wanted is None and self._receiver.holds(versions.either(newest.version)):
            return None
        if newest.remains or (held is not None and newest.version < held.identity.version):
            check_is_current()
        self._recall_damage(versions, newest, wanted)
        if self._reach(newest.version, versions):
            if reasons := " ".join(versions.unusable.values()):
                warn(f"{self._root.name}: this took another route to version {newest.version}. {reasons}")
            return None if self._receiver.held is held else newest.version
        check_is_current()
        for version in reversed(numbers[: numbers.index(newest.version)]):
            if self.version is not None and version <= self.version:
                break
            if versions.is_committed(version) and self._reach(version, versions):
                break
        raise self._out_of_reach(f"version {newest.version} cannot be reached", " ".join(versions.unusable.values()))

    def _numbers(self) -> list[int]:
        try:
            return self._series.numbers()
        except OSError as error:
            if self.version is None:
                raise
            raise self._out_of_reach("the feed cannot be listed", str(error)) from error

    def _has_changed(self, numbers: list[int], newest: Newest | None) -> bool:
        """Look again. A publisher removes nothing that its newest version needs, so otherwise a fault is real."""
        return self._numbers() != numbers or find_newest(Versions(self._root), numbers) != newest

    def _recall_damage(self, versions: Versions, newest: Newest, wanted: int | None) -> None:
        if wanted is not None or self._damage.newest != newest or time.monotonic() > self._damage.until:
            self._damage = _Damage(newest)
        versions.unusable.update(self._damage.forms)

    def _check_may_be_empty(self, versions: Versions, wanted: int | None) -> None:
        """Only a feed that is yet to begin has no version. A publisher never removes its last one."""
        _check_is_no_checkpoint(self._root)
        if wanted is not None or self._receiver.is_mixed:
            raise FileNotFoundError(errno.ENOENT, "No such version", versions.folder(wanted or 0).path)
        if self.version is not None:
            raise self._out_of_reach("the feed has no version any more", "It has been removed, moved or unmounted.")

    def _out_of_reach(self, what: str, why: str) -> CorruptError:
        holds = "no version" if self.version is None else f"version {self.version}"
        return CorruptError(f"{self._root.name}: {what}, and the state holds {holds}. {why}")

    def _reach(self, version: int, versions: Versions) -> bool:
        """Try the routes to a version, cheapest first, until one has held."""
        while (route := self._cheapest(version, versions)) is not None:
            known_faults = len(versions.unusable)
            try:
                self._receiver.take(route, versions)
                return True
            except patching.Drift as drift:
                was = self.version
                self._receiver.give_up_its_version()
                warn(
                    f"{self._root.name}: the state has drifted from version {was}, in or beside "
                    f"{listing(drift.names)}, so this goes back to a full version."
                )
            except (CorruptError, FormatError, OSError) as error:
                if isinstance(error, OSError) and error.errno not in (errno.ENOENT, errno.ESTALE):
                    raise
                if len(versions.unusable) == known_faults:  # each delta checks itself, so it was none of them
                    form = (route.start or route.end).form
                    versions.unusable[form] = self._damage.forms[form] = str(error).removesuffix(PARTLY)
        return False

    def _cheapest(self, version: int, versions: Versions) -> Route | None:
        own = None if self._receiver.held is None else self._receiver.held.identity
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


def _copy_of(arrays_by_view: dict[int, Any], view: Tensor) -> Any:
    array = arrays_by_view[id(view)]
    adapter = arrays.for_type(type(array))
    assert adapter is not None
    return adapter.duplicate(array)


def _check_is_no_checkpoint(root: ReadablePath) -> None:
    """A folder with no version may be a feed that is yet to begin, but not if it holds other weights."""
    folder = FolderListing(root, {} if root.is_file() else root.entries())
    series = series_in(folder)
    if root.is_file() or (series.kind is not FEED if series else holds_weights(folder, depth=0)):
        raise FormatError(f"{root.name} is a checkpoint or a run, and not a feed. Use warmstart.restore for it.")


class _Outdated(Exception):
    """The publisher has changed the feed since it was listed."""


def _add_to_message(error: Exception, text: str) -> None:
    if isinstance(error, OSError) and error.strerror:
        error.strerror += f". {text}"
    elif len(error.args) == 1 and isinstance(error.args[0], str):
        error.args = (f"{error.args[0]} {text}",)
    else:
        warn(text)
