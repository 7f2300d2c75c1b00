"""Finds the head of one folder, by its steps and the record that a run keeps beside them once it has forked.

A writer sets aside whatever does not lead up to its step, so the head is the highest step nearly all the time. That
takes several renames, though. The record says when they are under way and who is right meanwhile. It is also all that
there is of a rollback until the next save.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import msgspec
import xxhash

from warmstart.errors import UnsupportedError
from warmstart.formats.native.folder_index import Fork, Leg
from warmstart.series.history import History, Summary
from warmstart.series.kinds import COMMITTED, RUN, TRANSFORMERS, UNREADABLE
from warmstart.series.recorded import small_file
from warmstart.series.series import Entry, Series
from warmstart.stores.paths import Listed

RECORD_NAME = ".head.json"
SPARE_NAME = ".head-spare.json"  # a second copy, if steps that were left behind could not be set aside
_VERSION = 1


class Mark(msgspec.Struct):
    """A step's place in the history."""

    step: int
    time: float
    began: float
    legs: list[Leg]
    forks: list[Fork]

    @classmethod
    def of(cls, summary: Summary) -> Mark:
        return cls(summary.step, summary.time, summary.began, summary.legs, summary.forks)

    def summary(self) -> Summary:
        return Summary(self.step, is_own=True, time=self.time, began=self.began, legs=self.legs, forks=self.forks)


class Coming(msgspec.Struct):
    """A mark that takes effect with the commit of a save."""

    mark: Mark
    save: tuple[int, float]


class Record(msgspec.Struct, omit_defaults=True):
    mark: Mark | None = None
    is_tidy: bool = False  # every step that does not belong with the mark has been set aside
    coming: Coming | None = None

    def encoded(self) -> bytes:
        text = msgspec.json.encode(self)
        return msgspec.json.encode(_File(_VERSION, msgspec.Raw(text), xxhash.xxh3_64_hexdigest(text))) + b"\n"


LOST = Record(is_tidy=True)  # no real one is tidy without a mark


class _File(msgspec.Struct):
    version: int
    record: msgspec.Raw
    xxh3: str


class Standing(NamedTuple):
    history: History
    strays: frozenset[int] = frozenset()  # the steps that are of another history, and not yet set aside
    is_plain: bool = False  # the highest step is the head, so the others have not been looked at


def read_record(series: Series) -> Record:
    """Give the record as it stands now. If it is lost, the steps speak for themselves."""
    record = _read_file(series, RECORD_NAME, if_absent=Record())
    if record == LOST:
        record = _read_file(series, SPARE_NAME, if_absent=LOST)
    if (coming := record.coming) is not None:
        summary = series.summary_at(coming.save[0])
        if summary is not None and summary.save == coming.save:
            return Record(coming.mark)
    return record


def _read_file(series: Series, name: str, *, if_absent: Record) -> Record:
    place = series.root.child(name)
    with series.passing_over(name, "read", also=msgspec.DecodeError):
        try:
            file = msgspec.json.decode(small_file(place), type=_File)
        except FileNotFoundError:
            return if_absent
        found = msgspec.json.decode(file.record, type=Record if file.version == _VERSION else dict)
        if xxhash.xxh3_64_hexdigest(msgspec.json.encode(found)) != file.xxh3:
            raise msgspec.DecodeError("it does not match its checksum")
        if not isinstance(found, Record):
            raise UnsupportedError(f"{place.name} has version {file.version}. Upgrade warmstart to read this run.")
        return found
    return LOST


def standing_of(series: Series) -> Standing:
    record = read_record(series)
    while True:
        standing = _standing_by(series, record)
        record, before = read_record(series), record
        if record == before:
            return standing


def _standing_by(series: Series, record: Record) -> Standing:
    tip = highest_own(series)
    if record.mark is None:
        # A release that counts the tensors which are not finite also records each fork before it makes one.
        is_plain = tip is None or (tip.not_finite is not None and record != LOST)
        return Standing(History([tip] if tip else []), is_plain=True) if is_plain else _by_descent(series, record)
    mark = record.mark.summary()
    is_put_back = tip is not None and tip.turn < mark.turn and tip.save > mark.save and tip.is_related_to(mark)
    if not record.is_tidy or is_put_back:
        return _by_descent(series, record)
    return Standing(History([tip.in_turn_of(mark)] if tip else [], [mark]), is_plain=True)


def highest_own(series: Series) -> Summary | None:
    while True:  # a step is pruned only after a later one has come
        entries = series.named()
        tip = next((each for each in map(series.summary_of, reversed(entries)) if each and each.is_own), None)
        if tip is not None or series.named() == entries:
            return tip


def _by_descent(series: Series, record: Record) -> Standing:
    own = [each for each in series.summaries(entry.step for entry in series.having(COMMITTED)).values() if each.is_own]
    if record.mark is not None:
        mark = max([record.mark.summary(), *own], key=lambda each: each.turn)  # a step may know better
        if not any(each.belongs_with(mark) for each in own):  # a job may have begun afresh where only the mark was left
            mark = max((each for each in own if each.turn == mark.turn), key=lambda each: each.step, default=mark)
        tip = max((each for each in own if each.belongs_with(mark)), key=lambda each: each.step, default=None)
        tips = [] if tip is None else [tip.in_turn_of(mark)]
        strays = [each for each in own if not all(map(each.belongs_with, [mark, *tips]))]
        return Standing(History(tips, [mark]), frozenset(each.step for each in strays))
    if not own:
        return Standing(History())
    # The folder is an earlier release's, or was put together by hand. A job of that release may have gone on from
    # the highest step after all, so that is left behind only by a fork that is later than it.
    highest, latest = max(own, key=lambda each: each.step), max(own, key=lambda each: (each.turn, each.step))
    tip = latest if highest.time <= latest.turn and highest.is_related_to(latest) else highest
    strays = [each for each in own if each.is_related_to(tip) and not each.belongs_with(tip)]
    return Standing(History([tip]), frozenset(each.step for each in strays))


def strays_in(series: Series) -> frozenset[int]:
    return standing_of(series).strays if series.kind is RUN else _strays_by_logs(series)


def _strays_by_logs(series: Series) -> frozenset[int]:
    """An earlier release's Trainer that went back set aside only the checkpoints that it saved over.

    A later one that went on from such a checkpoint, and not from the one that has taken its place, was abandoned.
    """
    aside = series.set_aside_entries() if series.kind is TRANSFORMERS else []
    replaced = [entry for entry in aside if entry.name.startswith("superseded-")]
    places = {entry.step: series.root.child(entry.name) for entry in series.named()} if replaced else {}
    descends, strays = series.kind.descends, set[int]()
    for old in [entry for entry in replaced if entry.step in places]:
        for step in places.keys() - strays:
            if step > old.step and descends(places[step], places[old.step]) is False:
                strays |= {step} if descends(places[step], series.root.child(old.name)) else set()
    return frozenset(strays)


def live_entries(series: Series, *statuses: str) -> list[Entry]:
    """List the entries of the head's history, as they were at one moment. By default, those that are committed."""
    while True:
        record = read_record(series) if series.kind is RUN else None
        entries = series.having(*statuses or [COMMITTED])
        strays = _strays_by_logs(series) if record is None else _standing_by(series, record).strays
        if record is None or read_record(series) == record:
            return [entry for entry in entries if entry.step not in strays]


def head_entry(series: Series, listed: Mapping[str, Listed] | None = None) -> Entry | None:
    """Give the entry that a resume would try first."""
    if series.kind is not RUN:
        return max(live_entries(series), default=None) if _strays_by_logs(series) else series.newest_entry(listed)
    is_alone = listed is not None and RECORD_NAME not in listed and len(series.named(listed)) == 1
    if is_alone or _standing_by(series, read_record(series)).is_plain:
        return series.newest_entry(listed)
    return max(live_entries(series, COMMITTED, UNREADABLE), default=None)
