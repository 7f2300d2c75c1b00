"""The ranks of a trainer's job, as they save and resume its folders together."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import shutil
import sys
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from warmstart.api.restoring import opened_together
from warmstart.core.index import Index
from warmstart.errors import CorruptError, Error, UnsupportedError, listing, printable, warn
from warmstart.frameworks.rng import RandomState
from warmstart.integrations.held import HeldFiles
from warmstart.ranks.coordinator import SOLO, Coordinator
from warmstart.ranks.groups import coordinator_for
from warmstart.ranks.nodes import find_leaders
from warmstart.ranks.vote import SaveVote, Wish
from warmstart.restoring.new_ranks import deriving
from warmstart.restoring.restore import Options, restore_from
from warmstart.run.resuming import check_together
from warmstart.runtime.threads import Latch
from warmstart.saving.background import Saver
from warmstart.saving.capture import capture
from warmstart.saving.content import SaveOptions
from warmstart.saving.draft import Draft
from warmstart.saving.folder_draft import FolderDraft
from warmstart.saving.pending import Pending
from warmstart.saving.start import Save, draft_for
from warmstart.series import sealed
from warmstart.series.choosing import newest_step_in
from warmstart.series.editing import WritableSeries
from warmstart.series.head import strays_in
from warmstart.series.kinds import Kind
from warmstart.series.names import NOT_FINITE, PIECES, SAVED_AT_STEP, WEIGHTS
from warmstart.stores import locate
from warmstart.stores.local import LocalPath

# A checkpoint's first file waits this long for the snapshots of its others, whose cores its writing would take.
_HEAD_START_S = 1.0
T = TypeVar("T")


def local_folder(path: str | os.PathLike[str]) -> Path:
    """A trainer would take a bucket's URL for a local folder, which is lost with the machine."""
    if locate.scheme_of(path) or not isinstance(locate.readable_of(path), LocalPath):
        raise ValueError(f"a trainer saves to a local folder, not to {printable(path)}. Upload it with `warmstart cp`.")
    return Path(path)


def series_of(folder: Path, kind: Kind) -> WritableSeries:
    return WritableSeries(LocalPath(str(folder)), kind)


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
    hidden: Path  # the folder that has only drafts in it
    is_blocking: bool = False  # its files are written at once, and need no snapshot
    files: list[str] = field(default_factory=list)  # of ours
    drafts: list[Draft] = field(default_factory=list)
    saves: list[Pending] = field(default_factory=list)
    is_filled: Latch = field(default_factory=Latch)

    def is_in_place(self) -> bool:
        """False if the folder has gone since it was made. A file that was written afterwards has made another."""
        return self.folder.is_dir() and self.folder.stat().st_ino == self.inode

    def seal(self, *, marked: bool = False) -> None:
        if count := sum(draft.not_finite or 0 for draft in self.drafts):
            (self.folder / NOT_FINITE).write_text(json.dumps({"bytes": count}))
        sealed.seal(self.folder, self.files, marked=marked)

    def make_way(self, kind: Kind, last_kept: int) -> None:
        """Set aside the checkpoints of a training that this one has gone back on, so that nothing resumes those."""
        if aside := series_of(self.final.parent, kind).set_later_aside(last_kept):
            warn(f"{printable(self.final.parent)} had checkpoints of another history, which are now {listing(aside)}.")

    def clear(self) -> None:
        """Remove whatever has not been committed."""
        shutil.rmtree(self.hidden, ignore_errors=True)


class Restorable(NamedTuple):
    """A live state, with the options by which it is restored."""

    state: Any
    options: Options


class _Coordinators(NamedTuple):
    """The pieces have a connection of their own, since they are saved while the training thread goes on."""

    usual: Coordinator
    for_pieces: Coordinator


class TrainerRanks:
    """Every rank calls every method, except `save_file`."""

    def __init__(self, *, alone_with: Saver | None = None) -> None:
        """Given a saver, it stands for this rank alone, whatever the job's size."""
        self.saver, self._is_alone = alone_with or Saver(), alone_with is not None
        self.held = HeldFiles(self.saver.buffers)
        self._pieces = contextlib.ExitStack()
        self._checked_pieces: dict[Path, Index] = {}
        self._shared: dict[Path, bool] = {}
        self._group: Any = None
        self._coordinators = _Coordinators(SOLO, SOLO)

    def __reduce__(self) -> tuple[type[TrainerRanks], tuple[()]]:
        return TrainerRanks, ()

    def _coordinator(self, *, for_pieces: bool = False) -> Coordinator:
        dist = sys.modules["torch.distributed"]
        is_many = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        group = dist.group.WORLD if is_many and not self._is_alone else None
        if group is not self._group:
            coordinators = _Coordinators(coordinator_for(group, own_lane=True), coordinator_for(group, own_lane=True))
            for coordinator in coordinators:  # lanes are numbered as they are taken
                with coordinator.together("first save or resume"):
                    pass
            self._group, self._coordinators = group, coordinators
        return self._coordinators.for_pieces if for_pieces else self._coordinators.usual

    @property
    def rank(self) -> int:
        return self._coordinator().rank

    def lead(self, action: Callable[[], T]) -> T:
        """Give every rank the plain value that an action has on rank 0."""
        with (coordinator := self._coordinator()).together("look at the checkpoints"):
            kind: Any = Any
            result: T = coordinator.broadcast(action, kind)
            return result

    def any(self, condition: bool) -> bool:
        with (coordinator := self._coordinator()).together("end of a save"):
            return coordinator.any(condition)

    def vote(self, wishes: Callable[[], Wish]) -> SaveVote:
        return self._coordinator().vote(self.lead(lambda: uuid.uuid4().hex), wishes)

    def restore_random(self, saved: list[dict[str, Any]], rank: int) -> None:
        """`saved` has each rank's state of `RandomState`. A new rank derives its own, if it can reach the others."""
        ranks, generators = self._coordinator(), RandomState()
        if ranks.size > len(saved):
            with ranks.together("new ranks' random streams"), deriving(ranks, len(saved), generators.streams):
                generators.load_state_dict(saved[rank % len(saved)])
        elif rank < len(saved):
            generators.load_state_dict(saved[rank])

    def gather(self, value: Any) -> list[Any]:
        size = self._coordinator().size
        values = [value] * size
        if size > 1:
            sys.modules["torch.distributed"].all_gather_object(values, value)
        return values

    # Saving

    @contextlib.contextmanager
    def drafting(self, draft: Path, final: Path, hidden: Path | None = None) -> Iterator[DraftFolder]:
        """Wait for the save before, and make an empty draft, which is removed if the block fails."""
        self.saver.settle()
        coordinator, hidden = self._coordinator(), hidden or draft
        with coordinator.together(f"save to {final.name}"):
            leaders = find_leaders(LocalPath(str(hidden.parent)), coordinator)
            if is_leader := leaders[coordinator.rank] == coordinator.rank:
                sealed.begin(hidden, draft)
        inode = draft.stat().st_ino if is_leader else 0
        begun = DraftFolder(draft, final, is_leader, is_shared=not any(leaders), inode=inode, hidden=hidden)
        try:
            yield begun
        except Exception:
            begun.is_filled.set()
            if is_leader:
                self.saver.submit(begun.clear, None).result()
            raise
        finally:
            begun.is_filled.set()

    def shares(self, folder: Path) -> bool:
        """Tell whether every rank sees one folder under this name."""
        if folder not in self._shared:
            with (coordinator := self._coordinator()).together("look at a folder"):
                self._shared[folder] = not any(find_leaders(LocalPath(str(folder)), coordinator))
        return self._shared[folder]

    def can_save(self, state: Any) -> bool:
        """Tell whether we can store every rank's state. If not, warn that the trainer is left to it."""
        try:
            capture(state, takes_objects=False)
        except UnsupportedError as error:
            warn(f"the trainer writes this checkpoint in its own format, before the call returns, because {error}")
            return not self.any(True)
        return not self.any(False)

    def save_file(self, draft: DraftFolder, name: str, state: Any) -> None:
        step = newest_step_in(LocalPath(str(draft.final))) if name == WEIGHTS else None  # as after the last epoch
        options = SaveOptions({} if step is None else {SAVED_AT_STEP: str(step)})
        self._save(draft, name, Save(draft_for(draft.folder / name, options), saver=self.saver), state)

    def save_pieces(self, draft: DraftFolder, state: Any) -> None:
        self._save(draft, PIECES, self._save_of_pieces(draft.folder / PIECES, compress=False), state)

    def _save(self, draft: DraftFolder, name: str, save: Save, state: Any) -> None:
        save.draft.checks_finite = True
        draft.drafts.append(save.draft)
        if draft.is_blocking:
            save.now(state)
        else:
            if not draft.saves:
                self.saver.submit(functools.partial(draft.is_filled.wait, _HEAD_START_S), None)
            draft.saves.append(save.later(state, queued=True))
        draft.files.append(name)

    def save_together(self, folder: Path, state: Any, *, compress: bool = False) -> Pending:
        return self._save_of_pieces(folder, compress=compress).later(state, queued=True)

    def _save_of_pieces(self, folder: Path, *, compress: bool) -> Save:
        draft = FolderDraft(folder.absolute(), SaveOptions(compress=compress))
        return Save(draft, self._coordinator(for_pieces=True), self.saver)

    def commit_later(self, draft: DraftFolder, commit: Callable[[], None]) -> list[Pending]:
        """Have the leader run `commit` behind the draft's saves. Every rank must have written its own files by now."""

        def commit_or_clear() -> None:
            try:
                if all(save._error is None for save in draft.saves):
                    if not draft.is_in_place() or not all((draft.folder / name).exists() for name in draft.files):
                        raise Error(
                            f"{printable(draft.final)} was moved or removed while it was being written, so that save "
                            "is lost. Set background_saves = False, or wait for the save before you touch the folder."
                        )
                    if any(draft.folder.iterdir()):  # a node that does not save has nothing
                        commit()
            finally:
                draft.clear()

        pending = list(draft.saves)
        if draft.is_leader:
            pending.append(self.saver.submit(commit_or_clear, LocalPath(str(draft.final))))
        self.saver.raise_unseen(but=pending)
        return pending

    def wait(self) -> None:
        """Return when the last checkpoint is there for every rank, or raise its failure on all."""
        with self._coordinator().together("wait for a checkpoint"):
            self.saver.wait()

    # Resuming

    def check(self, folder: Path) -> None:
        """Raise CorruptError on all unless a checkpoint is whole. What is read stays in memory until `release`."""
        self.release()
        if self.lead(lambda: self.held.check(folder)):
            with (coordinator := self._coordinator()).together("check of a checkpoint"):
                index = self._pieces.enter_context(opened_together(folder / PIECES, coordinator))
                check_together(index, coordinator, self.saver.buffers, self._pieces)
            self._checked_pieces[folder.resolve()] = index

    def newest_sound(self, parent: Path, kind: Kind) -> Path | None:
        """Find the checkpoint to resume from, and set aside the newer ones that are damaged or half-written."""
        series = series_of(parent, kind)

        def newest_first() -> list[str]:
            strays = strays_in(series)
            entries = [entry for entry in reversed(series.named()) if entry.step not in strays]
            return [entry.name for entry in entries if (parent / entry.name).is_dir()]

        names = self.lead(newest_first)
        damaged: dict[Path, CorruptError] = {}
        for folder in (parent / name for name in names):
            try:
                self.check(folder)
            except CorruptError as error:
                damaged[folder] = error
                continue
            for path, reason in damaged.items():
                new_name = self.lead(functools.partial(series.set_aside, path.name, "damaged"))
                warn(f"passed over {path.name}, which is now {new_name}: {reason}")
            return folder
        if damaged:
            raise CorruptError(f"{printable(parent)} has no sound checkpoint: {' '.join(map(str, damaged.values()))}")
        return None

    def restore_pieces(self, folder: Path, parts: Callable[[Index], Restorable]) -> None:
        self.restore_together(folder / PIECES, parts, self._checked_pieces.get(folder.resolve()))

    def restore_together(self, path: Path, parts: Callable[[Index], Restorable], index: Index | None = None) -> Any:
        """`parts` looks at the index, and gives the live state with the options for it."""
        with (coordinator := self._coordinator()).together("restore"), contextlib.ExitStack() as held:
            index = index or held.enter_context(opened_together(path, coordinator))
            state, options = parts(index)
            return restore_from(state, index, options, coordinator).state

    def release(self) -> None:
        self.held.release()
        self._checked_pieces.clear()
        self._pieces.close()
