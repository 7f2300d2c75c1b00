"""`warmstart cp`: copies a file, a folder or a series to any store, and sends nothing that is there already.

A file, or a folder of ours, is replaced atomically. Another tool's folder loses its index first and gets the new one
last, so an interrupted copy cannot load as a mix. The target's other steps and files stay.
"""

from __future__ import annotations

import errno
import time
from collections import deque
from collections.abc import Callable, Container

from warmstart import log
from warmstart.engine.file_copy import has_copy
from warmstart.errors import CorruptError, Error, warn
from warmstart.formats.contracts import listing_of
from warmstart.formats.model_files import SUFFIXES
from warmstart.formats.native.folder_index import INDEX_NAME, FolderIndex
from warmstart.series import head, verifying
from warmstart.series.checkpoint_copy import CheckpointCopy, Copied, copy_mode, lies_in, names_in, our_index
from warmstart.series.editing import WritableSeries
from warmstart.series.history import History, Summary
from warmstart.series.kinds import COMMITTED, FEED, NO_INDEX, RUN, UNREADABLE
from warmstart.series.memory_folder import TOKEN_NAME
from warmstart.series.outcome import OUTCOME_NAME
from warmstart.series.replica import Replica
from warmstart.series.runs import RunFolder
from warmstart.series.series import Entry, Series, files_under, series_in
from warmstart.series.timesheet import TIMESHEET_NAME
from warmstart.stores import locate
from warmstart.stores.paths import ReadablePath, StorePath

_OF_A_JOB = (OUTCOME_NAME, TIMESHEET_NAME, TOKEN_NAME)  # and none has run in the copy
_FAULTS = {NO_INDEX: "it has no index", UNREADABLE: "it cannot be read"}
_STAYS = (
    "{target} already has {entry}, which is later than any step of {source}. It stays, and is the step that a resume "
    "takes."
)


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
            if series.kind is FEED:
                _withdraw_later_versions(series, WritableSeries(target, FEED))
            self._entries(series, replica, done, depth + 1)
            if series.kind is RUN:
                _conclude(series, replica)
            aside = [entry.name for entry in series.set_aside_entries() if source.child(entry.name).is_folder()]
            named = [entry.name for entry in series.statuses()]
            its_own = {head.RECORD_NAME, head.SPARE_NAME, *_OF_A_JOB}
            self._others(source, target, names_in(source, but={*named, *aside, *its_own}), depth)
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
        done.update({entry: _FAULTS[status] for entry, status in series.statuses().items() if status in _FAULTS})
        waiting = _yet_to_copy(series, replica, done)
        while waiting:
            entry = waiting.popleft()
            try:
                self._entry(series, entry, replica, depth)
                done[entry] = ""
            except (CorruptError, OSError) as error:
                if series.status_of(entry.name) != COMMITTED:  # its writer has pruned it, so there is a later one
                    _clear_cut_short(WritableSeries(replica.steps.root, series.kind), entry.name)
                    if not waiting:
                        waiting = _yet_to_copy(series, replica, done)
                elif isinstance(error, CorruptError) or _is_unreadable(series, entry):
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
        replica.begin(Summary.of(step, index.manifest))
        try:
            transfers = replica.plan(step, index)
            late = self._send(source, target, index, transfers, depth)
            replica.commit(step, index, transfers)
            replica.double_shared_shards(step)
        except CorruptError:
            replica.steps.clear_unfinished(target.base_name)
            raise
        copy_mode(source.child(INDEX_NAME), target.child(INDEX_NAME))
        self._others(source, target, late, depth)


def _yet_to_copy(series: Series, replica: Replica, done: Container[Entry]) -> deque[Entry]:
    """Two copies of one run end with the head that they would agree on. Another run's steps stay in the target."""
    entries = [entry for entry in head.live_entries(series) if entry not in done]
    ours = head.standing_of(series).history if series.kind is RUN else History()
    if (tip := ours.head) is not None:
        theirs = replica.survey()
        if theirs.head is None or theirs.head.is_related_to(tip):
            both = ours | theirs
            replica.follow(both.head or tip)
            summaries = series.summaries(entry.step for entry in entries)
            left_out = {step for step, summary in summaries.items() if not both.includes(summary)}
            left_out |= {step for step, each in summaries.items() if _is_outdated(each, replica.copy_of(step))}
            entries = [entry for entry in entries if entry.step not in left_out]
    return deque(entries)


def _is_outdated(summary: Summary, copy: Summary | None) -> bool:
    """Tell whether the target has a later save of the same step."""
    return copy is not None and copy.time > summary.time and copy.is_related_to(summary)


def _conclude(source: Series, replica: Replica) -> None:
    """Record a turn that came with no new step, and tell if the target does not stand for the source's head."""
    if replica.pruner.ledger.summaries:
        replica.turn()
    ours, theirs = head.head_entry(source), head.head_entry(replica.steps)
    if ours is not None and theirs is not None and theirs.step != ours.step and theirs.step not in source.numbers():
        warn(_STAYS.format(target=replica.steps.root.name, entry=theirs.name, source=source.root.name))


def _is_unreadable(series: Series, entry: Entry) -> bool:
    """Tell whether it is the source that has failed, and only this entry of it."""
    try:
        verifying.check_whole(series.root.child(entry.name))
    except OSError:
        return bool(series.root.entries())
    return False


def _withdraw_later_versions(source: Series, target: WritableSeries) -> None:
    """A later version in the target would be the one that readers take. A feed that goes back withdraws its own."""
    newest = source.newest_entry()
    summary = None if newest is None else source.summary_of(newest)
    for entry in reversed(target.having(COMMITTED)):
        if summary is None or entry.step <= summary.step:
            return
        if (later := target.summary_of(entry)) and later.time < summary.time:
            _supersede(target, entry)
            continue
        warn(_STAYS.format(target=target.root.name, entry=entry.name, source=source.root.name))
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
