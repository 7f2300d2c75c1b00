"""Reads the indexes in a feed, and finds the routes that lead to a version."""

from __future__ import annotations

import contextlib
import errno
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import xxhash

from warmstart.core.limits import MAX_HEADER_BYTES
from warmstart.core.source import Source
from warmstart.errors import CorruptError, FormatError, parsing
from warmstart.formats.feed import delta, names
from warmstart.formats.native import folder_index, planes
from warmstart.formats.native.folder_index import INDEX_NAME, BaseVersion, FolderIndex, FolderManifest
from warmstart.memory.checksums import block_digest
from warmstart.stores.paths import ReadablePath

_CHECKSUM = struct.Struct("<Q")


class Form(NamedTuple):
    """A version is stored in full, as a delta, or both."""

    version: int
    is_delta: bool


class Publication(NamedTuple):
    """Tells a version's files from those of any other that has had its number."""

    form: Form
    digest: str
    time: float | None


def digest_of(manifest: FolderManifest) -> str:
    """Name a version by its tensors' names and bytes. Both of its forms have one digest."""
    return xxhash.xxh3_128_hexdigest(
        " ".join(f"{each.rank}:{each.checksum}" for each in manifest.shards.values()).encode()
    )


@dataclass(frozen=True, slots=True)
class Stored:
    form: Form
    folder: ReadablePath
    index: FolderIndex
    manifest: FolderManifest
    is_outline: bool = False

    def outline(self) -> Stored:
        """Keep only what a route needs of the versions that it passes, which is nothing for each tensor."""
        whole = self.manifest
        manifest = FolderManifest(shards=whole.shards, step=whole.step, time=whole.time, base=whole.base)
        return Stored(self.form, self.folder, FolderIndex({}, manifest, {}), manifest, is_outline=True)

    @property
    def identity(self) -> BaseVersion:
        return BaseVersion(self.form.version, digest_of(self.manifest))

    @property
    def publication(self) -> Publication:
        return Publication(self.form, digest_of(self.manifest), self.manifest.time)

    @property
    def nbytes(self) -> int:
        return sum(shard.nbytes for shard in self.manifest.shards.values())


@dataclass(frozen=True, slots=True)
class Route:
    """Deltas, oldest first, and the full version that they are added to. Without that, they need their base at hand."""

    start: Stored | None
    deltas: tuple[Stored, ...] = ()

    @property
    def end(self) -> Stored:
        last = self.deltas[-1] if self.deltas else self.start
        assert last is not None
        return last

    @property
    def delta_bytes(self) -> int:
        return sum(each.nbytes for each in self.deltas)


def packed_index(text: bytes) -> bytes:
    stored = planes.deflate(text)
    return names.MAGIC + stored + _CHECKSUM.pack(block_digest(memoryview(stored)))


def read_delta_index(source: Source) -> FolderIndex:
    data = source.read(0, min(source.size_bytes, MAX_HEADER_BYTES))
    stored = data[len(names.MAGIC) : -_CHECKSUM.size]
    if data != names.MAGIC + stored + _CHECKSUM.pack(block_digest(stored)):
        raise CorruptError(f"{source.name} does not match its checksum, so it is damaged. Use another version.")
    with parsing(source.name, "the index"):
        return replace(folder_index.decode(delta.unpacked(stored, source), source.name), origin=source.origin)


@dataclass(slots=True)
class Versions:
    """One look at a feed, which a publisher may be changing."""

    root: ReadablePath
    unusable: dict[Form, str] = field(default_factory=dict)  # what was found damaged or missing, and why
    _read: dict[Form, Stored | None] = field(default_factory=dict)
    _highest: int = -1  # of the versions read so far

    def folder(self, version: int) -> ReadablePath:
        return self.root.child(names.name_of(version))

    def stored(self, form: Form) -> Stored | None:
        """Give a form of a version, unless it is absent or unusable. Those before the highest so far are outlines."""
        if form not in self._read and form not in self.unusable:
            try:
                found = read_stored(self.folder(form.version), form)
                self._read[form] = found.outline() if form.version < self._highest else found
                self._highest = max(self._highest, form.version)
            except (FileNotFoundError, NotADirectoryError):
                self._read[form] = None
            except (CorruptError, FormatError) as error:
                self.unusable[form] = str(error)
        return None if form in self.unusable else self._read[form]

    def whole(self, stored: Stored) -> Stored:
        """Read the index again if only its outline was kept."""
        if not stored.is_outline:
            return stored
        again = read_stored(stored.folder, stored.form)
        if again.outline().manifest != stored.manifest:
            raise OSError(errno.ESTALE, "The version was replaced while it was being read", stored.folder.path)
        return again

    def either(self, version: int) -> Stored | None:
        return self.stored(Form(version, is_delta=True)) or self.stored(Form(version, is_delta=False))

    def is_committed(self, version: int) -> bool:
        return self.either(version) is not None or any(form.version == version for form in self.unusable)

    def routes_to(self, version: int) -> Iterator[Route]:
        """Go back delta by delta. Yield the deltas so far, alone and with each full version that they can start at."""
        deltas: tuple[Stored, ...] = ()
        wanted: BaseVersion | None = None
        while True:
            if (step := self._matching(Form(version, is_delta=True), wanted)) is not None:
                yield Route(None, (step, *deltas))
            if (full := self._matching(Form(version, is_delta=False), wanted)) is not None:
                yield Route(full, deltas)
            if step is None:
                break
            assert step.manifest.base is not None
            deltas = (step, *deltas)
            wanted = step.manifest.base
            version = wanted.version
        if full is None and deltas and not any(form.version == version for form in self.unusable):
            self.unusable[deltas[0].form] = (
                f"{deltas[0].folder.name} is a delta from {names.name_of(version)}, which is missing. It has been "
                "pruned, replaced or left out of a copy."
            )

    def _matching(self, form: Form, wanted: BaseVersion | None) -> Stored | None:
        found = self.stored(form)
        return found if found is not None and wanted in (None, found.identity) else None

    def route_from_full(self, version: int) -> Route:
        for route in self.routes_to(version):
            if route.start is not None:
                return route
        reasons = " ".join(why for form, why in self.unusable.items() if form.version <= version)
        if not reasons:
            raise FileNotFoundError(
                errno.ENOENT, "The version is unfinished, or has been pruned", self.folder(version).path
            )
        raise CorruptError(f"{self.folder(version).name} cannot be rebuilt: {reasons}")


def read_stored(folder: ReadablePath, form: Form) -> Stored:
    place = folder.child(names.DELTA_INDEX if form.is_delta else INDEX_NAME)
    with contextlib.closing(place.open()) as source:
        index = read_delta_index(source) if form.is_delta else folder_index.read_from(source)
    manifest = index.manifest
    if manifest is None or manifest.step != form.version or (manifest.base is not None) != form.is_delta:
        raise FormatError(f"{place.name} was not published as version {form.version} of a feed.")
    if manifest.base is not None and not 0 <= manifest.base.version < form.version:
        raise FormatError(f"{place.name} names a base that is not an earlier version.")
    return Stored(form, folder, index, manifest)
