"""The stream that torch wrote before 1.6: five pickles, then each storage's record. Also bare pickles."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from warmstart.errors import CorruptError, FormatError, UnsupportedError, printable
from warmstart.formats.pickles.machine import Pickle, read_pickle
from warmstart.formats.pickles.rebuild import Rebuilder, Rule
from warmstart.formats.torch import tensors
from warmstart.model.bases import DataFile, Extent
from warmstart.model.dtype import DType
from warmstart.model.index import Index
from warmstart.model.source import Source
from warmstart.model.tree import name_tensors

_MAGIC, _VERSION = 0x1950A86A20F9469CFC6C, 1001


def no_storages(rebuilder: Rebuilder, key: Any) -> Any:
    raise FormatError("its pickle refers to data outside itself. Open the whole checkpoint, not one member of it.")


def plain(source: Source, pickle: Pickle) -> Any:
    return Rebuilder(source.name, pickle, {"builtins.dict": tensors.RULES["builtins.dict"]}, no_storages).tree()


def read_index(source: Source) -> Index:
    return read_stream(source, tensors.RULES)


def read_stream(source: Source, rules: Mapping[str, Rule]) -> Index:
    file, first = DataFile(source), read_pickle(source)
    if type(first.graph) is not int or first.graph != _MAGIC:
        tree = Rebuilder(source.name, first, rules, no_storages).tree()
        return _index(file, "pickle", tree, first, first.stop_bytes)
    version = read_pickle(source, first.stop_bytes)
    if plain(source, version) != _VERSION:
        raise UnsupportedError(f"it has the unknown version {printable(plain(source, version))} of torch's format.")
    # The third pickle tells the writer's byte order, but the records are little-endian whatever it says.
    main = read_pickle(source, read_pickle(source, version.stop_bytes).stop_bytes, 1 << 16)
    storages: dict[Any, tuple[Extent, DType]] = {}

    def persistent(rebuilder: Rebuilder, key: Any) -> Any:
        if rebuilder.value(key[0]) == "module":
            return rebuilder.value(key[1])
        dtype = tensors.element_of(key[1])
        name, device, count, *window = (rebuilder.value(part) for part in key[2:])
        extent, _ = storages.setdefault(name, (Extent(file, 0, count * dtype.itemsize), dtype))
        start, count = window[0][1:] if window and window[0] is not None else (0, count)
        return tensors.storage(extent, dtype, count, device, start=start)

    tree = Rebuilder(source.name, main, rules, persistent).tree()
    order = read_pickle(source, main.stop_bytes)
    at = order.stop_bytes
    for name in plain(source, order):
        if name not in storages:
            raise FormatError(f"it lists the storage {printable(name)!r} twice, or never uses it.")
        extent, dtype = storages.pop(name)
        if int.from_bytes(source.read(at, 8), "little") * dtype.itemsize != extent.nbytes:
            raise CorruptError(f"the storage at byte {at} has another size than its pickle says. Fetch it again.")
        extent.offset_bytes, at = at + 8, at + 8 + extent.nbytes
    if storages:
        raise FormatError("its pickle uses a storage that the file does not hold. Fetch it again.")
    return _index(file, "torch legacy", tree, main, at)


def _index(file: DataFile, kind: str, tree: Any, pickle: Pickle, stop_bytes: int) -> Index:
    source = file.source
    if stop_bytes > source.size_bytes:
        raise source.cut_short(stop_bytes)
    if source.embedded:
        source.ends_at(stop_bytes)
    contents = [lambda: Extent(file, 0, stop_bytes)]
    return Index(source.name, kind, tree, name_tensors(tree), contents=contents, classes=sorted(pickle.names))
