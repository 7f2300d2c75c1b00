"""Turns a tree whose tensors have been read into live values."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from warmstart.errors import parsing, printable
from warmstart.frameworks import arrays
from warmstart.model import values
from warmstart.model.tensor import Tensor
from warmstart.model.tree import MAPPINGS, SEQUENCES, Opaque, OptimizerState, like
from warmstart.state import classes


class Builder:
    """`known` holds decoders for the classes met in a live state, by name."""

    def __init__(
        self, name: str, array: Callable[[Tensor], Any], known: Mapping[str, classes.Decoder] | None = None
    ) -> None:
        self._name, self._array, self._known = name, array, {} if known is None else known

    def build(self, node: Any) -> Any:
        kind = type(node)
        if kind is Tensor:
            return self._array(node)
        if kind in MAPPINGS:
            array, build = self._array, self.build
            items = {
                key if type(key) is str else self._key(key): array(item) if type(item) is Tensor else build(item)
                for key, item in node.items()
            }
            made: Any = items if kind is OptimizerState else like(node, items)
            if kind is OrderedDict and hasattr(node, "_metadata"):
                made._metadata = build(node._metadata)
            return made
        if kind in SEQUENCES:
            return like(node, [self.build(item) for item in node])
        if kind is set or kind is frozenset:
            return kind([self._key(member) for member in node])
        if kind is Opaque:
            args = tuple([self.build(arg) for arg in node.args])
            return self._decode(Opaque(node.type_name, args, self.build(node.state), self.build(node.items)))
        return node

    def _key(self, node: Any) -> Any:
        key = self.build(node)
        try:
            hash(key)
        except (TypeError, ValueError):
            return node
        return key

    def _decode(self, node: Opaque) -> Any:
        name = node.type_name
        if name in classes.DECODERS:
            return classes.DECODERS[name](node)  # the user's code, whose errors are the user's to see
        decoder = values.DECODERS.get(name)
        if name in values.TORCH_VALUES and arrays.is_installed("torch"):
            from warmstart.frameworks.torch import values as torch_values

            decoder = torch_values.DECODERS[name]
        elif name == values.PRNG_KEY and arrays.is_installed("jax"):
            from warmstart.frameworks.jax.arrays import decode_key

            decoder = decode_key
        # A script's classes live in __main__ on one day and in a module on the next.
        decoder = decoder or self._known.get(name) or self._known.get(name.rpartition(".")[2])
        if decoder is None:
            return node
        with parsing(self._name, f"a saved {printable(name)}"):
            return decoder(node)
