"""Turns what the user passed as a source or target into a place or a stream."""

from __future__ import annotations

import errno
import os
import re
import urllib.parse
from typing import IO, Any

from warmstart.model.source import Sink
from warmstart.stores.local import LocalPath
from warmstart.stores.paths import StorePath
from warmstart.stores.stream import StreamSink, check_binary

Location = str | bytes | os.PathLike[Any] | IO[bytes]

_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+]+://")


def place_of(location: object) -> StorePath | None:
    """Return the place that a path or URL names, or None for a file object."""
    if isinstance(location, StorePath):
        return location
    if not isinstance(location, (str, bytes, os.PathLike)):
        if not any(hasattr(location, method) for method in ("read", "readinto", "write")):
            raise TypeError(
                f"expected a path, a URL or a binary file object, not {type(location).__name__}. "
                "In save and restore, the state comes first."
            )
        check_binary(location)
        return None
    path = os.fsdecode(location)
    if path.startswith("file://"):
        return LocalPath(urllib.parse.unquote(urllib.parse.urlsplit(path).path))
    if _URL.match(path):
        from warmstart.stores.bucket import BucketPath

        return BucketPath.at(path)
    return LocalPath(path)


def folder_of(location: object) -> StorePath:
    place = place_of(location)
    if place is None:
        raise TypeError("a folder checkpoint needs a path or a URL, not a file object")
    return place


def ends_in_slash(location: object) -> bool:
    return isinstance(location, (str, bytes)) and os.fsdecode(location).endswith(("/", os.sep))


def anchored(location: Any) -> Any:
    """Fix a relative path now, for work that may run after the working directory has changed."""
    place = place_of(location)
    return place.absolute() if isinstance(place, LocalPath) else place or location


def sink_for(location: object, size_bytes: int, *, exact: bool = True, ordered: bool = False) -> Sink:
    if ends_in_slash(location):
        raise IsADirectoryError(errno.EISDIR, "Names a folder, and this format is one file", location)
    place = place_of(location)
    return StreamSink(location) if place is None else place.create(size_bytes, exact=exact, ordered=ordered)
