"""Publisher."""

from __future__ import annotations

import contextlib
import functools
import operator
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from warmstart import keep as policies
from warmstart.api.saves import Save, folder_job
from warmstart.core.index import Index
from warmstart.core.limits import MIB
from warmstart.core.storage import Storage
from warmstart.core.tree import Node, name_tensors
from warmstart.engine.gather import Gatherer
from warmstart.engine.pending import Pending
from warmstart.engine.reader import Reader
from warmstart.engine.saver import Saver
from warmstart.engine.saving import Content, SaveRequest
from warmstart.engine.shards import ShardWriter
from warmstart.engine.snapshot import Buffers
from warmstart.feed.home import Home, Outlook
from warmstart.feed.writing import DeltaWrite, DeltaWriter, FullWriter, OwnShards
from warmstart.formats.feed import names
from warmstart.formats.feed.chain import Chain, keeper
from warmstart.formats.feed.versions import Versions
from warmstart.formats.native.folder import open_shard
from warmstart.formats.native.folder_index import BaseVersion, FolderManifest
from warmstart.frameworks.contracts import Captured
from warmstart.keep import Policy
from warmstart.ranks.groups import Timeout, coordinator_for
from warmstart.stores import locate
from warmstart.stores.paths import StorageOptions, StorePath
from warmstart.transforms import casting

_SHARD_BYTES = 1024 * MIB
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
        self._coordinator = coordinator_for(group, timeout, own_lane=True)
        self._home = Home(self._root, keep, full_every)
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
        job = folder_job(SaveRequest(self._folder(version)), self._coordinator)
        cast = functools.partial(casting.cast_pieces, dtype=self._dtype) if self._dtype else None
        write = functools.partial(self._write, version, full)
        pending = _Publishing(job, self._coordinator, self._saver, cast=cast, write=write).later(self.state)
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
        self._home.lock.release()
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
            self._lead("start of a publisher", self._home.claim)
            self._is_open = True

    def _lead(self, topic: str, action: Callable[[], Any]) -> Any:
        with self._coordinator.meeting(topic):
            return self._coordinator.lead(action)

    def _folder(self, version: int) -> StorePath:
        return self._root.child(names.name_of(version))

    # The rest runs in the background.

    def _write(self, version: int, wants_full: bool, content: Content | Exception, is_snapshot: bool) -> None:
        def check_content() -> bool:
            if isinstance(content, Exception):
                raise content
            return wants_full

        def begin(wishes: list[bool]) -> list[Outlook]:
            outlook = self._home.begin(version)
            outlook.is_full_due |= any(wishes)
            return [outlook] * len(wishes)

        topic, written = f"publishing of version {version}", OwnShards()
        with self._coordinator.meeting(topic):
            outlook = msgspec.convert(self._coordinator.exchange(check_content, begin), Outlook)
        delta = self._write_delta(version, outlook, content, written) if outlook.base else None
        has_full = self._lead(topic, lambda: outlook.is_full_due or delta is None)
        if has_full:
            self._lead(topic, lambda: self._home.begin_full(version))
            request = self._request(version, outlook, functools.partial(FullWriter, written=written))
            self._coordinator.carry_out(folder_job(request, self._coordinator), content)
        identity = msgspec.convert(
            self._lead(topic, lambda: self._home.end(version, delta, has_full=has_full)), BaseVersion
        )
        self._last = _Published(identity, written) if is_snapshot else None
        self._buffers.keeps_the_next = is_snapshot

    def _request(self, version: int, outlook: Outlook, shard_writer: Callable[..., ShardWriter]) -> SaveRequest:
        lock = None if self._coordinator.rank else self._home.lock.held
        about = FolderManifest(step=version, time=outlook.time)
        return SaveRequest(
            self._folder(version), shard_bytes=_SHARD_BYTES, about=about, lock=lock, shard_writer=shard_writer
        )

    def _write_delta(
        self, version: int, outlook: Outlook, content: Content | Exception, written: OwnShards
    ) -> FolderManifest | None:
        """On rank 0, give the delta's manifest if one could be made."""
        assert outlook.base is not None
        with contextlib.ExitStack() as opened:
            open_base = functools.partial(self._shards_of, outlook.base, opened)
            writer = functools.partial(
                DeltaWriter, written=written, base_digest=outlook.base.digest, open_base=open_base
            )
            request = self._request(version, outlook, writer)
            request.about.base = outlook.base
            request.folder_write = commit = DeltaWrite(self._folder(version), outlook.base_ranks)
            self._coordinator.carry_out(folder_job(request, self._coordinator), content)
        return commit.manifest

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
            if shard.rank == self._coordinator.rank
        ]
        return OwnShards(entries, Gatherer(Reader(Index(route.end.folder.name, "", None, {}))))


@dataclass(eq=False, kw_only=True)
class _Publishing(Save):
    """A save whose state is cast before its snapshot, and that is written by the publisher."""

    cast: Callable[[Node], Node] | None
    write: Callable[[Content | Exception, bool], None]

    def _content_of(self, captured: Captured) -> Content:
        if self.cast is not None:
            captured.tree = self.cast(captured.tree)
            captured.tensors = name_tensors(captured.tree)
        return super()._content_of(captured)

    def _carry_out(self, content: Content | Exception) -> None:
        if not isinstance(content, Exception):
            self.job.counter.total_bytes = sum(entry.nbytes for entry in content.layout.entries.values())
        self.write(content, self._stall_s is not None)
        self._note_success()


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
