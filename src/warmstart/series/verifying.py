"""Verifies a checkpoint as a whole: every file that belongs to it, and all of one save."""

from __future__ import annotations

import contextlib
import errno
import json
import re
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from warmstart.core.index import Index
from warmstart.engine.progress import Progress, ProgressCounter
from warmstart.engine.reader import Reader
from warmstart.errors import CorruptError, Error, FormatError, parsing, printable, warn
from warmstart.formats import model_files, table
from warmstart.formats.contracts import FolderListing, listing_of
from warmstart.formats.native.folder_index import INDEX_NAME
from warmstart.saving import ownership
from warmstart.series import kinds, recorded, sealed
from warmstart.series.editing import goes_last
from warmstart.series.names import CHECKSUMS, COMMITTING, DRAFT, OF_A_RANK, OF_A_TRAINER, PIECES, TRAINER_STATE
from warmstart.series.opening import Opened
from warmstart.series.sealed import IF_MEANT
from warmstart.series.series import files_under, series_in
from warmstart.stores import locate
from warmstart.stores.paths import ReadablePath

T = TypeVar("T")
Read = Callable[[ReadablePath], Index]  # reads a checkpoint through, and raises if it is damaged
_SURELY_CHECKPOINTS = re.compile(r".*\.(safetensors|warmstart|pt|pth|json)|(pytorch_model|optimizer|scheduler).*\.bin")
_OF_A_RANK = re.compile(re.escape(OF_A_RANK).replace(r"\{\}", r"\d+"))
_MOST_ATTEMPTS = 10  # beside a job that saves over the checkpoint each time
_COMMIT_S = 0.5  # for a job to move a committed draft's files into place


class Verified(NamedTuple):
    format: str
    checksummed: bool
    tensors: int = 0
    files: int = 0  # if it is made of several checkpoints


def read_through(location: object, progress: Progress | None = None) -> Index:
    with Opened(location) as index:
        Reader(index).verify(ProgressCounter(progress))
    return index


def verify(location: object, progress: Progress | None = None) -> Verified:
    """Raise CorruptError unless all of a checkpoint is sound."""
    place = locate.readable_of(location)
    if place is not None and bundle_at(place) is not None:
        return steadily(place, lambda: verify_bundle(listing_of(place), lambda part: read_through(part, progress)))
    opened = Opened(location)
    with opened as index:
        Reader(index).verify(ProgressCounter(progress))
        for folder in opened.folders[:1] if index.details.unread else ():  # the top of an archive
            if bundle_at(folder) or series_in(listing_of(folder)):
                check_whole(folder)
    return Verified(index.format, index.checksummed, len(index.tensors))


def check_whole(place: ReadablePath) -> None:
    """Raise CorruptError if a checkpoint is damaged, or any of a series. What no format reads is no damage."""
    if (bundle := bundle_at(place)) is not None:
        verify_bundle(bundle, read_through)
    elif place.is_folder() and (series := series_in(listing_of(place))) is not None:
        for entry in series.having(kinds.COMMITTED):
            check_whole(place.child(entry.name))
    else:
        read_part(place)


def bundle_at(place: ReadablePath) -> FolderListing | None:
    """List a *bundle*: a step's folder in which the weights, the optimizer and the rest are each a checkpoint."""
    if not place.can_list or not place.is_folder():
        return None
    folder = listing_of(place)
    if folder.entries.keys() & {*OF_A_TRAINER, DRAFT}:
        return folder if sealed.is_sealed(folder) or series_in(folder) is None else None
    is_numbered = any(re.fullmatch(kind.pattern, place.base_name) for kind in (kinds.NUMBERED, kinds.LIGHTNING))
    if not (is_numbered or place.base_name.isdecimal()) or table.layout_of(folder) or series_in(folder):
        return None
    is_ours = INDEX_NAME in folder.entries and ownership.listed_shards(place) is not None
    parts = [] if is_ours else parts_of(folder)
    return folder if len(parts) > 1 or {*parts} & {*folder.folders} else None


def parts_of(folder: FolderListing) -> list[str]:
    """Name the checkpoints in a bundle."""
    is_sealed = sealed.is_sealed(folder)  # then the stock Trainer's files are lines of text
    files = [name for name in folder.files if not (is_sealed and name in ("optimizer.pt", "scheduler.pt"))]
    indexes = list(filter(model_files.is_index, files))
    files = [name for name in files if name.endswith((*model_files.SUFFIXES, ".warmstart"))]
    files = [name for name in files if not (indexes and model_files.is_shard(name))]
    files = [name for name in files if name != model_files.TRAINING_ARGUMENTS]
    below = [each.place.base_name for each in kinds.folders_in(folder, None) if kinds.holds_weights(each, 0)]
    return sorted([*indexes, *files, *below])


def verify_bundle(folder: FolderListing, read: Read, *, but_pieces: bool = False) -> Verified:
    names = folder.entries.keys()
    if DRAFT in names and not names & {*OF_A_TRAINER}:
        raise CorruptError(
            f"{folder.name} was never finished: its job ended during the save, or it was moved or copied then. "
            "Use an earlier checkpoint."
        )
    if COMMITTING in names and folder.place.child(COMMITTING).child(CHECKSUMS).is_file():
        raise CorruptError(
            f"{folder.name} was cut short as its files were moved into place. Resuming from it finishes that."
        )
    try:
        return _verify_sealed(folder, read, but_pieces) if sealed.is_sealed(folder) else _verify_parts(folder, read)
    except FileNotFoundError as error:
        name = printable(re.split(r"[/\\]", str(error.filename))[-1])
        raise CorruptError(f"{folder.name} lacks {name}. {IF_MEANT}") from None
    except FormatError as error:
        raise CorruptError(str(error)) from error


def _verify_sealed(folder: FolderListing, read: Read, but_pieces: bool) -> Verified:
    checksums = sealed.checksums_of(folder.place)
    for file, digest in checksums.items():
        place = folder.place.child(file)
        if not place.is_file() and not (digest is None and place.is_folder()):  # it may be a pipe
            raise FileNotFoundError(errno.ENOENT, "No such file", file)
        if digest is not None:
            with contextlib.closing(place.open()) as source:
                sealed.check_file(folder.place, file, source, digest)
        elif not (but_pieces and file == PIECES) and read(place).format != "warmstart":
            raise CorruptError(f"{place.name} has been replaced by another tool's file. {IF_MEANT}")
    for file in filter(_OF_A_RANK.fullmatch, folder.files):
        read_through(folder.place.child(file))
    if DRAFT in folder.entries:
        warn(
            f"{folder.name} also has a later save that has not finished, so this reads the one before it. That save is "
            "under way, or was when its job ended or this folder was copied."
        )
    return Verified("trainer", checksummed=True, files=len(checksums))


def _verify_parts(folder: FolderListing, read: Read) -> Verified:
    if TRAINER_STATE in folder.entries:
        with parsing(folder.name, "a JSON file", CorruptError):
            json.loads(recorded.small_file(folder.place.child(TRAINER_STATE)))  # the stock Trainer writes this last
    checksummed = [read_part(folder.place.child(name), read) for name in parts_of(folder)]
    return Verified("trainer", all(checksummed), files=len(checksummed))


def read_part(place: ReadablePath, read: Read = read_through) -> bool:
    """Tell whether it has checksums. What is beyond our limits, or no checkpoint, is still its own tool's to read."""
    try:
        return read(place).checksummed
    except Error as error:
        if isinstance(error, FormatError) and place.is_folder():  # it has several
            return _verify_parts(listing_of(place), read).checksummed
        if isinstance(error, CorruptError) or (
            isinstance(error, FormatError) and _SURELY_CHECKPOINTS.fullmatch(place.base_name)
        ):
            raise
        return False


def steadily(folder: ReadablePath, action: Callable[[], T]) -> T:
    """Act on a folder until it has held one and the same save from the start to the end."""
    for _ in range(_MOST_ATTEMPTS):
        before = _stamps(folder)
        try:
            result = action()
        except (Error, OSError):
            if any(name.startswith(COMMITTING) for name in before):
                time.sleep(_COMMIT_S)
            if (after := _stamps(folder)) == before:
                raise
            if not after:
                raise FileNotFoundError(
                    errno.ENOENT, "Pruned or removed while it was being read", folder.path
                ) from None
        else:
            if _stamps(folder) == before:
                return result
    raise OSError(errno.ESTALE, "A job saved over it each time that it was read. Try again between saves", folder.path)


def _stamps(folder: ReadablePath) -> dict[str, object]:
    """Logs and drafts may change meanwhile, and so may another job's folder within this one."""
    suffixes = (*model_files.SUFFIXES, ".warmstart", ".distcp")
    listed = listing_of(folder)
    has_parts_below = table.layout_of(listed) or bundle_at(folder)
    found = files_under(folder, but=DRAFT) if has_parts_below else listed.entries.items()
    files = ((name, each) for name, each in found if not each.is_folder)
    return {name: each for name, each in files if name.endswith(suffixes) or goes_last(name.rpartition("/")[2])}
