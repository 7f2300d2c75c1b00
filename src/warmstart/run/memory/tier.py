"""A Run's snapshots in memory, as the Run sees them."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import sys
import weakref
from collections import deque
from typing import Any

from msgspec.structs import replace

from warmstart.core import workers
from warmstart.errors import NO_ROOM, Error, UnsupportedError, listing, warn
from warmstart.formats.native.folder_index import FolderManifest
from warmstart.frameworks.glimpse import are_finite
from warmstart.ranks.coordinator import Coordinator
from warmstart.ranks.neighbours import Nodes
from warmstart.ranks.nodes import find_leaders
from warmstart.run.memory import sizes
from warmstart.run.memory.finding import SnapshotSearch
from warmstart.run.memory.sending import send_to_neighbours
from warmstart.run.memory.slots import Sides
from warmstart.run.memory.snapshot_draft import SnapshotDraft
from warmstart.run.memory.writing_out import write_out
from warmstart.run.writer import RunWriter
from warmstart.runtime import exiting
from warmstart.runtime.forking import on_fork
from warmstart.saving.background import Saver
from warmstart.saving.content import Content
from warmstart.saving.pending import Pending
from warmstart.saving.start import Save
from warmstart.saving.write import write_checkpoint
from warmstart.series import memory_folder
from warmstart.series.memory_folder import INDEX, TOKEN_NAME, IndexRecord, MemoryFolder
from warmstart.series.memory_history import Candidate
from warmstart.stores.local import LocalPath

_DOUBTS_BEFORE_A_WARNING = 3


class MemoryTier:
    """Snapshots have a queue and a connection of their own, so they go on while a save is being written.

    A Run that takes none still resumes from those that it finds.
    """

    def __init__(self, writer: RunWriter, disk: Saver, ranks: Coordinator, *, is_wanted: bool) -> None:
        if is_wanted and not (sys.platform == "linux" and os.path.isdir(memory_folder.ROOT)):
            raise UnsupportedError(f"memory_every needs Linux's {memory_folder.ROOT}. Leave it out on this system.")
        self._writer, self._disk, self._ranks, self.is_wanted = writer, disk, ranks, is_wanted
        self._sides = Sides(disk.is_idle)
        self.saver = Saver(self._sides)
        self._folder: MemoryFolder | None = None
        self._nodes, self._has_one_home = Nodes([0]), True
        self._saves: deque[tuple[int, float]] = deque(maxlen=2)  # of the last snapshots that were resumed or taken
        self._last_save: Pending | bool = False  # of the newest of those to the disk, or whether it is there
        self._is_spent = False  # what the memory holds is this Run's to free
        self._is_needed = False  # it has training that was meant for the disk, and could not be put there
        self._doubts, self._has_warned_of_neighbours = 0, False
        self._process = 0
        self._usual_not_finite: int | None = None  # of the last state that is known to be sound
        self._awaits_a_first_count = False  # the job has begun with finite weights, and kept nothing yet

    @property
    def is_taking(self) -> bool:
        return self.is_wanted and self._folder is not None and self._process == os.getpid()

    def open(self, ranks: Coordinator, leaders: list[int]) -> None:
        """Call this within `together`, with the lock. `leaders` are those of the run's own folders."""
        root = self._writer.steps.root
        memory_folder.clear_orphans(root)
        if not ranks.any(self.is_wanted or bool(memory_folder.folders_at(root))):
            return
        token = (memory_folder.token_of(root) or memory_folder.new_token(root)) if self._writer.is_leader else b""
        tokens = ranks.gather(token, bytes)
        folder = MemoryFolder.of(root, ranks.scatter([tokens[leader] for leader in leaders if tokens], bytes))
        with ranks.stage():
            folder.make()
        self._nodes, self._has_one_home = Nodes(find_leaders(LocalPath(folder.path), ranks)), not any(leaders)
        self._sides.open(folder, self._nodes.place_of(ranks.rank))
        self._sides.share_bytes = math.inf if ranks.size == 1 else 0
        self._folder, self._process, self._is_spent = folder, os.getpid(), False
        self._saves.clear()
        self._is_needed = False
        _open.add(self)

    def connect(self) -> None:
        """Lanes are numbered as they are taken, so no background thread may take one."""
        if self.is_wanted:
            with self._ranks.together("start of the snapshots"):
                pass

    # Coming back

    def search(self, ranks: Coordinator) -> SnapshotSearch | None:
        self.settle()
        name = self._writer.steps.root.name
        return None if self._folder is None else SnapshotSearch(self._folder, self._nodes, ranks, name)

    def note_resume(self, taken: Candidate | None, not_finite: int | None, state: Any) -> None:
        """`not_finite` is the count of what was restored, if there is any."""
        self._saves.clear()
        self._usual_not_finite = not_finite
        self._awaits_a_first_count = self.is_wanted and not_finite is None and are_finite(state)
        if self.is_wanted:  # saves use the slots, and not the memory in which a step has been checked
            self._disk.buffers.release()
        self._saves.extend([taken.snapshot.save] if taken else [])
        self._sides.note_resume(taken.snapshot.save if taken else None)
        self._last_save, self._is_spent = taken is None or taken.is_on_disk, self._is_spent or self.is_wanted

    # Taking snapshots

    def check_room(self, state: Any) -> None:
        if self.is_wanted and self._folder is not None:
            sizes.check_before_training(state, self._folder, self._nodes, self._ranks.rank)

    def reserve(self, content: Content) -> None:
        """Take the memory now, so that a lack of it is known at once. A snapshot that is there stays whole."""
        if not self.is_taking or self._folder is None:
            return
        self.saver.settle()
        need = sizes.need_of(content, self._nodes, self._ranks.rank)
        if self._ranks.size > 1:
            self._sides.share_bytes = need.own_bytes
        wanted = [(slot, nbytes) for side in self._sides.both for slot, nbytes in zip(side.slots, need) if nbytes]
        try:
            workers.run_tasks(lambda each: each[0].fit(each[1], may_shrink=False), wanted)
        except OSError as error:
            if error.errno not in NO_ROOM:
                raise
            raise sizes.too_little(self._folder, 2 * sum(need) * len(self._nodes.beside(self._ranks.rank))) from None

    def draft(self, about: FolderManifest, shard_bytes: int) -> SnapshotDraft:
        assert self._folder is not None
        return SnapshotDraft(self._folder, self._sides, self._nodes, replace(about), shard_bytes)

    def has_diverged_at_once(self, state: Any) -> bool:
        """A run's first snapshot has no earlier count to be compared with, so its weights are read."""
        has_diverged = self._awaits_a_first_count and not are_finite(state)
        self._awaits_a_first_count = has_diverged
        return has_diverged

    def save_of(self, draft: SnapshotDraft, started: float, doubt: str | None = None) -> Save:
        """With a doubt on any rank of whether the state is that step's, it is dropped on all."""
        self._last_save, self._is_spent = False, True

        def write(content: Content, _: object, ranks: Coordinator) -> None:
            if doubt is None or not self._is_in_doubt(doubt, draft.topic):
                self._write(content, draft)

        return Save(draft, self._ranks, self.saver, started, write=write)

    def _is_in_doubt(self, own: str, topic: str) -> bool:
        with self._ranks.together(topic):
            doubts = self._ranks.gather(own, str)
            doubt = self._ranks.broadcast(lambda: max(doubts), str)
        self._doubts += bool(doubt)
        if doubt and self._doubts == _DOUBTS_BEFORE_A_WARNING and self._ranks.is_first:
            warn(
                f"no snapshot is kept while {doubt}, since it could mix two steps. Bring the whole state up to date "
                "before you call `due`, or use `loop`. Saves are not affected."
            )
        return bool(doubt)

    def _write(self, content: Content, draft: SnapshotDraft) -> None:
        draft.usual_not_finite = self._usual_not_finite
        write_checkpoint(content, draft, self._ranks)
        if not draft.has_diverged:
            self._usual_not_finite = draft.not_finite
        self._saves.append(draft.save)
        if len(self._nodes.members) > 1:
            self._warn_of_neighbours(send_to_neighbours(draft, self._ranks))
        self._sides.newest = draft.side
        if self._nodes.place_of(self._ranks.rank) == 0:
            _free_places_from(len(self._nodes.beside(self._ranks.rank)), draft.folder)

    def _warn_of_neighbours(self, ranks: list[int]) -> None:
        if ranks and not self._has_warned_of_neighbours:
            self._has_warned_of_neighbours = True
            warn(
                f"rank {listing(ranks)} cannot reach the node before its own, and keeps no copy of that node's "
                "snapshot. After a failure, the job may have to go back to its last save. Let the job's machines "
                "connect to one another on any port."
            )

    def note_save(self, pending: Pending | bool) -> None:
        """The newest snapshot, if there is any, is no newer than a step that is going to the disk or is there."""
        self._last_save, self._is_spent, self._awaits_a_first_count = pending, True, False

    def add_sketch(self, step: int, sketch: bytes) -> None:
        def add(folder: MemoryFolder, name: str) -> None:
            if (record := folder.read(name, IndexRecord)) is not None and record.heading.summary.step == step:
                record.heading.summary.next_step, record.heading.summary.revision = sketch, 1
                with contextlib.suppress(OSError):
                    folder.write(name, record)

        if self._folder is not None and (side := self._sides.current) is not None:
            self.saver.submit(functools.partial(add, self._folder, side.own.name + INDEX), None)

    def settle(self) -> Exception | None:
        """Wait for the snapshot that is under way, and give the failure of any that nobody has seen."""
        failure = None
        while True:
            try:
                self.saver.wait()
                return failure
            except Exception as error:
                failure = failure or error

    # The end

    def is_on_disk(self) -> bool:
        last = self._last_save
        return last if isinstance(last, bool) else last.done() and last._error is None

    def rescue(self, *, tells_mirror: bool, is_in_order: bool = False) -> None:
        """Write the last snapshot to the disk, if this rank can do that alone."""
        self.settle()
        self._disk.settle()
        if self._folder is None or self.is_on_disk() or not (self._has_one_home and self._saves):
            return
        if is_in_order and not self._is_spent:  # this Run has only looked at it, and leaves it there
            return
        try:
            if self._ranks.is_first:
                saves = list(self._saves)
                self._last_save = write_out(self._writer, self._folder, saves, tells_mirror, prunes=is_in_order)
        except (OSError, Error) as error:
            self._is_needed = True
            warn(f"the last snapshot could not be written to the disk, and stays in memory: {error}")
        if is_in_order and self.is_wanted:  # the other ranks are about to free what rank 0 reads
            is_needed, self._is_needed = self._is_needed, True
            with contextlib.suppress(Error), self._ranks.together("end of the snapshots"):
                self._is_needed = self._ranks.any(is_needed)

    def close(self, *, is_in_order: bool) -> None:
        """After a failure, the other nodes may need what this one has, even of a step that is on its disk."""
        self.settle()
        self._end(frees=(is_in_order and not self._is_needed) or (self._ranks.size == 1 and self.is_on_disk()))

    def _end(self, *, frees: bool) -> None:
        if (folder := self._folder) is None or self._process != os.getpid():
            return
        is_unused = len(self._nodes.members) == 1 and not folder.names(INDEX)
        frees = (frees and (self._is_spent or is_unused)) or (is_unused and self._ranks.size == 1)
        self._sides.close(frees=frees)
        with contextlib.suppress(OSError, Error):
            folder.free() if frees else folder.remove_if_empty()
            if frees and self._writer.is_leader:
                self._writer.lock.check()
                self._writer.steps.root.child(TOKEN_NAME).remove()
        self._folder = None
        _open.discard(self)

    def note_dropped(self) -> None:
        """The collector may call this anywhere, so nothing is waited for."""
        if self.saver.is_idle() and self._disk.is_idle():
            self._end(frees=self.is_on_disk())


def _free_places_from(first: int, folder: MemoryFolder) -> None:
    """An earlier job may have had more ranks on this node."""
    for slot in folder.names(memory_folder.DATA):
        if (place := slot.partition("-")[0][:-1]).isdecimal() and int(place) >= first:
            folder.free_slot(slot)


_open: weakref.WeakSet[MemoryTier] = weakref.WeakSet()


def _close_all() -> None:
    """Nothing tells how a program ends that never closed its Run, so nothing of its training is dropped."""
    for tier in list(_open):
        tier.rescue(tells_mirror=False)
        tier.close(is_in_order=tier.is_on_disk() and not hasattr(sys, "last_value"))


exiting.last_hooks.insert(0, _close_all)  # while the run's lock is still held
on_fork(after_in_child=_open.clear)
