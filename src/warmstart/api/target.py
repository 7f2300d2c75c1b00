"""Writes a tree whose tensors lie in other checkpoints, in any format that we write."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Mapping
from typing import Any

from warmstart.api.saving import write_noting_the_step
from warmstart.core.dtype import DType
from warmstart.core.fields import TEXT_KEYS, WHOLE_MODULE, has_whole_module
from warmstart.core.index import Index
from warmstart.core.model_record import TRANSFORMERS
from warmstart.core.tensor import Tensor
from warmstart.engine.gather import Gatherer
from warmstart.engine.progress import Progress, ProgressCounter
from warmstart.engine.reader import Reader
from warmstart.engine.writer import write_file
from warmstart.errors import UnsupportedError, listing, parsing, printable, warn
from warmstart.formats import table
from warmstart.formats.contracts import Format, ZipMember
from warmstart.formats.native.file import plan_plain_file
from warmstart.models import replacing
from warmstart.models.editing import Destination, Edited, release_beside, release_for
from warmstart.models.release import Release
from warmstart.models.source import Source
from warmstart.models.writing import FolderWriter, files_beside
from warmstart.saving import ownership
from warmstart.saving.content import Content, SaveOptions
from warmstart.saving.start import Save, draft_for
from warmstart.series.names import SAVED_AT_STEP
from warmstart.stores import locate, underway
from warmstart.stores.paths import StorageOptions

_FILE_FORMATS: tuple[Format[Any], ...] = (*table.FILES, *table.ZIPS)
_WRITERS = {format.name: format.write for format in _FILE_FORMATS if format.write}
_FORMATS = ("warmstart", *_WRITERS)
_NEVER_READ = (".tflite", ".pte", ".ggml", ".engine", ".mlmodel", ".lz4", ".7z")


class Target:
    """Making one checks the options, so that a wrong one is refused before any source is read."""

    def __init__(
        self,
        target: object,
        format: str | None,
        metadata: Mapping[str, str] | None,
        compress: bool,
        shard_bytes: int | None,
        progress: Progress | None,
    ) -> None:
        self._format = _format_of(target, format)
        if self._format != "warmstart" and (compress or shard_bytes is not None):
            raise UnsupportedError(f"compress and shard_bytes need the warmstart format, not {self._format}.")
        self._target, self._options = target, SaveOptions(dict(metadata or {}), compress, shard_bytes, progress)
        self._place = locate.place_of(target)
        underway.settle(self._place)
        is_a_folder = self._place is not None and (shard_bytes is not None or locate.ends_in_slash(target))
        is_safetensors = self._format in ("warmstart", "safetensors") and not compress
        has_ties = self._format == "warmstart" and not is_a_folder
        self.destination = Destination(
            is_a_folder, self._place.base_name if self._place else "", is_safetensors, has_ties
        )

    def write(self, edited: Edited, dtype: DType | None, sources: Iterable[Source]) -> None:
        index, place = edited.index, self._place
        metadata = {**index.metadata, **self._options.metadata}
        metadata.pop(SAVED_AT_STEP, None)  # which speaks of the source's folder
        if place is None or not self.destination.passes_for_a_model:
            self._write_tree(index, metadata)
            return
        if not self.destination.is_a_folder:
            with files_beside(place.parent(), release_beside(place.parent(), index, dtype).files):
                self._write_tree(index, metadata)
            return
        release = release_for(edited, dtype) or release_beside(place, index, dtype)
        if self._needs_its_librarys_layout(release):
            writer = FolderWriter(place, index, self._options.shard_bytes, self._options.progress, metadata)
            writer.has_checksums = self._format == "warmstart"
            writer.is_a_source = any(source.lies_in(place) for source in sources)
            writer.write(release)
            return
        with files_beside(place, release.files):
            self._write_tree(index, metadata)
        if release.weights:
            replacing.uncover(place)

    def _needs_its_librarys_layout(self, release: Release) -> bool:
        """Of the libraries, only transformers reads a folder of ours, and only if its shards need no metadata."""
        if not release.weights or not self.destination.is_safetensors:
            return False
        reads_ours = all(
            not path and part.library == TRANSFORMERS and not part.metadata for path, part in release.weights.items()
        )
        return not reads_ours or self._format != "warmstart"

    def _write_tree(self, index: Index, metadata: dict[str, str]) -> None:
        if self._format == "warmstart":
            options = dataclasses.replace(self._options, metadata=metadata | (TEXT_KEYS if index.has_text_keys else {}))
            Save(draft_for(self._target, options), write=write_noting_the_step).now(Content.in_files(index))
        else:
            self._write_other(index, metadata)

    def _write_other(self, index: Index, metadata: dict[str, str]) -> None:
        target, reader = self._target, Reader(index)
        with parsing(index.name, "a value"):
            written = _WRITERS[self._format](index.tree, index.tensors)
        if metadata.keys() - {"format"} and self._format != "safetensors":
            written.losses.append(f"the metadata ({listing(metadata)}) is left out")
        if written.losses:
            warn(f"the {self._format} format cannot hold all of {index.name}: {listing(written.losses, 20)}.")
        counter = ProgressCounter(self._options.progress, sum(tensor.nbytes for tensor in index.tensors.values()))
        if written.members is None:
            metadata = {**metadata, **(WHOLE_MODULE if has_whole_module(index.tree) else {})}
            write_file(plan_plain_file(index.tensors, metadata), target, Gatherer(reader), counter)
        else:
            _write_members(written.members, target, reader, counter)
        ownership.uncover(locate.place_of(target))
        counter.finish()


def check_whose_options(locations: Iterable[object], options: StorageOptions | None) -> None:
    """One store's secrets must never be sent to another."""
    schemes = sorted({scheme for scheme in map(locate.scheme_of, locations) if scheme})
    if options and len(schemes) > 1 and not locate.is_by_scheme(options):
        raise ValueError(f"with URLs of two kinds, key storage_options by scheme, as in {{{schemes[0]!r}: {{...}}}}")


def _format_of(target: object, name: str | None) -> str:
    if name is not None:
        kind = "torch" if name == "torch zip" else name  # as `Checkpoint.format` calls it
        if kind not in _FORMATS:
            raise UnsupportedError(f"warmstart does not write {printable(name)!r}. It writes {listing(_FORMATS)}.")
        return kind
    place = locate.place_of(target)
    suffix = os.path.splitext(place.path.lower())[1] if place else ""
    format = next((format for format in _FILE_FORMATS if suffix in format.suffixes), None)
    if suffix in _NEVER_READ or (format is not None and format.write is None):
        raise UnsupportedError(
            f"warmstart does not write {suffix} files. End the target in .safetensors, .pt or .npz, or pass `format` "
            "to write one of those under this name."
        )
    return "warmstart" if format is None else format.name


def _write_members(members: list[ZipMember], target: object, reader: Reader, counter: ProgressCounter) -> None:
    from warmstart.formats.zip_writer import write_zip

    gatherer = Gatherer(reader)

    def chunks(tensor: Tensor) -> Iterable[memoryview]:
        for chunk in gatherer.chunks(tensor):
            yield chunk
            counter.advance(len(chunk))
            counter.report()

    with locate.sink_for(target, counter.total_bytes, exact=False) as sink:
        write_zip(sink, members, chunks)
        reader.settle()
