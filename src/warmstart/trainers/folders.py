"""A Trainer's checkpoint-N folders: each is written under a hidden name, and appears whole by a rename."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
from pathlib import Path

import xxhash

import warmstart as ws
from warmstart.engine import holding
from warmstart.engine.reader import contents_of
from warmstart.engine.snapshot import Buffers
from warmstart.errors import CorruptError, FormatError, parsing, printable, warn
from warmstart.formats.opening import Opened
from warmstart.model.index import Index
from warmstart.model.tree import unused_name
from warmstart.stores import descriptors
from warmstart.stores.draft import flush_folder, make_folders
from warmstart.stores.local import LocalPath

WEIGHTS, TRAINING_STATE, TRAINER_STATE = ("model.safetensors", "training_state.safetensors", "trainer_state.json")
_CHECKSUMS = "checksums.json"
_UNFINISHED = ".unfinished-checkpoint"
_NAME = re.compile(r"checkpoint-(\d+)")


def begin(output_dir: str) -> Path:
    draft = Path(output_dir, _UNFINISHED).absolute()
    shutil.rmtree(draft, ignore_errors=True)
    make_folders(str(draft))
    return draft


def _digest(path: Path) -> str:
    hasher = xxhash.xxh3_64()
    with open(path, "rb") as file:
        while block := file.read(1 << 22):
            hasher.update(block)
    return hasher.hexdigest()


def commit(draft: Path, name: str, own_files: list[str]) -> None:
    """Flush and checksum what other libraries wrote, then give the folder its name. Ours check themselves."""
    checksums: dict[str, str | None] = dict.fromkeys(own_files)
    for path in sorted(draft.rglob("*")):
        if path.is_dir():
            flush_folder(str(path))
        elif (relative := path.relative_to(draft).as_posix()) not in checksums:
            checksums[relative] = _digest(path)
            with open(path, "r+b") as file:
                descriptors.flush(file.fileno())
    LocalPath(str(draft / _CHECKSUMS)).write(json.dumps(checksums, indent=1).encode())
    final, names = draft.with_name(name), set(os.listdir(draft))
    if final.is_symlink() or (final.exists() and names & set(os.listdir(final))):
        warn(f"{printable(final)} was already there, and is now {_set_aside(final, 'superseded')}.")
    try:
        _rename(draft, final)
    except OSError:
        if not final.is_dir() or not draft.is_dir():
            raise
        # A callback has put files of its own there. Without the last of ours, the folder is no checkpoint.
        for each in names - {TRAINER_STATE}:
            (draft / each).rename(final / each)
        flush_folder(str(final))
        _rename(draft / TRAINER_STATE, final / TRAINER_STATE)
        draft.rmdir()


def _rename(folder: Path, target: Path) -> None:
    folder.rename(target)
    flush_folder(str(target.parent))


def _set_aside(folder: Path, reason: str) -> str:
    """Use a name that the Trainer neither resumes from nor prunes."""
    name = unused_name(f"{reason}-{folder.name}", os.listdir(folder.parent))
    _rename(folder, folder.with_name(name))
    return name


class HeldFiles:
    """The files of ours that have been checked for a resume, with their data in the memory of the first save."""

    def __init__(self, buffers: Buffers) -> None:
        self._buffers = buffers
        self._indexes: dict[str, Index] = {}
        self._open = contextlib.ExitStack()

    def check(self, path: Path) -> None:
        index = self._open.enter_context(Opened(path))
        self._open.enter_context(holding.checked(index, contents_of(index), self._buffers))
        self._indexes[os.path.realpath(path)] = index

    def get(self, path: Path) -> Index | None:
        return self._indexes.get(os.path.realpath(path))

    def release(self) -> None:
        self._indexes.clear()
        self._open.close()


def verify(folder: Path, held: HeldFiles | None = None) -> None:
    """Raise CorruptError unless a folder, ours or the stock Trainer's, is whole."""
    name = printable(folder)
    if not folder.is_dir():
        raise FileNotFoundError(2, "No such checkpoint", str(folder))
    try:
        with parsing(name, "a JSON file", CorruptError):
            json.loads((folder / TRAINER_STATE).read_bytes())  # the stock Trainer writes this last
            if (folder / TRAINING_STATE).exists() or (folder / _CHECKSUMS).exists():
                checksums = dict(json.loads((folder / _CHECKSUMS).read_bytes()))
            else:
                checksums = {
                    path.name: None for path in folder.iterdir() if path.suffix in (".safetensors", ".pt", ".pth")
                }
        for file, digest in checksums.items():
            if digest is None and held is not None and (folder / _CHECKSUMS).exists():
                held.check(folder / file)
            elif digest is None:
                with ws.open(folder / file) as checkpoint:
                    checkpoint.verify()
            elif _digest(folder / file) != digest:
                raise CorruptError(f"{name}: {printable(file)} does not match its checksum.")
    except FileNotFoundError as error:
        raise CorruptError(f"{name} lacks {printable(os.path.basename(error.filename))}.") from None
    except FormatError as error:
        raise CorruptError(str(error)) from error


def newest_sound(output_dir: str, held: HeldFiles) -> str | None:
    """Find the checkpoint to resume from, and set aside the newer ones that are damaged or half-written."""
    found = [path for path in Path(output_dir).glob("checkpoint-*") if _NAME.fullmatch(path.name) and path.is_dir()]
    damaged: dict[Path, CorruptError] = {}
    for folder in sorted(found, key=lambda path: -int(path.name.partition("-")[2])):
        try:
            verify(folder, held)
        except CorruptError as error:
            held.release()
            damaged[folder] = error
            continue
        for path, reason in damaged.items():
            warn(f"passed over {path.name}, which is now {_set_aside(path, 'damaged')}: {reason}")
        return str(folder)
    if damaged:
        raise CorruptError(f"{printable(output_dir)} has no sound checkpoint: {' '.join(map(str, damaged.values()))}")
    return None
