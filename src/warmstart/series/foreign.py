"""Checks what `warmstart cp` copies byte for byte: the files and folders that are neither ours nor a bundle."""

from __future__ import annotations

import contextlib

from warmstart.engine.progress import ProgressCounter
from warmstart.engine.reader import Reader
from warmstart.errors import CorruptError, Error, warn
from warmstart.formats import model_files
from warmstart.formats.feed import names
from warmstart.formats.feed.chain import Chain, keeper
from warmstart.formats.feed.versions import Form, Route, Versions, read_stored
from warmstart.formats.native import file as native
from warmstart.formats.safetensors import LENGTH_BYTES
from warmstart.series.editing import goes_last
from warmstart.series.opening import Opened
from warmstart.stores.paths import ReadablePath

_CHECKED_FILE_BY_FILE = ("warmstart", "safetensors", "torch", "npz")
_HEAD_BYTES = 128  # are enough to tell a file's kind
_ZIP_MAGIC = b"PK\x03\x04"
_OUR_HEADER = b'{"__metadata__":{"warmstart.'


def check_file(path: ReadablePath, *, is_named: bool) -> None:
    """Raise CorruptError if a checkpoint is damaged. Of a folder's files, only those that must be one are opened."""
    if not is_named and not _is_surely_a_checkpoint(path):
        return
    try:
        with Opened(path) as index:
            if is_named and index.details.shards:
                raise ValueError(f"{path.name} is only a part of a checkpoint, or its index. Copy its folder.")
            Reader(index).verify(ProgressCounter())
    except CorruptError:
        raise
    except Error as error:
        if is_named:
            warn(f"{path.name} is copied byte for byte, but could not be checked as a checkpoint: {error}")


def _is_surely_a_checkpoint(path: ReadablePath) -> bool:
    with contextlib.closing(path.open()) as source:
        head = bytes(source.read(0, min(_HEAD_BYTES, source.size_bytes)))
    is_zipped = head.startswith(_ZIP_MAGIC) and path.base_name.endswith(model_files.SUFFIXES)
    is_ours = head.startswith(native.COMPRESSED_MAGIC) or head[LENGTH_BYTES:].startswith(_OUR_HEADER)
    return is_zipped or is_ours or path.base_name.endswith(".safetensors")


def check_folder(path: ReadablePath) -> str | None:
    """Raise CorruptError if a folder is a checkpoint that lacks a file or fails its checksums. Give its format."""
    if not any(map(goes_last, entries := path.entries())):
        return None
    if names.DELTA_INDEX in entries and (match := names.VERSION_NAME.fullmatch(path.base_name)):
        with contextlib.ExitStack() as opened:
            route = Route(None, (read_stored(path, Form(int(match[1]), True)),))
            Chain(Versions(path.parent()), route, keeper(opened)).check_deltas()
        return None
    try:
        with Opened(path) as index:
            if not index.format.startswith(_CHECKED_FILE_BY_FILE):
                Reader(index).verify(ProgressCounter())
            return index.format
    except CorruptError:
        raise
    except (Error, FileNotFoundError):  # it is copied as the files that it is
        return None
