"""Publisher."""

from __future__ import annotations

import contextlib
import functools
import operator
import os
from typing import Any, NamedTuple

import msgspec

from warmstart import keep as policies
from warmstart.core.index import Index
from warmstart.core.storage import Storage
from warmstart.engine.gather import Gatherer
from warmstart.engine.reader import Reader
from warmstart.engine.snapshot import Buffers
from warmstart.feed.upkeep import FeedUpkeep, Outlook
from warmstart.feed.writing import DeltaDraft, OwnShards, VersionDraft
from warmstart.formats.feed import names
from warmstart.formats.feed.chain import Chain, keeper
from warmstart.formats.feed.versions import Versions
from warmstart.formats.native.folder import open_shard
from warmstart.formats.native.folder_index import BaseVersion, FolderManifest
from warmstart.keep import Policy
from warmstart.ranks.coordinator import Coordinator
from warmstart.ranks.groups import Timeout, coordinator_for
from warmstart.saving.background import Saver
from warmstart.saving.content import Content
from warmstart.saving.draft import Draft
from warmstart.saving.folder_draft import FolderDraft
from warmstart.saving.pending import Pending
from warmstart.saving.start import Save
from warmstart.saving.write import write_checkpoint
from warmstart.stores import locate
from warmstart.stores.paths import StorageOptions
from warmstart.transforms import casting

_KEEP = policies.last(20)


class _Published(NamedTuple):
    identity: BaseVersion
    shards: OwnShards


class Publisher:
    """Sends a state to a feed, version after version, and stores only what has changed since the last one.

    `target` is a folder or a bucket's URL, which has one publisher at a time, and `storage_options` are for the store
    of a URL. `state` is what each version is taken from, as for `save`. `dtype` rounds its floating tensors. The host
    holds two copies of what is published, until `close`.

    Every `full_every` versions, and whenever names or shapes change, a version is also stored in full, for those who
    join late. With None, no version is due by the count. `keep` says which versions stay, along with all that they
    need; None keeps every one.

    `group` is a torch process group, or "jax". Every rank of it makes the same calls and encodes its own pieces, and
    waits up to `timeout`, in seconds or as a timedelta, for the others.

    Raises TypeError if `keep` is not a policy, ValueError if `full_every` or `timeout` is out of range, and
    UnsupportedError if `dtype` is not one that floating tensors can be cast to.
    """

    def __init__(
        self,
        target: str | os.PathLike[str],
        state: Any,
        *,
        dtype: object = None,
        full_every: int | None = 20,
        keep: Policy | None = _KEEP,
        group: Any = None,
        timeout: Timeout = None,
        storage_options: StorageOptions | None = None,
    ) -> None:
        if keep is not None and not isinstance(keep, Policy):
            raise TypeError(f"keep is a policy such as warmstart.keep.last(3), not {keep!r}")
        if full_every is not None and (not isinstance(full_every, int) or full_every < 1):
            raise ValueError(f"full_every is a number of versions from 1 up, or None, not {full_every!r}")
        self.state = state
        self._root = locate.folder_of(locate.anchored(locate.with_options(target, storage_options)))
        self._dtype = None if dtype is None else casting.floating_dtype(dtype)
        self._ranks = coordinator_for(group, timeout, own_lane=True)
        self._upkeep = FeedUpkeep(self._root, keep, full_every)
        self._saver = Saver()
        self._saver.buffers = self._buffers = _TwoBuffers()
        self._last: _Published | None = None  # as it lies in the kept buffer
        self._is_open = False

    def publish(self, version: int, *, full: bool = False) -> Pending:
        """Copy the state as it is now, and publish it in the background. This first waits for the version before.

        `version` is a whole number that rises from call to call, such as a training step. After a lower one, as from a
        job that resumed, the later ones are withdrawn, with a warning. `full` stores this version in full, whatever the
        schedule says. The `Pending` ends when subscribers can see the version.

        Raises ValueError if `version` is negative or the target holds a run's steps, and Error if another Publisher has
        the feed. If an earlier version has failed unseen, that failure is raised once this one is under way.
        """
        if (version := operator.index(version)) < 0:
            raise ValueError(f"a version is a whole number from 0 up, not {version}")
        self._open()
        draft = FolderDraft(self._root.child(names.name_of(version)))
        draft.topic = f"publishing of version {version}"
        cast = functools.partial(casting.cast_pieces, dtype=self._dtype) if self._dtype else None
        write = functools.partial(self._write, version, full)
        pending = Save(draft, self._ranks, self._saver, cast=cast, write=write).later(self.state)
        self._saver.raise_unseen(but=[pending])
        return pending

    def wait(self) -> None:
        """Return once every version is committed, or raise a failure that nobody has seen."""
        self._saver.wait()

    def close(self) -> None:
        """Wait, give the memory back, and let another publisher have the feed. This one can still be used again.

        A failure that nobody has seen is raised at the end.
        """
        self._saver.settle()
        self._last, self._is_open = None, False
        self._buffers.kept = None
        self._upkeep.lock.release()
        self._saver.close()

    def __enter__(self) -> Publisher:
        self._open()
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Publisher {self._root.name}>"

    def _open(self) -> None:
        if not self._is_open:
            with self._ranks.together("start of a publisher"):
                self._ranks.broadcast(self._upkeep.claim, None)
            self._is_open = True

    # The rest runs in the background.

    def _write(self, version: int, wants_full: bool, content: Content, draft: Draft, ranks: Coordinator) -> None:
        """Write a version as a delta, in full, or both."""
        upkeep, name, written = self._upkeep, names.name_of(version), OwnShards()
        draft.counter.total_bytes = sum(entry.nbytes for entry in content.layout.entries.values())
        with ranks.together(draft.topic):
            wants_full = ranks.any(wants_full)
            outlook = ranks.broadcast(lambda: upkeep.begin(version), Outlook)
        folder, lock = self._root.child(name), upkeep.lock.held if ranks.is_first else None
        about = FolderManifest(step=version, time=outlook.time)
        delta = DeltaDraft(folder, msgspec.structs.replace(about, base=outlook.base), lock, written)
        if outlook.base is not None:
            with contextlib.ExitStack() as opened:
                delta.open_base = functools.partial(self._shards_of, outlook.base, opened)
                delta.base_ranks = outlook.base_ranks
                write_checkpoint(content, delta, ranks)
        with ranks.together(draft.topic):
            has_full = ranks.broadcast(lambda: wants_full or outlook.is_full_due or delta.manifest is None, bool)
            if has_full and ranks.is_first:
                upkeep.series.begin(name)
        if has_full:
            write_checkpoint(content, VersionDraft(folder, about, lock, written), ranks)
        with ranks.together(draft.topic):
            identity = ranks.broadcast(lambda: upkeep.end(version, delta.manifest, has_full=has_full), BaseVersion)
        self._last = _Published(identity, written) if content.is_snapshot else None
        self._buffers.keeps_the_next = content.is_snapshot

    def _shards_of(self, base: BaseVersion, opened: contextlib.ExitStack) -> OwnShards:
        """After a restart or a failure, the base is read from the feed, a block at a time."""
        if self._last is not None and self._last.identity == base:
            return self._last.shards

        versions = Versions(self._root)
        route = versions.route_from_full(base.version)
        chain = Chain(versions, route, keeper(opened))
        entries = [
            open_shard(chain.shard(position), shard.checksum).entries
            for position, shard in enumerate(route.end.manifest.shards.values())
            if shard.rank == self._ranks.rank
        ]
        return OwnShards(entries, Gatherer(Reader(Index(route.end.folder.name, "", None, {}))))


class _TwoBuffers(Buffers):
    """The snapshot that was last published is kept back, and the one before it takes the next."""

    kept: Storage | None = None
    keeps_the_next = False

    def give_back(self, buffer: Storage) -> None:
        spare: Storage | None = buffer
        if self.keeps_the_next:
            spare, self.kept, self.keeps_the_next = self.kept, buffer, False
        if spare is not None:
            super().give_back(spare)
