"""Untyped bytes on a device, with one owner."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Protocol

import msgspec
import numpy as np

from warmstart.errors import Error, UnsupportedError
from warmstart.model import allocation
from warmstart.model.device import CPU, Allocator, Device
from warmstart.model.dtype import dtype_named
from warmstart.model.tensor import Tensor, checked_view


class Runtime(Protocol):
    """What the devices layer supplies, so that a storage need not know any device."""

    def allocator(self, device: Device) -> Allocator: ...

    def transfer(self, src: Storage, src_offset: int, dst: Storage, dst_offset: int, nbytes: int) -> None: ...

    def reduce(self, storage: Storage) -> tuple[Any, ...]: ...


class MemoryMoved(Error):
    def __init__(self, whose: str = "a tensor") -> None:
        super().__init__(
            f"the memory of {whose} was freed, resized or moved while it was being copied. "
            "Do that before the call, or after it has ended."
        )


class Anchor(msgspec.Struct, gc=False):
    """Where a torch storage's memory was. Holding the storage does not stop it from being resized or moved."""

    owner: Any
    address: int
    nbytes: int


class BufferLease:
    """Keeps a storage's buffer where it is for as long as this object lives."""

    __slots__ = ("__array_interface__", "__weakref__", "storage")
    __array_interface__: dict[str, Any]

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        if storage._leases is None:
            storage._leases = weakref.WeakSet()
        storage._leases.add(self)


class Storage:
    """Bytes on a device, released exactly once when the last view of them is gone.

    Storage(nbytes, device) allocates, and Storage.wrap adopts foreign memory without a copy.
    """

    __slots__ = (
        "__weakref__",
        "_leases",
        "_release",
        "_resizable",
        "address",
        "allocator",
        "anchors",
        "buffer",
        "device",
        "nbytes",
        "readonly",
        "received",
    )
    _runtime: ClassVar[Runtime]
    _leases: weakref.WeakSet[BufferLease] | None
    _release: _Release | None
    _resizable: bool
    address: int | None  # None where the host cannot reach the bytes directly
    allocator: Allocator | None
    anchors: tuple[Anchor, ...]
    buffer: Any
    device: Device
    nbytes: int
    readonly: bool
    received: bool  # opened from another process's storage

    def __init__(
        self, nbytes: int = 0, device: Device | str = CPU, *, allocator: Allocator | None = None, resizable: bool = True
    ) -> None:
        if nbytes < 0:
            raise ValueError(f"a storage cannot have {nbytes} bytes")
        allocator = allocator or self._runtime.allocator(Device(device))
        self.buffer = allocator.allocate(nbytes)
        self._release = _Release(functools.partial(allocator.free, self.buffer))
        self.address = allocator.address(self.buffer)
        self.allocator, self.device, self.nbytes = allocator, allocator.device, nbytes
        self._leases, self._resizable, self.readonly, self.received = None, resizable, False, False
        self.anchors = ()

    @classmethod
    def wrap(
        cls,
        buffer: Any,
        nbytes: int | None = None,
        *,
        device: Device | str = CPU,
        deleter: Callable[[], object] | None = None,
    ) -> Storage:
        """Adopt a contiguous buffer, a host address or a device's own handle. The deleter runs once."""
        device, address, readonly = Device(device), None, False
        if device.kind == "cpu" and isinstance(buffer, int):
            address = buffer
        elif device.kind == "cpu":
            # The export stops a bytearray or a mapping from moving while we hold its address.
            if isinstance(buffer, np.ndarray):
                contiguous, readonly = buffer.flags.c_contiguous, not buffer.flags.writeable
            else:
                buffer = memoryview(buffer)
                contiguous, readonly = buffer.c_contiguous, buffer.readonly
            if not contiguous:
                raise ValueError("only contiguous memory can be wrapped")
            nbytes = buffer.nbytes if nbytes is None else nbytes
            if nbytes > buffer.nbytes:
                raise ValueError(f"cannot wrap {nbytes} bytes of a buffer that has {buffer.nbytes}")
            address = allocation.address_of(buffer)
        if nbytes is None or nbytes < 0:
            raise ValueError("pass nbytes: the size of an address or a device's handle is not known")
        storage = borrow(buffer, address, nbytes, device)
        storage.readonly = readonly
        if deleter is not None:
            storage._release = _Release(deleter)
        return storage

    @property
    def resizable(self) -> bool:
        return self._resizable and self.allocator is not None

    def resize(self, nbytes: int) -> None:
        """Change the size, keeping the bytes that still fit."""
        if not self.resizable:
            reason = "another process owns it" if self.received else "it has a fixed size or no allocator"
            raise UnsupportedError(f"cannot resize {self!r}: {reason}. Copy it into a new Storage.")
        self._refuse_if_viewed("resize")
        resized = Storage(nbytes, allocator=self.allocator)
        self._runtime.transfer(self, 0, resized, 0, min(nbytes, self.nbytes))
        self.swap(resized)

    def swap(self, other: Storage) -> None:
        """Exchange buffers with another storage, each with its size, device and deleter."""
        self._refuse_if_viewed("swap")
        other._refuse_if_viewed("swap")
        for field in Storage.__slots__[2:]:
            mine = getattr(self, field)
            setattr(self, field, getattr(other, field))
            setattr(other, field, mine)

    def reset(self) -> None:
        """Release the buffer now, leaving an empty storage."""
        self._refuse_if_viewed("reset")
        release, self._release = self._release, None
        self.buffer, self.nbytes = None, 0
        self.address = None if self.address is None else 0
        if release is not None:
            release.run()

    def view(
        self,
        dtype: object = "uint8",
        shape: Sequence[int] | None = None,
        strides: Sequence[int] | None = None,
        offset: int = 0,
    ) -> Tensor:
        """Return a typed view. Strides and offset count elements, as in torch."""
        element = dtype_named(dtype)
        if shape is None:
            shape = (self.nbytes // element.itemsize - offset,)
        tensor = checked_view(self, element, shape, strides, offset, ValueError)
        tensor.lease = BufferLease(self)
        return tensor

    def numpy(self) -> allocation.Bytes:
        """Return the bytes as an array that shares them."""
        if self.address is None:
            raise UnsupportedError(f"{self!r} is not in host memory. Copy it to a cpu Storage first.")
        if not self.nbytes:
            return np.empty(0, np.uint8)
        lease = BufferLease(self)
        data = (self.address, self.readonly)
        lease.__array_interface__ = {"version": 3, "shape": (self.nbytes,), "typestr": "|u1", "data": data}
        return np.asarray(lease)

    def check_in_place(self) -> None:
        """Raise MemoryMoved unless memory that is borrowed from a framework is still where it was."""
        for anchor in self.anchors:
            if anchor.owner.data_ptr() != anchor.address or anchor.owner.nbytes() < anchor.nbytes:
                raise MemoryMoved

    def _refuse_if_viewed(self, verb: str) -> None:
        if self._leases:
            raise UnsupportedError(
                f"cannot {verb} {self!r} while views or copies of it exist: they would dangle. Drop them first."
            )

    def __len__(self) -> int:
        return self.nbytes

    def __bool__(self) -> bool:
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        return self._runtime.reduce(self)

    def __repr__(self) -> str:
        return f"Storage({self.nbytes} bytes on {self.device})"


class _Release:
    """Runs a deleter once: when asked to, or else when the storage that holds it goes."""

    def __init__(self, deleter: Callable[[], object]) -> None:
        self._pending = [deleter]  # a list, because only one caller can pop it

    def run(self) -> None:
        while self._pending:
            deleter = self._pending.pop()
            deleter()

    __del__ = run


def borrow(owner: Any, address: int | None, nbytes: int, device: Device = CPU) -> Storage:
    """Wrap memory that stays valid while owner lives. Checks nothing: this runs once for each tensor."""
    storage = object.__new__(Storage)
    storage.buffer, storage.address, storage.nbytes, storage.device = owner, address, nbytes, device
    storage.allocator = storage._release = storage._leases = None
    storage._resizable = storage.readonly = storage.received = False
    storage.anchors = ()
    return storage


# The base of a view that is only a shape and strides, or whose memory is found later.
NOWHERE = borrow(None, None, 0)


def host_storage(nbytes: int, *, sparse: bool = False, scratch: bool = False) -> Storage:
    buffer = allocation.allocate(nbytes, sparse=sparse, scratch=scratch)
    return borrow(buffer, allocation.address_of(buffer), nbytes)
