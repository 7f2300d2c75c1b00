"""HDF5, as Keras writes it, through h5py. Each dataset is a tensor under its path."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from warmstart.core import dtype as dtypes
from warmstart.core import pieces
from warmstart.core.bases import DataFile, Extent
from warmstart.core.decoded import DecodedBlocks
from warmstart.core.index import Index
from warmstart.core.source import Source
from warmstart.core.tensor import SWAPPED, Tensor, checked_shape, dense
from warmstart.core.tree import Node
from warmstart.errors import CorruptError, UnsupportedError, printable, require
from warmstart.formats.contracts import File, Opener, Zip
from warmstart.formats.native.folder_index import check_inside
from warmstart.stores.views import SourceFile

_WEIGHTS = "model.weights.h5"
_OBJECTS_PER_NODE = 64


def read_index(file: File) -> Index:
    return _read(file.source, file.opener)


def read_keras(zipped: Zip) -> Index:
    archive = zipped.archive
    index = _read(zipped.open(_WEIGHTS), zipped.opener)
    described = [name for name in ("config.json", "metadata.json") if name in zipped.names]
    index.metadata.update({name: archive.read(name).decode() for name in described})
    index.details.unread = [name for name in zipped.names if name not in (_WEIGHTS, *described)] or None
    index.name, index.format, index.checksummed = zipped.name, "keras", archive.checksummed
    return index


class _ShardIndex(msgspec.Struct):
    weight_map: dict[str, str | list[str]]


def read_shards(file: File) -> Index:
    folder = file.folder("it is the index of other files")
    listed = msgspec.json.decode(folder.small_file(file.base_name), type=_ShardIndex).weight_map.values()
    names = dict.fromkeys(name for each in listed for name in ([each] if isinstance(each, str) else each))
    for name in names:
        check_inside(name, file.name)
    parts = [_read(folder.open(name), file.opener) for name in names]
    tree = {key: value for part in parts for key, value in part.top_level.items()}
    if len(tree) < sum(len(part.top_level) for part in parts):
        raise CorruptError("its shards have the same weights twice, so they are from different saves. Save it again.")
    index = Index.of(file.name, "hdf5", tree, *parts)
    index.details.shards = len(parts)
    return index


@contextlib.contextmanager
def _as_damage(name: str) -> Iterator[None]:
    """h5py reports damage as an OSError, but one with no number."""
    try:
        yield
    except OSError as error:
        if error.errno is not None:
            raise
        raise CorruptError(
            f"{name} is cut short or damaged, or needs a filter that h5py lacks ({printable(error)}). Use another copy."
        ) from None


def _read(source: Source, opener: Opener) -> Index:
    with _as_damage(source.name):
        return _Datasets(source, opener).index()


class _Datasets:
    def __init__(self, source: Source, opener: Opener) -> None:
        self._h5py, self._source = require("h5py", "keras"), source
        self._root = self._h5py.File(SourceFile(source), "r")
        opener.on_close(self._root.close)
        self._data, self._blocks = DataFile(source), DecodedBlocks(source)
        self._tree: dict[str, Node] = {}
        self._metadata: dict[str, str] = {}

    def index(self) -> Index:
        self._visit(self._root, "", ())
        index = Index.of(self._source.name, "hdf5", self._tree)
        index.metadata = self._metadata
        index.contents = [lambda: Extent(self._data, 0, self._source.size_bytes), *self._blocks.contents]
        return index

    def _visit(self, node: Any, path: str, above: tuple[Any, ...]) -> None:
        self._source.allowance.spend(objects=_OBJECTS_PER_NODE)
        self._metadata.update({f"{path}@{key}" if path else key: _text(node.attrs[key]) for key in node.attrs})
        if isinstance(node, self._h5py.Dataset):
            self._tree[path] = self._value(node, path)
        elif isinstance(node, self._h5py.Group) and node not in above:
            for key in node:
                name = f"{path}/{key}" if path else str(key)
                link = node.get(key, getlink=True)
                if isinstance(link, self._h5py.ExternalLink):
                    raise _elsewhere(name)
                if isinstance(link, self._h5py.SoftLink):  # following it could lead through a link to another file
                    self._metadata[f"{name}@link"] = str(link.path)
                else:
                    self._visit(node[key], name, (*above, node))

    def _value(self, dataset: Any, name: str) -> Node:
        if dataset.is_virtual or dataset.external:
            raise _elsewhere(name)
        if dataset.shape is None:
            return None
        if dataset.dtype.hasobject:
            self._source.allowance.spend(objects=dataset.size)
            if self._h5py.check_string_dtype(dataset.dtype) is None:
                raise UnsupportedError(f"{printable(name)!r} holds references or ragged rows. Read it with h5py.")
            texts: Node = np.asarray(dataset[()], object).tolist()
            return texts
        tensor = self._tensor(dataset, name)
        if dataset.dtype == "V2" and _text(dataset.attrs.get("dtype")) == "bfloat16":  # as Keras marks it
            tensor = _as_bfloat16(tensor)
        tensor.traits = pieces.NUMPY
        return tensor

    def _tensor(self, dataset: Any, name: str) -> Tensor:
        kind = np.dtype(dataset.dtype.str) if dataset.dtype.names is None else dataset.dtype
        dtype, start_bytes = dtypes.from_numpy(kind), dataset.id.get_offset()
        shape = checked_shape(dataset.shape, dtype.itemsize)
        is_as_numpys = dataset.id.get_type() == self._h5py.h5t.py_create(dataset.dtype, logical=True)
        if start_bytes is not None and is_as_numpys and dataset.id.get_storage_size() == dataset.nbytes:
            if start_bytes + dataset.nbytes > self._source.size_bytes:
                raise self._source.cut_short(start_bytes + dataset.nbytes)
            tensor = dense(Extent(self._data, start_bytes, dataset.nbytes), dtype, shape)
            tensor.encoding = SWAPPED * dtypes.is_big_endian(kind)
            return tensor

        def decode(box: tuple[slice, ...]) -> Any:
            with _as_damage(self._source.name):
                return dataset[box]

        self._source.allowance.unpack(dataset.nbytes)
        if dataset.chunks:
            return self._blocks.chunked(name, dtype, shape, dataset.chunks, decode)
        return self._blocks.tensor(name, dtype, shape, (1,) * len(shape), decode)


def _as_bfloat16(tensor: Tensor) -> Tensor:
    if type(tensor.base) is Extent or not tensor.nbytes:
        tensor.dtype = dtypes.BY_NAME["bfloat16"]
        return tensor
    raise UnsupportedError("it has a bfloat16 dataset in chunks, which Keras does not write. Read it with h5py.")


def _elsewhere(name: str) -> UnsupportedError:
    return UnsupportedError(f"{printable(name)!r} is kept in another file, which is never followed. Open that file.")


def _text(value: Any) -> str:
    def plain(item: Any) -> Any:
        if isinstance(item, list):
            return list(map(plain, item))
        return item.decode(errors="replace") if isinstance(item, bytes) else item

    value = plain(value.tolist() if isinstance(value, (np.ndarray, np.generic)) else value)
    text = value if isinstance(value, str) else msgspec.json.encode(value, enc_hook=str).decode()
    return text.encode(errors="replace").decode()
