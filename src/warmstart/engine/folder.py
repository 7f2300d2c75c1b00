"""Commits a folder checkpoint. New shards get new names, and the index, written last, is the commit."""

from __future__ import annotations

import contextlib
import errno
import secrets
import threading
from collections.abc import Callable, Collection, Mapping, Sequence

import msgspec

from warmstart.engine import ownership
from warmstart.errors import CorruptError, Error, listing, printable
from warmstart.formats.native import folder_index
from warmstart.formats.native.folder import open_shard
from warmstart.formats.native.folder_index import INDEX_NAME, SAVING_LOCK, SHARD_NAME, FolderManifest, Shard
from warmstart.formats.native.run_folder import is_named_as_step
from warmstart.stores.local import LocalPath
from warmstart.stores.locks import Lock
from warmstart.stores.paths import Listed, StorePath

_ONE_FOLDER = (
    "Every rank must write to one shared folder or bucket, unless a Run has a mirror, and nothing else may remove "
    "files from it."
)


class Written(msgspec.Struct, array_like=True):
    """What one rank has put in the folder."""

    shards: dict[str, Shard]
    weight_map: dict[str, str]
    nbytes: int
    folder: str  # as that rank names it
    has_declined: bool = False  # it could make no delta


class _Here(threading.local):
    def __init__(self) -> None:
        self.writes: list[FolderWrite] = []  # more than one only while a signal handler or a callback saves


_here = _Here()


def unique_suffix() -> str:
    return f"-g{10**11 + secrets.randbelow(9 * 10**11)}"


class FolderWrite:
    """One save into a folder: `begin`, then the shards, then `commit`, and `close` whatever happens."""

    def __init__(self, folder: StorePath) -> None:
        self._folder = folder
        self._lock: Lock | None = None
        self._owns_lock = False
        self._is_nested = False  # it has interrupted a save to the same folder, which will do the tidying
        self._made_folder = False
        self._suffix: str | None = None
        self._old_shards: Collection[str] = ()  # of our index that this replaces
        self._committed: dict[str, Shard] | None = None
        self.may_yet_commit = False  # a bucket never answered the request that holds the index
        self._is_contended = False  # another save's shards or index may still arrive
        self._wants_sweep = False
        self._is_letting_go = False

    def begin(self, run_lock: Lock | None = None, *, tidy: bool = True) -> str:
        """Claim the folder, and return a suffix that makes shard names which nothing there has.

        The folder's own lock is taken, unless the caller holds that of the run to which it belongs.
        """
        folder = self._folder
        self._identity = folder.identity()
        outer = next((write for write in _here.writes if write._identity == self._identity), None)
        if outer is None and is_named_as_step(folder):
            folder.detach()
            self._identity = folder.identity()
        self._is_nested = outer is not None
        lock = self._lock = run_lock or (outer._lock if outer else None) or folder.child(SAVING_LOCK).as_lock()
        self._owns_lock = run_lock is None and (outer is None or outer._is_letting_go)
        _here.writes.append(self)
        self._made_folder = not self._is_nested and not folder.is_folder()
        folder.make_folder()
        lock.acquire(wait=True)
        self._old_shards = ownership.listed_shards(folder) or ()
        may_get_late_writes = folder.may_get_late_writes(was_saved_before=bool(self._old_shards))
        self._is_contended = self._is_nested or lock.may_have_rival or may_get_late_writes
        if tidy and not self._is_contended:
            self._sweep()
            folder.clear_drafts()
        self._suffix = unique_suffix() if self._is_contended else self._free_suffix()
        self._wants_sweep = not self._is_nested
        return self._suffix

    def _free_suffix(self) -> str:
        names = {*self._folder.entries(), *self._old_shards}
        taken = {match[2] or "" for name in names if (match := SHARD_NAME.fullmatch(name))}
        return next(suffix for suffix in ("", *(f"-g{n + 2}" for n in range(len(taken)))) if suffix not in taken)

    def commit(
        self,
        about: FolderManifest,
        ranks: Sequence[Written],
        in_pieces: Collection[str] = (),
        *,
        unless: Callable[[], bool] = bool,
        here: Collection[int] | None = None,
        saved_by: int | None = None,
    ) -> None:
        """Write the index. `unless` is asked at the last moment, and drops the save if it is true.

        `here` has the ranks that wrote to this folder, if not all did. `saved_by` counts a copied save's ranks.
        """
        assert self._lock is not None
        shards = {name: shard for rank in ranks for name, shard in rank.shards.items()}
        weight_map = {entry: name for rank in ranks for entry, name in rank.weight_map.items()}
        present, index = self._folder.entries(), self._folder.child(INDEX_NAME)
        if self._lock.is_enforced:  # before the lock is checked, so that no later holder's index can be replaced
            index = index.unless_changed()
        self._lock.check()
        local = ranks if here is None else [ranks[number] for number in here]
        for rank in local:
            self._check_written(rank, present)
        manifest = msgspec.structs.replace(about, shards=shards, ranks=saved_by or len(ranks))
        text = folder_index.encode(manifest, weight_map, sum(rank.nbytes for rank in ranks), in_pieces)
        foreign = ownership.ForeignWeights(self._folder, present, {*shards, *self._old_shards})
        foreign.copy_index_aside()
        if not self._write_index(index, text, unless):
            return
        self._committed, self._wants_sweep = shards, False  # the old shards stay until the new ones are sure
        try:
            self._check_whole({name: shards[name] for rank in local for name in rank.shards}, text)
        finally:
            self._lock.check()  # the index may have been on its way for minutes
        self._wants_sweep = not self._is_nested
        foreign.move_aside()
        self.close()

    def _check_written(self, rank: Written, present: Mapping[str, Listed]) -> None:
        """Raise unless a rank's shards are in this folder, and note their sizes."""
        for name, shard in rank.shards.items():
            is_whole = name in present and shard.nbytes in (0, present[name].size_bytes)
            if not is_whole or (rank.folder != self._folder.path and not self._is_here(name, shard)):
                raise CorruptError(
                    f"{self._folder.name}: rank {shard.rank} wrote {name} to {printable(rank.folder)}, but it is not "
                    f"here, or not whole, so nothing was committed. {_ONE_FOLDER}"
                )
            shard.nbytes = present[name].size_bytes

    def _write_index(self, index: StorePath, text: bytes, unless: Callable[[], bool]) -> bool:
        sink = index.create(len(text), ordered=True)
        try:
            sink.write_at(0, memoryview(text))
            sink.flush()
            if unless():
                return False
            sink.commit()
        except OSError as error:
            if error.errno == errno.EIO and not isinstance(self._folder, LocalPath):
                self.may_yet_commit, self._wants_sweep = True, False
            raise
        finally:
            sink.abort()
        return True

    def _check_whole(self, shards: dict[str, Shard], index_text: bytes) -> None:
        """Raise unless every file that was committed is still there, at its full size."""
        sizes = {name: entry.size_bytes for name, entry in self._folder.entries().items()}
        lost = [name for name, shard in shards.items() if sizes.get(name) != shard.nbytes]
        if lost and not self._old_shards:  # withdraw it, or readers would find a damaged step where there was none
            with contextlib.suppress(OSError, Error):
                index = self._folder.child(INDEX_NAME)
                if folder_index.read(index) == folder_index.decode(index_text, index.name):
                    index.remove()
        if lost or INDEX_NAME not in sizes:
            raise CorruptError(
                f"{self._folder.name} lost {listing(lost or [INDEX_NAME])} as it was being saved, so nothing older was "
                "removed. Find out what else changes this folder, and save again."
            )

    def _is_here(self, name: str, shard: Shard) -> bool:
        with contextlib.suppress(Error), contextlib.closing(self._folder.child(name).open()) as source:
            return bool(open_shard(source, shard.checksum))
        return False

    def _sweep(self) -> None:
        """Remove the shards of ours that the index does not name.

        The folder is listed before the index is read, so a save that comes in between loses nothing.
        """
        assert self._lock is not None
        committed = self._committed or ()
        names = [name for name in self._folder.entries() if SHARD_NAME.fullmatch(name) and name not in committed]
        if not names:
            return
        live = ownership.listed_shards(self._folder)
        # Any shard but this save's own may be all that is left of a checkpoint, or belong to an index on its way.
        if live is None or (self._is_contended and self._committed is None):
            names = [name for name in names if self._has_suffix(name)]
        if names := [name for name in names if name not in (live or ())]:
            self._lock.check()
            with contextlib.suppress(OSError):  # litter does no harm, and the next save tries again
                if self._committed is None:  # the index that leaves them out may come from a save that failed to flush
                    self._folder.flush_folder()
                ownership.remove_shards(self._folder, names, self._old_shards)

    def _has_suffix(self, name: str) -> bool:
        match = SHARD_NAME.fullmatch(name)
        return match is not None and (match[2] or "") == self._suffix

    def close(self) -> None:
        """Remove the shards that are no longer wanted, be they the old ones or this save's, and let go."""
        if self._lock is None:
            return
        try:
            if self._wants_sweep:
                self._wants_sweep = False
                with contextlib.suppress(OSError, Error):
                    self._sweep()
        finally:
            self._is_letting_go = True
            if self._owns_lock:
                self._lock.release(remove=True)
            if self in _here.writes:
                _here.writes.remove(self)
        if self._made_folder and self._committed is None:
            self._folder.remove_folder()
        self._lock = None
