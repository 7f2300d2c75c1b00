"""`warmstart verify`."""

from __future__ import annotations

import argparse

from warmstart.cli import finite, listing, options, output, sources
from warmstart.series import choosing, verifying
from warmstart.series.health import with_the_rest


def _run(args: argparse.Namespace) -> int:
    """Read every byte against its checksum. For a run or any other series, check every step."""
    if not args.finite and (args.at or args.select or args.exclude):
        raise ValueError("--at, --select and --exclude go with --finite. Every byte's checksum is checked anyway.")
    path = sources.chosen(args.path, args) if sources.is_choosing(args) or args.mode else args.path
    if (series := choosing.series_at(output.source(path), may_guess=True)) is None:
        return finite.of_checkpoint(path, args) if args.finite else _verify_checkpoint(path, args.json)
    if args.finite:
        return finite.of_series(series, args)
    found = with_the_rest(series, listing.survey(series, quick=False), reads_data=True)
    return listing.show(list(map(listing.row_of, found)), args.json)


def _verify_checkpoint(path: str, as_json: bool) -> int:
    with output.progress("verifying") as advance:
        found = verifying.verify(output.source(path), advance)
    shown = output.shown(path)
    if as_json:
        files = {"files": found.files} if found.files else {}
        output.emit({"ok": True, "format": found.format, "checksummed": found.checksummed, **files})
    elif found.checksummed:
        what = f"{found.files} files" if found.files else f"{found.tensors:,} tensors"
        output.say(f"{shown}: ok, {what} match their checksums")
    elif found.files:
        output.say(f"{shown}: {found.files} files are whole and readable, but some have no checksums to check")
    else:
        output.say(
            f"{shown}: whole and readable, but this {found.format} checkpoint has no checksums to check, so changed "
            "values would go unnoticed"
        )
    return 0


def _options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", help=options.SOURCE)
    parser.add_argument("--finite", action="store_true", help="also name the tensors that hold NaN or infinity")
    sources.add_choice(parser)
    options.add_narrowing(parser)


COMMAND = options.Command(
    "verify", _run, _options, ["model.safetensors", "runs/demo --finite", "model.pt --finite --exclude '*.mask'"]
)
