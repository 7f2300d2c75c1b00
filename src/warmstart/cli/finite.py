"""`warmstart verify --finite`."""

from __future__ import annotations

import argparse
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

import warmstart as ws
from warmstart.cli import feeds, listing, output, rows, runs, trainers
from warmstart.cli.rows import Row

if TYPE_CHECKING:
    from warmstart.diagnosis.finite import Verdict

Counts = Mapping[str, Mapping[str, int]]  # each tensor's numbers of "nan" and "inf"

_MOST_SHOWN = 20


def of_checkpoint(args: argparse.Namespace) -> int:
    verdict = _check(args.path, args)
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
        output.say(
            f"{path}: ok, {sums}, and all values of {output.counted(verdict.floating, 'floating tensor')} are finite"
        )
    return output.DIFFERENT if found else 0


def of_series(args: argparse.Namespace, *, has_own_weights: bool = False) -> int:
    """A run's steps are verified as they are looked through. A feed or a trainer has more to verify than tensors."""
    has_more = feeds.is_feed(args.path) or trainers.has_checkpoints(args.path)
    listed = listing.report(args.path, quick=not has_more)
    if has_own_weights:
        listed.append(Row(name=".", step=max((row["step"] for row in listed), default=0), health="unchecked"))
    found = [row for row in listed if _look_through(row, args)]
    bad = [row for row in found if row.get("not_finite")]
    status = rows.exit_code(found)
    if args.json:
        output.emit({"ok": not status, "first_not_finite": bad[0]["step"] if bad else None, "steps": found})
        return status
    rows.show(found)
    if bad:
        _show_first("NaN or infinity", bad[0])
    # A mask or a minimum that is infinite by design would hide where the trouble begins.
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


def _look_through(row: Row, args: argparse.Namespace) -> bool:
    """Add what is found to a row. False: its step has been pruned meanwhile."""
    if row["health"] == runs.NODES_PART:
        row["health"], row["message"] = "unreadable", "this node has only a part of it. Look through the mirror's copy."
    if row["health"] not in ("ok", "unchecked"):
        return True
    try:
        row["not_finite"] = _counts_of(_check(listing.path_of(args.path, row), args))
        row["health"] = rows.NOT_FINITE if row["not_finite"] else "ok"
    except (ws.Error, OSError) as error:
        rows.note_failure(row, error)
        return row["name"] in [each["name"] for each in listing.report(args.path, quick=True)]
    return True


def _counts_of(verdict: Verdict) -> dict[str, dict[str, int]]:
    return {name: count._asdict() for name, count in verdict.found.items()}


def _check(path: str, args: argparse.Namespace) -> Verdict:
    """A trainer's checkpoint is several files, unless a part of its weights is asked for."""
    from warmstart.diagnosis import finite

    with output.progress(os.path.basename(output.shown(path))) as advance:
        if args.at or args.select or not trainers.is_checkpoint(path):
            return finite.check(output.source(path), args.at, args.select, args.exclude, advance)
        files = {os.path.basename(file): file for file in trainers.tensor_files(path)}
        verdicts = {name: finite.check(file, None, None, args.exclude, advance) for name, file in files.items()}
    if not any(each.floating for each in verdicts.values()):
        raise ws.FormatError(
            f"{path} has no file of floating tensors directly in it. Name its weights' file or folder."
        )
    found = {f"{file}: {name}": count for file, each in verdicts.items() for name, count in each.found.items()}
    is_checksummed = all(each.checksummed for each in verdicts.values())
    return finite.Verdict(path, "trainer", is_checksummed, sum(each.floating for each in verdicts.values()), found)
