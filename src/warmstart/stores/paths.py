"""A name in a store, which may hold a file or a folder. A store implements one of these two contracts."""

from __future__ import annotations

import abc
import contextlib
import errno
import functools
import pathlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from warmstart.core import workers
from warmstart.core.limits import MIB
from warmstart.core.source import Sink, Source
from warmstart.errors import printable
from warmstart.stores.locks import Lock

if TYPE_CHECKING:
    from typing_extensions import Self

T = TypeVar("T")
_MOST_READS = 3
StorageOptions = Mapping[str, Any]
DETACHING = ".detaching"  # ends the hidden name of the folder that is about to take the place of a link


@dataclass(frozen=True, slots=True)
class Listed:
    is_folder: bool
    size_bytes: int = 0
    modified_s: float = 0.0
    is_broken_link: bool = False


class ReadablePath(abc.ABC):
    """What any store can do, and all that reading a checkpoint needs."""

    path: str  # as the user would write it, less any secret
    can_list = True  # if not, a folder's files can only be asked for by name
    request_threads = workers.THREADS  # for many small requests, each of which mostly waits

    @property
    def name(self) -> str:
        return printable(self.path)

    @functools.cached_property
    def base_name(self) -> str:
        return pathlib.PurePath(self.path).name

    def identity(self) -> str:
        """Spell the path as every other path to the same place is spelt, with slashes."""
        return self.path

    @abc.abstractmethod
    def child(self, name: str) -> Self:
        """Name something in a folder. If it is a link, writing it replaces the link."""

    @abc.abstractmethod
    def parent(self) -> Self: ...

    @abc.abstractmethod
    def is_folder(self) -> bool: ...

    @abc.abstractmethod
    def is_file(self) -> bool: ...

    def is_link(self) -> bool:
        return False

    @abc.abstractmethod
    def entries(self) -> dict[str, Listed]:
        """List a folder. One that does not exist is empty."""

    @abc.abstractmethod
    def open(self) -> Source:
        """Open a file as it is now, or raise FileNotFoundError."""

    def read_with(self, read: Callable[[Source], T]) -> T:
        """Read a small file, and again if it is replaced meanwhile."""
        for _ in range(_MOST_READS - 1):
            try:
                with contextlib.closing(self.open()) as source:
                    return read(source)
            except OSError as error:
                if error.errno != errno.ESTALE:
                    raise
        with contextlib.closing(self.open()) as source:
            return read(source)


class StorePath(ReadablePath):
    """A path in a store that can also be saved to."""

    can_link = True

    @abc.abstractmethod
    def create(self, size_bytes: int, *, exact: bool = True, ordered: bool = False) -> Sink:
        """Begin a file that replaces this one when it is committed.

        Unless exact, the size is an estimate. `ordered` asks for a sink that writes from first byte to last.
        """

    @abc.abstractmethod
    def remove(self) -> None:
        """Remove a file or a link, if it is there."""

    @abc.abstractmethod
    def move_file(self, target: StorePath) -> None:
        """Give a file or a link another name, in place of any file that has it. Flush its folder after."""

    @abc.abstractmethod
    def as_lock(self) -> Lock:
        """Give a lock that is kept in this file. It is not yet held."""

    def rename_folder(self, target: StorePath) -> bool:
        """Give a folder a name that is not in use, durably and in one step, if the store can."""
        return False

    def unless_changed(self) -> StorePath:
        """Give a path whose commit fails if someone else writes the file from now on, where a store can tell."""
        return self

    def as_one_of_many(self, like: StorePath | None = None) -> StorePath:
        """Give a path whose writing lists no folder, as the caller sees to `clear_drafts`.

        The new file gets the owner and permissions of `like`, where a store has those.
        """
        return self

    def may_get_late_writes(self, *, was_saved_before: bool) -> bool:
        """Tell whether a request that was given up could still arrive, in which case no name is safe to use twice."""
        return False

    def detach(self) -> None:
        """If this is a link to a folder, put a folder of links to the same files in its place.

        If a crash has cut that short, finish it.
        """

    def check_may_empty(self) -> None:
        """Raise PermissionError if a folder is write-protected."""

    def check_is_mounted(self) -> None:
        """Raise OSError if this seems to lie on a file system that is not there."""

    def link_to(self, target: StorePath) -> bool:
        """Make target the same file without writing it again, if the store can. Flush its folder after.

        Files that share their bytes in this way are listed with the same time.
        """
        return False

    def duplicate(self, target: StorePath) -> bool:
        """As `link_to`, but a store that has no links may copy the file within itself."""
        return self.link_to(target)

    def version(self) -> str | None:
        """Give text that stays the same only while a file's bytes do, in a store that vouches for that."""
        return None

    def make_folder(self) -> None:
        """Create a folder durably."""

    def flush_folder(self) -> None:
        """Make the links and removals in a folder durable."""

    def remove_folder(self) -> None:
        """Remove a folder if it is empty."""

    def clear_drafts(self) -> None:
        """Remove from a folder what killed writers left unfinished."""

    def write(self, data: bytes) -> None:
        with self.create(len(data)) as sink:
            sink.write_at(0, memoryview(data))

    def copy_file(self, target: StorePath) -> None:
        """Copy a file of any size, a block at a time."""
        with contextlib.closing(self.open()) as source, target.create(source.size_bytes, ordered=True) as sink:
            for start in range(0, source.size_bytes, 8 * MIB):
                sink.write_at(start, memoryview(source.read(start, min(8 * MIB, source.size_bytes - start))))
