"""The folders of torch.distributed.checkpoint: pickled metadata, and files of torch.save archives or safetensors.

An optimizer that was saved with `flatten_optimizer_state_dict=True` can be loaded, but not restored.
"""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from warmstart.core import dtype as dtypes
from warmstart.core.bases import Sharded, check_tiling, extent_of
from warmstart.core.dtype import DType
from warmstart.core.fields import mended_optimizer
from warmstart.core.index import FindExtent, Index
from warmstart.core.limits import MAX_DEPTH
from warmstart.core.source import Source
from warmstart.core.tensor import Box, Shape, Tensor, Traits, checked_shape, dense
from warmstart.core.tree import Node, Opaque, as_ints, as_mapping, as_sequence, expect
from warmstart.errors import CorruptError, FormatError, LimitError, UnsupportedError, listing, parsing, printable
from warmstart.formats import safetensors, unpacking
from warmstart.formats.contracts import File, Folder
from warmstart.formats.native.folder_index import check_inside
from warmstart.formats.pickles.graph import PickledCall
from warmstart.formats.pickles.machine import read_pickle
from warmstart.formats.pickles.rebuild import Rebuilder
from warmstart.formats.torch import dcp_pieces, legacy, tensors
from warmstart.formats.torch.sameness import differing_names
from warmstart.stores.views import Window

_METADATA = ".metadata"
_RANK_METADATA = re.compile(r"__(\d+)\.metadata")
_RANK_DATA = re.compile(r"__(\d+)_\d+\.distcp")
_BEST_ZSTD_RATIO = 1 << 15

# Undoes what a library's own planner did to a tensor, given its name and the metadata.
Reshape = Callable[[Tensor, str, dict[str, Node]], Tensor]


def _storage_key(rebuilder: Rebuilder, call: PickledCall) -> Node:
    state = as_mapping(rebuilder.value(call.state))
    return state["fqn"], state.get("offset") and as_ints(state["offset"])


_RULES = {**tensors.RULES, "torch.distributed.checkpoint.metadata.MetadataIndex": _storage_key}


def nest(flat: Mapping[str, Node], paths: Mapping[str, Sequence[Node]] | None) -> Node:
    """Undo the planner's flattening. In its paths, a number is a position in a list."""
    root: dict[Node, Node] = {}
    for name in dict.fromkeys([*(name for name in paths or () if name in flat), *flat]):  # the saver's order
        *parents, last = (paths or {}).get(name) or (name,)
        if len(parents) > MAX_DEPTH:
            raise LimitError(f"its tree is more than {MAX_DEPTH} levels deep.")
        node = root
        for key in parents:
            node = as_mapping(node.setdefault(key, _Branch()))
        node[last] = flat[name]
    return mended_optimizer({key: _with_lists(item) for key, item in root.items()})


class _Branch(dict[Node, Node]):
    pass


def _with_lists(node: Node) -> Node:
    if type(node) is not _Branch:
        return node
    if node.keys() == set(range(len(node))):
        return [_with_lists(node[at]) for at in range(len(node))]
    return mended_optimizer({key: _with_lists(item) for key, item in node.items()})


@dataclass(frozen=True, slots=True)
class _ItemPlace:
    """Where one value, or one piece of a tensor, was written."""

    file: str
    offset_bytes: int
    nbytes: int
    is_compressed: bool


def _place_of(info: Opaque, folder: str) -> _ItemPlace:
    check_inside(info.state["relative_path"], folder)
    extensions = info.state.get("transform_descriptors") or []
    if extensions not in ([], ["stream.zstd/1"]):
        raise UnsupportedError(f"it was written with the extension {listing(extensions)}. Save it again without.")
    return _ItemPlace(info.state["relative_path"], info.state["offset"], info.state["length"], bool(extensions))


class _FolderItems:
    """What one folder holds. Without collectives each rank wrote its own metadata, so an item may be there twice."""

    def __init__(self, folder: Folder, metadata: list[dict[str, Node]]) -> None:
        self._folder, self._open = folder, functools.cache(folder.open)
        self._places: dict[tuple[str, Shape | None], list[_ItemPlace]] = {}  # by name, and a piece's starts
        for each in metadata:
            for key, info in as_mapping(each["storage_data"]).items():
                self._places.setdefault(key, []).append(_place_of(expect(info, Opaque), folder.name))
        self._safetensors_at = functools.cache(self._read_safetensors)
        self.contents: list[FindExtent] = []
        self.names_by_rank: list[str] = []

    def _is_safetensors(self, place: _ItemPlace) -> bool:
        """In that layout a file has one such part, after the values, and each tensor's offset is its start."""
        source = self._open(place.file)
        head = source.read(place.offset_bytes, min(16, source.size_bytes - place.offset_bytes))
        return safetensors.looks_like(bytes(head))

    def _read_safetensors(self, file: str, offset_bytes: int) -> Index:
        source = self._open(file)
        return self._folder.opener.read_file(Window(source, offset_bytes, source.size_bytes - offset_bytes))

    def _read(self, place: _ItemPlace) -> Index:
        source, opener = self._open(place.file), self._folder.opener
        with parsing(self._folder.name, "the metadata"):
            item: Source = Window(source, place.offset_bytes, place.nbytes)
            if place.is_compressed:
                item = opener.unpack(item.name, unpacking.unpacked(item), item)
            return opener.read_file(item)

    def _one_of(self, name: str, copies: list[Node]) -> Node:
        """Copies are alike, unless they are each rank's own state."""
        self.names_by_rank += differing_names(name, copies)
        return copies[0]

    def value(self, name: str) -> Node:
        items = list(map(self._read, self._places[name, None]))
        self.contents += [content for item in items for content in item.contents]
        return self._one_of(name, [item.tree for item in items])

    def _piece(self, name: str, place: _ItemPlace, dtype: DType, box: Box) -> Tensor:
        found: Node
        if self.has_safetensors:
            part = self._safetensors_at(place.file, place.offset_bytes)
            with parsing(self._folder.name, "a piece's header"):
                found = part.tensors.get(name) if dcp_pieces.starts_in(part).get(name) == box.starts else None
        else:
            found = self._read(place).tree
        if type(found) is not Tensor or (found.dtype, found.shape) != (dtype, box.sizes):
            raise CorruptError(f"{self._folder.name}: a piece of {printable(name)!r} is not what the metadata says.")
        return found

    @functools.cached_property
    def has_safetensors(self) -> bool:
        places = (each[0] for (_, starts), each in self._places.items() if starts is not None)
        return any(map(self._is_safetensors, itertools.islice(places, 1)))

    def tensor(self, name: str, by_rank: list[dict[str, Node]]) -> Tensor:
        kinds = {(_dtype_of(about), as_ints(about["size"])) for about in by_rank}
        if len(kinds) > 1:
            self.names_by_rank.append(name)
        by_rank = by_rank if len(kinds) == 1 else by_rank[:1]
        dtype = _dtype_of(by_rank[0])
        shape = checked_shape(as_ints(by_rank[0]["size"]), dtype.itemsize)
        every = [_box_of(chunk) for about in by_rank for chunk in as_sequence(about["chunks"])]
        boxes = [box for box in dict.fromkeys(every) if 0 not in box.sizes]
        check_tiling(name, shape, boxes)
        for box in boxes:
            places = self._places[name, box.starts]
            self._check_room(name, places[0], math.prod(box.sizes) * dtype.itemsize)
            if len(places) > 1 and len(kinds) == 1 and every.count(box) == len(places):
                self._one_of(name, [self._piece(name, place, dtype, box) for place in places])

        def piece(number: int) -> Tensor:
            box = boxes[number]
            return self._piece(name, self._places[name, box.starts][0], dtype, box)

        sharded = Sharded(math.prod(shape) * dtype.itemsize, boxes, piece)
        self.contents += [lambda at=at: extent_of(sharded.values(at).base) for at in range(len(boxes))]
        tensor = dense(sharded, dtype, shape)
        tensor.traits = Traits("torch")
        return tensor

    def _check_room(self, name: str, place: _ItemPlace, nbytes: int) -> None:
        """Check sizes against the files before anything is allocated. An expanded tensor is saved whole."""
        room_bytes = Window(self._open(place.file), place.offset_bytes, place.nbytes).size_bytes
        if nbytes > room_bytes * (_BEST_ZSTD_RATIO if place.is_compressed else 1):
            raise FormatError(f"{printable(name)!r} is larger than its place in the files.")


def _box_of(chunk: Node) -> Box:
    state = expect(chunk, Opaque).state
    return Box(checked_shape(as_ints(state["offsets"]), 1), checked_shape(as_ints(state["sizes"]), 1))


def _dtype_of(about: dict[str, Node]) -> DType:
    properties = expect(about["properties"], Opaque).state
    return dtypes.from_json((properties["dtype"] if type(properties) is dict else properties[0]).args[0])


def read_beside(file: File) -> Index:
    folder = file.folder("its tensors are in other files")
    if file.base_name == _METADATA:
        return read_items(folder, [file.source])
    return read_index(Folder(folder.place, folder.place.entries(), file.opener))


def read_index(folder: Folder) -> Index:
    """Read a folder in which each rank wrote its own metadata. This process's rank comes first, and so wins."""
    ranks = sorted(int(each[1]) for each in map(_RANK_METADATA.fullmatch, folder.files) if each)
    writers = {int(each[1]) for each in map(_RANK_DATA.fullmatch, folder.files) if each}
    if ranks != list(range(len(ranks))) or not ranks or not writers <= set(ranks):
        raise CorruptError(f"it has the metadata of only the ranks {listing(ranks)}. Use an earlier checkpoint.")
    own = (folder.opener.rank or 0) % len(ranks)
    index = read_items(folder, [folder.open(f"__{rank}{_METADATA}") for rank in ranks[own:] + ranks[:own]])
    index.details.ranks = len(ranks)
    return index


def read_items(folder: Folder, sources: list[Source], reshape: Reshape | None = None) -> Index:
    """Read what the metadata in `sources` describes."""
    with parsing(folder.name, "the metadata"):
        pickles = [read_pickle(source, 0, source.size_bytes) for source in sources]
        trees = [Rebuilder(folder.name, each, _RULES, legacy.no_storages).tree() for each in pickles]
        metadata = [expect(tree, Opaque).state for tree in trees]
        items, described = _FolderItems(folder, metadata), dict[str, list[Opaque]]()
        for each in metadata:
            for name, about in each["state_dict_metadata"].items():
                described.setdefault(name, []).append(about)
        flat = {
            name: items.tensor(name, [about.state for about in by_rank])
            if by_rank[0].type_name.endswith("TensorStorageMetadata")
            else items.value(name)
            for name, by_rank in described.items()
        }
        if reshape is not None:
            flat |= {name: reshape(each, name, metadata[0]) for name, each in flat.items() if type(each) is Tensor}
        paths = {name: path for each in metadata for name, path in (each.get("planner_data") or {}).items()}
        index = Index.of(folder.name, "torch distributed", nest(flat, paths))
        index.contents, index.checksummed = items.contents, not items.has_safetensors
    index.has_text_keys = True
    index.classes = sorted({name for each in pickles for name in each.names})
    if len(sources) > 1:
        index.details.per_rank_state, index.names_by_rank = bool(items.names_by_rank), items.names_by_rank
    return index
