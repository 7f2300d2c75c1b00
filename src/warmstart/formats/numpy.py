"""NumPy's .npy and .npz."""

from __future__ import annotations

import ast
import math
import re
import warnings
from typing import Any

import numpy as np

from warmstart.errors import FormatError, LimitError, UnsupportedError
from warmstart.formats.pickles.machine import read_pickle
from warmstart.formats.pickles.numpy import array_view
from warmstart.formats.pickles.rebuild import Rebuilder
from warmstart.formats.torch import legacy, tensors
from warmstart.formats.zip import Archive
from warmstart.model import workers
from warmstart.model.bases import DataFile, Extent
from warmstart.model.dtype import from_descr, to_numpy
from warmstart.model.index import Index
from warmstart.model.limits import round_up
from warmstart.model.source import BytesSource, Source
from warmstart.model.tensor import Tensor, checked_shape
from warmstart.model.tree import name_tensors
from warmstart.stores.views import Window

_MAGIC = b"\x93NUMPY"
_MAX_HEADER_BYTES = 1 << 17


def _read_header(source: Source) -> tuple[np.dtype[Any], Any, bool, int]:
    opening = source.read(0, 8)
    if opening[:6] != _MAGIC:
        raise FormatError("it has a member that is not a NumPy array.")
    if opening[6] not in (1, 2, 3):
        raise UnsupportedError(f"version {opening[6]} of NumPy's format is unknown to this release.")
    width = 2 if opening[6] == 1 else 4
    length = int.from_bytes(source.read(8, width), "little")
    if length > _MAX_HEADER_BYTES:
        raise LimitError(f"an array's header has {length} bytes; the limit is {_MAX_HEADER_BYTES}.")
    text = source.read(8 + width, length).decode("utf-8" if opening[6] == 3 else "latin-1")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            header = ast.literal_eval(text)
        except SyntaxError:  # Python 2 wrote its long integers as 3L
            header = ast.literal_eval(re.sub(r"(?<=[0-9])L(?=[,)])", "", text))
        dtype = from_descr(header["descr"])
    return (dtype, checked_shape(header["shape"], dtype.itemsize), bool(header["fortran_order"]), 8 + width + length)


def _read_array(extent: Extent, whole: Any, classes: set[str]) -> Any:
    """`whole` gives the member's checked bytes, which an array of objects is unpickled from."""
    source = Window(extent.file.source, extent.offset_bytes, extent.nbytes)
    dtype, shape, fortran, start = _read_header(source)
    if dtype.hasobject:
        pickle = read_pickle(BytesSource(source.name, whole()), start, extent.nbytes)
        classes.update(pickle.names)
        return Rebuilder(source.name, pickle, tensors.RULES, legacy.no_storages).tree()
    if (needed := start + math.prod(shape) * dtype.itemsize) > extent.nbytes:
        raise source.cut_short(needed)
    return array_view(extent, dtype, shape, fortran, start)


def read_index(source: Source) -> Index:
    extent, classes = Extent(DataFile(source), 0, source.size_bytes), set[str]()
    tree = _read_array(extent, lambda: source.read(0, source.size_bytes), classes)
    if source.embedded and type(tree) is Tensor and tree.nbytes:
        extent.nbytes = tree.offset + tree.nbytes
        source.ends_at(extent.nbytes)
    return Index(source.name, "npy", tree, name_tensors(tree), contents=[lambda: extent], classes=sorted(classes))


def read_archive(archive: Archive, names: list[str]) -> Index:
    members, classes = {name: archive.member(name) for name in names}, set[str]()
    workers.run_tasks(lambda member: member.extent(), list(members.values()))
    tree = {}
    for name, member in members.items():
        tree[name[:-4]] = _read_array(member.extent(), lambda name=name: archive.read(name), classes)
    return Index(archive.source.name, "npz", tree, name_tensors(tree), classes=sorted(classes))


def header_for(tensor: Tensor) -> bytes:
    fields = {
        "descr": np.lib.format.dtype_to_descr(to_numpy(tensor.dtype)),
        "fortran_order": False,
        "shape": tensor.shape,
    }
    text = repr(fields).encode()
    version, width = (1, 2) if text.isascii() and len(text) < 60_000 else (3, 4)
    length = round_up(8 + width + len(text) + 1, 64) - 8 - width
    return _MAGIC + bytes([version, 0]) + length.to_bytes(width, "little") + text.ljust(length - 1) + b"\n"
