"""A store whose files are all known at the start, as those of an archive or of one commit are."""

from __future__ import annotations

import errno
import posixpath
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import final

from warmstart.core.source import Source
from warmstart.stores.paths import Listed, ReadablePath

_MOST_LEVELS = 64


@dataclass(slots=True)
class Listing:
    root: str  # how the top folder is spelt in messages
    sizes: Mapping[str, int]  # of each file, by its path with slashes
    open_file: Callable[[str], Source]
    commit: str | None = None
    folders: dict[str, dict[str, Listed]] = field(init=False)

    def __post_init__(self) -> None:
        self.folders = {"": {}}
        for key, size_bytes in self.sizes.items():
            *parents, last = key.split("/", _MOST_LEVELS)
            folder = ""
            for part in parents:
                self.folders[folder][part] = Listed(True)
                folder = posixpath.join(folder, part)
                self.folders.setdefault(folder, {})
            self.folders[folder][last] = Listed(False, size_bytes)


@final
class ListedPath(ReadablePath):
    def __init__(self, listing: Listing, key: str = "") -> None:
        self._listing, self.key = listing, posixpath.normpath(f"/{key}").strip("/")
        self.path = f"{listing.root}/{self.key}".rstrip("/")
        self.commit = listing.commit

    def child(self, name: str) -> ListedPath:
        return ListedPath(self._listing, posixpath.join(self.key, name))

    def parent(self) -> ListedPath:
        return ListedPath(self._listing, posixpath.dirname(self.key))

    def is_folder(self) -> bool:
        return self.key in self._listing.folders

    def is_file(self) -> bool:
        return self.key in self._listing.sizes

    def entries(self) -> dict[str, Listed]:
        return dict(self._listing.folders.get(self.key, {}))

    def open(self) -> Source:
        if not self.is_file():
            raise FileNotFoundError(errno.ENOENT, "No such file", self.path)
        return self._listing.open_file(self.key)
