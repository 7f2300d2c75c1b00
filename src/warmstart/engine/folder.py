"""Writes a folder checkpoint. New shards get new names, and the index, written last, is the commit."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import msgspec

from warmstart.errors import CorruptError, Error
from warmstart.formats.native import folder_index
from warmstart.formats.native.folder_index import INDEX_NAME, SHARD_NAME, FolderManifest, Shard
from warmstart.stores.paths import StorePath

_SINGLE_FILE = "model.safetensors"  # transformers prefers it to an index, so it must not outlive one


class Written(msgspec.Struct, array_like=True):
    """What one rank has put in the folder."""

    shards: dict[str, Shard]
    weight_map: dict[str, str]
    nbytes: int


class FolderWrite:
    """One save into a folder. `suffix` makes shard names that nothing there has."""

    def __init__(self, folder: StorePath) -> None:
        self._folder = folder
        self._old = self._live_files()
        if self._old is not None:
            self._remove(name for name in self._shards_present() if name not in self._old)
        folder.clear_drafts()
        names = {*self._shards_present(), *(self._old or ())}
        taken = {match[2] or "" for name in names if (match := SHARD_NAME.fullmatch(name))}
        self.suffix = next(suffix for suffix in ("", *(f"-g{n + 2}" for n in range(len(taken)))) if suffix not in taken)

    def _shards_present(self) -> list[str]:
        return [name for name in self._folder.entries() if SHARD_NAME.fullmatch(name)]

    def _live_files(self) -> list[str] | None:
        """Name the committed shards, or give None if no sound index says which they are."""
        try:
            return folder_index.read(self._folder.child(INDEX_NAME)).files
        except (FileNotFoundError, Error):
            return None

    def _remove(self, names: Iterable[str]) -> None:
        for name in names:
            with contextlib.suppress(OSError):  # litter does no harm, and the next save tries again
                self._folder.child(name).remove()

    def commit(self, about: FolderManifest, ranks: Sequence[Written]) -> None:
        shards = {name: shard for rank in ranks for name, shard in rank.shards.items()}
        weight_map = {entry: name for rank in ranks for entry, name in rank.weight_map.items()}
        manifest = msgspec.structs.replace(about, shards=shards, ranks=len(ranks))
        total_bytes = sum(rank.nbytes for rank in ranks)
        present = self._folder.entries()
        for name, shard in manifest.shards.items():
            if name not in present:
                raise CorruptError(
                    f"{self._folder.name}: rank {shard.rank} wrote {name}, but it is not there, so nothing was "
                    "committed. Every rank must write to one shared folder or bucket."
                )
            shard.nbytes = present[name].size_bytes
        self._folder.child(INDEX_NAME).write(folder_index.encode(manifest, weight_map, total_bytes))
        if _SINGLE_FILE in present:
            self._folder.child(_SINGLE_FILE).remove()
            self._folder.flush_folder()
        old = [name for name in self._old or () if name.endswith(".safetensors")]
        self._remove(name for name in (*filter(SHARD_NAME.fullmatch, present), *old) if name not in manifest.shards)

    def discard(self) -> None:
        """Remove this save's shards, unless the failure came after the index had begun to name them."""
        with contextlib.suppress(OSError):
            live = self._live_files() or ()
            for name in self._shards_present():
                match = SHARD_NAME.fullmatch(name)
                if match and (match[2] or "") == self.suffix and name not in live:
                    self._remove([name])


@contextlib.contextmanager
def writing(folder: StorePath) -> Iterator[FolderWrite]:
    """Hold a folder for one save, and leave no trace of it if it fails."""
    existed = folder.is_folder()
    folder.make_folder()
    with folder.locked():
        write = FolderWrite(folder)
        try:
            yield write
        except BaseException:
            write.discard()
            if not existed:
                folder.remove_folder()
            raise
