"""A folder's index: the Hugging Face weight map, with our manifest and a checksum in its metadata."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
import xxhash

from warmstart.core.limits import MAX_HEADER_BYTES
from warmstart.core.source import Source
from warmstart.core.tensor import NO_TRAITS, Shape, Traits
from warmstart.errors import CorruptError, FormatError, LimitError, parsing, printable
from warmstart.formats.native.file import NO_TREE, VERSION, check_version
from warmstart.stores.paths import ReadablePath

INDEX_NAME = "model.safetensors.index.json"
SAVING_LOCK = ".saving.lock"  # there only while a save is
# The weight map puts sharded tensors in this file, which never exists. Other readers then stop with its name,
# where they would otherwise go on without those tensors. Only such an index has the later version.
IN_PIECES, VERSION_WITH_PIECES = "saved-in-pieces--run-warmstart-convert-first.safetensors", 2
_LONGEST_NAME_BYTES = 255
SHARD_NAME = re.compile(r"(model-\d{5,}-of-\d{5,}|rank-\d{5,}-\d{5,})(-g\d+)?\.safetensors")


class Shard(msgspec.Struct, omit_defaults=True):
    checksum: str
    rank: int = 0
    linked: bool = False  # shares its bytes with an earlier step
    nbytes: int = 0
    not_finite: int = 0  # the bytes of its entries that hold NaN or infinity
    has_job: bool = False  # its header has its rank's job state


class Piece(msgspec.Struct, array_like=True, frozen=True):
    rank: int
    starts: Shape
    sizes: Shape
    slot: int = 0  # tells apart several pieces of one tensor on one rank


class Fork(msgspec.Struct, array_like=True, frozen=True):
    """A run went back, and left behind the steps after this one that had been saved by this time."""

    after_step: int
    time: float


class Leg(msgspec.Struct, array_like=True, frozen=True):
    """The steps that one job saved in a row, up to the one from which the run went on."""

    began: float
    last_step: int


class BaseVersion(msgspec.Struct, array_like=True, frozen=True):
    """The version of a feed that a delta is added to."""

    version: int
    digest: str


class FolderManifest(msgspec.Struct, omit_defaults=True):
    tree: msgspec.Raw = NO_TREE
    traits: Traits = NO_TRAITS
    metadata: dict[str, str] = {}
    shards: dict[str, Shard] = {}
    step: int | None = None
    metrics: msgspec.Raw = NO_TREE
    config: msgspec.Raw = NO_TREE
    time: float | None = None
    ranks: int = 1
    own_trees: list[int] = []  # ranks whose state differs from the tree here
    tilings: list[list[Piece]] = []
    owners: dict[int, list[int]] = {}  # by tiling, the ranks whose values it holds, where other ranks had other values
    node_local: bool = False  # the ranks wrote to several folders, each of which got this index
    forks: list[Fork] = []
    began: float = 0.0  # the time of the first step of this one's leg
    legs: list[Leg] = []  # the earlier ones that lead up to it
    not_finite: int | None = None  # the sum over the shards, or None if the save did not look
    finished: bool = False  # the run ends with this step
    partial: bool = False  # it was saved after its loop had been left early, and a resume passes over it
    next_step: msgspec.Raw = NO_TREE  # a sketch of what training then did to the weights
    unranked: list[str] = []  # the metrics that were noted before the weights had their saved values
    revision: int = 0  # how often metrics or the sketch have been added since the save
    timesheet: msgspec.Raw = NO_TREE  # where the run's time had gone by then
    base: BaseVersion | None = None  # only in a delta's index


class _Document(msgspec.Struct):
    weight_map: dict[str, str]
    metadata: dict[str, Any] | None = None


@dataclass(frozen=True, slots=True)
class FolderIndex:
    weight_map: dict[str, str]
    manifest: FolderManifest | None  # None for another tool's index
    metadata: dict[str, Any]
    in_pieces: Collection[str] = ()
    origin: str = field(default="<unread>", compare=False)  # of the file that it was read from

    @property
    def shards(self) -> dict[str, Shard]:
        return self.manifest.shards if self.manifest else {}

    @property
    def files(self) -> list[str]:
        return list(self.manifest.shards if self.manifest else dict.fromkeys(self.weight_map.values()))


def fingerprint(manifest: FolderManifest) -> str:
    """Give text that is the same for all copies of one save, whatever their shards are called.

    The metrics and the sketch of the next step are left out, since they may be added afterwards.
    """
    shards = {
        str(position): Shard(shard.checksum, shard.rank) for position, shard in enumerate(manifest.shards.values())
    }
    bare = msgspec.structs.replace(manifest, shards=shards, metrics=NO_TREE, unranked=[], next_step=NO_TREE, revision=0)
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode(bare))


def _checksum(metadata: dict[str, Any], weight_map: dict[str, str]) -> str:
    """Cover what the index says, not its spacing, which editors and version control change."""
    parts = [metadata.get(key) for key in ("warmstart.version", "warmstart.manifest", "total_size")]
    pairs = [f"{name}\0{weight_map[name]}" for name in sorted(weight_map)]
    return xxhash.xxh3_64_hexdigest("\0".join([*map(str, parts), *pairs]).encode())


def encode(
    manifest: FolderManifest, weight_map: dict[str, str], total_bytes: int, in_pieces: Collection[str] = ()
) -> bytes:
    weight_map = dict.fromkeys(in_pieces, IN_PIECES) | weight_map
    metadata = {
        "total_size": total_bytes,
        "warmstart.version": str(VERSION_WITH_PIECES if in_pieces else VERSION),
        "warmstart.manifest": msgspec.json.encode(manifest).decode(),
    }
    metadata["warmstart.index_xxh3"] = _checksum(metadata, weight_map)
    text = msgspec.json.format(msgspec.json.encode({"metadata": metadata, "weight_map": weight_map}))
    if len(text) > MAX_HEADER_BYTES:
        raise LimitError(f"the index would take {len(text)} bytes; the limit is {MAX_HEADER_BYTES}.")
    return text


def read(place: ReadablePath) -> FolderIndex:
    return place.read_with(read_from)


def read_from(source: Source) -> FolderIndex:
    if source.size_bytes > MAX_HEADER_BYTES:
        raise LimitError(f"{source.name} has {source.size_bytes} bytes; the limit is {MAX_HEADER_BYTES}.")
    data = bytes(source.read(0, source.size_bytes))
    source.allowance.spend_on_json(data)
    return replace(decode(data, source.name), origin=source.origin)


def decode(data: bytes, name: str) -> FolderIndex:
    import json

    with parsing(name, "the index", CorruptError):
        text = data.decode(json.detect_encoding(data))  # editors on Windows add marks and use UTF-16
        document = msgspec.json.decode(text, type=_Document)
    metadata, manifest, in_pieces = document.metadata or {}, None, []
    if '"warmstart.' in text and any(f'"warmstart.{key}"' in text for key in ("manifest", "index_xxh3")):
        if metadata.get("warmstart.index_xxh3") != _checksum(metadata, document.weight_map):
            raise CorruptError(
                f"{name} does not match its checksum: it is damaged, or was edited. Use another copy. If the "
                "edit was meant, delete its warmstart.* keys to open the folder as plain safetensors."
            )
        check_version(metadata.get("warmstart.version"), name, VERSION_WITH_PIECES)
        with parsing(name, "the manifest"):
            manifest = msgspec.json.decode(metadata["warmstart.manifest"], type=FolderManifest)
        if IN_PIECES in document.weight_map.values():
            in_pieces = [entry for entry, file in document.weight_map.items() if file == IN_PIECES]
            document.weight_map = {entry: file for entry, file in document.weight_map.items() if file != IN_PIECES}
    index = FolderIndex(document.weight_map, manifest, metadata, in_pieces)
    for file in {*index.files, *index.weight_map.values()}:
        check_inside(file, name)
    return index


def check_inside(file: str, index_name: str) -> None:
    unfit_parts = (part in ("", "..") or len(part.encode()) > _LONGEST_NAME_BYTES for part in file.split("/"))
    if re.search(r"[\\:\0]", file) or any(unfit_parts):
        raise FormatError(
            f"{index_name} names {printable(file)!r}, which is not a file inside its folder. "
            "An index may only name files beside or below it."
        )
