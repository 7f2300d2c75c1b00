"""The stream that torch wrote before 1.6: five pickles, then each storage's record. Also bare pickles."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from warmstart.core.bases import DataFile, Extent
from warmstart.core.dtype import DType
from warmstart.core.index import Index
from warmstart.core.source import Source
from warmstart.core.tree import Node, as_ints, as_sequence, expect, name_tensors
from warmstart.errors import CorruptError, FormatError, UnsupportedError, printable, warn
from warmstart.formats.pickles import standard
from warmstart.formats.pickles.graph import Pickle
from warmstart.formats.pickles.machine import read_pickle
from warmstart.formats.pickles.rebuild import Rebuilder, Rule
from warmstart.formats.torch.storages import element_of, storage

_MAGIC, _VERSION = 0x1950A86A20F9469CFC6C, 1001
_COUNT_BYTES = 8  # each storage's record starts with the number of its elements
_PROTOCOLS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")


class _StorageRecord(msgspec.Struct, gc=False):
    extent: Extent  # its offset is known only once the pickles have been read
    dtype: DType


def no_storages(rebuilder: Rebuilder, key: Any) -> Node:
    raise FormatError("its pickle refers to data outside itself. Open the whole checkpoint, not one member of it.")


def plain(source: Source, pickle: Pickle) -> Node:
    return Rebuilder(source.name, pickle, {"builtins.dict": standard.RULES["builtins.dict"]}, no_storages).tree()


def read_stream(source: Source, rules: Mapping[str, Rule]) -> Index:
    file, first = DataFile(source), read_pickle(source)
    if type(first.graph) is not int or first.graph != _MAGIC:
        return _read_bare(file, first, rules)
    version = read_pickle(source, first.stop_bytes)
    if plain(source, version) != _VERSION:
        raise UnsupportedError(f"it has the unknown version {printable(plain(source, version))} of torch's format.")
    # The third pickle tells the writer's byte order, but the records are little-endian whatever it says.
    system = read_pickle(source, version.stop_bytes)
    main = read_pickle(source, system.stop_bytes, first_bytes=1 << 16)
    storages: dict[Node, _StorageRecord] = {}

    def persistent(rebuilder: Rebuilder, key: Any) -> Node:
        if rebuilder.value(key[0]) == "module":
            return rebuilder.value(key[1])
        dtype = element_of(key[1])
        name, device, length, *window = (rebuilder.value(part) for part in key[2:])
        start, count = 0, expect(length, int)
        record = storages.setdefault(name, _StorageRecord(Extent(file, 0, count * dtype.itemsize), dtype))
        if window and window[0] is not None:  # in old files a storage may be a part of another
            start, count = as_ints(list(as_sequence(window[0]))[1:])
        return storage(record.extent, dtype, count, device, start=start)

    tree = Rebuilder(source.name, main, rules, persistent).tree()
    order = read_pickle(source, main.stop_bytes)
    at = order.stop_bytes
    for name in as_sequence(plain(source, order)):
        if name not in storages:
            raise FormatError(f"it lists the storage {printable(name)!r} twice, or never uses it.")
        record = storages.pop(name)
        count = int.from_bytes(source.read(at, _COUNT_BYTES), "little")
        if count * record.dtype.itemsize != record.extent.nbytes:
            raise CorruptError(f"the storage at byte {at} has another size than its pickle says. Fetch it again.")
        record.extent.offset_bytes = at + _COUNT_BYTES
        at += _COUNT_BYTES + record.extent.nbytes
    if storages:
        raise FormatError("its pickle uses a storage that the file does not hold. Fetch it again.")
    return _index(file, "torch legacy", tree, main.names, at)


def _read_bare(file: DataFile, first: Pickle, rules: Mapping[str, Rule]) -> Index:
    """Several pickles in one file become a list. From a stream, as with pickle.load, each read takes one."""
    source, pickles = file.source, [first]
    while not source.embedded and _starts_a_pickle(source, pickles[-1].stop_bytes):
        source.allowance.spend(objects=8)
        pickles.append(read_pickle(source, pickles[-1].stop_bytes))
    trees = [Rebuilder(source.name, each, rules, no_storages).tree() for each in pickles]
    names = {name for each in pickles for name in each.names}
    return _index(file, "pickle", trees if len(trees) > 1 else trees[0], names, pickles[-1].stop_bytes)


def _starts_a_pickle(source: Source, at: int) -> bool:
    head = source.read(at, min(64, source.size_bytes - at))
    return head.startswith(_PROTOCOLS) and _MAGIC.to_bytes(10, "little") not in head


def note_end(source: Source, stop_bytes: int) -> None:
    """Leave a stream where its checkpoint ends, and report what follows one in a file."""
    if stop_bytes > source.size_bytes:
        raise source.cut_short(stop_bytes)
    if source.embedded:
        source.ends_at(stop_bytes)
    elif left_bytes := source.size_bytes - stop_bytes:
        warn(
            f"{source.name}: {left_bytes} bytes from byte {stop_bytes} on are not read. If they are another "
            "checkpoint, open the file and load from it twice."
        )


def _index(file: DataFile, kind: str, tree: Node, classes: Iterable[str], stop_bytes: int) -> Index:
    note_end(file.source, stop_bytes)
    contents = [lambda: Extent(file, 0, stop_bytes)]
    return Index(file.source.name, kind, tree, name_tensors(tree), contents=contents, classes=sorted(classes))
