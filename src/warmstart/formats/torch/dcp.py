"""The folders of torch.distributed.checkpoint: a pickled `.metadata`, and files of torch.save archives."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from warmstart.errors import CorruptError, FormatError, LimitError, UnsupportedError, parsing, printable
from warmstart.formats import detect
from warmstart.formats.native.folder_index import check_inside
from warmstart.formats.pickles.machine import Call, read_pickle
from warmstart.formats.pickles.rebuild import Rebuilder
from warmstart.formats.torch import legacy, tensors
from warmstart.model import dtype as dtypes
from warmstart.model.bases import Extent, Sharded, check_tiling, extent_of
from warmstart.model.index import Index
from warmstart.model.limits import MAX_DEPTH
from warmstart.model.source import Source
from warmstart.model.tensor import Tensor, Traits, checked_shape, dense
from warmstart.model.tree import name_tensors
from warmstart.stores.views import Window


def _storage_key(rebuilder: Rebuilder, call: Call) -> Any:
    state = rebuilder.value(call.state)
    return state["fqn"], state.get("offset") and state["offset"].args[0]


_RULES = {**tensors.RULES, "torch.distributed.checkpoint.metadata.MetadataIndex": _storage_key}


def nest(flat: Mapping[str, Any], paths: Mapping[str, Sequence[Any]] | None) -> dict[Any, Any]:
    """Undo the planner's flattening. In its paths, a number is a position in a list."""
    root: dict[Any, Any] = {}
    for name in dict.fromkeys([*(name for name in paths or () if name in flat), *flat]):  # the saver's order
        *parents, last = (paths or {}).get(name) or (name,)
        if len(parents) > MAX_DEPTH:
            raise LimitError(f"its tree is more than {MAX_DEPTH} levels deep.")
        node = root
        for key in parents:
            node = node.setdefault(key, _Branch())
        node[last] = flat[name]
    return {key: _with_lists(item) for key, item in root.items()}


class _Branch(dict[Any, Any]):
    pass


def _with_lists(node: Any) -> Any:
    if type(node) is not _Branch:
        return node
    if node.keys() == set(range(len(node))):
        return [_with_lists(node[at]) for at in range(len(node))]
    return {key: _with_lists(item) for key, item in node.items()}


class _Folder:
    def __init__(self, name: str, open_member: Callable[[str], Source], places: dict[Any, Any]) -> None:
        self._name, self._open, self._places = name, functools.cache(open_member), places
        self.contents: list[Callable[[], Extent]] = []

    def _item(self, key: tuple[str, Any]) -> Index:
        with parsing(self._name, "the metadata"):
            place = self._places[key].state
            if place.get("transform_descriptors"):
                raise UnsupportedError("it was written with a stream extension. Save it again without one.")
            check_inside(place["relative_path"], self._name)
            return detect.read_index(Window(self._open(place["relative_path"]), place["offset"], place["length"]))

    def value(self, name: str) -> Any:
        item = self._item((name, None))
        self.contents += item.contents
        return item.tree

    def tensor(self, name: str, about: dict[str, Any]) -> Tensor:
        properties = about["properties"].state
        dtype = dtypes.from_json((properties["dtype"] if type(properties) is dict else properties[0]).args[0])
        shape = checked_shape(about["size"].args[0], dtype.itemsize)
        boxes: list[Any] = [
            tuple(checked_shape(chunk.state[key].args[0], 1) for key in ("offsets", "sizes"))
            for chunk in about["chunks"]
        ]
        boxes = [(starts, sizes) for starts, sizes in boxes if 0 not in sizes]
        check_tiling(name, shape, boxes)
        for starts, sizes in boxes:
            place = self._places[name, starts].state
            check_inside(place["relative_path"], self._name)
            # Sizes are checked against the files before anything is allocated. An expanded tensor is saved whole.
            room = Window(self._open(place["relative_path"]), place["offset"], place["length"]).size_bytes
            if math.prod(sizes) * dtype.itemsize > room:
                raise FormatError(f"{printable(name)!r} is larger than its place in the files.")

        def piece(number: int) -> Tensor:
            starts, sizes = boxes[number]
            item = self._item((name, starts))
            found = item.tensors.get(name, item.tree)
            if type(found) is not Tensor or (found.dtype, found.shape) != (dtype, sizes):
                raise CorruptError(f"{self._name}: a piece of {printable(name)!r} is not what the metadata says.")
            return found

        sharded = Sharded(math.prod(shape) * dtype.itemsize, boxes, piece)
        self.contents += [lambda at=at: extent_of(sharded.values(at).base) for at in range(len(boxes))]
        tensor = dense(sharded, dtype, shape)
        tensor.traits = Traits("torch")
        return tensor


def read_index(name: str, open_member: Callable[[str], Source]) -> Index:
    with contextlib.closing(open_member(".metadata")) as source, parsing(name, "the metadata"):
        pickle = read_pickle(source, 0, source.size_bytes)
        state = Rebuilder(name, pickle, _RULES, legacy.no_storages).tree().state
        folder = _Folder(name, open_member, state["storage_data"])
        flat = {
            key: folder.tensor(key, about.state)
            if about.type_name.endswith("TensorStorageMetadata")
            else folder.value(key)
            for key, about in state["state_dict_metadata"].items()
        }
        tree = nest(flat, state.get("planner_data"))
        return Index(
            name, "torch distributed", tree, name_tensors(tree), {}, folder.contents, True, sorted(pickle.names)
        )
