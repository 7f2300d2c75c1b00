"""Subscriber."""

from __future__ import annotations

import contextlib
import functools
import operator
import os
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from warmstart.core.patterns import Globs, Patterns
from warmstart.core.tensor import Tensor
from warmstart.core.tree import Opaque
from warmstart.errors import CorruptError, Error, FormatError, UnsupportedError, printable, warn
from warmstart.feed import patching
from warmstart.feed.fetching import Fetched, Fetcher, Kept
from warmstart.feed.naming import tensors_by_name
from warmstart.feed.receiver import Receiver
from warmstart.feed.search import Damage, Search, Taker, give_up_for_drift, is_fault_of_route
from warmstart.frameworks import arrays
from warmstart.restoring.build import Builder
from warmstart.restoring.restore import Options
from warmstart.saving.capture import capture
from warmstart.stores import locate
from warmstart.stores.local import LocalPath
from warmstart.stores.paths import StorageOptions
from warmstart.transforms.renaming import Rename

_MIXED = "The state holds no whole version now. Do not serve it until an update has returned."


class _Plan(NamedTuple):
    """What a fetch has decided for the next update."""

    asked_for: int | None
    fetched: Fetched | None  # None if nothing was new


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
        self._options = Options(
            at=at, rename=rename, cast=cast, ignore=Patterns(ignore).globs, optional=Patterns(optional).globs
        )
        self._receiver = Receiver(state, self._options)
        self._damage = Damage()
        self._plan: _Plan | None = None
        self._kept: Kept | None = None  # what the next fetch need not download again
        self._turn = threading.RLock()  # a fetch holds it only before and after its download
        self._fetching = threading.RLock()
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
                self._drop_plan()

    @property
    def version(self) -> int | None:
        """The version that the state holds: None before the first update, and while it holds no whole one."""
        held = self._receiver.held
        return None if held is None else held.identity.version

    def fetch(self, version: int | None = None) -> int | None:
        """Download and check what the next update needs, and return the version that it will give.

        None means that nothing is new. `version` is by default the newest. The next `update` or `changes` then makes
        no request to the store, unless it names another version or finds that the state has drifted.

        This never touches the state, so it may run in another thread while the model serves. An update does not wait
        for it. If a delta is damaged or missing, this goes by way of a full version, with a warning.

        One fetch serves one update. It downloads whole files, even for a state that takes a part. Up to 64 MiB stay in
        memory, and any more go to a temporary file.

        Raises FileNotFoundError, CorruptError and FormatError as `update` does. A version that an earlier call has
        fetched then still waits for its update.
        """
        version = None if version is None else operator.index(version)
        with self._turn:
            self._refuse_within_update("fetch")
        with self._fetching:
            while True:
                with contextlib.suppress(_Overtaken):
                    return self._fetch(version)

    def update(self, version: int | None = None) -> int | None:
        """Bring the state to a version, and return its number. None means that nothing was new.

        `version` is by default the newest. Naming the one that the state holds checks the state against it. After
        a `fetch`, it is by default what that has fetched.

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
            self._refuse_within_update("update")
            try:
                self._is_updating = True
                return self._update(version)
            except Exception as error:
                if self._receiver.is_mixed:
                    _add_to_message(error, _MIXED)
                raise
            finally:
                self._is_updating = False
                self._drop_plan()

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

    def __repr__(self) -> str:
        return f"<Subscriber {self._root.name}, at version {self.version}>"

    def _refuse_within_update(self, call: str) -> None:
        if self._is_updating:
            raise Error(f"{call} was called in the middle of an update, perhaps by a signal handler or a load hook.")

    def _search(self, taker: Taker, version: int | None) -> int | None:
        search = Search(self._root, taker, self._damage, goes_part_way=isinstance(taker, Receiver))
        try:
            return search.run(version)
        finally:
            self._damage = search.damage

    def _fetch(self, version: int | None) -> int | None:
        with contextlib.ExitStack() as unneeded:
            with self._turn:
                receiver, held, earlier = self._receiver, self._receiver.held, self._plan
                waiting = None if earlier is None else earlier.fetched
                kept = None if self._kept is None else self._kept.shared()  # an update may close its own meanwhile
                fetcher = Fetcher(held, receiver.is_mixed, waiting, kept)
                if waiting is None:
                    self._plan = None  # if this fails, the next update must not say that nothing is new
            if kept is not None:
                unneeded.callback(kept.downloads.close)
            found = self._search(fetcher, version)
            fetched = fetcher.fetched
            with self._turn:
                is_used_up = fetched is not None and fetched is waiting and self._plan is not earlier
                if is_used_up or self._receiver is not receiver or receiver.held is not held:
                    if fetched is not None and fetched is not waiting:
                        fetched.close()
                    raise _Overtaken
                if fetched is None or fetched is not waiting:
                    self._drop_plan()
                if fetched is not None:
                    self._keep(fetched.kept.shared())
                self._plan = _Plan(version, fetched)
            return found

    def _update(self, version: int | None) -> int | None:
        receiver, held = self._receiver, self._receiver.held
        if self._plan is None:
            return self._search(receiver, version)
        asked_for, fetched = self._plan
        if fetched is None:
            return None if version is None else self._search(receiver, version)
        if version not in (None, fetched.version):
            return self._search(receiver, version)
        try:
            receiver.take_open(fetched.opened)
            return None if receiver.held is held else fetched.version
        except patching.Drift as drift:
            give_up_for_drift(receiver, drift, self._root)
        except (CorruptError, FormatError, OSError) as error:
            self._keep(None)  # the fault may lie in our own copy
            if not is_fault_of_route(error):
                raise
        if version is None and asked_for is None:
            with contextlib.suppress(CorruptError, FileNotFoundError):  # it may have been pruned since the fetch
                return self._search(receiver, fetched.version)
            return self._search(receiver, None)
        return self._search(receiver, fetched.version)

    def _drop_plan(self) -> None:
        """The downloads go too, unless the state will need their full version again."""
        plan, self._plan = self._plan, None
        if plan is not None and plan.fetched is not None:
            plan.fetched.close()
        if self._receiver.held is None or not self._receiver.held.rebuilt:
            self._keep(None)

    def _keep(self, kept: Kept | None) -> None:
        earlier, self._kept = self._kept, kept
        if earlier is not None:
            earlier.downloads.close()


class _Overtaken(Exception):
    """An update has come during a fetch, which therefore starts from the wrong version."""


def _copy_of(arrays_by_view: dict[int, Any], view: Tensor) -> Any:
    array = arrays_by_view[id(view)]
    adapter = arrays.for_type(type(array))
    assert adapter is not None
    return adapter.duplicate(array)


def _add_to_message(error: Exception, text: str) -> None:
    if isinstance(error, OSError) and error.strerror:
        error.strerror += f". {text}"
    elif len(error.args) == 1 and isinstance(error.args[0], str):
        error.args = (f"{error.args[0]} {text}",)
    else:
        warn(text)
