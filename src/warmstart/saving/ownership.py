"""Tells our files in a folder from other tools'. Ours may be removed; theirs are only ever set aside."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Collection, Iterable, Mapping

from warmstart.core import workers
from warmstart.core.tree import unused_name
from warmstart.engine.digests import has_weights_of
from warmstart.errors import Error, listing, warn
from warmstart.formats.model_files import BY_LIBRARY, MODEL_FILES
from warmstart.formats.native import folder_index
from warmstart.formats.native.folder import open_any_shard
from warmstart.formats.native.folder_index import INDEX_NAME, SHARD_NAME
from warmstart.formats.opening import OpenedAsNamed
from warmstart.stores.paths import Listed, ReadablePath, StorePath

_RANK_METADATA = re.compile(r"__\d+\.metadata")  # torch.distributed.checkpoint's index, without collectives


def listed_shards(folder: ReadablePath) -> Collection[str] | None:
    """Name the shards of our index, or give None if the folder has no sound index of ours."""
    try:
        manifest = folder_index.read(folder.child(INDEX_NAME)).manifest
    except (FileNotFoundError, Error):
        return None
    return None if manifest is None else manifest.shards.keys()


def is_our_shard(path: ReadablePath) -> bool:
    """A shard's name proves nothing, since transformers uses the same. Its header does."""
    with contextlib.suppress(FileNotFoundError, Error), contextlib.closing(path.open()) as source:
        if not source.size_bytes:  # a link that was never finished
            return True
        # One with a tree is a checkpoint in its own right, unless it is a rank's first shard.
        return not open_any_shard(source).manifest.tree or os.path.basename(path.path).startswith("rank-")
    return False


def remove_shards(folder: StorePath, names: Iterable[str], listed: Collection[str]) -> None:
    """Remove those of these files that are ours: an index of ours has listed them, or their header says so."""

    def remove(name: str) -> None:
        if name in listed or is_our_shard(folder.child(name)):
            folder.child(name).remove()

    shards = [name for name in names if SHARD_NAME.fullmatch(name)]
    workers.run_tasks(remove, shards, folder.request_threads)


def set_files_aside(
    folder: StorePath, names: Collection[str], copied: Collection[str] = (), *, what: str = "other weights"
) -> None:
    """Rename what a reader would take in place of a new checkpoint. `copied` has been given its new name already."""
    present = folder.entries() if names else {}
    new_names = []
    for name in names:
        new_name = _aside(name, present)
        if _move_unless_gone(folder.child(name), folder.child(new_name)):
            new_names.append(new_name)
    if new_names:
        folder.flush_folder()
    if new_names or copied:
        warn(
            f"{folder.name} held {what}, which would be read in place of the new ones. They are now "
            f"{listing([*copied, *new_names])}. Delete them if they are not needed."
        )


def _move_unless_gone(file: StorePath, target: StorePath) -> bool:
    """A listed file may be gone: SMB lists a removed one for as long as any machine has it open."""
    try:
        file.move_file(target)
    except FileNotFoundError:
        try:
            file.open().close()
        except FileNotFoundError:
            return False
        raise
    return True


def _aside(name: str, present: Collection[str]) -> str:
    return unused_name(f"{name}.superseded", present)


def uncover(file: StorePath | None) -> None:
    """Set aside the files that a model's library would read in place of this new one, unless they are its equals."""
    for names in BY_LIBRARY:
        if file is not None and file.base_name in names:
            folder, earlier = file.parent(), names[: names.index(file.base_name)]
            hiding = [name for name in earlier if folder.child(name).is_file()]
            set_files_aside(folder, [name for name in hiding if not _are_equal(folder.child(name), file)])


def _are_equal(one: ReadablePath, other: ReadablePath) -> bool:
    with contextlib.suppress(Error), OpenedAsNamed(one) as first, OpenedAsNamed(other) as second:
        return first.tensors.keys() == second.tensors.keys() and has_weights_of(first, second)
    return False


class ForeignWeights:
    """The files of other tools that some reader would take in place of the index that is about to be written."""

    def __init__(self, folder: StorePath, present: Mapping[str, Listed], ours: Collection[str]) -> None:
        self._folder, self._present = folder, present
        files = [name for name, entry in present.items() if not entry.is_folder and name not in ours]
        self._has_index = INDEX_NAME in files and self._is_their_index()
        self._names = [name for name in files if name != INDEX_NAME and self._is_theirs(name)]
        self._copied: list[str] = []

    def _is_their_index(self) -> bool:
        try:
            return folder_index.read(self._folder.child(INDEX_NAME)).manifest is None
        except (FileNotFoundError, Error):  # ours, damaged
            return False

    def _is_theirs(self, name: str) -> bool:
        if name in MODEL_FILES or _RANK_METADATA.fullmatch(name):
            return True
        is_shard = SHARD_NAME.fullmatch(name) and name.startswith("model-")
        return bool(is_shard) and not is_our_shard(self._folder.child(name))

    def copy_index_aside(self) -> None:
        """Their index has our index's name. It is copied, so that it stays in force until ours replaces it."""
        if self._has_index:
            self._copied = [_aside(INDEX_NAME, self._present)]
            self._folder.child(INDEX_NAME).copy_file(self._folder.child(self._copied[0]))

    def move_aside(self) -> None:
        set_files_aside(self._folder, self._names, self._copied)
