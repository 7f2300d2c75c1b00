"""Finds and verifies a trainer's checkpoints, be they ours or the stock ones."""

from __future__ import annotations

import contextlib
import json
import os
import re
from pathlib import Path

from warmstart.core.index import Index
from warmstart.engine import holding
from warmstart.engine.progress import Progress, ProgressCounter
from warmstart.engine.reader import Reader, contents_of
from warmstart.engine.snapshot import Buffers
from warmstart.errors import CorruptError, Error, FormatError, parsing, printable, warn
from warmstart.formats.opening import Opened
from warmstart.formats.trainer_folders import NUMBERED
from warmstart.integrations import folders
from warmstart.integrations.names import (
    CHECKSUMS,
    COMMITTING,
    DRAFT,
    MARK,
    OF_A_RANK,
    OPTIMIZER,
    PIECES,
    TRAINER_STATE,
    TRAINING_STATE,
)

_IF_MEANT = f"If that change was meant, remove the file's entry from {CHECKSUMS}."
_OF_ACCELERATE = "random_states_0.pkl"
_STOCK_FILES = re.compile(r".*\.(safetensors|pt|pth)|(pytorch_model|optimizer|scheduler).*\.bin")


class HeldFiles:
    """The files of ours that have been checked for a resume, with their data in the memory of the first save."""

    def __init__(self, buffers: Buffers) -> None:
        self._buffers = buffers
        self._indexes: dict[str, Index] = {}
        self._open = contextlib.ExitStack()

    def check(self, path: Path) -> Index:
        index = self._open.enter_context(Opened(path))
        self._open.enter_context(holding.checked(index, contents_of(index), self._buffers))
        self._indexes[os.path.realpath(path)] = index
        return index

    def opened(self, path: Path) -> contextlib.AbstractContextManager[Index]:
        held = self._indexes.get(os.path.realpath(path))
        return Opened(path) if held is None else contextlib.nullcontext(held)

    def release(self) -> None:
        self._indexes.clear()
        self._open.close()


def numbered_in(folder: Path) -> dict[int, Path]:
    """Give a folder's numbered checkpoints, oldest first."""
    named = [(NUMBERED.fullmatch(path.name), path) for path in folder.glob("checkpoint*") if path.is_dir()]
    return dict(sorted((int(match[1]), path) for match, path in named if match))


def is_ours(folder: Path) -> bool:
    """Other tools also write a checksums.json, so look for a file that only we write."""
    if any(os.path.lexists(folder / name) for name in (TRAINING_STATE, OPTIMIZER, MARK, COMMITTING)):
        return True
    return (folder / CHECKSUMS).exists() and (folder / TRAINER_STATE).exists()


def is_checkpoint(folder: Path) -> bool:
    if is_ours(folder) or (folder / _OF_ACCELERATE).exists():
        return True
    return (folder / TRAINER_STATE).exists() and not numbered_in(folder)  # an output folder may have one too


def is_unfinished(folder: Path) -> bool:
    return (folder / DRAFT).exists() and not is_checkpoint(folder)


def tensor_files(folder: Path) -> list[Path]:
    """List what holds a checkpoint's weights, optimizer and other tensors."""
    names = {OPTIMIZER, PIECES, *(path.name for path in folder.glob(OF_A_RANK.format("*")))}
    return sorted(path for path in folder.iterdir() if path.name in names or _STOCK_FILES.fullmatch(path.name))


def verify(
    folder: Path, held: HeldFiles | None = None, *, leaves_pieces: bool = False, progress: Progress | None = None
) -> int:
    """Raise CorruptError unless a checkpoint is whole. Give the number of its files that were checked."""
    name = printable(folder)
    if not folder.is_dir():
        raise FileNotFoundError(2, "No such checkpoint", str(folder))
    if is_unfinished(folder):
        raise CorruptError(
            f"{name} was never finished: its job ended during the save, or it was moved or copied then. "
            "Use an earlier checkpoint."
        )
    if (folder / COMMITTING / CHECKSUMS).exists():
        raise CorruptError(f"{name} was cut short as its files were moved into place. Resuming from it finishes that.")
    try:
        if not is_ours(folder):
            return _verify_stock(folder, progress)
        checksums = folders.checksums_of(folder)
        for file, digest in checksums.items():
            if digest is not None and folders.digest_of(folder / file) != digest:
                raise CorruptError(f"{name}: {printable(file)} does not match its checksum. {_IF_MEANT}")
            if digest is None and not (file == PIECES and leaves_pieces and (folder / file).is_dir()):
                _verify_own(folder / file, held, progress)
        for path in folder.glob(OF_A_RANK.format("*")):
            _read_through(path, progress)
    except FileNotFoundError as error:
        raise CorruptError(f"{name} lacks {printable(os.path.basename(error.filename))}. {_IF_MEANT}") from None
    except FormatError as error:
        raise CorruptError(str(error)) from error
    if (folder / DRAFT).exists():
        warn(
            f"{name} also has a later save that has not finished, so this reads the one before it. That save is "
            "under way, or was when its job ended or this folder was copied."
        )
    return len(checksums)


def _verify_own(path: Path, held: HeldFiles | None, progress: Progress | None) -> None:
    index = _read_through(path, progress) if held is None else held.check(path)
    if index.format != "warmstart":
        raise CorruptError(f"{index.name} has been replaced by another tool's file. {_IF_MEANT}")


def _read_through(path: Path, progress: Progress | None) -> Index:
    with Opened(path) as index:
        Reader(index).verify(ProgressCounter(progress))
    return index


def _verify_stock(folder: Path, progress: Progress | None) -> int:
    if not (folder / _OF_ACCELERATE).exists():
        with parsing(printable(folder), "a JSON file", CorruptError):
            json.loads((folder / TRAINER_STATE).read_bytes())  # the stock Trainer writes this last
    files = [path for path in folder.iterdir() if _STOCK_FILES.fullmatch(path.name) and path.is_file()]
    for path in files:
        try:
            _read_through(path, progress)
        except (CorruptError, FormatError):
            raise
        except Error:  # beyond our limits, and still the trainer's to read
            continue
    return len(files)
