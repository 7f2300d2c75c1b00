"""What DCP's Hugging Face writer leaves before it consolidates: safetensors files of pieces, with their places."""

from __future__ import annotations

import re

import msgspec

from warmstart.core import pieces
from warmstart.core.index import Index
from warmstart.core.tensor import Shape, checked_shape
from warmstart.core.tree import Node
from warmstart.errors import CorruptError, listing
from warmstart.formats import sharded
from warmstart.formats.contracts import Folder

_FILE = re.compile(r"shard-(\d+)-model-\d+-of-\d+\.safetensors")
_PLACES = "DCP_SHARDING_INFO"


class _ShardingInfo(msgspec.Struct):
    saved_offsets: Shape


def starts_in(part: Index) -> dict[str, Shape]:
    places = msgspec.json.decode(part.metadata[_PLACES], type=dict[str, _ShardingInfo])
    return {name: checked_shape(place.saved_offsets, 1) for name, place in places.items()}


def read_index(folder: Folder) -> Index:
    found = [each for each in map(_FILE.fullmatch, folder.files) if each]
    parts = sharded.read_all(folder, [each[0] for each in found])
    by_name: dict[str, list[pieces.PlacedTensor]] = {}
    for part in parts.values():
        starts = starts_in(part)
        for name, tensor in part.tensors.items():
            by_name.setdefault(name, []).append(pieces.PlacedTensor(starts[name], tensor))
    shards = sorted({int(each[1]) for each in found})
    if shards != list(range(1, len(shards) + 1)):
        raise CorruptError(f"it has only the shards {listing(shards)}. Copy the whole folder again.")
    tree: Node = {name: pieces.joined(name, _hull(own), own) for name, own in by_name.items()}
    index = Index.of(folder.name, "torch distributed", tree, *parts.values())
    index.metadata = {key: text for key, text in index.metadata.items() if not key.startswith("DCP_")}
    index.details.shards = len(parts)
    return index


def _hull(own: list[pieces.PlacedTensor]) -> Shape:
    """No file has a tensor's whole shape."""
    stops = [[start + size for start, size in zip(each.starts, each.values.shape, strict=True)] for each in own]
    return checked_shape(list(map(max, zip(*stops, strict=True))), 16)
