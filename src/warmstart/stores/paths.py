"""A name in a store, which may hold a file or a folder. Every store implements this one contract."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from warmstart.errors import printable
from warmstart.model.source import Sink, Source


@dataclass(frozen=True, slots=True)
class Listed:
    is_folder: bool
    size_bytes: int = 0


class StorePath(abc.ABC):
    path: str  # as the user would write it
    can_link = True

    @property
    def name(self) -> str:
        return printable(self.path)

    @abc.abstractmethod
    def child(self, name: str) -> StorePath: ...

    @abc.abstractmethod
    def parent(self) -> StorePath: ...

    @abc.abstractmethod
    def is_folder(self) -> bool: ...

    @abc.abstractmethod
    def entries(self) -> dict[str, Listed]:
        """List a folder. One that does not exist is empty."""

    @abc.abstractmethod
    def open(self) -> Source:
        """Open a file as it is now, or raise FileNotFoundError."""

    @abc.abstractmethod
    def create(self, size_bytes: int, *, exact: bool = True) -> Sink:
        """Begin a file that replaces this one when it is committed. Unless exact, the size is an estimate."""

    @abc.abstractmethod
    def remove(self) -> None:
        """Remove a file, if it is there."""

    @abc.abstractmethod
    def move_folder(self, target: StorePath) -> None:
        """Give a folder a name that is not in use."""

    def link_to(self, target: StorePath) -> bool:
        """Make target the same file without writing it again, if the store can. Flush its folder after."""
        return False

    def make_folder(self) -> None:  # noqa: B027
        """Create a folder durably."""

    def flush_folder(self) -> None:  # noqa: B027
        """Make the links and removals in a folder durable."""

    def remove_folder(self) -> None:  # noqa: B027
        """Remove a folder if it is empty."""

    def clear_drafts(self) -> None:  # noqa: B027
        """Remove from a folder what killed writers left unfinished."""

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other writers out of a folder, where the store has locks."""
        yield

    def write(self, data: bytes) -> None:
        with self.create(len(data)) as sink:
            sink.write_at(0, memoryview(data))
