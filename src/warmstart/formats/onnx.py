"""The tensors of an ONNX model. Its library parses the model's file, and external data is read in place.

An initializer has its own name, a constant that of its output, and any other `node.attribute`. Exporters make a
constant of every shape and factor, so a state need not have those that are single numbers, int64, bool or text.
"""

from __future__ import annotations

import math
import posixpath
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from warmstart.core import dtype as dtypes
from warmstart.core import pieces
from warmstart.core.bases import DataFile, Extent, extent_of
from warmstart.core.index import Index
from warmstart.core.tensor import Tensor, checked_shape, dense
from warmstart.core.tree import Node, tensors_in
from warmstart.errors import CorruptError, FormatError, LimitError, UnsupportedError, printable, require
from warmstart.formats.contracts import File
from warmstart.formats.native.folder_index import check_inside

_LARGEST_BYTES = 1 << 31  # protobuf's own limit
_STANDARD_DOMAINS = ("", "ai.onnx")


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
    reader, bodies = _Tensors(onnx, file), list(_bodies(model))
    initializers = [each for _, body in bodies if type(body) is onnx.GraphProto for each in reader.initializers(body)]
    constants = [(prefix + name, value) for prefix, body in bodies for name, value in reader.constants(body)]
    tree = _under_distinct_names([*initializers, *constants])
    index = Index.of(file.name, "onnx", tree)
    index.extras = frozenset(name for name in list(tree)[len(initializers) :] if not _may_be_a_weight(tree[name]))
    index.metadata = {str(each.key): str(each.value) for each in model.metadata_props}
    index.contents = [lambda each=each: extent_of(each.base) for each in index.tensors.values()]  # type: ignore[misc]
    return index


def _bodies(model: Any) -> Iterator[tuple[str, Any]]:
    """Yield every graph and function of a model, with what is put before the names of its constants."""
    for_training = [graph for each in model.training_info for graph in (each.initialization, each.algorithm)]
    for graph in (model.graph, *for_training):
        yield from (("", body) for body in _with_inner_graphs(graph))
    for function in model.functions:
        yield from ((f"{_text(function.name)}.", body) for body in _with_inner_graphs(function))


def _with_inner_graphs(body: Any) -> Iterator[Any]:
    """Yield a graph or a function, and the bodies of its branches and loops."""
    yield body
    for attribute in (*_defaults(body), *(each for node in body.node for each in node.attribute)):
        for inner in [attribute.g] if attribute.HasField("g") else attribute.graphs:
            yield from _with_inner_graphs(inner)


def _defaults(body: Any) -> Iterable[Any]:
    """Give the attributes that a function has if its caller passes none. A graph has no such thing."""
    return getattr(body, "attribute_proto", ())


def _text(name: object) -> str:
    if type(name) is not str:
        raise FormatError("the name of one of its tensors is not UTF-8.")
    return name


def _under_distinct_names(found: list[tuple[str, Node]]) -> dict[str, Node]:
    """Each graph has names of its own, so a later one that is taken gets a number."""
    tree, uses = dict[str, Node](), Counter[str]()
    for name, value in found:
        key = name
        while key in tree:
            uses[name] += 1
            key = f"{name}~{uses[name] + 1}"
        tree[key] = value
    return tree


def _may_be_a_weight(constant: Node) -> bool:
    """Exporters make a constant of every shape, axis and factor in the model's code."""
    return any(math.prod(each.shape) > 1 and each.dtype.name not in ("int64", "bool") for each in tensors_in(constant))


class _Tensors:
    def __init__(self, onnx: Any, file: File) -> None:
        self._onnx, self._file = onnx, file
        self._external: dict[str, DataFile] = {}

    def initializers(self, graph: Any) -> Iterator[tuple[str, Node]]:
        yield from ((_text(each.name), self._dense(each)) for each in graph.initializer)
        yield from ((_text(each.values.name), self._sparse(each)) for each in graph.sparse_initializer)

    def constants(self, body: Any) -> Iterator[tuple[str, Node]]:
        """Yield what the nodes hold. A Constant goes by its output's name, which is how the graph refers to it."""
        for attribute in _defaults(body):
            if (value := self._tensors_of(attribute) or self._list_of(attribute)) is not None:
                yield _text(attribute.name), value
        for node in body.node:
            is_standard, output = node.domain in _STANDARD_DOMAINS, next(iter(node.output), node.op_type)
            is_constant = is_standard and node.op_type == "Constant"
            for attribute in node.attribute:
                value = self._tensors_of(attribute)
                # A standard operator's lists are settings, such as strides. Those of ai.onnx.ml are the model itself.
                if value is None and (is_constant or not is_standard):
                    value = self._list_of(attribute)
                if value is None and is_constant:
                    value = self._scalar_of(attribute)
                if value is not None:
                    yield _text(output) if is_constant else f"{_text(node.name or output)}.{attribute.name}", value

    def _tensors_of(self, attribute: Any) -> Node:
        if attribute.HasField("t"):
            return self._dense(attribute.t)
        if attribute.HasField("sparse_tensor"):
            return self._sparse(attribute.sparse_tensor)
        return [*map(self._dense, attribute.tensors), *map(self._sparse, attribute.sparse_tensors)] or None

    def _list_of(self, attribute: Any) -> Node:
        if attribute.floats:
            return self._numbers(attribute.floats, np.float32)
        return self._numbers(attribute.ints, np.int64) if attribute.ints else list(attribute.strings) or None

    def _scalar_of(self, attribute: Any) -> Node:
        if attribute.HasField("f"):
            return self._numbers(attribute.f, np.float32)
        if attribute.HasField("i"):
            return self._numbers(attribute.i, np.int64)
        return bytes(attribute.s) if attribute.HasField("s") else None

    def _numbers(self, numbers: Any, kind: type) -> Tensor:
        self._file.source.allowance.spend(objects=8)
        return pieces.of_array(self._file.name, np.array(numbers, kind))

    def _sparse(self, proto: Any) -> Node:
        return {"values": self._dense(proto.values), "indices": self._dense(proto.indices), "shape": tuple(proto.dims)}

    def _dense(self, proto: Any) -> Node:
        self._file.source.allowance.spend(objects=16)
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
