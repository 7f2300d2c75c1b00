"""Where memory lives, and who hands it out."""

from __future__ import annotations

import abc
from dataclasses import dataclass
from typing import Any

from warmstart.core import allocation


@dataclass(frozen=True, slots=True, init=False)
class Device:
    """A kind of memory and, where there are several, which one: Device("cuda:1") or Device("cuda", 1).

    `kind` is a name, with or without an index after a colon, or anything that prints as one, such as a torch.device.
    `index` is the number of the device, if `kind` has none. Whether the device exists is checked when it is used.

    Raises ValueError if the name is empty, or if its index is not a number or is given twice.
    """

    kind: str
    index: int | None

    def __init__(self, kind: object = "cpu", index: int | None = None) -> None:
        name, colon, number = str(kind).partition(":")
        if not name or (colon and (not number.isdecimal() or index is not None)):
            raise ValueError(f"{kind!r} is not a device. Write a kind and an optional index, like 'cuda:0'.")
        object.__setattr__(self, "kind", name)
        object.__setattr__(self, "index", int(number) if colon else index)

    def __str__(self) -> str:
        return self.kind if self.index is None else f"{self.kind}:{self.index}"


CPU = Device("cpu")


class Allocator(abc.ABC):
    """Makes the buffers behind one device's storages. Subclass it, and pass the class to `register_device`.

    `device` is the device that it serves, which it keeps as `.device`. Raises ValueError if that is misspelled.
    """

    def __init__(self, device: Device | str = CPU) -> None:
        self.device = Device(device)

    @abc.abstractmethod
    def allocate(self, nbytes: int) -> Any:
        """Return a new buffer of `nbytes` bytes, which may be 0.

        It can be any object that this device's copy functions understand: they find it in `Storage.buffer`. What this
        raises reaches whoever asked for the storage.
        """

    def free(self, buffer: Any) -> None:  # noqa: B027
        """Take back a `buffer` that `allocate` gave. By default the garbage collector does the work.

        It is called exactly once for each buffer, in whichever thread lets go of the storage last.
        """

    def address(self, buffer: Any) -> int | None:
        """Return where this process can read and write a `buffer` from `allocate` directly, or None if it cannot.

        By default only the CPU's buffers have an address. Memory that has one needs no copy functions of its own.
        """
        return allocation.address_of(buffer) if self.device.kind == "cpu" else None


class HostAllocator(Allocator):
    def allocate(self, nbytes: int) -> allocation.Bytes:
        return allocation.allocate(nbytes)
