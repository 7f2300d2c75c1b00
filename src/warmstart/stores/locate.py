"""Turns what the user passed as a source or target into a place or a stream."""

from __future__ import annotations

import errno
import os
import re
import urllib.parse
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import IO, Any

from warmstart.core.source import Sink
from warmstart.errors import UnsupportedError, printable
from warmstart.stores import table
from warmstart.stores.local import LocalPath
from warmstart.stores.paths import ReadablePath, StorageOptions, StorePath
from warmstart.stores.stream import StreamSink, check_binary

Location = str | bytes | os.PathLike[Any] | IO[bytes]

_URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+]+)://")
_CHAINED_URL = re.compile(r"[a-z]\w+::\S*://")  # as fsspec writes one store upon another
_URL_AS_PATH = re.compile(r"(?:\w+::)*([a-zA-Z][a-zA-Z0-9+]+):[/\\](?!/)")  # pathlib drops one of the two slashes


@dataclass(frozen=True, slots=True)
class Url:
    """A URL with the options of its store. They stay out of its repr, as they hold secrets."""

    text: str
    options: StorageOptions = field(repr=False)

    def __fspath__(self) -> str:
        return self.text


def scheme_of(location: object) -> str | None:
    """Give the scheme of a URL that is not a local file's."""
    if not isinstance(location, (str, bytes, os.PathLike)):
        return None
    text = os.fsdecode(location)
    found = _URL.match(text)
    if found is None:
        return text.partition("::")[0] if _CHAINED_URL.match(text) else None
    return None if found[1] == "file" else found[1].lower()


def with_options(location: Any, options: StorageOptions | None) -> Any:
    """Attach storage options to a URL. If they are keyed by scheme or by the start of a URL, it takes only its own."""
    scheme = scheme_of(location)
    if not options or scheme is None:
        return location
    text = os.fsdecode(location)
    if is_by_scheme(options) and not _CHAINED_URL.match(text):
        starts = [key for key in options if "://" in key and f"{text}/".startswith(f"{key.rstrip('/')}/")]
        options = options.get(max(starts, key=len, default=scheme), {})
    return Url(text, options)


def is_by_scheme(options: StorageOptions) -> bool:
    return all(
        isinstance(value, Mapping) and table.is_scheme(key.partition("://")[0]) for key, value in options.items()
    )


def readable_of(location: object) -> ReadablePath | None:
    """Return the place that a path or URL names, or None for a file object."""
    if isinstance(location, ReadablePath):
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
    if (scheme := scheme_of(path)) is not None:
        return table.store_for(scheme).path_at(path, location.options if isinstance(location, Url) else {})
    if path.startswith("file://"):
        return LocalPath(_path_of(path))
    if (found := _URL_AS_PATH.match(path)) and table.is_scheme(found[1].lower()):
        raise ValueError(
            f"this path begins with {found[0]!r}, as a URL does once pathlib has dropped a slash. Pass the URL as a "
            f"string that has '{found[1]}://'. For a local folder of that name, give its absolute path."
        )
    return LocalPath(path)


def _path_of(url: str) -> str:
    """On Windows a file's URL may name a drive or a share."""
    from urllib.request import url2pathname

    _, host, path, *_ = urllib.parse.urlsplit(url)
    if os.name == "nt" and host not in ("", "localhost"):
        path = f"/{host}{path}" if host.endswith(":") else f"//{host}{path}"
    return url2pathname(path)


def place_of(location: object) -> StorePath | None:
    """As `readable_of`, for a place that will be written."""
    scheme = scheme_of(location.path if isinstance(location, ReadablePath) else location)
    if scheme is not None and not table.store_for(scheme).is_writable:
        raise UnsupportedError(
            f"warmstart only reads {printable(scheme)}:// URLs. Saves and runs go to a local path, or to s3://, gs:// "
            "or az://."
        )
    place = readable_of(location)
    assert place is None or isinstance(place, StorePath)
    return place


def folder_of(location: object) -> StorePath:
    place = place_of(location)
    if place is None:
        raise TypeError("a folder checkpoint needs a path or a URL, not a file object")
    return place


def ends_in_slash(location: object) -> bool:
    return isinstance(location, (str, bytes, Url)) and os.fsdecode(location).endswith(("/", os.sep))


def anchored(location: Any) -> Any:
    """Fix a relative path now, for work that may run after the working directory has changed."""
    place = place_of(location)
    return place.absolute() if isinstance(place, LocalPath) else place or location


def sink_for(location: object, size_bytes: int, *, exact: bool = True, ordered: bool = False) -> Sink:
    if ends_in_slash(location):
        raise IsADirectoryError(errno.EISDIR, "Names a folder, and this format is one file", location)
    place = place_of(location)
    return StreamSink(location) if place is None else place.create(size_bytes, exact=exact, ordered=ordered)
