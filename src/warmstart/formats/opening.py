"""Opens whatever the user named, a file, a folder or a stream, and keeps its sources until it is closed."""

from __future__ import annotations

import contextlib
import errno
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from warmstart.core.index import Index
from warmstart.core.source import Source
from warmstart.errors import CorruptError, FormatError, LimitError, parsing
from warmstart.formats import model_files, refusals, safetensors, table
from warmstart.formats.contracts import File, Folder, FolderListing, Zip, changed
from warmstart.stores import locate, stream, underway
from warmstart.stores.local import LocalPath
from warmstart.stores.paths import Listed, ReadablePath
from warmstart.stores.scratch import Scratch

_HEAD_BYTES = 4096
_MOST_ATTEMPTS = 50  # beside a writer that replaces the checkpoint each time
_MOST_WRAPPINGS = 4
_MOST_FOLDERS = 32  # that lead to one another


class OpenedAsNamed:
    """An index with its open sources. `rank` picks a saved rank's view of a multi-process checkpoint.

    This never chooses among the things in a folder. `series.opening.Opened` does, for the paths that users give.
    """

    def __init__(
        self, location: object, *, lenient: bool = False, rank: int | None = None, keeps_configs: bool = False
    ) -> None:
        self.lenient, self.rank, self.keeps_configs = lenient, rank, keeps_configs
        self._closers: list[Callable[[], object]] = []
        self._sources: list[Source] = []
        self._files: list[str] = []
        self.folders: list[ReadablePath] = []  # that have led to the checkpoint
        self.place: ReadablePath | None = None  # that was named
        self._scratch: Scratch | None = None
        self._lock = threading.Lock()
        self._is_sequential, self._depth = False, 0
        try:
            self.index = self._open(location)
            self.index.sequential |= self._is_sequential
            self._files += self.index.files
            self.index.files = self._files
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._scratch, self._sources = None, []
        while self._closers:
            self._closers.pop()()

    def __enter__(self) -> Index:
        return self.index

    def __exit__(self, *details: object) -> None:
        self.close()

    def on_close(self, close: Callable[[], object]) -> None:
        self._closers.append(close)

    def keep(self, source: Source) -> Source:
        self.on_close(source.close)
        self._sources.append(source)
        if source is not self._scratch:
            self._files.append(source.origin)
        self._is_sequential |= source.sequential
        return source

    def unpack(self, name: str, chunks: Iterable[bytes], outer: Source) -> Source:
        def paid_for() -> Iterator[bytes]:
            for chunk in chunks:
                outer.allowance.unpack(len(chunk))
                yield chunk

        with self._lock:
            if self._scratch is None:
                self._scratch = Scratch()
                self.keep(self._scratch)
        unpacked = self._scratch.add(name, paid_for())
        outer.check_unchanged()
        return unpacked.packed_in(outer)

    def _open(self, location: Any) -> Index:
        place = self.place = locate.readable_of(location)
        if place is None:
            if getattr(location, "seekable", bool)():
                return self.read_file(self.keep(stream.SeekableSource(location)))
            return self.read_file(self.keep(stream.spool(location, stream.name_of(location), safetensors.total_bytes)))
        if isinstance(place, LocalPath) and place.is_pipe():
            with open(place.path, "rb", buffering=0) as pipe:
                return self.read_file(self.keep(stream.spool(pipe, place.path, safetensors.total_bytes)))
        underway.before_reading(place)
        for _ in range(_MOST_ATTEMPTS - 1):
            try:
                return self.read_place(place)
            except OSError as error:
                if error.errno != errno.ESTALE:
                    raise
                self.close()
        return self.read_place(place)

    def read_file(self, source: Source, place: ReadablePath | None = None) -> Index:
        if source.wrappings > _MOST_WRAPPINGS:
            raise LimitError(f"{source.name} is packed more than {_MOST_WRAPPINGS} times over. Unpack it first.")
        file = File(source, self, bytes(source.read(0, min(_HEAD_BYTES, source.size_bytes))), place)
        format = next((format for format in table.FILES if format.sniff(file)), None)
        if format is None or refusals.has_damaged_start(file.head, format.name):
            raise refusals.not_a_checkpoint(file)
        with parsing(source.name, f"the {format.name} file"):
            return format.read(file)

    def read_zip(self, zipped: Zip) -> Index:
        format = next(format for format in table.ZIPS if format.sniff(zipped))
        return format.read(zipped)

    def knows_layout(self, folder: FolderListing) -> bool:
        return table.layout_of(folder) is not None

    def read_folder(self, folder: Folder) -> Index:
        return table.read_layout(folder)

    def read_place(self, place: ReadablePath) -> Index:
        if self._depth >= _MOST_FOLDERS:
            raise LimitError(f"{place.name} lies in more than {_MOST_FOLDERS} folders that lead to one another.")
        self._depth += 1
        try:
            return self._read_folder(place) if place.is_folder() else self._read_path(place)
        finally:
            self._depth -= 1

    def _read_path(self, place: ReadablePath) -> Index:
        try:
            source = place.open()
        except FileNotFoundError:
            bundle = place.parent().child(f"{place.base_name}.index")  # TensorFlow names a checkpoint by its prefix
            if bundle.is_file():
                return self._read_path(bundle)
            if not place.can_list and _entries(place):
                return self._read_folder(place)
            raise
        return self.read_file(self.keep(source), place)

    def _read_folder(self, place: ReadablePath) -> Index:
        folder = Folder(place, _entries(place), self)
        self.folders.append(place)
        try:
            return self.read_folder(folder)
        except (CorruptError, FormatError, FileNotFoundError):
            if place.can_list and place.entries().keys() != folder.entries.keys():  # a listing is not one instant
                raise changed(place) from None
            raise


def _entries(place: ReadablePath) -> dict[str, Listed]:
    """Where a folder cannot be listed, look for the first of the names that a model's file may have."""
    if place.can_list:
        return place.entries()
    for name in model_files.MODEL_FILES:
        with contextlib.suppress(FileNotFoundError):
            if place.child(name).is_file():
                return {name: Listed(False)}
    return {}
