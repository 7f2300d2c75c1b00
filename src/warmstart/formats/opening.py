"""Opens whatever the user named, a file, a folder or a stream, and keeps its sources until it is closed."""

from __future__ import annotations

import errno
import re
from collections.abc import Callable, Mapping
from typing import Any

from warmstart.devices import staging
from warmstart.errors import CorruptError, FormatError, listing, printable
from warmstart.formats import detect, safetensors
from warmstart.formats.native import folder_index
from warmstart.model.index import Index
from warmstart.model.source import Source
from warmstart.model.tensor import Tensor
from warmstart.stores import locate, stream
from warmstart.stores.local import LocalPath
from warmstart.stores.paths import Listed, StorePath

_PREFERRED = (
    folder_index.INDEX_NAME,
    "model.safetensors",
    "pytorch_model.bin.index.json",
    "pytorch_model.bin",
    ".metadata",
)
_MODEL_SUFFIXES = ((".index.json",), (".safetensors",), (".bin", ".pt", ".pth", ".ckpt", ".npz"))
STEP_NAME = re.compile(r"step-(\d{6}|[1-9]\d{6,})")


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
                source: Source = stream.SeekableSource(location)
            else:
                source = stream.spool(location, stream.name_of(location), safetensors.total_bytes)
        elif isinstance(place, LocalPath) and place.is_pipe():
            with open(place.path, "rb", buffering=0) as pipe:
                source = stream.spool(pipe, place.path, safetensors.total_bytes)
        elif place.is_folder():
            return self._open_folder(place)
        elif place.path.endswith(".index.json"):
            return self._open_index(place.parent(), place)
        else:
            source = place.open()
        return detect.read_index(self._keep(source), lenient=self._lenient)

    def _open_folder(self, folder: StorePath) -> Index:
        entries = folder.entries()
        if not entries.keys() & _PREFERRED and any(map(STEP_NAME.fullmatch, entries)):
            return self._open_folder(_newest_step(folder, entries))
        name = _model_file(folder, entries)
        if name == ".metadata":
            from warmstart.formats.torch import dcp

            return dcp.read_index(folder.name, self._member_opener(folder))
        if name.endswith(".index.json"):
            return self._open_index(folder, folder.child(name))
        return detect.read_index(self._keep(folder.child(name).open()), lenient=self._lenient)

    def _member_opener(self, folder: StorePath) -> Callable[[str], Source]:
        def open_member(name: str) -> Source:
            try:
                return self._keep(folder.child(name).open())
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
        while True:
            try:
                if listed.manifest is None:
                    return self._join_shards(folder, listed)
                from warmstart.formats.native.folder import Folder

                return Folder(folder.name, listed, self._member_opener(folder)).read_index(self._rank)
            except CorruptError:
                # An overwrite may have removed the shards between our reading the index and opening them.
                before, listed = listed, folder_index.read(place)
                if listed == before:
                    raise

    def _join_shards(self, folder: StorePath, listed: folder_index.FolderIndex) -> Index:
        """Read another tool's index, whose shards may be in any format."""
        open_member = self._member_opener(folder)
        shards: dict[str, Index] = {}

        def read_shard(file: str) -> None:
            shards[file] = detect.read_index(open_member(file), lenient=self._lenient)

        staging.run_tasks(read_shard, listed.files)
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


def _newest_step(run: StorePath, entries: Mapping[str, Listed]) -> StorePath:
    """Find a run's newest committed step. If that is damaged, reading it says so: an older one never stands in."""
    names = [name for name, entry in entries.items() if entry.is_folder and STEP_NAME.fullmatch(name)]
    for name in sorted(names, key=lambda name: (len(name), name), reverse=True):
        if folder_index.INDEX_NAME in run.child(name).entries():
            return run.child(name)
    raise FormatError(f"{run.name} is a run with no committed step yet. It holds: {listing(entries)}.")


def _model_file(folder: StorePath, entries: Mapping[str, Listed]) -> str:
    files = sorted(name for name, entry in entries.items() if not entry.is_folder)
    for name in _PREFERRED:
        if name in files:
            return name
    for suffixes in _MODEL_SUFFIXES:
        found = [name for name in files if name.endswith(suffixes)]
        if any(folder_index.SHARD_NAME.fullmatch(name) or re.search(r"-\d+-of-\d+\.", name) for name in found):
            raise CorruptError(
                f"{folder.name} has shards but no index: its save or download did not finish. "
                "Fetch it again, or use an earlier checkpoint."
            )
        if len(found) > 1:
            raise FormatError(f"{folder.name} holds several model files: {listing(found)}. Name one of them.")
        if found:
            return found[0]
    raise FormatError(f"{folder.name} is a folder with no checkpoint in it. It holds: {listing(entries) or 'nothing'}.")
