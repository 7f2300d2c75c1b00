"""Torch's first format: a tar with the members `storages`, `tensors` and `pickle`."""

from __future__ import annotations

import tarfile
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from warmstart.core.bases import DataFile, Extent
from warmstart.core.index import Index
from warmstart.core.source import Source
from warmstart.core.tensor import Tensor
from warmstart.core.tree import Node, name_tensors
from warmstart.errors import FormatError
from warmstart.formats.pickles.graph import Global
from warmstart.formats.pickles.machine import read_pickle
from warmstart.formats.pickles.rebuild import Rebuilder
from warmstart.formats.torch import records, storages, tensors
from warmstart.stores.views import Window

_MEMBERS = ("storages", "tensors", "pickle")


class _MemberReader:
    def __init__(self, member: Source) -> None:
        self._member, self.at = member, 0

    def pickled(self) -> Any:
        pickle = read_pickle(self._member, self.at)
        self.at = pickle.stop_bytes
        return pickle.graph

    def read(self, nbytes: int) -> bytearray:
        self.at += nbytes
        return self._member.read(self.at - nbytes, nbytes)


def _key(raw: Any) -> int:
    if not isinstance(raw, (int, str, bytes)):
        raise FormatError("it has a storage or tensor whose key is not a number.")
    return int(raw)


def read_index(source: Source, found: Mapping[str, tarfile.TarInfo]) -> Index:
    members = {name: Window(source, found[name].offset_data, found[name].size) for name in _MEMBERS}
    file = DataFile(source)
    objects: dict[int, Tensor] = {}

    reader = _MemberReader(members["storages"])
    for _ in range(reader.pickled()):
        key, device, storage_type = reader.pickled()
        dtype, count = storages.element_of(storage_type), records.decode_count(reader.read(8))
        extent = Extent(file, found["storages"].offset_data + reader.at, count * dtype.itemsize)
        reader.at += extent.nbytes  # the next read notices if that passes the member's end
        objects[_key(key)] = storages.storage(extent, dtype, count, device if type(device) is str else device.text())
    for key, root, start, count in reader.pickled():
        objects[_key(key)] = storages.view(objects[_key(root)], start, (count,), (1,))

    reader = _MemberReader(members["tensors"])
    for _ in range(reader.pickled()):
        key, storage_key, tensor_type = reader.pickled()
        shape, strides, offset = records.decode_tensor(reader.read)
        if storage_key is None:  # a tensor with no dimensions was an empty one, and had no storage
            dtype = storages.element_of(Global(tensor_type.name.replace("Tensor", "Storage")))
            objects[_key(key)] = storages.storage(Extent(file, 0, 0), dtype, 0, "cpu")
        else:
            objects[_key(key)] = storages.view(objects[_key(storage_key)], offset, shape, strides)

    def persistent(rebuilder: Rebuilder, key: Any) -> Node:
        return rebuilder.value(key[0]) if type(key) is tuple else replace(objects[_key(key)])

    pickle = read_pickle(members["pickle"], 0, members["pickle"].size_bytes)
    tree = Rebuilder(source.name, pickle, tensors.RULES, persistent).tree()
    contents = [lambda: Extent(file, 0, source.size_bytes)]
    return Index(source.name, "torch tar", tree, name_tensors(tree), contents=contents, classes=sorted(pickle.names))
