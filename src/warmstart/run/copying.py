"""`warmstart cp`: copies a file, a folder or a run to any store, and sends nothing that is there already."""

from __future__ import annotations

import contextlib
import errno
import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from warmstart import log
from warmstart.engine import folder_copy, ownership
from warmstart.engine.file_copy import copy_any_file
from warmstart.engine.folder_copy import ShardCopier, Transfer
from warmstart.errors import CorruptError, Error, FormatError, LimitError, UnsupportedError, printable, warn
from warmstart.formats.choosing import MODEL_FILES
from warmstart.formats.native import folder_index, run_folder
from warmstart.formats.native.folder_index import INDEX_NAME, SAVING_LOCK, SHARD_NAME, FolderIndex
from warmstart.formats.native.run_folder import COMMITTED, MARKER, NO_INDEX, STEP_NAME, name_of
from warmstart.run import foreign
from warmstart.run.locking import LOCK_NAME, RunLock
from warmstart.run.replica import Replica
from warmstart.run.steps import Steps
from warmstart.stores import locate
from warmstart.stores.draft import DRAFT_SUFFIX
from warmstart.stores.local import LocalPath
from warmstart.stores.paths import ReadablePath, StorePath

_DEEPEST = 32


@dataclass(slots=True)
class Copied:
    target: str
    steps: list[int] = field(default_factory=list)  # of a run, that the target now has
    sent_bytes: int = 0
    reused_bytes: int = 0  # were there already, or are shared with another step
    left_out: list[str] = field(default_factory=list)


def copy(source: str, target: str, advance: Callable[[int], object] = lambda nbytes: None) -> Copied:
    """Copy a checkpoint, and say what was sent. `advance` is told the size of each run of bytes, on any thread."""
    started = time.monotonic()
    origin, place = locate.readable_of(source), locate.folder_of(target)
    assert origin is not None
    is_folder = origin.is_folder()
    if not is_folder and (locate.ends_in_slash(target) or place.is_folder()):
        place = place.child(origin.base_name)
    if _lies_in(place, origin):
        raise ValueError(f"{place.name} is {origin.name} itself, or lies in it. Copy to another place.")
    if is_folder and place.is_file():
        raise NotADirectoryError(errno.ENOTDIR, "Is a file, and the source is a folder", place.path)
    job = _CopyCommand(origin, Copied(place.path), advance)
    job.checkpoint(origin, place, is_folder=is_folder)
    log.done("copy", f"to {place.name}", job.result.sent_bytes, time.monotonic() - started)
    return job.result


class _CopyCommand:
    def __init__(self, root: ReadablePath, result: Copied, advance: Callable[[int], object]) -> None:
        self._root, self.result, self._advance = root, result, advance
        self._shards = ShardCopier(reads_back=True)

    def checkpoint(self, source: ReadablePath, target: StorePath, *, is_folder: bool) -> None:
        if not is_folder:
            foreign.check_file(source, is_named=True)
            return self._file(source, target)
        with _lock_of_run_around(target):
            return self._folder(source, target, 0)

    def _file(
        self, source: ReadablePath, target: StorePath, before_replacing: Callable[[], None] = lambda: None
    ) -> None:
        counts: list[int] = []

        def advance(nbytes: int) -> None:
            counts.append(nbytes)
            self._advance(nbytes)

        was_sent = copy_any_file(source, target, advance, before_replacing)
        _copy_mode(source, target)
        self._count(sum(counts), was_sent)

    def _count(self, nbytes: int, was_sent: bool) -> None:
        if was_sent:
            self.result.sent_bytes += nbytes
        else:
            self.result.reused_bytes += nbytes

    def _folder(self, source: ReadablePath, target: StorePath, depth: int) -> None:
        if depth > _DEEPEST:
            raise LimitError(f"{source.name} lies more than {_DEEPEST} folders deep. Do links lead round in a circle?")
        if {COMMITTED, NO_INDEX} & {*run_folder.statuses(source).values()}:
            self._run(source, target, depth)
        elif (index := _our_index(source)) is not None:
            self._our_folder(source, target, index, depth)
        else:
            foreign.check_folder(source)
            self._others(source, target, _names_in(source), depth)

    def _others(self, source: ReadablePath, target: StorePath, names: list[str], depth: int) -> None:
        """Copy what no index of ours lists. The files by which a reader takes a folder for whole go last."""
        for name in names:
            if name in ("", ".", "..") or "/" in name or os.sep in name:
                raise FormatError(f"{source.name} lists {printable(name)!r}, which is no name of a file inside it.")
            if source.child(name).is_file():
                foreign.check_file(source.child(name), is_named=False)  # before any file of an older copy is replaced
        target.make_folder()
        indexes = [name for name in names if foreign.is_index(name)]

        def withdraw() -> None:
            """Remove the old indexes, or a copy that is cut short would load as a mix of two checkpoints."""
            while indexes:
                target.child(indexes.pop()).remove()

        for name in sorted(names, key=lambda name: (foreign.is_index(name), name)):
            inner, place = source.child(name), target.child(name)
            if self._copy_link(inner, place):
                continue
            if inner.is_folder():
                place.detach()
                self._folder(inner, place, depth + 1)
            elif inner.is_file():
                self._file(inner, place, indexes.clear if foreign.is_index(name) else withdraw)
            else:
                self.result.left_out.append(inner.path)
        if any(name in MODEL_FILES for name in names):
            foreign.set_outdated_aside(target, source.entries())

    def _copy_link(self, source: ReadablePath, target: StorePath) -> bool:
        """A link within what is copied, such as `best`, stays a link where it can. Any other is followed."""
        if not (isinstance(source, LocalPath) and isinstance(target, LocalPath) and source.is_link()):
            return False
        if not all(_lies_in(end, self._root) for end in (source, source.parent())):
            return False
        if target.is_link():
            target.remove()
        try:
            os.symlink(os.path.relpath(source.identity(), source.parent().identity()), target.path)
        except OSError:
            return False
        return True

    def _our_folder(self, source: ReadablePath, target: StorePath, index: FolderIndex, depth: int) -> None:
        if run_folder.is_named_as_step(target):
            target.detach()
        target.make_folder()
        lock = target.child(SAVING_LOCK).as_lock()
        try:
            lock.acquire(wait=True)
            is_contended = lock.may_have_rival or target.may_get_late_writes(was_saved_before=False)
            transfers = folder_copy.plan(index, target, {}, is_contended=is_contended)
            late = self._send(source, target, index, transfers, depth)
            folder_copy.commit(index, transfers, target, lock)
            self._others(source, target, late, depth)
        finally:
            lock.release(remove=True)

    def _send(
        self, source: ReadablePath, target: StorePath, index: FolderIndex, transfers: list[Transfer], depth: int
    ) -> list[str]:
        """Copy the shards and what lies beside them. Name the other tools' weights, which a commit would set aside."""
        for name, transfer in zip(index.shards, transfers):
            try:
                was_sent = self._shards.carry_out(transfer, source.child(name), target, self._advance)
            except FileNotFoundError:
                if source.child(name).is_file() or _our_index(source) != index:
                    raise
                raise _lacking(source, index, name) from None
            _copy_mode(source.child(name), target.child(transfer.new_name))
            self._count(transfer.shard.nbytes, was_sent)
        others = [name for name in _names_in(source) if name != INDEX_NAME and name not in index.shards]
        others = [name for name in others if not _is_litter(source.child(name))]
        late = [name for name in others if name in MODEL_FILES or SHARD_NAME.fullmatch(name)]
        self._others(source, target, [name for name in others if name not in late], depth)
        return late

    def _run(self, source: ReadablePath, target: StorePath, depth: int) -> None:
        replica = Replica(Steps(target))
        try:
            replica.claim()
            _warn_of_later_steps(source, replica)
            done, damage = self._steps(source, replica, depth + 1)
            if not depth:  # the steps of a run that lies deeper are not the target's own
                self.result.steps += done
            names = _names_in(source)
            of_steps = [name for name in names if STEP_NAME.fullmatch(name.partition(".")[0])]
            folders = {name for name in of_steps if not source.child(name).is_file() and _is_a_step(source.child(name))}
            self.result.left_out += [source.child(name).path for name in sorted(folders - {*map(name_of, done)})]
            self._others(source, target, [name for name in names if name not in folders], depth)
        finally:
            replica.lock.release()
        if damage:
            raise CorruptError(f"{source.name} was copied without these steps, which are damaged:{damage}")

    def _steps(self, source: ReadablePath, replica: Replica, depth: int) -> tuple[list[int], str]:
        """Copy the committed steps, oldest first. Give those, and a line on each that is damaged."""
        statuses = run_folder.statuses(source)
        waiting = deque(step for step, status in statuses.items() if status == COMMITTED)
        done = []
        damage = "".join(f"\n  {name_of(step)}: it has no index" for step in statuses if statuses[step] == NO_INDEX)
        while waiting:
            step = waiting.popleft()
            try:
                self._step(source.child(name_of(step)), replica, step, depth)
                done.append(step)
            except CorruptError as error:
                damage += f"\n  {name_of(step)}: {error}"
            except FileNotFoundError:
                if run_folder.status(source.child(name_of(step))) == COMMITTED:
                    raise
                replica.steps.clear_unfinished([step])
                newest = run_folder.newest(source)  # its writer has pruned it, so there is a later one
                if not waiting and newest is not None and newest > step:
                    waiting.append(newest)
        return done, damage

    def _step(self, source: ReadablePath, replica: Replica, step: int, depth: int) -> None:
        target, index = replica.steps.folder(step), _our_index(source)
        if index is None:
            if not source.child(INDEX_NAME).is_file():
                raise FileNotFoundError(errno.ENOENT, "The step has been pruned", source.path)
            return self._folder(source, target, depth)
        assert index.manifest is not None
        replica.begin(step, folder_index.fingerprint(index.manifest))
        try:
            transfers = replica.plan(step, index)
            late = self._send(source, target, index, transfers, depth)
            replica.commit(step, index, transfers)
        except CorruptError:
            replica.steps.clear_unfinished([step])
            raise
        return self._others(source, target, late, depth)


def _lies_in(path: ReadablePath, folder: ReadablePath) -> bool:
    return f"{path.identity()}/".startswith(f"{folder.identity()}/")


def _warn_of_later_steps(source: ReadablePath, replica: Replica) -> None:
    """A later step of some other run would be the one that a resume takes."""
    newest = run_folder.newest(source)
    if newest is not None and (later := [step for step in replica.known if step > newest]):
        warn(
            f"{replica.steps.root.name} already has {name_of(max(later))}, which is later than any step of "
            f"{source.name}. It stays, and is the step that a resume takes."
        )


def _is_a_step(folder: ReadablePath) -> bool:
    """One that was pruned may still hold somebody's notes, and is then a folder like any other."""
    return "." in folder.base_name or run_folder.status(folder) is not None


@contextlib.contextmanager
def _lock_of_run_around(folder: StorePath) -> Iterator[None]:
    lock = RunLock(folder.parent())
    try:
        if run_folder.is_named_as_step(folder) and folder.parent().child(LOCK_NAME).is_file():
            lock.take()
        yield
    finally:
        lock.release()


def _copy_mode(source: ReadablePath, target: StorePath) -> None:
    if isinstance(source, LocalPath) and isinstance(target, LocalPath) and not target.is_link():
        with contextlib.suppress(OSError):
            os.chmod(target.path, os.stat(source.path).st_mode & 0o777)


def _our_index(folder: ReadablePath) -> FolderIndex | None:
    with contextlib.suppress(FileNotFoundError):
        if folder.child(INDEX_NAME).is_file():
            index = folder_index.read(folder.child(INDEX_NAME))
            return None if index.manifest is None else index
    return None


def _lacking(source: ReadablePath, index: FolderIndex, name: str) -> Error:
    assert index.manifest is not None
    if index.manifest.node_local:
        return UnsupportedError(
            f"{source.name} is one node's part of a step. Copy the run's mirror, which has all of it."
        )
    return CorruptError(f"{source.child(name).name} is missing.")


def _names_in(folder: ReadablePath) -> list[str]:
    passing = (LOCK_NAME, SAVING_LOCK, MARKER)
    return [name for name in folder.entries() if name not in passing and not name.endswith(DRAFT_SUFFIX)]


def _is_litter(path: ReadablePath) -> bool:
    return SHARD_NAME.fullmatch(path.base_name) is not None and ownership.is_our_shard(path)
