"""The tree between live objects and files: plain containers and values, Opaque, and Tensor leaves."""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard, TypeVar

from warmstart.core.limits import MAX_HEADER_BYTES, MAX_TENSORS
from warmstart.core.tensor import Tensor
from warmstart.errors import FormatError, LimitError, printable

if TYPE_CHECKING:
    from typing_extensions import TypeIs

T = TypeVar("T")

PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes})
FACTORIES: dict[str, Any] = {
    kind.__name__: kind for kind in (list, dict, set, tuple, int, float, bool, str, bytes, OrderedDict, Counter, deque)
}
CYCLE = "warmstart.cycle"  # the type name that stands where a pickle refers back to an object that holds it
_MODULE_SLOTS = ("_parameters", "_buffers", "_modules")


@dataclass(repr=False, slots=True)
class Opaque:
    """An inert stand-in for an object whose class warmstart will not import.

    `type_name` names the class. `args` would have built it, and `state` holds its attributes. For a subclass of dict
    or list, `items` holds its entries.
    """

    type_name: str
    args: tuple[Any, ...] = ()
    state: Any = None
    items: Any = None

    def __hash__(self) -> int:
        parts = self.state.values() if type(self.state) is dict else (self.state,)
        return hash((self.type_name, frozenset(part for part in (*self.args, *parts) if type(part) in PLAIN)))

    def __repr__(self) -> str:
        return f"Opaque({printable(self.type_name)!r})"


class OptimizerState(dict[str, Any]):
    """An optimizer's state_dict that remembers the optimizer's class."""

    kind = ""


# A tree holds only the exact types below, never a subclass of the user's. An Opaque's parts are nodes too, but are not
# typed so, because a decoder and a user get an Opaque with live values in it.
Node: TypeAlias = "Tensor | Opaque | Plain | NodeMapping | NodeSequence | set[Node] | frozenset[Node]"
Plain: TypeAlias = bool | int | float | complex | str | bytes | None
NodeMapping: TypeAlias = dict[Any, Node]
NodeSequence: TypeAlias = list[Node] | tuple[Node, ...] | deque[Node]


MAPPINGS = frozenset({dict, OrderedDict, defaultdict, Counter, OptimizerState})
SEQUENCES = frozenset({list, tuple, deque})
BRANCHES = MAPPINGS | SEQUENCES | {Opaque}


def is_mapping(value: object) -> TypeIs[NodeMapping]:
    return type(value) in MAPPINGS


def is_sequence(value: object) -> TypeIs[NodeSequence]:
    return type(value) in SEQUENCES


def expect(node: object, kind: type[T]) -> T:
    """Check the type of a value that a file has supplied."""
    if not isinstance(node, kind):
        raise _misplaced(node, kind.__name__)
    return node


def as_mapping(node: Node) -> NodeMapping:
    return expect(node, dict)


def as_sequence(node: Node) -> NodeSequence:
    if not is_sequence(node):
        raise _misplaced(node, "a list")
    return node


def as_ints(node: Node) -> tuple[int, ...]:
    """Take a list of integers, or a torch.Size."""
    items: Any = node.args[0] if type(node) is Opaque and node.type_name == "torch.Size" else node
    if type(items) not in SEQUENCES or not {int, bool}.issuperset(map(type, items)):
        raise _misplaced(node, "a list of integers")
    return tuple(items)


def _misplaced(node: object, wanted: str) -> FormatError:
    found = printable(node.type_name if type(node) is Opaque else type(node).__name__)
    return FormatError(f"it has a value of type {found} where {wanted} is needed. Fetch it again, or use another copy.")


def children(node: Node) -> Iterable[tuple[Any, Node]]:
    """Give a branch's (key, child) pairs. A pickled module's come under their state_dict names."""
    if type(node) is dict or is_mapping(node):
        return node.items()
    if is_sequence(node):
        return enumerate(node)
    return _opaque_children(node) if type(node) is Opaque else ()


def is_pickled_module(node: Node) -> TypeGuard[Opaque]:
    return (
        type(node) is Opaque
        and is_mapping(node.state)
        and all(is_mapping(node.state.get(slot)) for slot in _MODULE_SLOTS)
    )


def _opaque_children(node: Opaque) -> Iterator[tuple[Any, Node]]:
    if type(node.items) in BRANCHES:
        yield from children(node.items)
    elif node.items is not None:
        yield "items", node.items
    if is_pickled_module(node):
        for slot in _MODULE_SLOTS:
            yield from node.state[slot].items()
        yield from ((key, value) for key, value in node.state.items() if key not in _MODULE_SLOTS)
    elif is_mapping(node.state):
        yield from node.state.items()
    elif node.state is not None:
        yield "state", node.state
    yield from enumerate(node.args)


def like(node: NodeMapping | NodeSequence, contents: NodeMapping | list[Node]) -> Node:
    """Return a container of node's type and settings around a new dict or list."""
    kind: Any = type(node)
    if kind is dict or kind is list:
        return contents
    if type(node) is deque:
        return deque(contents, node.maxlen)
    if type(node) is defaultdict:
        return defaultdict(node.default_factory, as_mapping(contents))
    made: Node = kind(contents)
    if kind is OrderedDict or kind is OptimizerState:
        vars(made).update(vars(node))
    return made


def map_tensors(node: Node, change: Callable[[Tensor], Node]) -> Node:
    """Return a copy of the tree with each tensor replaced."""
    if type(node) is Tensor:
        return change(node)
    if type(node) not in BRANCHES:
        return node
    if is_mapping(node):
        return like(node, {key: map_tensors(value, change) for key, value in node.items()})
    if is_sequence(node):
        return like(node, [map_tensors(value, change) for value in node])
    assert type(node) is Opaque
    args = tuple([map_tensors(arg, change) for arg in node.args])
    return Opaque(node.type_name, args, map_tensors(node.state, change), map_tensors(node.items, change))


def tensors_in(node: Node) -> Iterator[Tensor]:
    if type(node) is Tensor:
        yield node
        return
    for _, child in children(node):
        if type(child) is Tensor:
            yield child
        elif type(child) in BRANCHES:
            yield from tensors_in(child)


def has_tensors(node: Node) -> bool:
    return next(tensors_in(node), None) is not None


def key_text(key: Any) -> str:
    if type(key) is str:
        return key
    if type(key) is Opaque:
        return "-".join(map(key_text, key.args)) or key.type_name
    if type(key) is int and key.bit_length() > 1024:
        return hex(key)  # Python refuses to print long integers in decimal
    if type(key) is frozenset:
        return "{" + ", ".join(sorted(map(key_text, key))) + "}"
    if type(key) is tuple:
        return "(" + ", ".join(map(key_text, key)) + ")"
    return repr(key)


def join(prefix: str | None, key: Any) -> str:
    return key_text(key) if prefix is None else f"{prefix}.{key_text(key)}"


def unused_name(name: str, taken: Container[str]) -> str:
    number = 2
    candidate = name
    while candidate in taken:
        candidate, number = f"{name}~{number}", number + 1
    return candidate


def name_tensors(tree: Node) -> dict[str, Tensor]:
    """Give each tensor a distinct name that a safetensors header can hold, and list them in order."""
    if type(tree) is Tensor:
        tree.name = "tensor"
        return {"tensor": tree}
    found: list[Tensor] = []
    _name_below(tree, "", found, MAX_HEADER_BYTES)
    if len(found) > MAX_TENSORS:
        raise LimitError(f"there are {len(found)} tensors; the limit is {MAX_TENSORS}. Stack the small ones.")
    named = {tensor.name: tensor for tensor in found}
    if len(named) == len(found) and "__metadata__" not in named and is_utf8("".join(named)):
        return named
    # A top-level string key has first claim on its own spelling.
    named = {tensor.name: tensor for tensor in reversed(found)}
    named.update((key, child) for key, child in children(tree) if type(key) is str and type(child) is Tensor)
    named = {name: tensor for name, tensor in named.items() if is_utf8(name) and name != "__metadata__"}
    repeats: Counter[str] = Counter()
    for tensor in found:
        if named.get(tensor.name) is not tensor:
            escaped = tensor.name.encode("utf-8", "backslashreplace").decode()
            repeats[escaped] += 1
            tensor.name = unused_name(f"{escaped}~{repeats[escaped] + 1}", named)
            named[tensor.name] = tensor
    return {tensor.name: tensor for tensor in found}


def _name_below(node: Node, prefix: str, found: list[Tensor], room: int) -> int:
    """Give the room that is left. As a closure this would refer to itself, and so keep the tensors' memory alive."""
    for key, child in children(node):
        if type(child) is Tensor or type(child) in BRANCHES:
            name = prefix + (key if type(key) is str else key_text(key))
            room -= len(name)
            if room < 0:
                raise LimitError(f"the names alone pass the header's limit of {MAX_HEADER_BYTES} bytes.")
            if type(child) is Tensor:
                child.name = name
                found.append(child)
            else:
                room = _name_below(child, name + ".", found, room)
    return room


def is_utf8(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False
