"""Lays a tree out as a zip that torch.load(weights_only=True) accepts."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Mapping
from pickle import BUILD, EMPTY_DICT
from typing import Any

import numpy as np

from warmstart.core import values
from warmstart.core.fields import fields
from warmstart.core.tensor import Tensor, row_major
from warmstart.core.tree import Node, Opaque, OptimizerState, as_sequence, expect, join, key_text, tensors_in
from warmstart.formats.contracts import Converted, ZipMember
from warmstart.formats.torch import pickler
from warmstart.formats.torch.pickler import call, group, name, plain

_TOO_LONG_BITS = 8 * 255  # an integer's length is written in one byte
_HOOKS = call("collections", "OrderedDict")


def written(tree: Node, tensors: dict[str, Tensor]) -> Converted:
    """Give the zip's members, and a line for each thing that they hold in another form than it had."""
    writer = _TreePickler(tree)
    body = writer.value(tree, None)
    members = [
        ZipMember("archive/data.pkl", pickler.whole(body)),
        ZipMember("archive/byteorder", b"little"),
        *writer.storages.members(),
        ZipMember("archive/version", b"3\n"),
    ]
    return Converted(members, writer.changes)


class _TreePickler:
    def __init__(self, tree: Node) -> None:
        self.storages = pickler.Storages(tensors_in(tree))
        self.changes: list[str] = []

    def _changed(self, path: str | None, before: str, after: str) -> None:
        self.changes.append(f"{path or 'the state'} ({before} becomes {after})")

    def _pairs(self, node: Mapping[Any, Node], path: str | None) -> bytes:
        return pickler.items((self._key(key, path), self.value(item, join(path, key))) for key, item in node.items())

    def _key(self, key: Node, path: str | None) -> bytes:
        if type(key) in (Opaque, frozenset) or (
            type(key) is tuple and any(type(part) not in (int, str) for part in key)
        ):
            self._changed(join(path, key), "a key", "text")
            return plain(key_text(key))
        return self.value(key, path)

    def value(self, node: Node, path: str | None) -> bytes:
        kind = type(node)
        if type(node) is Tensor:
            if node.traits.framework in ("numpy", "jax", "bytes"):
                self._changed(path, f"a {node.traits.framework} array", "a tensor")
            if node.traits.parameter:
                data = self.storages.tensor(node)
                return call("torch._utils", "_rebuild_parameter", data, plain(node.traits.requires_grad), _HOOKS)
            return self.storages.tensor(node, node.traits.requires_grad)
        if type(node) is int and node.bit_length() >= _TOO_LONG_BITS:
            self._changed(path, "a very long integer", "hexadecimal text")
            return plain(hex(node))
        if node is None or kind in (bool, int, float, str):
            return plain(node)
        if type(node) is bytes:
            return call("_codecs", "encode", plain(node.decode("latin-1")), plain("latin1"))
        if type(node) is complex:
            return call("builtins", "complex", plain(node.real), plain(node.imag))
        if type(node) is OrderedDict:
            metadata = getattr(node, "_metadata", None)
            build = b"" if metadata is None else self.value({"_metadata": metadata}, path) + BUILD
            return _HOOKS + self._pairs(node, path) + build
        if type(node) is Counter:
            return call("collections", "Counter", EMPTY_DICT + self._pairs(node, path))
        if isinstance(node, dict):
            if kind not in (dict, OptimizerState):
                self._changed(path, kind.__name__, "dict")
            return EMPTY_DICT + self._pairs(node, path)
        if type(node) is Opaque:
            return self._object(node, path)
        if isinstance(node, (set, frozenset)):
            if kind is frozenset:
                self._changed(path, "frozenset", "set")
            return call("builtins", "set", pickler.elements(sorted(self._key(member, path) for member in node)))
        parts = [self.value(item, join(path, at)) for at, item in enumerate(as_sequence(node))]
        if kind not in (list, tuple):
            self._changed(path, kind.__name__, "list")
        return group(parts) if kind is tuple else pickler.elements(parts)

    def _object(self, node: Opaque, path: str | None) -> bytes:
        kind, state = node.type_name, node.state
        text = node.args[0] if node.args and type(node.args[0]) is str else ""
        if kind == "torch.dtype" and text.isidentifier():
            return name("torch", text)
        if kind == "torch.device":
            return call("torch", "device", plain(text))
        if kind == "torch.Size":
            return call("torch", "Size", plain(node.args[0]))
        if kind == "bytearray":
            return call("builtins", "bytearray", self.value(node.args[0], path))
        if kind == values.SPARSE:
            coo = state["layout"] == "sparse_coo"
            parts = ("indices", "values") if coo else ("compressed_indices", "plain_indices", "values")
            data = [self.storages.tensor(state[part]) for part in parts]
            data.append(call("torch", "Size", plain(state["shape"])))
            if coo:
                data.append(plain(state.get("coalesced")))
            layout = call("torch.serialization", "_get_layout", plain(f"torch.{state['layout']}"))
            return call("torch._utils", "_rebuild_sparse_tensor", layout, group(data))
        if kind == values.QUANTIZED:
            return self._quantized(state, path)
        if kind == "numpy.scalar":
            number = values.DECODERS[kind](node)
            if isinstance(number, (np.number, np.bool_)) and type(number.item()) in (bool, int, float, complex):
                self._changed(path, f"numpy.{number.dtype}", type(number.item()).__name__)
                return self.value(number.item(), path)
        own = fields(node)
        single = len(node.args) == 1 == len(own)
        self._changed(path, kind, "its value" if single else "a dict of its parts")
        return self.value(node.args[0] if single else own, path)

    def _quantized(self, state: dict[str, Node], path: str | None) -> bytes:
        codes, shape = expect(state["int_repr"], Tensor), expect(state["shape"], tuple)
        arguments = self.storages.storage(codes, expect(state["dtype"], str))
        if codes.shape != shape:  # several values to a byte
            arguments[2:] = plain(shape), plain(row_major(shape, 1))
        if "scale" in state:
            scheme = [name("torch", "per_tensor_affine"), plain(state["scale"]), plain(state["zero_point"])]
        else:
            scheme = [name("torch", "per_channel_affine")]
            scheme += [self.value(state[part], path) for part in ("scales", "zero_points", "axis")]
        return call("torch._utils", "_rebuild_qtensor", *arguments, group(scheme), plain(False), _HOOKS)
