"""A folder of numbered checkpoints of any kind, as anyone may list it while a writer is at work."""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from warmstart.core import workers
from warmstart.core.tensor import NO_TRAITS
from warmstart.core.tree import PLAIN
from warmstart.errors import Error, parsing, printable, warn
from warmstart.formats import model_files, table
from warmstart.formats.contracts import FolderListing
from warmstart.formats.feed.versions import Form, read_stored
from warmstart.formats.native import codec, folder_index
from warmstart.formats.native.folder_index import INDEX_NAME
from warmstart.formats.native.run_folder import name_of
from warmstart.series import kinds
from warmstart.series.history import Summary
from warmstart.series.kinds import COMMITTED, UNFINISHED, UNREADABLE, Kind
from warmstart.series.names import OF_A_TRAINER
from warmstart.stores.paths import Listed, ReadablePath

_ASIDE = re.compile(r"(?:damaged|superseded)-(.*?)(~\d+)?")
_MAY_BE_AN_ENTRY = re.compile(r"(?!rank-\d+-\d+|.*-\d+-of-\d).*(\d|\.ckpt$)")  # which no shard is
_BY_LIGHTNING = re.compile(r"last(-v\d+)?\.ckpt|.*=-?\d.*")


class Entry(NamedTuple):
    step: int
    name: str
    family: str = ""


class Series:
    def __init__(self, root: ReadablePath, kind: Kind) -> None:
        self.root, self.kind = root, kind
        self._pattern = re.compile(kind.pattern)
        self._listed: Mapping[str, Listed] = {}  # at the last look
        self._recorded_step = functools.cache(lambda name, listed: kind.step(root.child(name)))  # which takes a read
        self._reported: set[str] = set()

    @contextlib.contextmanager
    def passing_over(self, name: str, verb: str, also: type[Exception] = OSError) -> Iterator[None]:
        """Report once that an entry cannot be dealt with, and go on. If it is the whole store that fails, raise."""
        try:
            yield
        except (OSError, also) as error:
            if isinstance(error, OSError):
                self.root.entries()
            if name not in self._reported:
                self._reported.add(name)
                warn(f"{printable(name)} in {self.root.name} cannot be {verb}, and is passed over: {error}")

    def named(self, listed: Mapping[str, Listed] | None = None) -> list[Entry]:
        """List what is named as an entry, oldest first, whatever is in it."""
        found, unreadable, is_ours = [], [], self.kind.is_ours
        groups = [group for group in ("family", "unit") if group in self._pattern.groupindex]
        self._listed = self.root.entries() if listed is None else listed
        for name, each in self._listed.items():
            if (match := self._pattern.fullmatch(name)) is None or name.startswith((".", "damaged-", "superseded-")):
                continue
            if ".superseded" in name or (is_ours and not (each.is_folder or each.is_broken_link)):
                continue
            try:
                step = int(match["step"]) if match["step"] else self._recorded_step(name, each)
            except FileNotFoundError:
                continue
            except Error:
                unreadable.append(name)
                continue
            if step is not None:
                found.append(Entry(step, name, "".join([match[group] or "" for group in groups])))
        after = max((entry.step for entry in found), default=0) + 1  # since any of them may have been the newest
        return sorted([*found, *(Entry(after, name) for name in unreadable)])

    def numbers(self) -> list[int]:
        return [entry.step for entry in self.named()]

    def set_aside_entries(self, listed: Mapping[str, Listed] | None = None) -> list[Entry]:
        found = []
        for name in self.root.entries() if listed is None else listed:
            if self.kind.is_ours:
                was = name.partition(".")[0] if "." in name else ""
            else:
                was = aside[1] if (aside := _ASIDE.fullmatch(name)) else ""
            if match := self._pattern.fullmatch(was):
                found.append(Entry(int(match["step"] or 0), name))
        return sorted(found)

    def status_of(self, name: str) -> str | None:
        try:
            return self.kind.status(self.root.child(name))
        except FileNotFoundError:
            return None
        except OSError:
            self.root.entries()  # which raises if it is the whole store that fails
            return UNREADABLE

    def statuses(self) -> dict[Entry, str]:
        """Give each entry's status, oldest first, including one at least as new as any committed before the call.

        An entry is pruned only after a later one is committed. So they are looked at in order, and then any that have
        appeared meanwhile.
        """
        found = {entry: self.status_of(entry.name) for entry in self.named()}
        while appeared := [entry for entry in self.named() if entry not in found]:
            found.update({entry: self.status_of(entry.name) for entry in appeared})
            if any(found[entry] == COMMITTED for entry in appeared):
                break
        found.update(dict.fromkeys(self._after_the_last_whole(sorted(found)), UNFINISHED))
        return {entry: status for entry, status in sorted(found.items()) if status is not None}

    def _after_the_last_whole(self, entries: list[Entry]) -> list[Entry]:
        """A tool writes one at a time. So what lacks its last file is unfinished, if no later one of its family has."""
        later: list[Entry] = []
        for entry in reversed(entries if self.kind.last_files else []):
            if self._has_last_file(entry):
                return [each for each in later if each.family == entry.family]
            if entry.name in self._listed and self._listed[entry.name].is_folder:
                later.append(entry)
        return []

    def _has_last_file(self, entry: Entry) -> bool:
        with self.passing_over(entry.name, "read"):
            return any(self.root.child(entry.name).child(name).is_file() for name in self.kind.last_files)
        return True

    def having(self, *statuses: str) -> list[Entry]:
        return [entry for entry, status in self.statuses().items() if status in statuses]

    def newest_entry(self, listed: Mapping[str, Listed] | None = None) -> Entry | None:
        for entry in self.named(listed)[-1:]:  # the usual case, with no look at the older ones
            if self.status_of(entry.name) == COMMITTED and (not self.kind.last_files or self._has_last_file(entry)):
                return entry
        return max(self.having(COMMITTED, UNREADABLE), default=None)

    def summary_at(self, step: int) -> Summary | None:
        """Only for a run."""
        return self.summary_of(Entry(step, name_of(step)))

    def summaries(self, steps: Iterable[int]) -> dict[int, Summary]:
        """Only for a run."""
        found: dict[int, Summary | None] = dict.fromkeys(steps)
        threads = self.root.request_threads
        workers.run_tasks(lambda step: found.update({step: self.summary_at(step)}), list(found), threads)
        return {step: summary for step, summary in found.items() if summary is not None}

    def summary_of(self, entry: Entry) -> Summary | None:
        """Give what an entry records of itself, or None if it has gone."""
        with self.passing_over(entry.name, "read"):
            return self._read_summary(entry)
        return Summary(entry.step, is_unreadable=True)

    def _read_summary(self, entry: Entry) -> Summary | None:
        place = self.root.child(entry.name)
        if self.kind.is_ours:
            return _summary_by_index(place, entry.step, is_version=self.kind is kinds.FEED)
        if place.is_folder():
            files = [each for _, each in files_under(place)]
        else:
            files = [
                (self._listed if entry.name in self._listed else self.root.entries()).get(entry.name, Listed(False))
            ]
        metrics = {name: each for name, each in self.kind.metrics(place, entry.step).items() if type(each) in PLAIN}
        summary = Summary(entry.step, is_own=True, encoded_metrics=bytes(codec.encode(metrics, {}, NO_TRAITS)))
        summary.time = max((each.modified_s for each in files), default=0.0)
        summary.nbytes = sum(each.size_bytes for each in files)
        return summary if files and (place.is_file() or place.is_folder()) else None

    def is_a_guess(self, entries: Collection[Entry]) -> bool:
        """Tell whether the numbers may be something other than steps, as those of seeds or of sizes are."""
        if self.kind is not kinds.MERELY_NUMBERED:
            return False
        steps = sorted(entry.step for entry in entries)
        gaps = {after - before for before, after in itertools.pairwise(steps)}
        are_regular = all(step % 10 == 0 for step in steps) or (len(steps) > 2 and len(gaps) == 1 and gaps != {1})
        return not are_regular or any(entry.family.rstrip("-_.") not in ("", "model") for entry in entries)


def _summary_by_index(folder: ReadablePath, step: int, *, is_version: bool) -> Summary | None:
    is_delta = is_version and not folder.child(INDEX_NAME).is_file()
    try:
        with parsing(folder.name, "the metrics"):
            index = (
                read_stored(folder, Form(step, True)).index if is_delta else folder_index.read(folder.child(INDEX_NAME))
            )
            summary = Summary(step) if index.manifest is None else Summary.of(step, index.manifest)
            summary.metrics()  # so that no later call fails
    except (FileNotFoundError, NotADirectoryError):
        return None
    except Error:
        summary = Summary(step, is_own=is_version)
    summary.is_delta = is_delta
    return summary


def files_under(folder: ReadablePath, but: str = "") -> Iterator[tuple[str, Listed]]:
    """Give every file by its path with slashes. A link to a folder counts as a file."""
    for name, entry in folder.entries().items():
        if name == but:
            continue
        if entry.is_folder and not folder.child(name).is_link():
            yield from ((f"{name}/{inner}", each) for inner, each in files_under(folder.child(name)))
        else:
            yield name, entry


def series_in(folder: FolderListing, *, may_guess: bool = False) -> Series | None:
    """Tell which kind of series a folder is, if any: the first with a whole entry, or else with any sign of one."""
    names = {name: each for name, each in folder.entries.items() if _MAY_BE_AN_ENTRY.match(name)}
    begun = None
    for kind in kinds.KINDS if names else ():
        series = Series(folder.place, kind)
        if not _may_be(kind, folder) or not (entries := series.named(names)):
            continue
        if series.is_a_guess(entries) and not (may_guess and len(entries) > 1):
            continue
        if not kind.is_ours and table.layout_of(folder):
            break
        for status in (series.status_of(entry.name) for entry in reversed(entries)):
            if status == COMMITTED:
                return series
            if status is not None:
                begun = begun or series
    return begun


def _may_be(kind: Kind, folder: FolderListing) -> bool:
    if kind is kinds.LIGHTNING:  # whose suffix many a folder of unrelated models has
        return any(map(_BY_LIGHTNING.fullmatch, folder.entries))
    if kind in (kinds.DEEPSPEED, kinds.MERELY_NUMBERED) and folder.entries.keys() & {*OF_A_TRAINER}:
        return False  # the parts of one trainer's checkpoint are numbered too
    return kind is not kinds.MERELY_NUMBERED or not folder.entries.keys() & {*model_files.USUAL_NAMES}
