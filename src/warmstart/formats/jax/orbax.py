"""One of Orbax's trees: `_METADATA` gives its structure, and each array is a zarr array of its own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import msgspec

from warmstart.core.index import Index
from warmstart.core.limits import MAX_DEPTH
from warmstart.core.tensor import Traits
from warmstart.core.tree import Node, Opaque, as_mapping, as_sequence, children, expect, is_sequence, like
from warmstart.core.values import PRNG_KEY
from warmstart.errors import CorruptError, LimitError, UnsupportedError, printable
from warmstart.formats.contracts import Folder
from warmstart.formats.jax import msgpack, t5x
from warmstart.formats.jax.zarr import Arrays

_SEQUENCE = 1
_EMPTY: dict[str, Callable[[], Node]] = {
    "None": lambda: None,
    "Dict": dict,
    "List": list,
    "Tuple": tuple,
    "NamedTuple": tuple,
}
_FRAMEWORKS = {"jax.Array": "jax", "np.ndarray": "numpy"}
_PLACEHOLDERS = ("PLACEHOLDER://", "AGGREGATED://")


class _PathKey(msgspec.Struct):
    key: str | int
    key_type: int


class _About(msgspec.Struct):
    value_type: str | None = None
    skip_deserialize: bool = False


class _Leaf(msgspec.Struct):
    key_metadata: list[_PathKey]
    value_metadata: _About


class _Metadata(msgspec.Struct):
    tree_metadata: dict[str, _Leaf]
    store_array_data_equal_to_fill_value: bool = False
    custom_metadata: Any = None


class _Branch(dict[Node, Node]):
    is_sequence = False


def read_tree(folder: Folder, aggregate: Index | None = None) -> Index:
    """Older versions kept the structure and the small arrays in one msgpack file, the aggregate, as T5X does."""
    if aggregate is None and "checkpoint" in folder.files:
        aggregate = msgpack.read(folder.open("checkpoint"))
    if aggregate is not None and t5x.has_specs(aggregate.tree):
        return t5x.read(folder, aggregate)
    if "_METADATA" in folder.files:
        metadata = msgspec.json.decode(folder.small_file("_METADATA"), type=_Metadata)
        arrays = Arrays(folder, has_every_chunk=metadata.store_array_data_equal_to_fill_value)
        tree = _Leaves(folder, arrays, aggregate).nested(list(metadata.tree_metadata.values()))
    elif aggregate is not None:
        metadata, arrays = _Metadata({}), Arrays(folder, has_every_chunk=False)
        tree = _without_placeholders(aggregate.tree, arrays)
    else:
        raise CorruptError(f"{folder.name} has Orbax's arrays, but not their _METADATA. Copy the whole folder again.")
    index = Index.of(folder.name, "orbax", tree, *filter(None, [aggregate]))
    index.has_text_keys = True
    index.contents += arrays.contents
    index.sequential |= bool(arrays.contents)
    if metadata.custom_metadata:
        index.metadata["custom_metadata"] = msgspec.json.encode(metadata.custom_metadata).decode()
    return index


def has_placeholders(node: Node) -> bool:
    if type(node) is str:
        return node.startswith(_PLACEHOLDERS)
    return any(has_placeholders(child) for _, child in children(node))


def _without_placeholders(node: Node, arrays: Arrays) -> Node:
    if type(node) is dict:
        return {key: _without_placeholders(item, arrays) for key, item in node.items()}
    if is_sequence(node):
        return like(node, [_without_placeholders(item, arrays) for item in node])
    if type(node) is str and node.startswith(_PLACEHOLDERS):
        return arrays.tensor(node.partition("://")[2], Traits("numpy"))
    return node


class _Leaves:
    def __init__(self, folder: Folder, arrays: Arrays, aggregate: Index | None) -> None:
        self._arrays, self._aggregate = arrays, aggregate
        has_strings = "_strings.json" in folder.files
        self._strings = msgspec.json.decode(folder.small_file("_strings.json")) if has_strings else {}
        self._key_kinds = _key_kinds(folder.below("array_metadatas")) if "array_metadatas" in folder.folders else {}

    def nested(self, leaves: list[_Leaf]) -> Node:
        root = _Branch()
        for leaf in leaves:
            if len(leaf.key_metadata) > MAX_DEPTH:
                raise LimitError(f"its tree is more than {MAX_DEPTH} levels deep.")
            value = self._value([str(each.key) for each in leaf.key_metadata], leaf.value_metadata)
            if not leaf.key_metadata:
                return value
            node: Node = root
            for each in leaf.key_metadata:
                branch = expect(node, _Branch)
                branch.is_sequence = each.key_type == _SEQUENCE
                key = int(each.key) if branch.is_sequence else each.key
                node = branch.setdefault(key, value if each is leaf.key_metadata[-1] else _Branch())
        return _plain(root)

    def _value(self, path: list[str], about: _About) -> Node:
        name = ".".join(path)
        if about.value_type in _EMPTY:
            return _EMPTY[about.value_type]()
        if about.skip_deserialize:
            return self._aggregated(path)
        if about.value_type == "string":
            return self._string(name)
        if about.value_type == "scalar":
            return self._arrays.scalar(name)
        if about.value_type not in _FRAMEWORKS:
            raise UnsupportedError(
                f"{printable(name)!r} was saved by a handler of its own, for {printable(about.value_type)}. "
                "Restore it with Orbax and that handler."
            )
        tensor = self._arrays.tensor(name, Traits(_FRAMEWORKS[about.value_type]))
        if name in self._key_kinds:
            return Opaque(PRNG_KEY, state={"impl": self._key_kinds[name], "data": tensor})
        return tensor

    def _string(self, name: str) -> Node:
        if name not in self._strings and "/" not in name:
            raise CorruptError(f"the text {printable(name)!r} is not in _strings.json. Copy the whole folder again.")
        node: Node = self._strings
        for part in [name] if name in self._strings else name.split("/"):  # Orbax takes the name for a JSON pointer
            node = as_mapping(node)[part]
        return node

    def _aggregated(self, path: list[str]) -> Node:
        if self._aggregate is None:
            raise CorruptError(f"{printable('.'.join(path))!r} is in the file `checkpoint`, which is missing.")
        node = self._aggregate.tree
        for key in path:
            node = node[key] if type(node) is dict else as_sequence(node)[int(key)]
        return node


def _key_kinds(folder: Folder) -> dict[str, str]:
    """Tell which arrays are PRNG keys, and of what kind. Each process lists those that it wrote."""
    kinds = {}
    for file in folder.files:
        for each in msgspec.json.decode(folder.small_file(file))["array_metadatas"]:
            about = each["array_metadata"]
            if kind := (about.get("ext_metadata") or {}).get("random_key_impl"):
                kinds[about["param_name"]] = str(kind)
    return kinds


def _plain(node: Node) -> Node:
    if type(node) is not _Branch:
        return node
    if node.is_sequence and node.keys() == set(range(len(node))):
        return [_plain(node[at]) for at in range(len(node))]
    return {key: _plain(item) for key, item in node.items()}
