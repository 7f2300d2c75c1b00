"""Torch's zip archives: torch.save since 1.6, TorchScript and LibTorch. Their code is never read."""

from __future__ import annotations

import zlib
from typing import Any

import msgspec
import numpy as np

from warmstart.core.bases import extent_of
from warmstart.core.dtype import BY_NAME, to_numpy
from warmstart.core.index import Index
from warmstart.core.tensor import Tensor
from warmstart.core.tree import Node, as_sequence, expect, has_tensors, name_tensors
from warmstart.errors import CorruptError, FormatError, UnsupportedError, printable
from warmstart.formats import model_files
from warmstart.formats.contracts import Zip
from warmstart.formats.pickles import others
from warmstart.formats.pickles.machine import read_pickle
from warmstart.formats.pickles.rebuild import Rebuilder, Rule
from warmstart.formats.torch import libtorch, storages, tensors
from warmstart.formats.zip import Archive

_LARGEST_SCALAR_STORAGE_BYTES = 1024  # it is read whole, for its CRC
_DEEPEST_MODULE = 100
_JSON_TYPES = {name.upper(): name for name in ("float16", "int64", "int32", "int16", "int8", "uint8", "bool")}
_JSON_TYPES |= {"FLOAT": "float32", "DOUBLE": "float64"}


def root_of(names: list[str]) -> str | None:
    """Find the member that describes the others. Without torch's records, one beside a checkpoint is just a file."""
    roots = [name for name in names if name.rpartition("/")[2] in ("data.pkl", "model.json")]
    if not roots:
        return None
    root = min(roots, key=len)
    folder = root[: root.rfind("/") + 1]
    if any(name.removeprefix(folder).startswith(("version", ".data/", "byteorder")) for name in names):
        return root
    beside = [
        name for name in names if name.endswith(model_files.SUFFIXES) and name not in (root, f"{folder}constants.pkl")
    ]
    return None if beside else root


def read_index(zipped: Zip) -> Index:
    root = root_of(zipped.names)
    assert root is not None
    rules = tensors.RULES | others.CONFIGS_AS_OBJECTS if zipped.opener.keeps_configs else tensors.RULES
    return zipped.archive.described(_read(zipped.archive, root, rules))


def _read(archive: Archive, root: str, rules: dict[str, Rule]) -> Index:
    name, folder = archive.source.name, root[: root.rfind("/") + 1]
    if root.endswith("model.json"):
        tree = libtorch.as_state(_json_module(archive, folder), read_scalar)
        return Index(name, "torchscript", tree, name_tensors(tree))
    order = bytes(archive.read(folder + "byteorder")) if folder + "byteorder" in archive.infos else b"little"
    if order not in (b"little", b"big"):
        raise FormatError(f"it has the unknown byte order {printable(order)}.")
    classes: set[str] = set()

    def unpickle(record: str) -> Node:
        def persistent(rebuilder: Rebuilder, key: Any) -> Node:
            dtype = storages.element_of(key[1])
            storage_key, device, count = (rebuilder.value(part) for part in key[2:5])
            member = archive.member(f"{folder}{record}/{storage_key!s}")
            return storages.storage(member, dtype, expect(count, int), device, order == b"big")

        data = archive.in_memory(f"{folder}{record}.pkl")
        pickle = read_pickle(data, 0, data.size_bytes)
        classes.update(pickle.names)
        return Rebuilder(name, pickle, rules, persistent).tree()

    tree, kind = unpickle("data"), "torch zip"
    if folder + "constants.pkl" in archive.infos:
        tree, kind = libtorch.as_state(tree, read_scalar), "torchscript"
        # A frozen or traced module keeps weights here.
        if has_tensors(constants := unpickle("constants")):
            tree = tree if type(tree) is dict else {"module": tree}
            tree["CONSTANTS"] = {f"c{at}": value for at, value in enumerate(as_sequence(constants))}
    return Index(name, kind, tree, name_tensors(tree), classes=sorted(classes))


def read_scalar(tensor: Tensor) -> Any:
    """Read a number that LibTorch keeps as a tensor, where Python keeps it in the tree."""
    if tensor.nbytes != tensor.dtype.itemsize or tensor.base.nbytes > _LARGEST_SCALAR_STORAGE_BYTES:
        raise FormatError("it has a tensor where one number should be.")
    extent, kind = extent_of(tensor.base), to_numpy(tensor.dtype)
    data = extent.file.source.read(extent.offset_bytes, extent.nbytes)
    if extent.crc32 not in (None, zlib.crc32(data)):
        raise CorruptError("a counter does not match its CRC. Use another copy.")
    return np.frombuffer(data, kind.newbyteorder(">") if tensor.encoding else kind, 1, tensor.offset).item()


def _json_module(archive: Archive, folder: str) -> dict[str, Node]:
    """Read TorchScript 1.0 to 1.2, which describes its modules in JSON."""
    model = msgspec.json.decode(archive.read(folder + "model.json"))

    def tensor(number: Any) -> Tensor:
        entry = model["tensors"][int(number)]
        if entry["dataType"] not in _JSON_TYPES:
            raise UnsupportedError(f"it has a tensor of the unknown type {printable(entry['dataType'])}.")
        dtype, member = BY_NAME[_JSON_TYPES[entry["dataType"]]], archive.member(folder + entry["data"]["key"])
        flat = storages.storage(member, dtype, member.nbytes // dtype.itemsize, entry.get("device", "cpu"))
        shape, strides = (tuple(map(int, entry.get(key, ()))) for key in ("dims", "strides"))
        return storages.view(flat, int(entry.get("offset", 0)), shape, strides)

    def module(entry: dict[str, Any], depth: int) -> dict[str, Node]:
        if depth > _DEEPEST_MODULE:
            raise RecursionError
        found: dict[str, Node] = {str(each["name"]): tensor(each["tensorId"]) for each in entry.get("parameters", ())}
        return found | {str(each["name"]): module(each, depth + 1) for each in entry.get("submodules", ())}

    return module(model["mainModule"], 0)
