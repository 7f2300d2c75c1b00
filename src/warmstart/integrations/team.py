"""The ranks of a trainer's job, as they save and resume its folders together."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from warmstart.api.restoring import Options, opened_together, restore_from
from warmstart.api.saves import Save, job_for
from warmstart.api.saving import save_queued
from warmstart.core.index import Index
from warmstart.core.threads import Latch
from warmstart.engine.pending import Pending
from warmstart.engine.saver import Saver
from warmstart.engine.saving import SaveRequest
from warmstart.engine.shards import SHARD_BYTES
from warmstart.errors import CorruptError, UnsupportedError, printable, warn
from warmstart.integrations import checking, folders
from warmstart.integrations.names import PIECES
from warmstart.ranks.coordinator import SOLO, Coordinator
from warmstart.ranks.groups import coordinator_for
from warmstart.ranks.nodes import find_leaders
from warmstart.restoring.capture import capture
from warmstart.run.resuming import check_together
from warmstart.stores.local import LocalPath

# A checkpoint's first file waits this long for the snapshots of its others, whose cores its writing would take.
_HEAD_START_S = 1.0


def has_dtensors(model: Any) -> bool:
    tensors = sys.modules.get("torch.distributed.tensor")
    return tensors is not None and any(isinstance(each, tensors.DTensor) for each in model.parameters())


@dataclass(slots=True)
class DraftFolder:
    """A checkpoint that is being filled under a hidden name."""

    folder: Path
    final: Path
    is_leader: bool  # this rank is the lowest that sees the folder, and commits it
    is_shared: bool  # every rank sees it
    inode: int
    saves: dict[str, Pending] = field(default_factory=dict)  # by file
    is_filled: Latch = field(default_factory=Latch)
    made_later: list[str] = field(default_factory=list)  # files of ours that the commit writes

    def is_in_place(self) -> bool:
        """False if the folder has gone since it was made. A file that was written afterwards has made another."""
        return self.folder.is_dir() and self.folder.stat().st_ino == self.inode


class Restorable(NamedTuple):
    """A live state, with the options by which it is restored."""

    state: Any
    options: Options


class _Coordinators(NamedTuple):
    """The pieces have a connection of their own, since they are saved while the training thread goes on."""

    usual: Coordinator
    for_pieces: Coordinator


class Team:
    """Every rank calls every method, except `save_file`."""

    def __init__(self, *, alone_with: Saver | None = None) -> None:
        """Given a saver, it is a team of this rank alone, whatever the job's size."""
        self.saver, self._is_alone = alone_with or Saver(), alone_with is not None
        self.held = checking.HeldFiles(self.saver.buffers)
        self._pieces = contextlib.ExitStack()
        self._checked_pieces: dict[Path, Index] = {}
        self._shared: dict[Path, bool] = {}
        self._group: Any = None
        self._coordinators = _Coordinators(SOLO, SOLO)

    def __reduce__(self) -> tuple[type[Team], tuple[()]]:
        return Team, ()

    def _coordinator(self, *, for_pieces: bool = False) -> Coordinator:
        dist = sys.modules["torch.distributed"]
        is_many = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        group = dist.group.WORLD if is_many and not self._is_alone else None
        if group is not self._group:
            coordinators = _Coordinators(coordinator_for(group, own_lane=True), coordinator_for(group, own_lane=True))
            for coordinator in coordinators:  # lanes are numbered as they are taken
                with coordinator.meeting("first save or resume"):
                    pass
            self._group, self._coordinators = group, coordinators
        return self._coordinators.for_pieces if for_pieces else self._coordinators.usual

    @property
    def rank(self) -> int:
        return self._coordinator().rank

    def lead(self, action: Callable[[], Any]) -> Any:
        with (coordinator := self._coordinator()).meeting("look at the checkpoints"):
            return coordinator.lead(action)

    def any(self, condition: bool) -> bool:
        with (coordinator := self._coordinator()).meeting("end of a save"):
            return bool(coordinator.exchange(lambda: condition, lambda each: [any(each)] * len(each)))

    def gather(self, value: Any) -> list[Any]:
        size = self._coordinator().size
        values = [value] * size
        if size > 1:
            sys.modules["torch.distributed"].all_gather_object(values, value)
        return values

    # Saving

    def begin(self, draft: Path, final: Path, hidden: Path | None = None) -> DraftFolder:
        """Wait for the save before, and make an empty draft. `hidden` is the folder that has only drafts in it."""
        self.saver.settle()
        coordinator, hidden = self._coordinator(), hidden or draft
        with coordinator.meeting(f"save to {final.name}"):
            leaders = find_leaders(LocalPath(str(hidden.parent)), coordinator)
            is_leader = leaders[coordinator.rank] == coordinator.rank
            coordinator.agree(lambda: folders.begin(hidden, draft) if is_leader else None)
        inode = draft.stat().st_ino if is_leader else 0
        begun = DraftFolder(draft, final, is_leader, is_shared=not any(leaders), inode=inode)
        self.saver.submit(functools.partial(begun.is_filled.wait, _HEAD_START_S), None)
        return begun

    def shares(self, folder: Path) -> bool:
        """Tell whether every rank sees one folder under this name."""
        if folder not in self._shared:
            with (coordinator := self._coordinator()).meeting("look at a folder"):
                self._shared[folder] = not any(find_leaders(LocalPath(str(folder)), coordinator))
        return self._shared[folder]

    def can_save(self, state: Any) -> bool:
        """Tell whether we can store every rank's state. If not, warn that the trainer is left to it."""
        try:
            capture(state)
        except UnsupportedError as error:
            warn(f"the trainer writes this checkpoint in its own format, before the call returns, because {error}")
            return not self.any(True)
        return not self.any(False)

    def save_file(self, draft: DraftFolder, name: str, state: Any) -> None:
        draft.saves[name] = save_queued(self.saver, state, draft.folder / name)

    def save_pieces(self, draft: DraftFolder, state: Any) -> None:
        draft.saves[PIECES] = self.save_together(draft.folder / PIECES, state)

    def save_together(self, folder: Path, state: Any, *, compress: bool = False) -> Pending:
        coordinator = self._coordinator(for_pieces=True)
        request = SaveRequest(LocalPath(str(folder.absolute())), compress=compress, shard_bytes=SHARD_BYTES)
        return Save(job_for(request, coordinator), coordinator, self.saver).later(state, queued=True)

    def commit_later(self, draft: DraftFolder, commit: Callable[[], None]) -> list[Pending]:
        """Have the leader run `commit` behind the draft's saves. Every rank must have written its own files by now."""
        draft.is_filled.set()
        pending = list(draft.saves.values())
        if draft.is_leader:
            pending.append(self.saver.follow(list(pending), commit, LocalPath(str(draft.final))))
        self.saver.raise_unseen(but=pending)
        return pending

    def wait(self) -> None:
        """Return when the last checkpoint is there for every rank, or raise its failure on all."""
        with (coordinator := self._coordinator()).meeting("wait for a checkpoint"):
            coordinator.agree(self.saver.wait)

    # Resuming

    def check(self, folder: Path) -> None:
        """Raise CorruptError on all unless a checkpoint is whole. What is read stays in memory until `release`."""

        def check_files() -> bool:
            if folder.is_dir():
                folders.finish(folder)
            checking.verify(folder, self.held, leaves_pieces=True)
            return checking.is_ours(folder) and PIECES in folders.checksums_of(folder)

        self.release()
        if self.lead(check_files):
            with (coordinator := self._coordinator()).meeting("check of a checkpoint"):
                index = self._pieces.enter_context(opened_together(folder / PIECES, coordinator))
                check_together(index, coordinator, self.saver.buffers, self._pieces)
            self._checked_pieces[folder.resolve()] = index

    def newest_sound(self, parent: Path) -> Path | None:
        """Find the checkpoint to resume from, and set aside the newer ones that are damaged or half-written."""
        names: list[str] = self.lead(lambda: [path.name for path in reversed(checking.numbered_in(parent).values())])
        damaged: dict[Path, CorruptError] = {}
        for folder in (parent / name for name in names):
            try:
                self.check(folder)
            except CorruptError as error:
                damaged[folder] = error
                continue
            for path, reason in damaged.items():
                new_name = self.lead(functools.partial(folders.set_aside, path, "damaged"))
                warn(f"passed over {path.name}, which is now {new_name}: {reason}")
            return folder
        if damaged:
            raise CorruptError(f"{printable(parent)} has no sound checkpoint: {' '.join(map(str, damaged.values()))}")
        return None

    def restore_pieces(self, folder: Path, parts: Callable[[Index], Restorable]) -> None:
        self.restore_together(folder / PIECES, parts, self._checked_pieces.get(folder.resolve()))

    def restore_together(self, path: Path, parts: Callable[[Index], Restorable], index: Index | None = None) -> Any:
        """`parts` looks at the index, and gives the live state with the options for it."""
        with (coordinator := self._coordinator()).meeting("restore"), contextlib.ExitStack() as held:
            index = index or held.enter_context(opened_together(path, coordinator))
            state, options = parts(index)
            return restore_from(state, index, options, coordinator)

    def release(self) -> None:
        self.held.release()
        self._checked_pieces.clear()
        self._pieces.close()
