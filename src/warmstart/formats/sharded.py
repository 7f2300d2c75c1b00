"""A Hugging Face index and its shards, whether we saved them or another tool did."""

from __future__ import annotations

import errno
from collections.abc import Mapping

from warmstart.core import workers
from warmstart.core.index import Index
from warmstart.core.source import Source
from warmstart.core.tensor import Tensor
from warmstart.core.tree import NodeMapping
from warmstart.errors import CorruptError, printable
from warmstart.formats.contracts import File, Folder, changed
from warmstart.formats.native import folder as native_folder
from warmstart.formats.native import folder_index


def read_index(file: File) -> Index:
    folder, place = file.folder("it is the index of other files"), file.place
    assert place is not None
    listed = folder_index.read_from(file.source)

    def check_current() -> None:
        try:
            now = folder_index.read(place)
        except FileNotFoundError:
            gone = FileNotFoundError(errno.ENOENT, "Pruned or removed while it was being read", folder.place.path)
            raise gone from None
        if now != listed:
            raise changed(folder.place) from None

    def open_shard(name: str) -> Source:
        try:
            return folder.open(name)
        except CorruptError:
            if listed.manifest is None or not listed.manifest.node_local:
                raise
        raise CorruptError(
            f"{folder.name} lacks {printable(name)!r}. The step was saved to a folder on each node, and only the run's "
            "mirror has all of it. Read it from there, or pass `mirror` to the Run."
        )

    if listed.manifest is not None:
        return native_folder.FolderReader(folder.name, listed, open_shard, check_current).read_index(file.opener.rank)
    try:
        return _joined(folder, listed)
    except CorruptError:
        check_current()
        raise


def read_all(folder: Folder, files: list[str]) -> dict[str, Index]:
    """Read the indexes of several files at once."""
    found: dict[str, Index] = {}
    workers.run_tasks(lambda file: found.update({file: folder.read(file)}), files)
    return {file: found[file] for file in files}


def _joined(folder: Folder, listed: folder_index.FolderIndex) -> Index:
    """Read another tool's index, whose shards may be in any format."""
    shards = read_all(folder, listed.files)
    tensors: NodeMapping = {}
    for name, file in listed.weight_map.items():
        name = _as_spelt(name, shards[file].tensors)
        if name not in shards[file].tensors:
            raise CorruptError(
                f"{folder.name}: the index puts {printable(name)!r} in {printable(file)}, which does not "
                "have it. The files are from different saves; download the whole folder again."
            )
        tensors[name] = shards[file].tensors[name]
    parts = list(shards.values())
    for part in parts:  # transformers loads these too
        tensors.update({name: tensor for name, tensor in part.tensors.items() if name not in tensors})
    index = Index.of(folder.name, parts[0].format if parts else "safetensors", tensors, *parts)
    index.details.shards = len(parts)
    return index


def _as_spelt(name: str, tensors: Mapping[str, Tensor]) -> str:
    """The index of a Flax model joins with slashes what its shards nest."""
    if name in tensors:
        return name
    dotted = name.replace("/", ".")
    return dotted if dotted in tensors else name
