"""`warmstart cp`: copies a file, a folder or a series to any store, and sends nothing that is there already."""

from __future__ import annotations

import errno
import time
from collections import deque
from collections.abc import Callable

from warmstart import log
from warmstart.engine.file_copy import has_copy
from warmstart.errors import CorruptError, Error, warn
from warmstart.formats.contracts import listing_of
from warmstart.formats.model_files import SUFFIXES
from warmstart.formats.native import folder_index
from warmstart.formats.native.folder_index import INDEX_NAME, FolderIndex
from warmstart.series import verifying
from warmstart.series.checkpoint_copy import CheckpointCopy, Copied, copy_mode, lies_in, names_in, our_index
from warmstart.series.editing import WritableSeries
from warmstart.series.kinds import COMMITTED, FEED, NO_INDEX, RUN
from warmstart.series.replica import Replica
from warmstart.series.runs import RunFolder
from warmstart.series.series import Entry, Series, files_under, series_in
from warmstart.stores import locate
from warmstart.stores.paths import ReadablePath, StorePath


def copy(source: str, target: str, advance: Callable[[int], object] = lambda nbytes: None) -> Copied:
    """Copy a checkpoint, and say what was sent. `advance` is told the size of each run of bytes, on any thread."""
    started = time.monotonic()
    origin, place = locate.readable_of(source), locate.folder_of(target)
    assert origin is not None
    is_folder = origin.is_folder()
    if not is_folder and (locate.ends_in_slash(target) or place.is_folder()):
        place = place.child(origin.base_name)
    if lies_in(place, origin):
        raise ValueError(f"{place.name} is {origin.name} itself, or lies in it. Copy to another place.")
    if is_folder and place.is_file():
        raise NotADirectoryError(errno.ENOTDIR, "Is a file, and the source is a folder", place.path)
    job = _SeriesCopy(origin, Copied(place.path), advance)
    job.checkpoint(origin, place, is_folder=is_folder)
    log.done("copy", f"to {place.name}", job.result.sent_bytes, time.monotonic() - started)
    return job.result


class _SeriesCopy(CheckpointCopy):
    """Copies a series entry by entry, wherever it lies in the source."""

    def _folder(self, source: ReadablePath, target: StorePath, depth: int) -> None:
        series = series_in(listing_of(source))
        if series is not None and series.having(COMMITTED, NO_INDEX):
            self._series(series, target, depth)
        else:
            super()._folder(source, target, depth)

    def _series(self, series: Series, target: StorePath, depth: int) -> None:
        source, replica = series.root, Replica(RunFolder(target))
        done: dict[Entry, str] = {}  # with what is damaged in each
        try:
            if series.kind.is_ours:
                replica.claim()
                _deal_with_later_entries(series, WritableSeries(target, series.kind))
            self._entries(series, replica, done, depth + 1)
            aside = [entry.name for entry in series.set_aside_entries() if source.child(entry.name).is_folder()]
            named = [entry.name for entry in series.statuses()]
            self._others(source, target, names_in(source, but={*named, *aside}), depth)
            if not series.kind.is_ours:  # a file that names the latest may by now name a later one
                self._entries(series, replica, done, depth + 1)
        finally:
            replica.lock.release()
        copied = {entry.name: entry.step for entry, fault in done.items() if not fault}
        if not depth:  # the steps of a series that lies deeper are not the target's own
            self.result.steps += dict.fromkeys(copied.values())
        self.result.left_out += [source.child(name).path for name in sorted({*named, *aside} - copied.keys())]
        if damage := "".join(f"\n  {entry.name}: {fault}" for entry, fault in done.items() if fault):
            raise CorruptError(f"{source.name} was copied without these steps, which are damaged:{damage}")

    def _entries(self, series: Series, replica: Replica, done: dict[Entry, str], depth: int) -> None:
        """Copy the committed entries, oldest first."""
        statuses = series.statuses()
        done.update({entry: "it has no index" for entry in statuses if statuses[entry] == NO_INDEX})
        waiting = deque(entry for entry in statuses if statuses[entry] == COMMITTED and entry not in done)
        while waiting:
            entry = waiting.popleft()
            try:
                self._entry(series, entry, replica, depth)
                done[entry] = ""
            except (CorruptError, FileNotFoundError) as error:
                if series.status_of(entry.name) != COMMITTED:  # its writer has pruned it, so there is a later one
                    _clear_cut_short(WritableSeries(replica.steps.root, series.kind), entry.name)
                    if not waiting:
                        waiting.extend(each for each in series.having(COMMITTED) if each not in done)
                elif isinstance(error, CorruptError):
                    done[entry] = str(error)
                else:
                    raise

    def _entry(self, series: Series, entry: Entry, replica: Replica, depth: int) -> None:
        source, target = series.root.child(entry.name), replica.steps.root.child(entry.name)
        if series.kind is RUN and (index := our_index(source)) is not None:
            return self._step(source, index, replica, entry.step, depth)
        copy = WritableSeries(replica.steps.root, series.kind)
        if copy.status_of(entry.name) == COMMITTED and _is_another_save(series, copy, entry):
            verifying.check_whole(source)  # or damage would displace a sound copy
            _supersede(copy, entry)
        if series.kind is FEED:
            copy.begin(entry.name)
            self._folder(source, target, depth)
            if copy.status_of(entry.name) == COMMITTED:
                copy.end(entry.name)
        else:
            self._others(series.root, copy.root, [entry.name], depth)
        if series.status_of(entry.name) != COMMITTED:
            raise FileNotFoundError(errno.ENOENT, "The step has been pruned", source.path)
        return None

    def _step(self, source: ReadablePath, index: FolderIndex, replica: Replica, step: int, depth: int) -> None:
        assert index.manifest is not None
        target = replica.steps.folder(step)
        replica.begin(step, folder_index.fingerprint(index.manifest))
        try:
            transfers = replica.plan(step, index)
            late = self._send(source, target, index, transfers, depth)
            replica.commit(step, index, transfers)
        except CorruptError:
            replica.steps.clear_unfinished(target.base_name)
            raise
        copy_mode(source.child(INDEX_NAME), target.child(INDEX_NAME))
        self._others(source, target, late, depth)


def _deal_with_later_entries(source: Series, target: WritableSeries) -> None:
    """A later entry in the target would be the one that readers take. A feed that goes back withdraws its own."""
    newest = source.newest_entry()
    summary = None if newest is None else source.summary_of(newest)
    for entry in reversed(target.having(COMMITTED)):
        if summary is None or entry.step <= summary.step:
            return
        if source.kind is FEED and (later := target.summary_of(entry)) and later.time < summary.time:
            _supersede(target, entry)
            continue
        warn(
            f"{target.root.name} already has {entry.name}, which is later than any step of {source.root.name}. It "
            "stays, and is the step that a resume takes."
        )
        return


def _is_another_save(source: Series, target: Series, entry: Entry) -> bool:
    """A name without a number, such as last.ckpt, is meant to be saved over."""
    if source.kind is FEED:  # both forms of a version have the time of its publishing
        new, old = source.summary_of(entry), target.summary_of(entry)
        return new is not None and old is not None and bool(old.fingerprint) and old.time != new.time
    place = source.root.child(entry.name)
    names = [f"{entry.name}/{name}" for name, _ in files_under(place)] if place.is_folder() else [entry.name]
    names = [name for name in names if name == entry.name or name.endswith((*SUFFIXES, "_METADATA"))]
    names = [name for name in names if target.root.child(name).is_file()]
    is_numbered = not entry.name.startswith("last") and any(map(str.isdecimal, entry.name))
    return is_numbered and not all(has_copy(source.root.child(name), target.root.child(name)) for name in names)


def _supersede(series: WritableSeries, entry: Entry) -> None:
    aside = series.set_aside(entry.name, "superseded")
    warn(f"{entry.name} in {series.root.name} came from another history, and is set aside as {aside}.")


def _clear_cut_short(target: WritableSeries, name: str) -> None:
    if target.kind.is_ours:
        target.clear_unfinished(name)
    elif target.root.child(name).is_folder():
        try:
            verifying.verify(target.root.child(name))
        except (Error, FileNotFoundError):
            target.remove(name)
