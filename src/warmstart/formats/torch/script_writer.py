"""Lays nested dicts out as the TorchScript archive that LibTorch's torch::load reads: a class for each."""

from __future__ import annotations

from collections.abc import Callable
from pickle import BUILD, EMPTY_DICT, EMPTY_TUPLE, NEWOBJ

import msgspec

from warmstart.core.tensor import Tensor
from warmstart.core.tree import Node, join, tensors_in
from warmstart.errors import UnsupportedError, printable
from warmstart.formats.contracts import ZipMember
from warmstart.formats.torch import pickler
from warmstart.formats.torch.pickler import plain

_TYPES = {type(None): "NoneType", bool: "bool", int: "int", float: "float", str: "str"}


class _Attribute(msgspec.Struct, gc=False):
    type_name: str  # in TorchScript
    pickled: bytes


def _literal(text: str) -> str:
    """Quote a name for generated source, so that no name can be code."""
    safe = frozenset(b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_/")
    return '"' + "".join(chr(byte) if byte in safe else f"\\{byte:03o}" for byte in text.encode()) + '"'


def members(tree: dict[str, Node], is_parameter: Callable[[Tensor], bool]) -> list[ZipMember]:
    storages = pickler.Storages(tensors_in(tree))
    classes: list[str] = []

    def attribute(node: Node, path: str | None) -> _Attribute:
        if type(node) is dict:
            return module(node, path)
        if type(node) is Tensor:
            return _Attribute("Tensor", storages.tensor(node, is_parameter(node) and node.dtype.is_floating))
        if type(node) in _TYPES:
            return _Attribute(_TYPES[type(node)], plain(node))
        if type(node) is tuple:
            parts = [attribute(item, path) for item in node]
            type_names = ", ".join(part.type_name for part in parts)
            return _Attribute(f"Tuple[{type_names}]", pickler.group(part.pickled for part in parts))
        if type(node) is list and all(type(item) is Tensor for item in node):
            listed = pickler.elements(map(storages.tensor, tensors_in(node)))
            return _Attribute("List[Tensor]", pickler.call("torch.jit._pickle", "build_tensorlist", listed))
        what = getattr(node, "type_name", type(node).__name__)
        raise UnsupportedError(f"a LibTorch archive cannot hold {printable(path)!r}, a {what}. Leave it out.")

    def module(node: dict[str, Node], path: str | None) -> _Attribute:
        parts = {key: attribute(item, join(path, key)) for key, item in node.items()}
        name = f"Module{len(classes)}"
        lines = [f"class {name}(Module):"]
        for slot, wanted in (("parameters", True), ("buffers", False)):
            keys = [key for key, item in node.items() if type(item) is Tensor and is_parameter(item) == wanted]
            lines.append(f"  __{slot}__ = [{''.join(_literal(key) + ', ' for key in keys)}]")
        lines.append("  __annotations__ = []")
        lines += [f"  __annotations__[{_literal(key)}] = {part.type_name}" for key, part in parts.items()]
        classes.append("\n".join(lines) + "\n")
        state = EMPTY_DICT + pickler.items((plain(key), part.pickled) for key, part in parts.items())
        instance = pickler.name("__torch__", name) + EMPTY_TUPLE + NEWOBJ
        return _Attribute(f"__torch__.{name}", instance + state + BUILD)

    body = module(tree, None).pickled
    texts = {
        "data.pkl": pickler.whole(body),
        "code/__torch__.py": "".join(classes).encode(),
        "constants.pkl": pickler.whole(EMPTY_TUPLE),
        "version": b"3\n",
        "byteorder": b"little",
    }
    return storages.members() + [ZipMember(f"archive/{name}", data) for name, data in texts.items()]
