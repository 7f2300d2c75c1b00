"""The initializers of an ONNX model. Its library parses the model's file, and external data is read in place."""

from __future__ import annotations

import math
import posixpath
from collections.abc import Iterator
from typing import Any

from warmstart.core import dtype as dtypes
from warmstart.core import pieces
from warmstart.core.bases import DataFile, Extent, extent_of
from warmstart.core.index import Index
from warmstart.core.tensor import Tensor, checked_shape, dense
from warmstart.core.tree import Node, unused_name
from warmstart.errors import CorruptError, FormatError, LimitError, UnsupportedError, printable, require
from warmstart.formats.contracts import File
from warmstart.formats.native.folder_index import check_inside

_LARGEST_BYTES = 1 << 31  # protobuf's own limit


def read_index(file: File) -> Index:
    onnx, source = require("onnx", "onnx"), file.source
    if source.size_bytes > _LARGEST_BYTES:
        raise LimitError(f"it has {source.size_bytes} bytes, and ONNX allows {_LARGEST_BYTES}.")
    source.allowance.spend(steps=source.size_bytes // 16)
    model = onnx.ModelProto()
    try:
        model.ParseFromString(bytes(source.read(0, source.size_bytes)))
    except require("google.protobuf.message", "onnx").DecodeError:
        raise CorruptError("it starts as an ONNX model does, but is cut short or damaged. Fetch it again.") from None
    if not model.HasField("graph"):
        raise FormatError("it is a protobuf message, but no whole ONNX model: it has no graph.")
    reader, tree = _Tensors(onnx, file), dict[str, Node]()
    for graph in _graphs(model.graph):
        for each in graph.initializer:
            tree[unused_name(each.name, tree)] = reader.value(each)
        for each in graph.sparse_initializer:
            parts = {"values": reader.value(each.values), "indices": reader.value(each.indices)}
            tree[unused_name(each.values.name, tree)] = {**parts, "shape": tuple(each.dims)}
    index = Index.of(file.name, "onnx", tree)
    index.metadata = {str(each.key): str(each.value) for each in model.metadata_props}
    index.contents = [lambda each=each: extent_of(each.base) for each in index.tensors.values()]  # type: ignore[misc]
    return index


def _graphs(graph: Any) -> Iterator[Any]:
    """Yield a graph, and the bodies of its branches and loops."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            for inner in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from _graphs(inner)


class _Tensors:
    def __init__(self, onnx: Any, file: File) -> None:
        self._onnx, self._file = onnx, file
        self._external: dict[str, DataFile] = {}

    def value(self, proto: Any) -> Node:
        self._file.source.allowance.spend(objects=16)
        if type(proto.name) is not str:
            raise FormatError("the name of one of its tensors is not UTF-8.")
        if proto.data_type not in self._onnx.helper.get_all_tensor_dtypes():
            raise UnsupportedError(
                f"{printable(proto.name)!r} has the type {proto.data_type}, which the onnx library does not know. "
                "Run: pip install --upgrade onnx"
            )
        checked_shape(proto.dims, 16)
        if proto.data_location == proto.EXTERNAL:
            return self._external_tensor(proto)
        array = self._onnx.numpy_helper.to_array(proto)
        return array.tolist() if array.dtype.hasobject else pieces.of_array(self._file.name, array)

    def _external_tensor(self, proto: Any) -> Tensor:
        about = {each.key: each.value for each in proto.external_data}
        data = self._open(posixpath.normpath(about["location"]))
        dtype = dtypes.from_numpy(self._onnx.helper.tensor_dtype_to_np_dtype(proto.data_type))
        start_bytes, wanted_bytes = int(about.get("offset", 0)), math.prod(proto.dims) * dtype.itemsize
        nbytes = int(about.get("length", min(wanted_bytes, data.source.size_bytes - start_bytes)))
        if min(start_bytes, nbytes) < 0 or start_bytes + nbytes > data.source.size_bytes:
            raise data.source.cut_short(start_bytes + max(nbytes, wanted_bytes))
        if dtype.name.startswith(("int2", "uint2", "int4", "uint4", "float4", "float6")):  # several share a byte
            proto.raw_data, proto.data_location = bytes(data.source.read(start_bytes, nbytes)), proto.DEFAULT
            return pieces.of_array(data.source.name, self._onnx.numpy_helper.to_array(proto))
        if nbytes != wanted_bytes:
            raise CorruptError(f"{printable(proto.name)!r} has {nbytes} bytes of {wanted_bytes}. Fetch its data again.")
        tensor = dense(Extent(data, start_bytes, nbytes), dtype, tuple(proto.dims))
        tensor.traits = pieces.NUMPY
        return tensor

    def _open(self, location: str) -> DataFile:
        if location not in self._external:
            check_inside(location, self._file.name)
            folder, model = self._file.folder("its weights are in other files"), self._file.place
            assert model is not None
            # In Hugging Face's cache, the model and its data are both links into one other folder.
            homes = (folder.place.identity().rstrip("/") + "/", posixpath.dirname(model.identity()) + "/")
            if not folder.place.child(location).identity().startswith(homes):
                raise FormatError(
                    f"its data file {printable(location)!r} is a link that leads out of the model's folder. "
                    "If you trust it, copy the file there."
                )
            self._external[location] = DataFile(folder.open(location))
        return self._external[location]
