"""Writes the few opcodes of protocol 2 that torch's safe loaders, in Python and C++, accept."""

from __future__ import annotations

import pickle  # for the names of its opcodes only
import struct
from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from warmstart.core import overlap
from warmstart.core.tensor import Shape, Tensor, covering, distinct, is_dense, restrided, row_major, strides_of
from warmstart.core.tree import Node, as_sequence
from warmstart.errors import UnsupportedError, printable
from warmstart.formats.contracts import ZipMember
from warmstart.formats.torch.storages import STORAGE_TYPES

_STORAGE_OF = {name: kind for kind, name in reversed(STORAGE_TYPES.items())}
# These dtypes came after torch stopped adding a class of storage for each.
_UNTYPED = (
    *("uint16", "uint32", "uint64", "complex32", "float4_e2m1fn_x2"),
    *("bits8", "bits16", "bits1x8", "bits2x4", "bits4x2"),
    *("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"),
)


def name(module: str, attribute: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{attribute}\n".encode()


def group(parts: Iterable[bytes]) -> bytes:
    return pickle.MARK + b"".join(parts) + pickle.TUPLE


def call(module: str, attribute: str, *arguments: bytes) -> bytes:
    return name(module, attribute) + group(arguments) + pickle.REDUCE


def items(pairs: Iterable[tuple[bytes, bytes]]) -> bytes:
    """Set items on the mapping that is on the stack."""
    return pickle.MARK + b"".join(key + value for key, value in pairs) + pickle.SETITEMS


def elements(parts: Iterable[bytes]) -> bytes:
    return pickle.EMPTY_LIST + pickle.MARK + b"".join(parts) + pickle.APPENDS


def plain(value: Node) -> bytes:
    if value is None or type(value) is bool:
        return {None: pickle.NONE, True: pickle.NEWTRUE, False: pickle.NEWFALSE}[value]
    if type(value) is int:
        if -(1 << 31) <= value < 1 << 31:
            return pickle.BININT + struct.pack("<i", value)
        length = max(8, value.bit_length() // 8 + 1)  # C++ reads only 8-byte longs
        return pickle.LONG1 + bytes([length]) + value.to_bytes(length, "little", signed=True)
    if type(value) is float:
        return pickle.BINFLOAT + struct.pack(">d", value)
    if type(value) is str:
        text = value.encode("utf-8", "surrogatepass")
        return pickle.BINUNICODE + struct.pack("<I", len(text)) + text
    return group(map(plain, as_sequence(value)))


def whole(body: bytes) -> bytes:
    return pickle.PROTO + b"\x02" + body + pickle.STOP


class _StorageView(msgspec.Struct, gc=False):
    """Where a tensor lies in the storages that are written."""

    number: int
    offset_bytes: int
    strides: Shape  # in bytes


class Storages:
    """Chooses the storages behind a tree's tensors, keeping their sharing and strides where torch can."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._data: list[Tensor] = []
        self._views: dict[Tensor, _StorageView] = {}
        for views in overlap.by_base(tensors):
            for view in views:
                if view.dtype.name not in _STORAGE_OF and view.dtype.name not in _UNTYPED:
                    raise UnsupportedError(
                        f"a torch file cannot hold {printable(view.name)!r}, whose dtype is {printable(view.dtype)}. "
                        "Leave it out with select."
                    )
            for shared in overlap.overlapping(views):
                self._place(shared)

    def _place(self, views: list[Tensor]) -> None:
        first, itemsize = views[0], views[0].dtype.itemsize
        start, stop = overlap.hull(views)
        steps = [step for view in views for step in (view.offset - start, *strides_of(view))]
        twins = len({(view.dtype, view.shape, view.strides, view.offset) for view in views}) == 1
        if twins and first.strides is None:
            data, strides = _in_memory_order(first)
            self._views.update(dict.fromkeys(views, _StorageView(self._add(data), 0, strides)))
        elif (
            all(view.dtype == first.dtype for view in views)
            and all(step >= 0 and step % itemsize == 0 for step in steps)
            and stop - start <= sum(distinct(view).nbytes for view in views)
        ):
            number = self._add(covering(first, start, stop))
            for view in views:
                self._views[view] = _StorageView(number, view.offset - start, strides_of(view))
        else:
            for view in views:
                self._views[view] = _StorageView(self._add(view), 0, row_major(view.shape, view.dtype.itemsize))

    def _add(self, data: Tensor) -> int:
        """Add a storage, and give its number."""
        self._data.append(data)
        return len(self._data) - 1

    def members(self) -> list[ZipMember]:
        return [ZipMember(f"archive/data/{number}", b"", data) for number, data in enumerate(self._data)]

    def storage(self, tensor: Tensor, kind: str | None = None) -> list[bytes]:
        """Give the arguments that every way of rebuilding a tensor starts with."""
        view = self._views[tensor]
        typed, itemsize = _STORAGE_OF.get(kind or tensor.dtype.name), tensor.dtype.itemsize
        cls = name("torch", f"{typed}Storage") if typed else name("torch.storage", "UntypedStorage")
        count = self._data[view.number].nbytes // (itemsize if typed else 1)
        key = group([plain("storage"), cls, plain(str(view.number)), plain("cpu"), plain(count)]) + pickle.BINPERSID
        strides = tuple([step // itemsize for step in view.strides])
        return [key, plain(view.offset_bytes // itemsize), plain(tensor.shape), plain(strides)]

    def tensor(self, tensor: Tensor, requires_grad: bool = False) -> bytes:
        arguments = [*self.storage(tensor), plain(requires_grad), call("collections", "OrderedDict")]
        if tensor.dtype.name in _UNTYPED:
            return call("torch._utils", "_rebuild_tensor_v3", *arguments, name("torch", tensor.dtype.name))
        return call("torch._utils", "_rebuild_tensor_v2", *arguments)


def _in_memory_order(tensor: Tensor) -> tuple[Tensor, Shape]:
    """Give a row-major tensor's values in the order that it had in memory, and its strides there."""
    stored = strides_of(tensor)
    wanted = tensor.placement.strides if tensor.placement else stored
    if wanted == stored or min(wanted) <= 0 or not is_dense(replace(tensor, strides=wanted)):
        return tensor, stored
    order = sorted(range(len(wanted)), key=lambda axis: -wanted[axis])
    shape, steps = (tuple(each[axis] for axis in order) for each in (tensor.shape, stored))
    return restrided(tensor, shape, steps, tensor.offset), wanted
