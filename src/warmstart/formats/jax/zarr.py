"""The zarr arrays in one folder, in an OCDBT database or in plain files, through tensorstore.

tensorstore decodes a chunk whole, and a chunk is as large as the shard that a device held. So where a chunk is no more
than zstd over row-major values, as Orbax writes by default, tensorstore only fetches it, and it is streamed.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
import posixpath
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from warmstart.core import dtype as dtypes
from warmstart.core import pieces
from warmstart.core.allowance import Allowance
from warmstart.core.bases import DataFile, Extent
from warmstart.core.decoded import DecodedBlocks
from warmstart.core.dtype import DType
from warmstart.core.index import FindExtent
from warmstart.core.limits import MIB, round_up
from warmstart.core.source import BytesSource
from warmstart.core.tensor import Box, Shape, Tensor, Traits, box, checked_shape, dense
from warmstart.core.tree import Node
from warmstart.errors import CorruptError, printable, require
from warmstart.formats.contracts import Folder
from warmstart.formats.native.folder_index import check_inside
from warmstart.formats.zstd_stream import ZstdStream
from warmstart.stores.local import LocalPath
from warmstart.stores.paths import ReadablePath

_MOST_LEVELS = 8
_STREAMED_FROM_BYTES = MIB


class Arrays:
    def __init__(self, folder: Folder, *, has_every_chunk: bool) -> None:
        """Unless `has_every_chunk`, a chunk of zeros may have been left out, so a lost one cannot be told."""
        self._folder, self._has_every_chunk = folder, has_every_chunk
        self._blocks = DecodedBlocks(BytesSource(folder.name, b""))

    @property
    def contents(self) -> list[FindExtent]:
        return self._blocks.contents

    @functools.cached_property
    def _store(self) -> Any:
        """Open it at the first array, so that a tree with none needs no tensorstore."""
        library, files = require("tensorstore", "orbax"), dict(_files_under(self._folder.place))
        self._blocks.origin.allowance = Allowance(sum(files.values()))
        spec: dict[str, Any] = {"driver": "file", "path": _on_local_disk(self._folder, list(files)) + "/"}
        spec = {"driver": "ocdbt", "base": spec} if "manifest.ocdbt" in files else spec
        if "manifest.ocdbt" not in files and any(name.startswith("ocdbt.") for name in files):
            raise CorruptError(f"{self._folder.name} lacks manifest.ocdbt: its save or copy did not finish.")
        context = library.Context({"cache_pool": {"total_bytes_limit": 16 * MIB}})  # for the database's own index
        with _as_damage(self._folder.name, "its database"):
            return library.KvStore.open(spec, context=context).result()

    @functools.cached_property
    def _keys(self) -> set[str]:
        with _as_damage(self._folder.name, "its database"):
            return {key.decode() for key in self._store.list().result()}

    def _open(self, name: str) -> Any:
        driver = "zarr3" if posixpath.join(name, "zarr.json") in self._keys else "zarr"
        if driver == "zarr" and posixpath.join(name, ".zarray") not in self._keys:
            raise CorruptError(f"{self._folder.name}: the array {printable(name)!r} is missing. Copy the folder again.")
        spec = {"driver": driver, "fill_missing_data_reads": not self._has_every_chunk, "cache_pool": {}}
        with _as_damage(self._folder.name, repr(printable(name))):
            return (
                require("tensorstore", "orbax")
                .open(spec, kvstore=self._store + posixpath.join(name, ""), read=True)
                .result()
            )

    def scalar(self, name: str) -> Node:
        array = self._open(name)
        self._blocks.origin.allowance.unpack(8 * math.prod(array.chunk_layout.read_chunk.shape or ()))
        with _as_damage(self._folder.name, repr(printable(name))):
            number: Node = array[(0,) * array.ndim].read().result().item()
        return number

    def tensor(self, name: str, traits: Traits, *, uint16_is_bfloat16: bool = False) -> Tensor:
        array = self._open(name)
        dtype = dtypes.from_numpy(array.dtype.numpy_dtype)
        if uint16_is_bfloat16 and dtype.name == "uint16":
            dtype = dtypes.BY_NAME["bfloat16"]
        shape, chunk = checked_shape(array.shape, dtype.itemsize), tuple(array.chunk_layout.read_chunk.shape or ())
        self._blocks.origin.allowance.spend(objects=16)
        self._blocks.origin.allowance.unpack(math.prod(map(round_up, shape, chunk)) * dtype.itemsize)

        def decode(part: tuple[slice, ...]) -> Any:
            with _as_damage(self._folder.name, repr(printable(name))):
                return array[part].read().result().view(dtypes.to_numpy(dtype))

        is_large = math.prod(chunk) * dtype.itemsize >= _STREAMED_FROM_BYTES
        if is_large and (layout := _streamable(array, chunk)):

            def piece_at(part: Box) -> Tensor:
                key = posixpath.join(name, layout.key_at(part.starts))
                if key not in self._keys:
                    return self._blocks.block(name, dtype, part, decode)
                return box(self._streamed(key, dtype, layout), (0,) * len(shape), part.sizes)

            boxes = pieces.grid(shape, chunk, self._blocks.origin.allowance)
            tensor = self._blocks.joined(dtype, shape, boxes, piece_at)
        else:
            tensor = self._blocks.chunked(name, dtype, shape, chunk, decode)
        tensor.traits = traits
        return tensor

    def _streamed(self, key: str, dtype: DType, layout: _ChunkLayout) -> Tensor:
        nbytes = math.prod(layout.chunk) * dtype.itemsize
        name = f"{self._folder.name}/{printable(key)}"
        stream = ZstdStream(name, nbytes, lambda: _Value(name, self._store, key), has_trailer=layout.is_shard)
        return dense(Extent(DataFile(stream), 0, nbytes), dtype, layout.chunk)


@dataclass(frozen=True, slots=True)
class _ChunkLayout:
    chunk: Shape
    prefix: str
    separator: str
    is_shard: bool = False  # which ends in an index

    def key_at(self, starts: Shape) -> str:
        return self.prefix + self.separator.join(str(start // size) for start, size in zip(starts, self.chunk))


def _streamable(array: Any, chunk: Shape) -> _ChunkLayout | None:
    """Give the layout of an array each of whose stored values starts with one zstd frame of one whole chunk."""
    about = array.spec().to_json()["metadata"]
    if about["zarr_format"] == 2:
        is_plain = about["order"] == "C" and not about.get("filters") and not str(about["dtype"]).startswith(">")
        is_zstd = (about["compressor"] or {}).get("id") == "zstd"
        return _ChunkLayout(chunk, "", about.get("dimension_separator", ".")) if is_plain and is_zstd else None
    codecs, encoding = about["codecs"], about["chunk_key_encoding"]
    if is_shard := [codec["name"] for codec in codecs] == ["sharding_indexed"]:
        shard = codecs[0]["configuration"]
        is_one_chunk = tuple(array.chunk_layout.write_chunk.shape) == chunk
        codecs = shard["codecs"] if is_one_chunk and shard.get("index_location", "end") == "end" else []
    if [codec["name"] for codec in codecs] != ["bytes", "zstd"] or encoding != {"name": "default"}:
        return None
    return (
        _ChunkLayout(chunk, "c/", "/", is_shard) if codecs[0].get("configuration", {}).get("endian") != "big" else None
    )


class _Value:
    """A value of the store as a file object. Its length cannot be asked for, and a range past its end is an error."""

    def __init__(self, name: str, store: Any, key: str) -> None:
        self._name, self._store, self._key, self._at = name, store, key, 0

    def read(self, nbytes: int) -> bytes:
        with _as_damage(self._name, "its data"):
            try:
                data: bytes = self._store.read(self._key, byte_range=slice(self._at, self._at + nbytes)).result().value
            except (ValueError, IndexError):
                data = self._store.read(self._key, byte_range=slice(self._at, None)).result().value
        self._at += len(data)
        return data


@contextlib.contextmanager
def _as_damage(name: str, what: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, IndexError) as error:
        why = printable(str(error).partition(" [")[0])
        raise CorruptError(
            f"{name}: {what} is damaged, or a file of it is missing ({why}). Use another copy."
        ) from None


def _files_under(place: ReadablePath, prefix: str = "") -> Iterator[tuple[str, int]]:
    for name, entry in place.entries().items():
        if not entry.is_folder:
            yield prefix + name, entry.size_bytes
        elif prefix.count("/") < _MOST_LEVELS:
            yield from _files_under(place.child(name), f"{prefix}{name}/")


def _on_local_disk(folder: Folder, files: list[str]) -> str:
    """tensorstore reads for itself, so a folder that is in another store is copied to a temporary one first."""
    if isinstance(folder.place, LocalPath):
        return os.path.realpath(folder.place.path)
    copy = tempfile.TemporaryDirectory()
    folder.opener.on_close(copy.cleanup)
    for name in files:
        check_inside(name, folder.name)
        os.makedirs(os.path.dirname(os.path.join(copy.name, name)), exist_ok=True)
        with contextlib.closing(folder.place.child(name).open()) as source, open(f"{copy.name}/{name}", "wb") as file:
            for start in range(0, source.size_bytes, 8 * MIB):
                file.write(source.read(start, min(8 * MIB, source.size_bytes - start)))
            source.check_unchanged()
    return copy.name
