"""T5X's folders: a msgpack tree that has tensorstore's spec of a zarr array in place of each large array.

A spec is never handed to tensorstore, as it could name any driver and any address. Only its path is used.

A missing chunk is an error. Early tensorstore left out chunks of zeros, but that looks like an unfinished download.
"""

from __future__ import annotations

import posixpath
from typing import TypeGuard

from warmstart.core import pieces
from warmstart.core.index import Index
from warmstart.core.tensor import Tensor
from warmstart.core.tree import Node, NodeMapping, as_mapping, children, expect, is_sequence, join, like
from warmstart.errors import CorruptError, UnsupportedError, printable
from warmstart.formats.contracts import Folder
from warmstart.formats.jax.zarr import Arrays
from warmstart.formats.native.folder_index import check_inside

_FOLDER_DRIVERS = ("file", "gfile", "gcs")  # with each, T5X means the checkpoint's own folder. The bucket is a dummy
_BFLOAT16_AS_UINT16 = (1, 2)  # the versions from before tensorstore had that dtype
_INPUT_PIPELINE = "train_ds"


def _is_spec(node: Node) -> TypeGuard[NodeMapping]:
    return type(node) is dict and node.keys() >= {"driver", "kvstore", "metadata"}


def has_specs(node: Node) -> bool:
    return _is_spec(node) or any(has_specs(child) for _, child in children(node))


def read(folder: Folder, outline: Index) -> Index:
    version, arrays = dict(children(outline.tree)).get("version"), Arrays(folder, has_every_chunk=True)

    def with_arrays(node: Node, name: str | None) -> Node:
        if _is_spec(node):
            return _array(arrays, node, printable(name or "tensor"), version)
        if type(node) is dict:
            return {key: with_arrays(item, join(name, key)) for key, item in node.items()}
        if is_sequence(node):
            return like(node, [with_arrays(item, join(name, at)) for at, item in enumerate(node)])
        return node

    index = Index.of(folder.name, "t5x", with_arrays(outline.tree, None), outline)
    index.contents += arrays.contents
    index.sequential, index.extras = True, frozenset({"version"})
    index.details.unread = [name for name in folder.files if name.startswith(_INPUT_PIPELINE)] or None
    return index


def _array(arrays: Arrays, spec: NodeMapping, name: str, version: Node) -> Tensor:
    is_old = version in _BFLOAT16_AS_UINT16
    tensor = arrays.tensor(_path_of(spec, name), pieces.NUMPY, uint16_is_bfloat16=is_old)
    if version is None and tensor.dtype.name == "uint16":
        raise UnsupportedError(f"it has no version to say whether {name!r} is uint16 or bfloat16. Read it with T5X.")
    shape = as_mapping(spec["metadata"]).get("shape")
    is_of_its_shape = shape is None or tuple(size for _, size in children(shape)) == tensor.shape
    stored = "uint16" if is_old and spec.get("dtype") == "uint16" else tensor.dtype.name
    if not is_of_its_shape or spec.get("dtype", stored) != stored:
        raise CorruptError(f"the array of {name!r} is not the one that it describes. Copy the whole folder again.")
    return tensor


def _path_of(spec: NodeMapping, name: str) -> str:
    store = spec["kvstore"]
    if spec["driver"] != "zarr" or type(store) is not dict or store.get("driver") not in _FOLDER_DRIVERS:
        raise UnsupportedError(
            f"{name!r} is not a zarr array in the checkpoint's folder, and nothing else is followed. "
            "If you trust it, read it with T5X."
        )
    # Before tensorstore 0.1.14, the path lay beside the store, and not in it.
    path = posixpath.join(*(expect(each.get("path", ""), str) for each in (store, spec))).rstrip("/")
    check_inside(path, f"the spec of {name!r}")
    return path
