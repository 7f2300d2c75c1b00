"""The tree as JSON. An array is a tagged value, and everything else means itself."""

from __future__ import annotations

import base64
import math
import struct
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from warmstart.core import dtype as dtypes
from warmstart.core.allowance import check_keys
from warmstart.core.limits import MAX_DEPTH, MAX_SPAN_BYTES, MAX_TENSORS
from warmstart.core.storage import borrow
from warmstart.core.tensor import NO_TRAITS, Placement, Tensor, Traits, checked_view
from warmstart.core.tree import FACTORIES, Node, Opaque, OptimizerState, Plain, expect, is_utf8
from warmstart.errors import FormatError, LimitError, printable
from warmstart.runtime.collector import without_collections

Note = dict[str, Any]
_EXACT_INT = 1 << 53  # what every JSON reader keeps exactly
_DEEPEST = MAX_DEPTH + 8  # a value at the deepest level may have parts of its own


def usual_traits(tensors: Mapping[str, Tensor]) -> Traits:
    counts = Counter([tensor.traits for tensor in tensors.values()])
    return counts.most_common(1)[0][0] if counts else NO_TRAITS


@without_collections
def encode(tree: Node, notes: Mapping[str, Note], usual: Traits) -> msgspec.Raw:
    def tensor(node: Tensor) -> tuple[Any, ...]:
        note = notes.get(node.name)
        if node.traits is not usual and node.traits != usual:
            note = {**(note or {}), "traits": node.traits}
        return ("tensor", node.name, note) if note else ("tensor", node.name)

    def pairs(node: Mapping[Any, Node]) -> Any:
        if set(map(type, node)) <= {str} and is_utf8("".join(node)):
            return {key: tensor(item) if type(item) is Tensor else value(item) for key, item in node.items()}
        return ["dict", *[value(part) for pair in node.items() for part in pair]]

    def value(node: Node) -> Any:
        if type(node) is Tensor:
            return tensor(node)
        if type(node) is dict:
            return pairs(node)
        if type(node) is str:
            return node if is_utf8(node) else ("str", node.encode("utf-8", "surrogatepass"))
        if node is None or type(node) is bool:
            return node
        if type(node) is int:
            return node if abs(node) <= _EXACT_INT else ("int", hex(node))
        if type(node) is float:
            return node if math.isfinite(node) else ("float", struct.pack(">d", node).hex())
        if type(node) is bytes:
            return ("bytes", node)
        if type(node) is complex:
            return ("complex", value(node.real), value(node.imag))
        if type(node) is list or type(node) is tuple:
            return [type(node).__name__, *map(value, node)]
        if type(node) is set or type(node) is frozenset:
            return [type(node).__name__, *sorted(map(value, node), key=msgspec.json.encode)]
        if type(node) is deque:
            return ["deque", node.maxlen, *map(value, node)]
        if type(node) is OrderedDict:
            return ("OrderedDict", pairs(node), value(getattr(node, "_metadata", None)))
        if type(node) is defaultdict:
            return ("defaultdict", pairs(node), node.default_factory and node.default_factory.__name__)
        if type(node) is Counter:
            return ("Counter", pairs(node))
        if type(node) is OptimizerState:
            return ("optimizer", pairs(node), node.kind)
        if type(node) is msgspec.Raw:  # a branch that another rank has encoded
            return node
        assert type(node) is Opaque, type(node)
        return ("object", value(node.type_name), value(node.args), value(node.state), value(node.items))

    return msgspec.Raw(msgspec.json.encode(value(tree)))


class TreeDecoder:
    """Rebuilds a tree, and collects its tensors by name. `find` is not asked for a plain one of the `entries`."""

    def __init__(
        self, find: Callable[[str, Note], Tensor], usual: Traits, entries: Mapping[str, Tensor] | None = None
    ) -> None:
        self._find, self._usual, self._entries = find, usual, entries or {}
        self.tensors: dict[str, Tensor] = {}

    @without_collections
    def decode(self, text: msgspec.Raw) -> Node:
        tree = self._value(msgspec.json.decode(text), 0)
        if len(self.tensors) > MAX_TENSORS:
            raise LimitError(f"it has {len(self.tensors)} tensors; the limit is {MAX_TENSORS}.")
        return tree

    def _tensor(self, name: str, note: Note | None = None) -> Tensor:
        if name in self.tensors or type(name) is not str:
            raise FormatError(f"its tree names the tensor {printable(name)!r} twice.")
        if note is None:
            tensor = self._entries.get(name) or self._find(name, {})
            tensor.traits = self._usual
        else:
            tensor = _viewed(self._find(note.get("entry", name), note), note)
            tensor.traits = msgspec.convert(note["traits"], Traits) if "traits" in note else self._usual
        tensor.name = name
        self.tensors[name] = tensor
        return tensor

    def _plain(self, node: Any, depth: int) -> Node:
        """Decode a key, a set's member or an attribute: a place where no tensor may be."""
        before = len(self.tensors)
        value = self._value(node, depth)
        if len(self.tensors) != before:
            raise FormatError("its tree has a tensor where only plain values may be.")
        return value

    def _keys(self, nodes: list[Any], depth: int) -> list[Node]:
        keys = [self._plain(node, depth) for node in nodes]
        check_keys(keys)
        return keys

    def _value(self, node: Plain | list[Any] | dict[str, Any], depth: int) -> Node:
        if not isinstance(node, (list, dict)):
            return node
        if type(node) is list and node[0] == "tensor":
            return self._tensor(*node[1:])
        if depth > _DEEPEST:
            raise LimitError(f"its tree is more than {MAX_DEPTH} levels deep.")
        below = depth + 1
        if type(node) is dict:
            tensor, value = self._tensor, self._value
            return {
                key: tensor(item[1])
                if type(item) is list and len(item) == 2 and item[0] == "tensor"
                else value(item, below)
                for key, item in node.items()
            }
        tag, *parts = node
        if tag in _SCALARS:
            return _SCALARS[tag](*[self._plain(part, below) for part in parts])
        if tag == "list" or tag == "tuple":
            return (list if tag == "list" else tuple)([self._value(part, below) for part in parts])
        if tag == "set" or tag == "frozenset":
            return (set if tag == "set" else frozenset)(self._keys(parts, below))
        if tag == "deque":
            items = [self._value(part, below) for part in parts[1:]]
            return deque(items, None if parts[0] is None else max(expect(parts[0], int), len(items)))
        if tag == "dict":
            pairs = zip(self._keys(parts[::2], below), parts[1::2], strict=True)
            return {key: self._value(item, below) for key, item in pairs}
        if tag == "object":
            name, args = self._plain(parts[0], depth), self._value(parts[1], depth)
            if type(name) is not str or type(args) is not tuple:
                raise FormatError("its tree has an object with no name or arguments.")
            return Opaque(name, args, self._value(parts[2], depth), self._value(parts[3], depth))
        return self._mapping(tag, parts, depth)

    def _mapping(self, tag: str, parts: list[Any], depth: int) -> Node:
        if tag not in ("OrderedDict", "defaultdict", "Counter", "optimizer"):
            raise FormatError(f"its tree has the unknown tag {printable(tag)!r}.")
        items = self._value(parts[0], depth)
        if type(items) is not dict:
            raise FormatError(f"its tree has a {tag} without items.")
        if tag == "Counter":
            return expect(Counter(items), dict)  # it may hold any nodes, though its type says counts
        if tag == "defaultdict":
            return defaultdict(None if parts[1] is None else FACTORIES[parts[1]], items)
        if tag == "optimizer":
            optimizer = OptimizerState(items)
            optimizer.kind = str(parts[1])
            return optimizer
        made = OrderedDict(items)
        if parts[1] is not None:
            vars(made)["_metadata"] = self._plain(parts[1], depth + 1)
        return made


_SCALARS: dict[str, Callable[..., Node]] = {
    "int": lambda text: int(text, 16),
    "float": lambda text: struct.unpack(">d", bytes.fromhex(text))[0],
    "str": lambda text: base64.b64decode(text).decode("utf-8", "surrogatepass"),
    "bytes": lambda text: base64.b64decode(text),
    "complex": complex,
}


def _viewed(entry: Tensor, note: Note) -> Tensor:
    dtype = dtypes.from_json(note["dtype"]) if "dtype" in note else entry.dtype
    shape, strides, offset = note.get("shape", entry.shape), note.get("strides"), note.get("offset", 0)
    tensor = checked_view(entry.base, dtype, shape, strides, offset, unit_bytes=1)
    if "placement" in note:
        placement = tensor.placement = msgspec.convert(note["placement"], Placement)
        room = borrow(None, None, MAX_SPAN_BYTES if placement.group is not None else entry.nbytes)
        checked_view(room, dtype, shape, placement.strides, placement.offset, unit_bytes=1)
    return tensor
