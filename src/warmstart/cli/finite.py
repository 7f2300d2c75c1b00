"""`warmstart verify --finite`."""

from __future__ import annotations

import argparse
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

import warmstart as ws
from warmstart.cli import listing, output, sources
from warmstart.cli.listing import Row
from warmstart.series import health, verifying
from warmstart.series.health import Health
from warmstart.series.kinds import COMMITTED, FEED, UNREADABLE
from warmstart.series.series import Series
from warmstart.stores import locate

if TYPE_CHECKING:
    from warmstart.diagnosis.finite import Verdict

Counts = Mapping[str, Mapping[str, int]]  # each tensor's numbers of "nan" and "inf"

_MOST_SHOWN = 20


def of_checkpoint(path: str, args: argparse.Namespace) -> int:
    verdict = _check(path, args)
    path = verdict.name  # which may be the newest of several
    found = _counts_of(verdict)
    if args.json:
        output.emit(
            {"ok": not found, "format": verdict.format, "checksummed": verdict.checksummed, "not_finite": found}
        )
    elif found:
        output.say(
            f"{path}: NaN or infinity in {len(found):,} of {output.counted(verdict.floating, 'floating tensor')}"
        )
        show_counts(found, len(found))
    else:
        sums = "its checksums match" if verdict.checksummed else "it is readable but has no checksums"
        finite = output.counted(verdict.floating - verdict.rightly_infinite, "floating tensor")
        output.say(f"{path}: ok, {sums}, and all values of {finite} are finite")
        if verdict.rightly_infinite:
            output.say(f"Scores, settings and limits that are rightly infinite: {verdict.rightly_infinite:,} more")
    return output.DIFFERENT if found else 0


def of_series(series: Series, args: argparse.Namespace) -> int:
    """Each is verified as it is looked through. A version in full may also have a delta, which that would not read."""
    listed = health.with_the_rest(series, listing.survey(series, quick=series.kind is not FEED), reads_data=False)
    listed = [each for each in listed if not each.entry.name.endswith(".pkl")]
    found = [row for each in listed if (row := _look_through(series, each, args))]
    bad = [row for row in found if row.get("not_finite")]
    status = listing.exit_code(found)
    if args.json:
        output.emit({"ok": not status, "first_not_finite": bad[0]["step"] if bad else None, "steps": found})
        return status
    listing.show(found)
    if bad:
        _show_first("NaN or infinity", bad[0])
    # A mask that is infinite by design would hide where the trouble begins.
    with_nan = [row for row in bad if any(count["nan"] for count in row["not_finite"].values())]
    if with_nan and with_nan[0] is not bad[0]:
        _show_first("NaN", with_nan[0])
    return status


def show_counts(found: Counts, most: int = _MOST_SHOWN) -> None:
    lines = [[f"  {name}", f"{count['nan']:,}", f"{count['inf']:,}"] for name, count in found.items()]
    output.table([["", "NaN", "inf"], *lines[:most]], right=(1, 2))
    if len(lines) > most:
        output.say(f"  ... and {len(lines) - most:,} more (--json lists all)")


def _show_first(what: str, row: Row) -> None:
    output.say()
    output.say(f"The first with {what} is {row['name']}, in {output.counted(len(row['not_finite']), 'tensor')}:")
    show_counts(row["not_finite"])


def _look_through(series: Series, found: Health, args: argparse.Namespace) -> Row | None:
    """None: it has been pruned meanwhile."""
    if found.health == health.NODES_PART:
        found.health, found.message = (UNREADABLE, "this node has only a part of it. Look through the mirror's copy.")
    if found.health not in (health.OK, health.UNCHECKED):
        return listing.row_of(found)
    try:
        counts = _counts_of(
            _check(args.path if found.entry.name == "." else sources.inside(args.path, found.entry.name), args)
        )
    except (ws.Error, OSError) as error:
        found.note_failure(error)
        return listing.row_of(found) if series.status_of(found.entry.name) == COMMITTED else None
    found.health = listing.NOT_FINITE if counts else health.OK
    return {**listing.row_of(found), "not_finite": counts}


def _counts_of(verdict: Verdict) -> dict[str, dict[str, int]]:
    return {name: count._asdict() for name, count in verdict.found.items()}


def _check(path: str, args: argparse.Namespace) -> Verdict:
    """A trainer's checkpoint is several files, unless a part of its weights is asked for."""
    from warmstart.diagnosis import finite

    with output.progress(os.path.basename(output.shown(path))) as advance:
        place = locate.readable_of(output.source(path))
        if (bundle := None if place is None else verifying.bundle_at(place)) is not None:
            verifying.verify(path, advance)
        if bundle is None or args.at or args.select:
            return finite.check(output.source(path), args.at, args.select, args.exclude, advance)
        parts = [name for name in verifying.parts_of(bundle) if not name.endswith(".pkl")]
        verdicts = {name: finite.check(sources.inside(path, name), None, None, args.exclude, advance) for name in parts}
    if not any(each.floating for each in verdicts.values()):
        raise ws.FormatError(
            f"{path} has no file of floating tensors directly in it. Name its weights' file or folder."
        )
    found = {f"{file}: {name}": count for file, each in verdicts.items() for name, count in each.found.items()}
    is_checksummed = all(each.checksummed for each in verdicts.values())
    floating = sum(each.floating for each in verdicts.values())
    rightly_infinite = sum(each.rightly_infinite for each in verdicts.values())
    return finite.Verdict(path, "trainer", is_checksummed, floating, found, rightly_infinite)
