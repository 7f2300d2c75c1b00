"""What a format is, and what its reader is given: a file, a zip or a folder."""

from __future__ import annotations

import dataclasses
import errno
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, NamedTuple, Protocol, TypeVar

from warmstart.core.index import Index
from warmstart.core.limits import MAX_HEADER_BYTES
from warmstart.core.source import Source
from warmstart.core.tensor import Tensor
from warmstart.core.tree import Node
from warmstart.errors import CorruptError, LimitError, printable
from warmstart.stores.paths import Listed, ReadablePath
from warmstart.stores.reopening import open_one_of_many

if TYPE_CHECKING:  # start-up is quicker without zipfile
    from typing_extensions import Self

    from warmstart.formats.zip import Archive


class Opener(Protocol):
    """Reads whatever lies within or beside a checkpoint, and keeps it open for as long as the checkpoint is."""

    lenient: bool  # a file of ours that another tool rewrote opens as plain safetensors
    keeps_configs: bool  # a config in a torch.save file stays an object, where it would become a dict or a list
    rank: int | None  # whose view is wanted of a checkpoint that several processes saved

    def keep(self, source: Source) -> Source: ...

    def on_close(self, close: Callable[[], object]) -> None: ...

    def unpack(self, name: str, chunks: Iterable[bytes], outer: Source) -> Source:
        """Put what was compressed in `outer` where it can be read at any offset."""

    def read_file(self, source: Source, place: ReadablePath | None = None) -> Index: ...

    def read_zip(self, zipped: Zip) -> Index: ...

    def read_place(self, place: ReadablePath) -> Index: ...

    def knows_layout(self, folder: FolderListing) -> bool:
        """Tell whether the names in a folder say what to read in it."""


def changed(place: ReadablePath) -> OSError:
    return OSError(errno.ESTALE, "The checkpoint was replaced while it was being read; open it again", place.path)


@dataclass(frozen=True, slots=True)
class FolderListing:
    place: ReadablePath
    entries: Mapping[str, Listed]

    @property
    def name(self) -> str:
        return self.place.name

    @property
    def files(self) -> list[str]:
        return sorted(name for name, entry in self.entries.items() if not entry.is_folder)

    @property
    def folders(self) -> list[str]:
        return sorted(name for name, entry in self.entries.items() if entry.is_folder)

    def below(self, name: str) -> Self:
        place = self.place.child(name)
        return dataclasses.replace(self, place=place, entries=place.entries())


def listing_of(place: ReadablePath) -> FolderListing:
    return FolderListing(place, place.entries())


@dataclass(frozen=True, slots=True)
class Folder(FolderListing):
    opener: Opener

    def open(self, name: str) -> Source:
        """Open a file that the checkpoint needs."""
        try:
            return self.opener.keep(open_one_of_many(self.place.child(name)))
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.EINVAL, errno.ENAMETOOLONG):
                raise
            raise CorruptError(
                f"{self.name}: the index names {printable(name)!r}, which is missing. "
                "Copy or download the whole folder again."
            ) from None

    def read(self, name: str) -> Index:
        """Read a part of the checkpoint, which stands alone and so can lead to no other file."""
        return self.opener.read_file(self.open(name))

    def small_file(self, name: str) -> bytes:
        source = self.open(name)
        if source.size_bytes > MAX_HEADER_BYTES:
            raise LimitError(f"{source.name} has {source.size_bytes} bytes; the limit is {MAX_HEADER_BYTES}.")
        data = bytes(source.read(0, source.size_bytes))
        source.allowance.spend_on_json(data)
        return data


@dataclass(frozen=True, slots=True)
class File:
    source: Source
    opener: Opener
    head: bytes  # its first bytes
    place: ReadablePath | None  # None for a stream, or for a part of another checkpoint

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def base_name(self) -> str:
        return self.place.base_name if self.place else ""

    def folder(self, why: str) -> Folder:
        """Give the folder that this file is in, unlisted, to read the files that belong with it."""
        if self.place is None:
            raise CorruptError(f"{self.name} is not whole: {why}. Open it by its path, beside them.")
        return Folder(self.place.parent(), {}, self.opener)


@dataclass(frozen=True, slots=True)
class Zip:
    archive: Archive
    opener: Opener
    names: list[str]  # of its members

    @property
    def name(self) -> str:
        return self.archive.source.name

    def open(self, name: str) -> Source:
        """Give a member as a file of its own."""
        return self.archive.open(name, self.opener.unpack)


class ZipMember(NamedTuple):
    """A member that is to be written."""

    name: str
    opening: bytes
    tensor: Tensor | None = None  # whose values follow the opening


@dataclass(frozen=True, slots=True)
class Converted:
    """What a target format makes of a tree."""

    members: list[ZipMember] | None  # for `write_zip`; None for plain safetensors
    losses: list[str]  # a line for each thing that it cannot hold


class Layout(NamedTuple):
    """A format whose checkpoint is a whole folder."""

    name: str
    sniff: Callable[[FolderListing], object]
    read: Callable[[Folder], Index]


Given = TypeVar("Given", File, Zip)


@dataclass(frozen=True)
class Format(Generic[Given]):
    name: str  # as messages call it
    sniff: Callable[[Given], object]
    read: Callable[[Given], Index]
    write: Callable[[Node, dict[str, Tensor]], Converted] | None = None
    suffixes: tuple[str, ...] = ()  # by which `convert` knows a target. Reading never goes by them
