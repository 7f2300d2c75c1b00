"""Changes a series: how an entry is begun, set aside and removed so that no crash leaves half of one looking whole."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterable

from warmstart.core import workers
from warmstart.core.tree import unused_name
from warmstart.errors import printable
from warmstart.formats.feed import names as feed
from warmstart.formats.native.folder_index import INDEX_NAME, SHARD_NAME
from warmstart.formats.native.run_folder import MARKER
from warmstart.saving import ownership
from warmstart.series import names
from warmstart.series.kinds import FEED, UNFINISHED, Kind, status_by_index
from warmstart.series.series import Series, files_under
from warmstart.stores.paths import StorePath

_LAST_FILES = (
    *(names.LATEST, names.TRAINER_STATE, names.CHECKSUMS, names.OF_ACCELERATE),
    *("checkpoint", "_METADATA", "_CHECKPOINT_METADATA", "commit_success.txt"),
)


def goes_last(name: str) -> bool:
    """Tell whether a reader takes a folder for whole once it finds this small file."""
    return name in _LAST_FILES or name.endswith((".index", ".index.json", ".metadata"))


class WritableSeries(Series):
    """For a kind of ours, the caller holds the lock.

    That is checked before each stage of a removal, since a writer that was frozen may have lost it at any moment.
    """

    root: StorePath

    def __init__(self, root: StorePath, kind: Kind) -> None:
        super().__init__(root, kind)
        self.check_lock: Callable[[], None] = lambda: None

    def begin(self, name: str) -> None:
        folder = self.root.child(name)
        folder.detach()
        folder.make_folder()
        folder.child(MARKER).write(b"")

    def end(self, name: str) -> None:
        with contextlib.suppress(OSError):  # beside an index, the marker means nothing
            self.root.child(name).child(MARKER).remove()

    def set_aside(self, name: str, reason: str) -> str:
        """Give an entry a name that no tool resumes from or prunes."""
        place, aside = self.root.child(name), self.root.child(self._unused(name, reason))
        self.check_lock()
        if not place.is_folder() and not place.is_link():
            place.move_file(aside)
            self.root.flush_folder()
        elif not place.rename_folder(aside):
            files = [file for file, _ in files_under(place) if file != MARKER]
            copy_files(place, aside, files)
            self.check_lock()
            self._remove_files(name, files)
        return aside.base_name

    def set_later_aside(self, step: int) -> list[str]:
        """Make way for a trainer that has gone back to a step. The highest goes last, so it is the head until then."""
        aside = []
        for name in [entry.name for entry in self.named() if entry.step > step]:
            try:
                aside.append(self.set_aside(name, "superseded"))
            except OSError as error:
                raise OSError(
                    error.errno,
                    f"{printable(name)} in {self.root.name} is of another history and cannot be renamed, so it would "
                    f"be resumed in place of the new checkpoint, which was not committed: {error}. Move it away, or "
                    "train into another folder",
                ) from error
        return aside

    def copy_aside(self, name: str, reason: str) -> str:
        """Keep a step that is about to be overwritten. Readers, and a save that fails, still find it in place."""
        place, aside = self.root.child(name), self.root.child(self._unused(name, reason))
        ours = {*(ownership.listed_shards(place) or ()), INDEX_NAME}
        copy_files(place, aside, [file for file in place.entries() if file in ours])
        return aside.base_name

    def _unused(self, name: str, reason: str) -> str:
        """A trainer finds its checkpoints by how their names start."""
        return unused_name(f"{name}.{reason}" if self.kind.is_ours else f"{reason}-{name}", self.root.entries())

    def remove(self, name: str) -> None:
        """On a disk this needs no free space. It also finishes a removal that has failed half way."""
        place = self.root.child(name)
        self.check_lock()
        if place.is_link() or not (self.kind.is_ours or place.is_folder()):  # a link leads to another checkpoint
            place.remove()
        elif not self.kind.is_ours:
            self._remove_whole(name)
        else:
            self.remove_delta(name)
            if (listed := ownership.listed_shards(place)) is not None:
                self._withdraw(name, [INDEX_NAME])
                self.clear(name, listed)
            else:
                self.clear_unfinished(name)

    def remove_delta(self, name: str) -> None:
        folder = self.root.child(name)
        present = folder.entries() if self.kind is FEED else {}
        if feed.DELTA_INDEX in present:
            self._withdraw(name, [feed.DELTA_INDEX])
        if files := list(filter(feed.DELTA_NAME.fullmatch, present)):
            self.check_lock()
        for file in files:
            folder.child(file).remove()

    def _remove_whole(self, name: str) -> None:
        """It is first hidden where it can be, because its own tool goes by the name alone."""
        for left_by_a_crash in [each for each in self.root.entries() if each.startswith(names.DISCARDED)]:
            with self.passing_over(left_by_a_crash, "removed"):
                remove_tree(self.root.child(left_by_a_crash))
        place, hidden = self.root.child(name), self.root.child(names.DISCARDED + name)
        place.check_may_empty()  # or a checkpoint that someone has write-protected would be hidden
        if place.rename_folder(hidden):
            remove_tree(hidden)
        else:
            self._remove_files(name, [file for file, _ in files_under(place) if file != MARKER])

    def _remove_files(self, name: str, files: list[str]) -> None:
        place = self.root.child(name)
        self._withdraw(name, filter(goes_last, files))
        self.check_lock()
        workers.run_tasks(lambda file: place.child(file).remove(), files)
        remove_tree(place)

    def _withdraw(self, name: str, last_files: Iterable[str]) -> None:
        folder, files = self.root.child(name), list(last_files)
        if (
            files in ([INDEX_NAME], [feed.DELTA_INDEX]) and folder.can_link
        ):  # it becomes the marker, for which there may be no room
            self.check_lock()
            folder.child(files[0]).move_file(folder.child(MARKER))
        else:
            self.begin(name)
            self.check_lock()
            for file in files:
                folder.child(file).remove()
        folder.flush_folder()

    def clear_unfinished(self, name: str) -> None:
        """Remove what a failed save of ours has left."""
        place = self.root.child(name)
        if place.is_link():  # it may be the step that another run is writing now
            return
        if self.kind is FEED and not place.child(feed.DELTA_INDEX).is_file():
            self.remove_delta(name)
        if status_by_index(place) == UNFINISHED:
            if any(map(SHARD_NAME.fullmatch, place.entries())):
                place.flush_folder()  # or an index whose removal was cut short could come back without them
            self.clear(name)

    def clear(self, name: str, listed: Collection[str] = ()) -> None:
        folder = self.root.child(name)
        present = folder.entries()
        self.check_lock()
        ownership.remove_shards(folder, {*present, *listed}, listed)
        if MARKER in present:
            folder.flush_folder()  # or shards could outlive the marker that explains them
        folder.clear_drafts()
        self.check_lock()
        folder.child(MARKER).remove()
        folder.remove_folder()


def remove_tree(folder: StorePath) -> None:
    for name, entry in folder.entries().items():
        inner = folder.child(name)
        if entry.is_folder and not inner.is_link():
            remove_tree(inner)
        else:
            inner.remove()
    folder.remove_folder()


def copy_files(folder: StorePath, target: StorePath, files: list[str]) -> None:
    """Link or copy to names that are not in use, so that the target passes for whole only once it is."""

    def copy(name: str) -> None:
        target.child(name).parent().make_folder()
        if not folder.child(name).link_to(target.child(name)):
            folder.child(name).copy_file(target.child(name).as_one_of_many())

    files = [name for name in files if not folder.child(name).is_link() or folder.child(name).is_file()]
    target.make_folder()
    workers.run_tasks(copy, [name for name in files if not goes_last(name)], workers.THREADS // 2)
    for name in filter(goes_last, files):
        copy(name)
    target.flush_folder()
