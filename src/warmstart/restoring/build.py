"""Turns a tree whose tensors have been read into live values."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from warmstart.core import values
from warmstart.core.tensor import Tensor
from warmstart.core.tree import PLAIN, Node, Opaque, OptimizerState, is_mapping, is_sequence, like
from warmstart.errors import parsing, printable
from warmstart.frameworks import classes
from warmstart.kernels import trust


class Builder:
    """Builds the classes that are registered or `known`. An object of any other stays an Opaque."""

    def __init__(self, name: str, array: Callable[[Tensor], Any], known: classes.Classes | None = None) -> None:
        self._name, self._array, self._known = name, array, known or classes.Classes()
        self._in_subclass = False

    def build(self, node: Node) -> Any:
        if type(node) is Tensor:
            return self._array(node)
        if type(node) in PLAIN:
            return node
        if is_mapping(node):
            array, build = self._array, self.build
            items = {
                key if type(key) is str else self._key(key): array(item) if type(item) is Tensor else build(item)
                for key, item in node.items()
            }
            trust.mark(items)
            made: Any = items if type(node) is OptimizerState else like(node, items)
            if type(node) is OrderedDict and hasattr(node, "_metadata"):
                made._metadata = build(node._metadata)
            return made
        if is_sequence(node):
            return like(node, [self.build(item) for item in node])
        if type(node) is set or type(node) is frozenset:
            return type(node)([self._key(member) for member in node])
        return self._object(node) if type(node) is Opaque else node

    def _key(self, node: Node) -> Any:
        key = self.build(node)
        try:
            hash(key)
        except (TypeError, ValueError):
            return node
        return key

    def _object(self, node: Opaque) -> Any:
        is_subclass, outer = values.is_subclass(node), self._in_subclass
        decoder = self._known.decoder(node, outer)
        self._in_subclass = outer or (is_subclass and decoder is not None)
        made = Opaque(node.type_name, tuple(map(self.build, node.args)), self.build(node.state), self.build(node.items))
        self._in_subclass = outer
        if node.type_name in classes.DECODERS and not is_subclass:
            return classes.DECODERS[node.type_name](made)  # the user's code, whose errors are the user's to see
        if decoder is None:
            return made
        with parsing(self._name, f"a saved {printable(values.class_name(node))}"):
            return decoder(made)
