"""Commits a folder that we and a trainer have filled under a hidden name."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import time
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import xxhash

from warmstart.core.limits import MIB
from warmstart.core.tree import unused_name
from warmstart.errors import CorruptError, parsing, printable
from warmstart.formats.native.folder_index import check_inside
from warmstart.integrations.names import CHECKSUMS, COMMITTING, DISCARDED, MARK, TRAINER_STATE
from warmstart.stores import descriptors
from warmstart.stores.draft import ABANDONED_AFTER_S, flush_folder, make_folders
from warmstart.stores.local import LocalPath

Checksums = dict[str, str | None]  # by relative path. What is ours has None, and checks itself

_BLOCK_BYTES = 4 * MIB


class _Stamp(NamedTuple):
    """What tells that a file has been rewritten, without reading it."""

    inode: int
    size_bytes: int
    modified_ns: int


def begin(*drafts: Path) -> None:
    for draft in drafts:
        shutil.rmtree(draft, ignore_errors=True)
        make_folders(str(draft))


def digest_of(path: Path) -> str:
    hasher = xxhash.xxh3_64()
    with open(path, "rb") as file:
        while block := file.read(_BLOCK_BYTES):
            hasher.update(block)
    return hasher.hexdigest()


def _flushed_digest(path: Path) -> str:
    with open(path, "r+b" if os.name == "nt" else "rb") as file:
        descriptors.flush(file.fileno())
    return digest_of(path)


def seal(draft: Path, ours: Collection[str], *, marked: bool = False) -> None:
    """Flush and checksum what other libraries wrote."""
    checksums: Checksums = dict.fromkeys(ours)
    if marked:
        (draft / MARK).touch()
    for path in sorted(draft.rglob("*")):
        relative = path.relative_to(draft)
        if relative.parts[0] in ours:
            continue
        if path.is_dir():
            flush_folder(str(path))
        else:
            checksums[relative.as_posix()] = _flushed_digest(path)
    LocalPath(str(draft / CHECKSUMS)).write(json.dumps(checksums, indent=1).encode())


@contextlib.contextmanager
def accepting_changes(folder: Path) -> Iterator[None]:
    """Let the job's own code rewrite or remove a checkpoint's files, and then checksum them again."""

    def stamps() -> dict[str, _Stamp]:
        statuses = {name: (folder / name).stat() for name in checksums if (folder / name).exists()}
        return {name: _Stamp(each.st_ino, each.st_size, each.st_mtime_ns) for name, each in statuses.items()}

    checksums = checksums_of(folder)
    before = stamps()
    yield
    after = stamps()
    if after == before or not (folder / CHECKSUMS).exists():
        return
    for name in before:
        if name not in after:
            del checksums[name]
        elif after[name] != before[name] and (folder / name).is_file():
            checksums[name] = _flushed_digest(folder / name)
    LocalPath(str(folder / CHECKSUMS)).write(json.dumps(checksums, indent=1).encode())


def checksums_of(folder: Path) -> Checksums:
    path = folder / CHECKSUMS
    with parsing(printable(path), "the list of checksums", CorruptError):
        checksums = dict(json.loads(path.read_bytes()))
        for name in checksums:
            check_inside(name.replace(":", "_"), printable(path))
    return checksums


def commit(draft: Path, final: Path) -> None:
    """Make a sealed draft the checkpoint in `final`, in place of any of ours there. Other files there stay.

    If the folder exists, the draft is first renamed into it. That is the commit, and `finish` does the rest.
    """
    if not os.path.lexists(final):
        try:
            return rename(draft, final)
        except OSError:
            if not final.is_dir() or not draft.is_dir():  # or a callback has just made it
                raise
    finish(final)
    rename(draft, final / COMMITTING)
    return finish(final)


def replace(draft: Path, final: Path) -> None:
    """Put a draft in the place of a file, a link or a checkpoint of another kind, which is removed only afterwards."""
    if not os.path.lexists(final):
        return rename(draft, final)
    old = set_aside(final, "superseded")
    rename(draft, final)
    return _remove(final.parent, old)


def finish(folder: Path) -> None:
    """Move a committed draft's files into place, if there is one. After a crash, this goes on where it stopped."""
    waiting = folder / COMMITTING
    if (waiting / CHECKSUMS).exists():
        new = checksums_of(waiting)
        with contextlib.suppress(FileNotFoundError, CorruptError):
            for name in checksums_of(folder).keys() - new.keys():
                _remove(folder, name)
        for name in sorted(new, key=lambda name: name == TRAINER_STATE):  # by which the stock Trainer knows one
            if os.path.lexists(waiting / name):
                _move(waiting, folder, name)
        for parent in {(folder / name).parent for name in new}:
            flush_folder(str(parent))
        _move(waiting, folder, CHECKSUMS)
        flush_folder(str(folder))
    shutil.rmtree(waiting, ignore_errors=True)


def _move(source: Path, target: Path, name: str) -> None:
    for parent in reversed(Path(name).parents[:-1]):
        if (target / parent).is_symlink():  # what it leads to is not this checkpoint's
            (target / parent).unlink()
    make_folders(str((target / name).parent))
    if (source / name).is_dir():
        _remove(target, name)
    os.replace(source / name, target / name)


def _remove(folder: Path, name: str) -> None:
    path = folder / name
    if any((folder / parent).is_symlink() for parent in Path(name).parents[:-1]):
        return
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def discard(folder: Path) -> None:
    """Remove a whole checkpoint, which is first hidden, so that no crash leaves half of one."""
    if folder.is_symlink():
        return folder.unlink()
    for left_by_a_crash in folder.parent.glob(f"{DISCARDED}*"):
        shutil.rmtree(left_by_a_crash, ignore_errors=True)
    hidden = folder.with_name(DISCARDED + folder.name)
    rename(folder, hidden)
    return shutil.rmtree(hidden, ignore_errors=True)


def clear_abandoned(drafts: Iterable[Path]) -> None:
    """Remove the drafts in which nothing has changed for an hour. Younger ones may be another job's."""
    for draft in drafts:
        with contextlib.suppress(FileNotFoundError):
            changed = max(path.lstat().st_mtime for path in (draft, *draft.rglob("*")))
            if time.time() - changed > ABANDONED_AFTER_S:
                shutil.rmtree(draft, ignore_errors=True)


def rename(folder: Path, target: Path) -> None:
    folder.rename(target)
    flush_folder(str(target.parent))


def set_aside(folder: Path, reason: str) -> str:
    """Use a name that no trainer resumes from or prunes."""
    name = unused_name(f"{reason}-{folder.name}", os.listdir(folder.parent))
    rename(folder, folder.with_name(name))
    return name
