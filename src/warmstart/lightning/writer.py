"""One plug-in's saves: a file that rank 0 writes, or a folder that all ranks do."""

from __future__ import annotations

import contextlib
import functools
import os
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from warmstart.api.saving import save, save_queued
from warmstart.integrations.trainer_ranks import TrainerRanks, series_of
from warmstart.lightning.fit import Fit
from warmstart.saving import ownership
from warmstart.saving.capture import capture
from warmstart.saving.pending import Pending
from warmstart.series import sealed
from warmstart.series.kinds import LIGHTNING
from warmstart.series.names import LIGHTNING_DRAFT
from warmstart.stores import locate, underway
from warmstart.stores.local import LocalPath
from warmstart.stores.paths import StorePath

_OF_LIGHTNING = ("meta.pt", "latest")  # by which its sharded folders are known, and DeepSpeed's
_MOST_UNDER_WAY = 2  # ModelCheckpoint writes its top-k file and last.ckpt back to back


class PluginWriter:
    def __init__(self, background: bool, compress: bool) -> None:
        self.background, self._compress = background, compress
        self.ranks = TrainerRanks()
        self.periodic_path: Any = None  # of the save in hand, if nothing will look for it yet
        self.fit = Fit()
        self._saves: deque[list[Pending]] = deque()
        self._begun: set[Path] = set()  # folders of pieces, which may not be there yet

    def __reduce__(self) -> tuple[type[PluginWriter], tuple[bool, bool]]:
        return PluginWriter, (self.background, self._compress)

    def may_wait(self, path: Any) -> bool:
        return self.periodic_path is not None and Path(path) == Path(self.periodic_path)

    def save_file(self, state: Any, path: Any) -> None:
        capture(state, takes_objects=False)  # Lightning reads a file with no live objects at hand to fill
        target: Any = locate.folder_of(path)  # `save` takes a StorePath, which its public type leaves out
        if isinstance(target, LocalPath):
            target = LocalPath(target.path, through_link=False)  # last.ckpt may be Lightning's link to an older file
            target.parent().make_folder()
        if self.may_wait(path):
            self._make_room()
            self._note([save_queued(self.ranks.saver, state, target, compress=self._compress)])
        else:
            save(state, target, compress=self._compress)
            self.wait()

    def save_pieces(self, state: Any, final: Path) -> None:
        """A folder of ours is replaced by its index. Anywhere else, the new one appears by a rename."""
        self._make_room()
        folder = final if self.ranks.lead(functools.partial(self._is_saved_in_place, final)) else _draft_of(final)
        saves = [self.ranks.save_together(folder, state, compress=self._compress)]
        if folder != final and self.ranks.rank == 0:
            commit = functools.partial(_replace, folder, final)
            saves.append(self.ranks.saver.follow(list(saves), commit, LocalPath(str(final))))
        self._begun.add(final)
        self._note(saves)

    def _is_saved_in_place(self, final: Path) -> bool:
        if final in self._begun and not final.is_symlink():
            return True
        underway.settle(LocalPath(str(final)))
        if _is_real_folder(final) and (has_pieces(final) or not _is_checkpoint(final)):
            return True
        _clear_abandoned(final.parent)
        sealed.begin(_draft_of(final))
        return False

    def let_the_strategy_save(self, write: Callable[[Path], None], final: Path) -> None:
        """Have it write its own files on every rank, into a hidden folder that is then checksummed and committed."""
        self._begun.discard(final)
        with self.ranks.drafting(_draft_of(final), final) as draft:
            if draft.is_leader:
                _clear_abandoned(final.parent)
            write(draft.folder)
            self.ranks.any(False)  # every rank has written
        self._make_room()
        self._note(self.ranks.commit_later(draft, functools.partial(_seal_and_commit, draft.folder, final)))

    def _make_room(self) -> None:
        while self._saves and (len(self._saves) == _MOST_UNDER_WAY or all(each.done() for each in self._saves[0])):
            for pending in self._saves.popleft():
                self.ranks.saver.settle(pending)

    def _note(self, saves: list[Pending]) -> None:
        self._saves.append(saves)
        self.ranks.saver.raise_unseen(but=saves)

    def remove(self, path: Any) -> None:
        place = locate.folder_of(locate.anchored(path))
        if self._saves:
            newer = [pending for saves in self._saves for pending in saves]
            self.ranks.saver.follow(newer, functools.partial(_remove, place), place)
        else:
            _remove(place)
        self._begun.discard(Path(path).absolute())

    def wait(self, *, on_all_ranks: bool = False) -> None:
        """Afterwards no save is under way, so a removal is carried out at once."""
        if on_all_ranks:
            self.ranks.wait()
        else:
            self.ranks.saver.wait()
        self._saves.clear()
        self._begun.clear()

    def close(self) -> None:
        self._saves.clear()
        self._begun.clear()
        self.ranks.saver.close()


def has_pieces(folder: Path) -> bool:
    return folder.is_dir() and ownership.listed_shards(LocalPath(str(folder))) is not None


def _draft_of(final: Path) -> Path:
    return final.with_name(f".{final.name}{LIGHTNING_DRAFT}")


def _clear_abandoned(parent: Path) -> None:
    """A name with a metric in it may never be used again."""
    sealed.clear_abandoned(parent.glob(f".*{LIGHTNING_DRAFT}"))


def _is_real_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _is_checkpoint(folder: Path) -> bool:
    return has_pieces(folder) or sealed.is_ours(folder) or any((folder / name).exists() for name in _OF_LIGHTNING)


def _seal_and_commit(draft: Path, final: Path) -> None:
    sealed.seal(draft, [], marked=True)
    if _is_real_folder(final) and (sealed.is_ours(final) or not _is_checkpoint(final)):
        sealed.commit(draft, final)
    else:
        _replace(draft, final)


def _replace(draft: Path, final: Path) -> None:
    """Put a draft in the place of a file, a link or a checkpoint of another kind, which is removed only afterwards."""
    series = series_of(final.parent, LIGHTNING)
    old = series.set_aside(final.name, "superseded") if os.path.lexists(final) else None
    sealed.commit(draft, final)
    if old is not None:
        series.remove(old)


def _remove(place: StorePath) -> None:
    if isinstance(place, LocalPath) and _is_real_folder(folder := Path(place.path)) and _is_checkpoint(folder):
        with contextlib.suppress(FileNotFoundError):
            series_of(folder.parent, LIGHTNING).remove(folder.name)
    else:
        place.remove()
