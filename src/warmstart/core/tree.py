"""The tree between live objects and files: plain containers and values, Opaque, and Tensor leaves."""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from warmstart.core.limits import MAX_HEADER_BYTES, MAX_TENSORS
from warmstart.core.tensor import Tensor
from warmstart.errors import LimitError, printable

# A Tensor, an Opaque, a plain value, or a container of nodes. Walks tell them apart by `type(node) in ...`, which is
# quick and keeps subclasses out, but which no type checker follows. So this names the intent, and checks nothing.
Node: TypeAlias = Any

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


MAPPINGS = frozenset({dict, OrderedDict, defaultdict, Counter, OptimizerState})
SEQUENCES = frozenset({list, tuple, deque})
BRANCHES = MAPPINGS | SEQUENCES | {Opaque}


def children(node: Node) -> Iterable[tuple[Any, Node]]:
    """Give a branch's (key, child) pairs. A pickled module's come under their state_dict names."""
    kind = type(node)
    if kind in MAPPINGS:
        return node.items()  # type: ignore[no-any-return]
    if kind in SEQUENCES:
        return enumerate(node)
    return _opaque_children(node) if kind is Opaque else ()


def is_pickled_module(node: Node) -> bool:
    return (
        type(node) is Opaque
        and type(node.state) in MAPPINGS
        and all(type(node.state.get(slot)) in MAPPINGS for slot in _MODULE_SLOTS)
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
    elif type(node.state) in MAPPINGS:
        yield from node.state.items()
    elif node.state is not None:
        yield "state", node.state
    yield from enumerate(node.args)


def like(node: Node, contents: Any) -> Any:
    """Return a container of node's type and settings around a new dict or list."""
    kind = type(node)
    if kind is dict or kind is list:
        return contents
    if kind is deque:
        return deque(contents, node.maxlen)
    if kind is defaultdict:
        return defaultdict(node.default_factory, contents)
    made = kind(contents)
    if kind is OrderedDict or kind is OptimizerState:
        vars(made).update(vars(node))
    return made


def map_tensors(node: Node, change: Callable[[Tensor], Any]) -> Any:
    """Return a copy of the tree with each tensor replaced."""
    kind = type(node)
    if kind is Tensor:
        return change(node)
    if kind in MAPPINGS:
        return like(node, {key: map_tensors(value, change) for key, value in node.items()})
    if kind in SEQUENCES:
        return like(node, [map_tensors(value, change) for value in node])
    if kind is Opaque:
        return Opaque(node.type_name, *[map_tensors(part, change) for part in (node.args, node.state, node.items)])
    return node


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
    room = [MAX_HEADER_BYTES]

    def visit(node: Node, prefix: str) -> None:
        for key, child in children(node):
            kind = type(child)
            if kind is Tensor or kind in BRANCHES:
                name = prefix + (key if type(key) is str else key_text(key))
                room[0] -= len(name)
                if room[0] < 0:
                    raise LimitError(f"the names alone pass the header's limit of {MAX_HEADER_BYTES} bytes.")
                if kind is Tensor:
                    child.name = name
                    found.append(child)
                else:
                    visit(child, name + ".")

    visit(tree, "")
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


def is_utf8(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False
