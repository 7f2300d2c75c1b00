"""One rank's shared memory. It has two *sides*, which take turns, so that a kill always leaves one whole."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Callable

from warmstart.core.device import Allocator
from warmstart.core.limits import PAGE_BYTES, round_up
from warmstart.core.storage import NOWHERE, Storage
from warmstart.engine.snapshot import Buffers
from warmstart.errors import NO_ROOM
from warmstart.memory import shared_file
from warmstart.memory.staging import Pinning
from warmstart.run.memory.sizes import check_memory_for
from warmstart.series.memory_folder import DATA, INDEX, SHARDS, MemoryFolder, SlotRecord, open_privately
from warmstart.stores.file_lock import FileLock
from warmstart.stores.locks import Busy

_PATIENCE_S = 3.0  # with a save to the disk, after which snapshots go on without the side that it has


class Slot:
    def __init__(self, folder: MemoryFolder, name: str) -> None:
        self._folder, self.name, self._path = folder, name, folder.path_of(name + DATA)
        self._lock = FileLock(self._path)
        self._inode = 0
        self.data = NOWHERE

    def holds(self, save: tuple[int, float]) -> bool:
        record = self._folder.read(self.name + SHARDS, SlotRecord)
        return record is not None and record.save == save

    def clear(self) -> None:
        self._folder.remove(self.name + INDEX, self.name + SHARDS)

    def fit(self, nbytes: int, *, may_shrink: bool = True) -> Storage:
        """Have room for so many bytes, or raise OSError."""
        if not self._is_in_place():
            self._claim()
        status = os.stat(self._path)
        size_bytes = status.st_size
        if not 0 < nbytes <= size_bytes or (may_shrink and size_bytes > 1.25 * nbytes + PAGE_BYTES):
            size_bytes = max(round_up(nbytes + nbytes // 64 + 1, PAGE_BYTES), 0 if may_shrink else size_bytes)
        if size_bytes != self.data.nbytes:
            self.data = NOWHERE
            check_memory_for(size_bytes - 512 * status.st_blocks)
            with open(self._path, "r+b", buffering=0) as file:
                self.data = shared_file.resized(file.fileno(), size_bytes)
        return self.data

    def _is_in_place(self) -> bool:
        """A system may clear a user's shared memory, as at a logout."""
        with contextlib.suppress(FileNotFoundError):
            return self._lock.is_held and os.stat(self._path).st_ino == self._inode
        return False

    def _claim(self) -> None:
        self.close()
        self._folder.make()
        try:
            self._lock_own_file(wait=False)
        except Busy:  # a rank of an earlier job still lives, and may yet write there
            self.clear()
            self._folder.remove(self.name + DATA)
            self._lock_own_file(wait=True)

    def _lock_own_file(self, *, wait: bool) -> None:
        os.close(open_privately(self._path, os.O_RDWR | os.O_CREAT))
        self._lock.acquire(wait=wait)
        self._inode = os.stat(self._path).st_ino

    def close(self) -> None:
        self.data = NOWHERE
        self._lock.release()

    def free(self) -> None:
        if self._is_in_place() and self.data.allocator is None:  # pinned pages go once they are unpinned
            shared_file.give_up_pages(self.data)
        self.close()
        if os.path.exists(self._path):
            self._folder.free_slot(self.name)


class Side:
    def __init__(self, folder: MemoryFolder, name: str) -> None:
        self.own, self.neighbours = Slot(folder, f"{name}-own"), Slot(folder, f"{name}-neighbours")
        self.slots = (self.own, self.neighbours)
        self.lent: Storage | None = None  # the snapshot that belongs here, while a save is written from it
        self.is_overdue = False  # that save has been waited for in vain


class Sides(Buffers):
    """Gives a snapshot its slot to be copied into, or else private memory, from which its share is copied there."""

    def __init__(self, is_disk_idle: Callable[[float], bool]) -> None:
        super().__init__()
        self._is_disk_idle = is_disk_idle
        self.both: list[Side] = []
        self.newest: Side | None = None  # of a whole snapshot
        self.current: Side | None = None  # of the one that is being taken
        self.share_bytes = math.inf  # that this rank is expected to keep
        self._private: Storage | None = None  # that has been lent

    def open(self, folder: MemoryFolder, place: int) -> None:
        """`place` is this rank's among those of its node."""
        self.both = [Side(folder, f"{place}{letter}") for letter in "ab"]
        self.newest = self.current = None

    def note_resume(self, save: tuple[int, float] | None) -> None:
        holders = (side for side in self.both if save and any(slot.holds(save) for slot in side.slots))
        self.newest = next(holders, None)

    def take(self, nbytes: int, pinned: Allocator | None) -> Storage:
        side = self.current = self._side_to_overwrite()
        for each in self.both if self.newest is None else [side]:
            for slot in each.slots:
                slot.clear()
        if (buffer := self._in_slot(side.own, nbytes, pinned)) is None:
            buffer = self._private = super().take(nbytes, pinned)
        side.lent, side.is_overdue = buffer, False
        return buffer

    def _side_to_overwrite(self) -> Side:
        first, second = self.both
        older, newer = (second, first) if self.newest is first else (first, second)
        if older.lent is None or self._is_disk_idle(0 if older.is_overdue else _PATIENCE_S):
            return older
        older.is_overdue = True
        if newer.lent is not None:  # Ctrl-C has kept one of them from being given back
            self._is_disk_idle(math.inf)
        return newer

    def _in_slot(self, slot: Slot, nbytes: int, pinned: Allocator | None) -> Storage | None:
        if nbytes > 1.1 * self.share_bytes + 16 * PAGE_BYTES:
            return None
        try:
            data = slot.fit(nbytes)
        except OSError as error:  # a save that is due must still be made
            if error.errno not in NO_ROOM:
                raise
            return None
        self.release()
        if isinstance(pinned, Pinning) and data.allocator is None:
            slot.data = pinned.adopt(data)
        return slot.data

    def give_back(self, buffer: Storage) -> None:
        for side in self.both:
            if side.lent is buffer:
                side.lent = None
        if buffer is self._private:
            self._private = None
            super().give_back(buffer)

    def close(self, *, frees: bool) -> None:
        self.release()
        for slot in (slot for side in self.both for slot in side.slots):
            slot.free() if frees else slot.close()
        self.both, self.newest, self.current = [], None, None
