"""Where memory lives, and who hands it out."""

from __future__ import annotations

import abc
from dataclasses import dataclass
from typing import Any

from warmstart.model import allocation


@dataclass(frozen=True, slots=True, init=False)
class Device:
    """A kind of memory and, where there are several, which one: Device("cuda:1") or Device("cuda", 1)."""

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
    """Makes the buffers behind one device's storages."""

    def __init__(self, device: Device | str = CPU) -> None:
        self.device = Device(device)

    @abc.abstractmethod
    def allocate(self, nbytes: int) -> Any:
        """Return a buffer of nbytes: any object that this device's copy functions understand."""

    def free(self, buffer: Any) -> None:  # noqa: B027
        """Take back a buffer. Called once for each; by default the garbage collector does the work."""

    def address(self, buffer: Any) -> int | None:
        """Return where this process can read and write the buffer directly, or None if it cannot."""
        return allocation.address_of(buffer) if self.device.kind == "cpu" else None


class HostAllocator(Allocator):
    def allocate(self, nbytes: int) -> allocation.Bytes:
        return allocation.allocate(nbytes)
