"""NumPy's .npy and .npz, and runs of .npy records."""

from __future__ import annotations

import ast
import functools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from warmstart.core import workers
from warmstart.core.bases import DataFile, Extent
from warmstart.core.dtype import BY_NAME, from_descr, to_numpy
from warmstart.core.index import Index
from warmstart.core.limits import round_up
from warmstart.core.source import Source
from warmstart.core.tensor import Shape, Tensor, checked_shape
from warmstart.core.tree import Node, name_tensors
from warmstart.errors import FormatError, LimitError, UnsupportedError, printable, warn
from warmstart.formats.contracts import File, Zip
from warmstart.formats.pickles.machine import read_pickle
from warmstart.formats.pickles.numpy import array_view
from warmstart.formats.pickles.rebuild import Rebuilder
from warmstart.formats.torch import legacy, tensors
from warmstart.runtime.quiet import without_warnings
from warmstart.stores.views import Window

_MAGIC = b"\x93NUMPY"
_OPENING_BYTES = len(_MAGIC) + 2  # with the major and minor version
_DATA_ALIGNMENT = 64
_MAX_HEADER_BYTES = 1 << 17
_OBJECTS_PER_RECORD = 32


@dataclass(frozen=True, slots=True)
class _Header:
    dtype: np.dtype[Any]
    shape: Shape
    is_fortran: bool
    nbytes: int
    is_bfloat16: bool  # NumPy has no name for it, and writes two raw bytes with a byte order, as for nothing else


@dataclass(frozen=True, slots=True)
class _NpyRecord:
    value: Node
    nbytes: int
    header: _Header


def _read_header(source: Source) -> _Header:
    opening = source.read(0, _OPENING_BYTES)
    if not opening.startswith(_MAGIC):
        raise FormatError("it has a member that is not a NumPy array.")
    version = opening[len(_MAGIC)]
    if version not in (1, 2, 3):
        raise UnsupportedError(f"version {version} of NumPy's format is unknown to this release.")
    width = 2 if version == 1 else 4
    length = int.from_bytes(source.read(_OPENING_BYTES, width), "little")
    if length > _MAX_HEADER_BYTES:
        raise LimitError(f"an array's header has {length} bytes; the limit is {_MAX_HEADER_BYTES}.")
    text_start = _OPENING_BYTES + width
    text = source.read(text_start, length).decode("utf-8" if version == 3 else "latin-1")
    with without_warnings():
        try:
            header = ast.literal_eval(text)
        except SyntaxError:  # Python 2 wrote its long integers as 3L
            header = ast.literal_eval(re.sub(r"(?<=[0-9])L(?=[,)])", "", text))
        dtype = from_descr(header["descr"])
    shape = checked_shape(header["shape"], dtype.itemsize)
    return _Header(dtype, shape, bool(header["fortran_order"]), text_start + length, header["descr"] == "<V2")


def _read_array(extent: Extent, whole: Callable[[], Source], classes: set[str]) -> _NpyRecord:
    """Read the record that an extent starts with. `whole` gives its checked bytes, for an array of objects."""
    source = Window(extent.file.source, extent.offset_bytes, extent.nbytes)
    header = _read_header(source)
    if header.dtype.hasobject:
        pickle = read_pickle(whole(), header.nbytes, 1 << 16)
        classes.update(pickle.names)
        tree = Rebuilder(source.name, pickle, tensors.RULES, legacy.no_storages).tree()
        return _NpyRecord(tree, pickle.stop_bytes, header)
    if (needed := header.nbytes + math.prod(header.shape) * header.dtype.itemsize) > extent.nbytes:
        raise source.cut_short(needed)
    return _NpyRecord(array_view(extent, header.dtype, header.shape, header.is_fortran, header.nbytes), needed, header)


def read_index(file: File) -> Index:
    """Read one array, or a list of all that follow one another, as in equinox's files."""
    source, data, classes = file.source, DataFile(file.source), set[str]()
    at = first_bytes = file.head.index(_MAGIC)
    records: list[_NpyRecord] = []
    while not records or (not _ends_early(file) and _starts_a_record(source, at)):
        source.allowance.spend(objects=_OBJECTS_PER_RECORD)
        extent = Extent(data, at, source.size_bytes - at)
        records.append(_read_array(extent, functools.partial(Window, source, at, extent.nbytes), classes))
        extent.nbytes = records[-1].nbytes
        at += extent.nbytes
    legacy.note_end(source, at)
    tree = records[0].value if len(records) == 1 and not first_bytes else list(map(_as_leaf, records))
    index = Index(source.name, "npy", tree, name_tensors(tree), classes=sorted(classes))
    index.contents = [lambda: Extent(data, 0, at)]
    if first_bytes:
        index.metadata["first_line"] = file.head[:first_bytes].decode(errors="replace").rstrip()
    return index


def _ends_early(file: File) -> bool:
    """As with np.load, each read of a stream takes one array."""
    return file.source.embedded and file.head.startswith(_MAGIC) and not file.name.endswith(".eqx")


def _starts_a_record(source: Source, at: int) -> bool:
    """A part of the magic counts too, so that a record that is cut short is reported."""
    head = source.read(at, min(len(_MAGIC), source.size_bytes - at))
    return bool(head) and _MAGIC.startswith(head)


def _as_leaf(record: _NpyRecord) -> Node:
    if record.header.is_bfloat16 and type(record.value) is Tensor:
        record.value.dtype = BY_NAME["bfloat16"]
    return record.value


def read_archive(zipped: Zip) -> Index:
    archive = zipped.archive
    members, classes = {name: archive.member(name) for name in zipped.names}, set[str]()
    workers.run_tasks(lambda member: member.extent(), list(members.values()))
    tree = {}
    for name, member in members.items():
        record = _read_array(member.extent(), functools.partial(archive.in_memory, name), classes)
        if left_bytes := member.nbytes - record.nbytes:
            warn(f"{zipped.name}: {left_bytes} bytes after the array in {printable(name)} are not read.")
        tree[name.removesuffix(".npy")] = record.value
    return archive.described(Index(zipped.name, "npz", tree, name_tensors(tree), classes=sorted(classes)))


def header_for(tensor: Tensor) -> bytes:
    fields = {
        "descr": np.lib.format.dtype_to_descr(to_numpy(tensor.dtype)),
        "fortran_order": False,
        "shape": tensor.shape,
    }
    text = repr(fields).encode()
    version, width = (1, 2) if text.isascii() and len(text) < 60_000 else (3, 4)
    text_start = _OPENING_BYTES + width
    length = round_up(text_start + len(text) + 1, _DATA_ALIGNMENT) - text_start
    return _MAGIC + bytes([version, 0]) + length.to_bytes(width, "little") + text.ljust(length - 1) + b"\n"
