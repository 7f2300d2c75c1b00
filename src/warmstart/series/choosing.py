"""Decides which checkpoint a series stands for. Recorded steps decide, so a copy opens as its original does."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence

from warmstart import keep
from warmstart.core.index import Index
from warmstart.engine.digests import has_weights_of
from warmstart.errors import FormatError, listing, printable
from warmstart.formats import model_files
from warmstart.formats.contracts import FolderListing, listing_of
from warmstart.formats.model_files import USUAL_NAMES
from warmstart.series import head, kinds, memory_folder, recorded
from warmstart.series.kinds import COMMITTED, UNREADABLE
from warmstart.series.names import CHECKSUMS, SAVED_AT_STEP
from warmstart.series.series import Entry, Series, series_in
from warmstart.series.weights import OpenedEntry, model_file_among, several
from warmstart.stores import locate, underway
from warmstart.stores.paths import ReadablePath


def series_at(location: object, *, may_guess: bool = False) -> Series | None:
    place = locate.readable_of(location)
    underway.settle(place)
    if place is None or not place.can_list or not place.is_folder():
        return None
    return series_in(listing_of(place), may_guess=may_guess)


def choose(series: Series, step: int | None = None, best: str | None = None, mode: keep.Mode = "min") -> Entry:
    """Give the checkpoint of a step, or the best by a metric, or else what the series' folder stands for."""
    if step is None and best is None:
        return standing_for(series, listing_of(series.root))
    entries = head.live_entries(series)
    if best is not None:
        metrics = {entry: summary.scores() for entry in entries if (summary := series.summary_of(entry))}
        entries = [entry for entry in metrics if best in metrics[entry]]
        winners = keep.best(best, 1, mode).kept({at: metrics[entry] for at, entry in enumerate(entries)})
        if not winners:
            names = listing(sorted({name for each in metrics.values() for name in each})) or "none"
            raise ValueError(f"{series.root.name} has no number for {printable(best)!r}. Its metrics are: {names}.")
        return entries[min(winners)]
    if not (found := [entry for entry in entries if entry.step == step]):
        steps = listing(dict.fromkeys(entry.step for entry in reversed(entries))) or "none"
        raise ValueError(f"{series.root.name} has no step {step}. Newest first, it has: {steps}.{_in_memory(series)}")
    return _one_of(series, found)


def _in_memory(series: Series) -> str:
    if series.kind is not kinds.RUN or (folder := memory_folder.folder_for(series.root)) is None:
        return ""
    steps = listing(record.heading.summary.step for record in folder.indexes())
    return f" Only a Run's resume or rollback reads its snapshots in memory: {steps}." if steps else ""


def one_for_each_step(series: Series, entries: Sequence[Entry]) -> list[Entry]:
    _check_one_family(series, entries)
    return [_one_of(series, list(each)) for _, each in itertools.groupby(entries, lambda entry: entry.step)]


def _one_of(series: Series, entries: list[Entry]) -> Entry:
    """Lightning writes last.ckpt straight after the other file of its step."""
    first, *others = [entry for entry in entries if entry.name != "last.ckpt"] or entries
    if not all(_has_weights_of(series, first.name, other.name) for other in others):
        names = [entry.name for entry in entries]
        raise several(listing_of(series.root), names, f"different checkpoints of step {first.step}")
    return first


def _check_one_family(series: Series, entries: Sequence[Entry]) -> None:
    if len(newest := {entry.family: entry.name for entry in entries}) > 1:
        raise several(listing_of(series.root), list(newest.values()), "steps of several names, whose newest are")


def standing_for(series: Series, folder: FolderListing) -> Entry:
    """A step of -1 is not known."""
    exports, newest = exports_in(series, folder), _newest(series, folder)
    if newest is None:
        if (export := model_file_among(folder, exports)) is None:
            held = listing(folder.entries)
            raise FormatError(f"{folder.name} has no committed step yet. It holds: {held}.{_in_memory(series)}")
        return Entry(-1, export)
    if exports and folder.place.path.startswith("hf://"):  # which is a model's folder, whatever else was pushed
        return Entry(-1, exports[0])
    if not exports:
        _check_was_not_run_again(series, folder, newest)
    stands = {export: _is_as_new(series, export, newest) for export in exports}
    if unplaced := [export for export in exports if stands[export] is None]:
        raise several(folder, [*unplaced, newest.name], "different weights, and nothing records which are the later")
    return next((Entry(-1, export) for export in exports if stands[export]), newest)


def _check_was_not_run_again(series: Series, folder: FolderListing, newest: Entry) -> None:
    """The stock Trainer saves over an earlier training's checkpoints, and leaves those that it has not come to."""
    place = series.root.child(newest.name)
    if series.kind is not kinds.TRANSFORMERS or place.child(CHECKSUMS).is_file():
        return
    interval = recorded.trainer_interval(place)
    earlier = [entry for entry in series.named(folder.entries) if entry < newest]
    for entry in [entry for entry in reversed(earlier) if interval and entry.step % interval == 0]:
        if series.kind.descends(place, series.root.child(entry.name)) is False:
            raise several(folder, [entry.name, newest.name], "checkpoints of two trainings, whose last are")


def _newest(series: Series, folder: FolderListing) -> Entry | None:
    if series.kind.is_ours:
        return head.head_entry(series, folder.entries)
    if (tag := recorded.latest(folder)) is not None:
        return next((entry for entry in series.named(folder.entries) if entry.name == tag), Entry(-1, tag))
    entries = head.live_entries(series, COMMITTED, UNREADABLE)
    last = {text for name, text in recorded.pointers(folder).items() if not name.startswith("best")}
    entries = [entry for entry in entries if last & {entry.name, str(entry.step)}] or entries
    _check_one_family(series, entries)
    return _one_of(series, [each for each in entries if each.step == entries[-1].step]) if entries else None


def exports_in(series: Series, folder: FolderListing) -> list[str]:
    """Name the weights that lie beside a series' entries."""
    usual = [name for name in USUAL_NAMES if name in folder.entries and not folder.entries[name].is_folder]
    if usual or series.kind.is_ours:
        return usual[:1]
    entries = {entry.name for entry in [*series.named(folder.entries), *series.set_aside_entries(folder.entries)]}
    files = [name for name in folder.files if name not in entries]
    if series.kind in (kinds.NUMBERED, kinds.MERELY_NUMBERED):
        return [name for name in files if name.endswith(model_files.MODEL_SUFFIXES)]
    return [name for name in files if name.endswith(".safetensors")]


def _is_as_new(series: Series, export: str, newest: Entry) -> bool | None:
    """Tell whether an export is at least as new as the newest entry, by what both record or by its weights."""
    root, place = series.root, series.root.child(newest.name)
    with contextlib.suppress(FormatError), OpenedEntry(root.child(export)) as index:
        if (text := index.metadata.get(SAVED_AT_STEP, "")).isdecimal():
            return int(text) >= newest.step
        is_the_model = export in USUAL_NAMES or export.startswith("model.")
        if is_the_model and series.kind is kinds.NUMBERED and not _shares_a_name(place, index):
            return True  # what is numbered is something else, such as samples
        if (step := recorded.global_step(index)) is not None:
            with OpenedEntry(place) as other:
                if (newest_step := recorded.global_step(other)) is not None:
                    return step > newest_step
    step, newest_step = recorded.trainer_step(root), recorded.trainer_step(place)
    if export in USUAL_NAMES and step is not None and newest_step is not None:
        return step >= newest_step or (None if series.kind.descends(place, root) is False else False)
    if _has_weights_of(series, newest.name, export):
        return export in USUAL_NAMES
    for entry in reversed([each for each in series.having(COMMITTED) if each != newest]):
        if _has_weights_of(series, entry.name, export):
            if entry.name in series.kind.best(place):  # as load_best_model_at_end exports
                return True
            # In another tool's folder, a later step may be left from a training that was given up.
            is_outdated = (
                series.kind.is_ours or export not in USUAL_NAMES or series.kind.descends(place, root.child(entry.name))
            )
            return False if is_outdated else None
    return None


def _shares_a_name(place: ReadablePath, export: Index) -> bool:
    """Go by the names' last parts, which wrappers and branches leave alone."""
    with contextlib.suppress(FormatError), OpenedEntry(place) as index:
        ours, theirs = ({name.rpartition(".")[2] for name in each.tensors} for each in (index, export))
        return bool(ours & theirs)
    return True


def _has_weights_of(series: Series, name: str, other: str) -> bool:
    one, another = series.root.child(name), series.root.child(other)
    with contextlib.suppress(FileNotFoundError, FormatError), OpenedEntry(one) as index, OpenedEntry(another) as export:
        # Two of Lightning's callbacks that save at one step differ in their own scores.
        export.tensors = {name: each for name, each in export.tensors.items() if not name.startswith("callbacks.")}
        return has_weights_of(index, export)
    return False


def step_by_name(location: object) -> int:
    """Give the step that a checkpoint has in the series around it, or 0."""
    place = locate.readable_of(location)
    with contextlib.suppress(OSError):
        if place is not None and place.can_list and (series := series_in(listing_of(place.parent()))) is not None:
            return next((entry.step for entry in series.named() if entry.name == place.base_name), 0)
    return 0


def newest_step_in(folder: ReadablePath) -> int | None:
    if (series := series_in(listing_of(folder))) is None:
        return None
    underway.settle(folder)
    newest = head.head_entry(series)
    return None if newest is None else newest.step
