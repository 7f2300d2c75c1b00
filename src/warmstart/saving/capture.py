"""Turns a live state into a tree whose tensors view the live memory. Copies no tensor data."""

from __future__ import annotations

import contextlib
import functools
import io
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from warmstart.core import overlap, values
from warmstart.core.bases import Promised
from warmstart.core.limits import KIB, MAX_DEPTH
from warmstart.core.storage import Storage, borrow
from warmstart.core.tensor import Tensor, Traits
from warmstart.core.tree import (
    FACTORIES,
    MAPPINGS,
    PLAIN,
    SEQUENCES,
    Node,
    Opaque,
    has_tensors,
    key_text,
    like,
    name_tensors,
)
from warmstart.errors import Error, LimitError, UnsupportedError, printable, warn
from warmstart.frameworks import arrays, classes, plain, python, table
from warmstart.frameworks.contents import Kind, kind_of, parts_of
from warmstart.frameworks.contracts import Captured, Carried
from warmstart.frameworks.numpy import view_of
from warmstart.frameworks.plan.records import Stage
from warmstart.runtime.collector import without_collections

_LONG_BYTES = 64 * KIB  # longer bytes go with the data, not in the header
_MOST_BRANCHES = 5_000_000


@without_collections
def capture(
    state: Any,
    *,
    keeps_code: bool = False,
    takes_lazy: bool = False,
    takes_objects: bool = True,
    skips: type | tuple[type, ...] = (),
) -> Captured:
    """With `keeps_code`, a function anywhere is left to the live state, as one inside an object always is.

    With `takes_lazy`, the caller sees to it that promised tensors are made. A trial `skips` some classes, whose
    objects are not asked for their state_dict. Without `takes_objects`, a plain object is refused, for a caller that
    will have no live one to fill.
    """
    walk = _CaptureWalk(keeps_code, takes_lazy, takes_objects)
    walk.skips = skips
    try:
        tree = walk.node(state, 0)
    except _Refused as refusal:
        path = ".".join(map(key_text, reversed(refusal.keys)))
        place = f"state entry {printable(path)!r}" if refusal.keys else "the state"
        raise refusal.kind(f"{place} {refusal.reason}. Nothing was written.") from None
    for finish in walk.last:
        finish()
    captured = Captured(tree, name_tensors(tree), walk.arrays, walk.views, walk.objects)
    for framework in table.imported() if walk.objects else ():
        framework.finish_capture(captured)
    _merge_overlapping_buffers(list(captured.tensors.values()))
    return captured


def holder_of_state(value: Any) -> Any:
    if hasattr(type(value), "__iter__"):
        from warmstart.frameworks.data import in_state

        value = in_state.holder_of(value)
    for framework in table.imported():
        value = framework.holder_of_state(value)
    return value


def capture_key(key: Any) -> Any:
    """Return a dict key as a tree holds it."""
    if type(key) in PLAIN:
        return key
    members = capture({key}).tree
    assert type(members) is set
    return members.pop()


class _Refused(Exception):
    """Collects the path on its way up, so that the walk need not carry one down."""

    def __init__(self, reason: str, kind: type[Error] = UnsupportedError) -> None:
        self.reason, self.kind = reason, kind
        self.keys: list[Any] = []


class _CaptureWalk:
    skips: type | tuple[type, ...] = ()

    def __init__(self, keeps_code: bool, takes_lazy: bool, takes_objects: bool) -> None:
        self._keeps_code, self._takes_lazy, self._takes_objects = keeps_code, takes_lazy, takes_objects
        self.arrays: list[Any] = []
        self.views: list[Tensor] = []
        self.objects: list[tuple[Any, Node]] = []
        self.last: list[Callable[[], None]] = []
        self._memo: arrays.Memo = {}
        self._open: set[int] = set()
        self._branches = 0
        # The containers and objects in the outermost object that is being saved as its attributes, if one is.
        self._met: set[int] | None = None
        self._has_met_twice = False

    def node(self, value: Any, depth: int) -> Node:
        kind = type(value)
        if kind in PLAIN:
            if kind is bytes and len(value) > _LONG_BYTES:
                return Opaque(values.LONG_BYTES, (view_of(np.frombuffer(value, np.uint8), Traits("bytes")),))
            return value  # type: ignore[no-any-return]
        encoded = None
        if (adapter := arrays.for_type(kind)) is not None and kind not in classes.ENCODERS:
            try:
                encoded = adapter.capture(value, self._memo)
            except UnsupportedError as error:
                raise _Refused(
                    f"cannot be saved: it {error}" if str(error).startswith("is ") else f"cannot be saved: {error}"
                ) from None
            if type(encoded) is Tensor:
                if not self._takes_lazy and type(encoded.base) is Promised:
                    raise _Refused("is a Lazy, which only `save`, `save_async`, a Run and a Publisher take")
                self.arrays.append(value)
                self.views.append(encoded)
                return encoded
        self._branches += 1
        if id(value) in self._open:
            raise _Refused("contains itself. A state cannot have a cycle")
        if depth >= MAX_DEPTH or self._branches > _MOST_BRANCHES:
            raise _Refused(f"is past the limit of {MAX_DEPTH} levels or {_MOST_BRANCHES} containers", LimitError)
        self._open.add(id(value))
        if self._met is not None and kind is not tuple and not isinstance(value, np.generic):
            self._has_met_twice |= id(value) in self._met
            self._met.add(id(value))
        try:
            if kind in MAPPINGS or kind in SEQUENCES:
                return self._container(value, depth + 1)
            if kind is set or kind is frozenset:
                return kind([self._key(member, depth + 1) for member in value])
            return self._object(encoded or value, depth)
        finally:
            self._open.discard(id(value))

    def _key(self, key: Any, depth: int) -> Node:
        if type(key) in PLAIN:
            return key  # type: ignore[no-any-return]
        before = len(self.views)
        node = self.node(key, depth)
        if len(self.views) > before or has_tensors(node) or type(node).__hash__ is None or classes.is_plain_object(key):
            raise _Refused(f"has a {type(key).__name__} as a key or set member. Use a plain value, such as a name")
        return node

    def _container(self, value: Any, depth: int) -> Node:
        kind, key = type(value), None
        if kind is defaultdict and value.default_factory not in (None, *FACTORIES.values()):
            raise _Refused("is a defaultdict whose factory is code, which is never stored. Save dict(it)")
        made: Any = [] if kind in SEQUENCES else {}
        try:
            if kind in SEQUENCES:
                for key, item in enumerate(value):  # noqa: B007
                    made.append(self.node(item, depth))
            else:
                for key, item in value.items():
                    made[key if type(key) is str else self._key(key, depth)] = self.node(item, depth)
        except _Refused as refusal:
            refusal.keys.append(key if type(key) in PLAIN else type(key).__name__)
            raise
        node = like(value, made)
        if kind is OrderedDict and hasattr(value, "_metadata"):
            metadata = vars(node)["_metadata"] = self.node(value._metadata, depth)
            if has_tensors(metadata):
                raise _Refused("has tensors in its _metadata. Move them into the dict itself")
        return node

    def _object(self, value: Any, depth: int) -> Node:
        kind = type(value)
        if kind is not Opaque and kind not in classes.ENCODERS and python.has_state(value):
            return self._stateful(value, depth)
        live = value
        if kind in classes.ENCODERS:
            value = classes.ENCODERS[kind](value)
        elif kind is not Opaque:
            value = _encode(value, self._keeps_code, self._takes_objects)
        # `load` would have nothing to put in place of a registered class's function.
        with self._keeping_code(self._keeps_code or kind not in classes.ENCODERS):
            if type(value.state) is plain.Attributes:
                return Opaque(value.type_name, state=self._attributes(live, value.state, depth + 1))
            args = tuple([self.node(arg, depth + 1) for arg in value.args])
            return Opaque(value.type_name, args, self.node(value.state, depth), self.node(value.items, depth))

    def _attributes(self, live: Any, attributes: plain.Attributes, depth: int) -> Node:
        fields, state, notes = attributes.fields, {}, plain.Notes([], [], [])
        if is_outermost := self._met is None:
            self._met, self._has_met_twice = set(), False
        for name, item in attributes.items():
            is_field = fields is not None and name in fields
            if type(item) is defaultdict and not is_field and item.default_factory not in (None, *FACTORIES.values()):
                item = dict(item)  # the live one keeps its factory
            counts = len(self.views), len(self.objects)
            try:
                state[name] = self.node(item, depth)
            except _Refused as refusal:
                refusal.keys.append(name)
                if fields is None or is_field or refusal.kind is LimitError or _would_be_missed(item):
                    raise
                del self.arrays[counts[0] :], self.views[counts[0] :], self.objects[counts[1] :]
                warn(f"a {type(live).__name__} is saved without its {printable(name)}, which cannot be stored.")
                continue
            if fields is not None and not is_field:
                notes.beside_fields.append(name)
            if len(self.objects) > counts[1] and not is_field and not classes.is_plain_object(item):
                notes.stateful.append(name)
        if is_outermost:
            self._met = None
            if self._has_met_twice and (fields is None or notes.beside_fields):
                notes.links = list(plain.links_in(live))
        return {**state, **notes.stored()}

    @contextlib.contextmanager
    def _keeping_code(self, keeps: bool) -> Iterator[None]:
        outer, self._keeps_code = self._keeps_code, keeps
        try:
            yield
        finally:
            self._keeps_code = outer

    def _stateful(self, value: Any, depth: int) -> Node:
        try:
            value = holder_of_state(value)
        except UnsupportedError as error:
            raise _Refused(str(error)) from None
        if isinstance(value, self.skips):
            return None
        if isinstance(value, Carried) and value.stage is Stage.RANDOM:
            node: dict[str, Any] = {}  # filled last: asking a data loader for its state can draw numbers
            self.last.append(functools.partial(self._fill, node, value, depth))
            return node
        try:
            state_dict = value.state_dict()
        except UnsupportedError as error:
            if isinstance(value, Carried) and value.stage is Stage.LOADERS:
                raise _Refused(str(error)) from None
            raise
        for framework in table.imported():
            state_dict = framework.completed(value, state_dict)
        with self._keeping_code(True):
            state = self.node(state_dict, depth)
        for framework in table.imported():
            state = framework.stored_form(value, state)
        self.objects.append((value, state))
        return state

    def _fill(self, node: dict[str, Any], carried: Carried, depth: int) -> None:
        state = self.node(carried.state_dict(), depth)
        assert isinstance(state, dict)
        node.update(state)


def _would_be_missed(value: Any, depth: int = 3) -> bool:
    """Tell what a job needs back, among the things that cannot be stored. A lock or a log file is made anew."""
    if (isinstance(value, Iterator) and not isinstance(value, io.IOBase)) or plain.is_data_loader(type(value)):
        return True
    if kind_of(value) in (Kind.FLOATS, Kind.ARRAY, Kind.MODULE, Kind.OPTIMIZER, Kind.SCHEDULER):
        return True
    parts = parts_of(value) if depth and not python.is_code(value) else []
    return any(_would_be_missed(part, depth - 1) for _, part in parts)


def _encode(value: Any, keeps_code: bool, takes_objects: bool) -> Opaque:
    try:
        node = values.encode(value)
    except UnsupportedError as error:
        raise _Refused(f"cannot be saved: {error}") from None
    for framework in table.imported():
        node = node or framework.encode(value)
    node = node or classes.encode_own(value)
    if node is None and keeps_code and python.is_code(value):
        return python.code_node(value)
    if node is None and plain.is_data_loader(type(value)):
        from warmstart.frameworks.data.in_state import PASS_AS_DATA

        raise _Refused(f"is a DataLoader, which keeps no position. {PASS_AS_DATA}")
    if node is None or (values.is_object(node) and not takes_objects and node.type_name not in classes.DECODERS):
        raise _Refused(
            f"is a {python.type_name(type(value))}, which cannot be saved without storing code. "
            "Leave it out, convert it to plain values, or teach it with warmstart.register_type. An object that holds "
            "it can say what to save with `state_dict` and `load_state_dict`"
        )
    return node


def _merge_overlapping_buffers(tensors: list[Tensor]) -> None:
    """Give one storage to host buffers that overlap, so that sharing a base is the only way to alias."""
    hosted = [t for t in tensors if t.nbytes and type(t.base) is Storage and t.base.address is not None]
    if len(hosted) < 2:
        return
    bases: list[Any] = [tensor.base for tensor in hosted]
    spans = overlap.Spans([base.address for base in bases], [base.nbytes for base in bases], list(range(len(bases))))
    for stretch in spans.meeting():
        members = [hosted[at] for at in stretch]
        start, stop = spans.starts[stretch[0]], max(spans.starts[at] + spans.sizes[at] for at in stretch)
        merged = borrow([member.base for member in members], start, stop - start)
        anchors = {id(anchor.owner): anchor for member in members for anchor in member.storage.anchors}
        merged.anchors = tuple(anchors.values())
        for member in members:
            member.offset += (member.storage.address or 0) - start
            member.base = merged
