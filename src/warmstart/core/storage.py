"""Untyped bytes on a device, with one owner."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Protocol

import msgspec
import numpy as np
from numpy.typing import NDArray

from warmstart.core import allocation
from warmstart.core.device import CPU, Allocator, Device
from warmstart.errors import Error, UnsupportedError


class View(Protocol):
    """What a user sees of a tensor over a storage."""

    shape: tuple[int, ...]
    nbytes: int

    def numpy(self) -> NDArray[Any]: ...


class Runtime(Protocol):
    """What the devices layer supplies, so that a storage need not know any device or tensor."""

    def storage_view(
        self, storage: Storage, dtype: object, shape: Sequence[int] | None, strides: Sequence[int] | None, offset: int
    ) -> View: ...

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

    `Storage(...)` allocates `nbytes` bytes, whose values are undefined, on `device`. `allocator` takes the place of the
    device's own, and then its device is the storage's. With `resizable=False`, `resize` is refused. To adopt memory
    that exists already, use `Storage.wrap`.

    Raises ValueError if `nbytes` is negative or `device` is misspelled, and UnsupportedError if there is no such
    device.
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
    allocator: Allocator | None  # None for memory that was wrapped or received
    anchors: tuple[Anchor, ...]
    buffer: Any  # what the allocator gave, or what was wrapped: a device's copy functions find their handle here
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
        self._leases = None
        self._resizable = resizable
        self.readonly = self.received = False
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
        """Adopt memory that exists already, without a copy.

        `device` says where the memory is. On the CPU, `buffer` is a contiguous buffer, such as a bytearray or a NumPy
        array, or an address. Elsewhere it is any handle that the device's copy functions understand. `nbytes` is the
        size to adopt, and may be left out only for a buffer on the CPU, which is then taken whole. `deleter` is called
        exactly once, with no arguments, at `reset` or when the storage and its last view are gone.

        Raises ValueError if the buffer is not contiguous, or if `nbytes` is missing, negative or past the buffer's end.
        """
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
        """Whether the size may change: the storage has an allocator, and was not made with `resizable=False`."""
        return self._resizable and self.allocator is not None

    def resize(self, nbytes: int) -> None:
        """Change the size to `nbytes`, keeping the bytes that still fit. They move to a new buffer.

        Raises UnsupportedError if the storage is not `resizable`, has a view or is being copied, and ValueError if
        `nbytes` is negative.
        """
        if not self.resizable:
            reason = "another process owns it" if self.received else "it has a fixed size or no allocator"
            raise UnsupportedError(f"cannot resize {self!r}: {reason}. Copy it into a new Storage.")
        self._refuse_if_viewed("resize")
        resized = Storage(nbytes, allocator=self.allocator)
        self._runtime.transfer(self, 0, resized, 0, min(nbytes, self.nbytes))
        self.swap(resized)

    def swap(self, other: Storage) -> None:
        """Exchange buffers with the storage `other`. Each buffer takes its size, device and deleter along.

        Raises UnsupportedError if either storage has a view or is being copied.
        """
        self._refuse_if_viewed("swap")
        other._refuse_if_viewed("swap")
        for field in _FIELDS_OF_THE_BUFFER:
            mine = getattr(self, field)
            setattr(self, field, getattr(other, field))
            setattr(other, field, mine)

    def reset(self) -> None:
        """Release the buffer now, leaving an empty storage.

        Raises UnsupportedError if the storage has a view or is being copied.
        """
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
    ) -> View:
        """Return a tensor over these bytes, which can stand in a state and keeps the buffer in place while it lives.

        `dtype` is a name such as "float32", or a dtype of NumPy's or torch's. `shape` is by default one axis that
        reaches to the end of the storage, and `strides` are by default row-major. `offset` is where the first element
        lies. Strides and offset count elements, as in torch.

        Raises ValueError if the shape or the strides are invalid or reach outside the storage, and UnsupportedError
        if `dtype` is unknown.
        """
        return self._runtime.storage_view(self, dtype, shape, strides, offset)

    def numpy(self) -> allocation.Bytes:
        """Return a flat uint8 array that shares the bytes. It counts as a view, and is read-only if the storage is.

        Raises UnsupportedError if the host cannot address this memory.
        """
        if self.address is None:
            raise UnsupportedError(f"{self!r} is not in host memory. Copy it to a cpu Storage first.")
        if not self.nbytes:
            return np.empty(0, np.uint8)
        lease = BufferLease(self)
        data = (self.address, self.readonly)
        lease.__array_interface__ = {"version": 3, "shape": (self.nbytes,), "typestr": "|u1", "data": data}
        return np.asarray(lease)

    def check_in_place(self) -> None:
        """Make sure that memory which is borrowed from a framework is still where it was.

        Raises MemoryMoved, which is an Error, if the framework has freed, shrunk or moved it.
        """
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


_FIELDS_OF_THE_BUFFER = tuple(slot for slot in Storage.__slots__ if slot not in ("__weakref__", "_leases"))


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
