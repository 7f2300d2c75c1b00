"""Opens whatever the user named, a file, a folder or a stream, and keeps its sources until it is closed."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable
from typing import Any

from warmstart.errors import CorruptError, FormatError, listing, printable
from warmstart.formats import choosing, detect, safetensors
from warmstart.formats.native import folder_index, run_folder
from warmstart.model import workers
from warmstart.model.index import Index
from warmstart.model.source import Source
from warmstart.model.tensor import Tensor
from warmstart.stores import locate, stream, underway
from warmstart.stores.local import LocalPath
from warmstart.stores.paths import StorePath
from warmstart.stores.reopening import open_one_of_many

_MOST_ATTEMPTS = 50  # beside a writer that replaces the checkpoint each time


class Opened:
    """An index with its open sources. `rank` picks a saved rank's view of a multi-process checkpoint."""

    def __init__(self, location: object, *, lenient: bool = False, rank: int | None = None) -> None:
        self._sources: list[Source] = []
        self._lenient, self._rank = lenient, rank
        try:
            self.index = self._open(location)
            self.index.sequential |= any(source.sequential for source in self._sources)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        while self._sources:
            self._sources.pop().close()

    def __enter__(self) -> Index:
        return self.index

    def __exit__(self, *details: object) -> None:
        self.close()

    def _keep(self, source: Source) -> Source:
        self._sources.append(source)
        return source

    def _open(self, location: Any) -> Index:
        place = locate.place_of(location)
        if place is None:
            if getattr(location, "seekable", bool)():
                return self._open_file(stream.SeekableSource(location))
            return self._open_file(stream.spool(location, stream.name_of(location), safetensors.total_bytes))
        if isinstance(place, LocalPath) and place.is_pipe():
            with open(place.path, "rb", buffering=0) as pipe:
                return self._open_file(stream.spool(pipe, place.path, safetensors.total_bytes))
        underway.before_reading(place)
        for _ in range(_MOST_ATTEMPTS - 1):
            try:
                return self._open_place(place)
            except OSError as error:
                if error.errno != errno.ESTALE:
                    raise
                self.close()
        return self._open_place(place)

    def _open_file(self, source: Source) -> Index:
        return detect.read_index(self._keep(source), lenient=self._lenient)

    def _open_place(self, place: StorePath) -> Index:
        if place.is_folder():
            return self._open_folder(place)
        return self._open_member(place.parent(), place)

    def _open_member(self, folder: StorePath, place: StorePath) -> Index:
        if os.path.basename(place.path) == choosing.DCP_INDEX:
            from warmstart.formats.torch import dcp

            return dcp.read_index(folder.name, self._member_opener(folder))
        if place.path.endswith(".index.json"):
            return self._open_index(folder, place)
        return self._open_file(place.open())

    def _open_folder(self, folder: StorePath) -> Index:
        entries = folder.entries()
        if choosing.stands_for_a_step(folder, entries):
            return self._open_run(folder)
        try:
            return self._open_member(folder, folder.child(choosing.model_file(folder, entries)))
        except (CorruptError, FormatError, FileNotFoundError):
            if folder.entries().keys() != entries.keys():  # a listing is not one instant
                raise _changed(folder) from None
            raise

    def _open_run(self, run: StorePath) -> Index:
        """Open the newest committed step. If that is damaged, reading it says so: an older one never stands in."""
        if (step := run_folder.newest(run)) is None:
            raise FormatError(f"{run.name} is a run with no committed step yet. It holds: {listing(run.entries())}.")
        try:
            return self._open_folder(run.child(run_folder.name_of(step)))
        except FileNotFoundError:
            raise _changed(run) from None

    def _member_opener(self, folder: StorePath) -> Callable[[str], Source]:
        def open_member(name: str) -> Source:
            try:
                return self._keep(open_one_of_many(folder.child(name)))
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.EINVAL, errno.ENAMETOOLONG):
                    raise
                raise CorruptError(
                    f"{folder.name}: the index names {printable(name)!r}, which is missing. "
                    "Copy or download the whole folder again."
                ) from None

        return open_member

    def _open_index(self, folder: StorePath, place: StorePath) -> Index:
        listed = folder_index.read(place)

        def check_current() -> None:
            try:
                now = folder_index.read(place)
            except FileNotFoundError:
                raise FileNotFoundError(
                    errno.ENOENT, "Pruned or removed while it was being read", folder.path
                ) from None
            if now != listed:
                raise _changed(folder) from None

        if listed.manifest is not None:
            from warmstart.formats.native.folder import Folder

            return Folder(folder.name, listed, self._member_opener(folder), check_current).read_index(self._rank)
        try:
            return self._join_shards(folder, listed)
        except CorruptError:
            check_current()
            raise

    def _join_shards(self, folder: StorePath, listed: folder_index.FolderIndex) -> Index:
        """Read another tool's index, whose shards may be in any format."""
        open_member = self._member_opener(folder)
        shards: dict[str, Index] = {}

        def read_shard(file: str) -> None:
            shards[file] = detect.read_index(open_member(file), lenient=self._lenient)

        workers.run_tasks(read_shard, listed.files)
        tensors: dict[str, Tensor] = {}
        for name, file in listed.weight_map.items():
            if name not in shards[file].tensors:
                raise CorruptError(
                    f"{folder.name}: the index puts {printable(name)!r} in {printable(file)}, which does not "
                    "have it. The files are from different saves; download the whole folder again."
                )
            tensors[name] = shards[file].tensors[name]
        parts = [shards[file] for file in listed.files]
        for part in parts:  # transformers loads these too
            tensors.update({name: tensor for name, tensor in part.tensors.items() if name not in tensors})
        return Index(
            folder.name,
            parts[0].format if parts else "safetensors",
            dict(tensors),
            tensors,
            {key: text for part in parts for key, text in part.metadata.items()},
            [content for part in parts for content in part.contents],
            all(part.checksummed for part in parts),
            sorted({name for part in parts for name in part.classes}),
            {"shards": len(parts)},
            any(part.sequential for part in parts),
        )


def _changed(place: StorePath) -> OSError:
    return OSError(errno.ESTALE, "The checkpoint was replaced while it was being read; open it again", place.path)
