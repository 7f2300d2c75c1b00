"""Lays nested dicts out as the TorchScript archive that LibTorch's torch::load reads: a class for each."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from warmstart.errors import UnsupportedError, printable
from warmstart.formats.torch import pickler
from warmstart.formats.torch.pickler import plain
from warmstart.formats.zip_writer import Member
from warmstart.model.tensor import Tensor
from warmstart.model.tree import join, tensors_in

_TYPES = {type(None): "NoneType", bool: "bool", int: "int", float: "float", str: "str", Tensor: "Tensor"}


def _literal(text: str) -> str:
    """Quote a name for generated source, so that no name can be code."""
    safe = frozenset(b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_/")
    return '"' + "".join(chr(byte) if byte in safe else f"\\{byte:03o}" for byte in text.encode()) + '"'


def members(tree: dict[str, Any], is_parameter: Callable[[Tensor], bool]) -> list[Member]:
    storages = pickler.Storages(tensors_in(tree))
    classes: list[str] = []

    def attribute(node: Any, path: str | None) -> tuple[str, bytes]:
        """Give a value's type in TorchScript, and its pickle."""
        kind = type(node)
        if kind is dict:
            return module(node, path)
        if kind is Tensor:
            return "Tensor", storages.tensor(node, is_parameter(node) and node.dtype.is_floating)
        if kind in _TYPES:
            return _TYPES[kind], plain(node)
        if kind is tuple:
            parts = [attribute(item, path) for item in node]
            return f"Tuple[{', '.join(name for name, _ in parts)}]", pickler.group(data for _, data in parts)
        if kind is list and all(type(item) is Tensor for item in node):
            listed = pickler.elements(storages.tensor(item) for item in node)
            return "List[Tensor]", pickler.call("torch.jit._pickle", "build_tensorlist", listed)
        what = getattr(node, "type_name", kind.__name__)
        raise UnsupportedError(f"a LibTorch archive cannot hold {printable(path)!r}, a {what}. Leave it out.")

    def module(node: dict[str, Any], path: str | None) -> tuple[str, bytes]:
        parts = {key: attribute(item, join(path, key)) for key, item in node.items()}
        name = f"Module{len(classes)}"
        lines = [f"class {name}(Module):"]
        for slot, wanted in (("parameters", True), ("buffers", False)):
            keys = [key for key, item in node.items() if type(item) is Tensor and is_parameter(item) == wanted]
            lines.append(f"  __{slot}__ = [{''.join(_literal(key) + ', ' for key in keys)}]")
        lines.append("  __annotations__ = []")
        lines += [f"  __annotations__[{_literal(key)}] = {kind}" for key, (kind, _) in parts.items()]
        classes.append("\n".join(lines) + "\n")
        state = b"}" + pickler.items((plain(key), data) for key, (_, data) in parts.items())
        return f"__torch__.{name}", pickler.name("__torch__", name) + b")\x81" + state + b"b"

    _, body = module(tree, None)
    found: list[Member] = [(f"archive/data/{at}", b"", data) for at, data in enumerate(storages.data)]
    texts = {
        "data.pkl": pickler.whole(body),
        "code/__torch__.py": "".join(classes).encode(),
        "constants.pkl": pickler.whole(b")"),
        "version": b"3\n",
        "byteorder": b"little",
    }
    return found + [(f"archive/{name}", data, None) for name, data in texts.items()]
