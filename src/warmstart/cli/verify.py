"""`warmstart verify`."""

from __future__ import annotations

import argparse
import os

import warmstart as ws
from warmstart.cli import feeds, finite, listing, numbered, options, output, runs, trainers


def _run(args: argparse.Namespace) -> int:
    """Read every byte against its checksum. For a run or a feed, check every step or version."""
    if not args.finite and (args.at or args.select or args.exclude):
        raise ValueError("--at, --select and --exclude go with --finite. Every byte's checksum is checked anyway.")
    is_ours = bool(runs.folders(args.path)) or feeds.is_feed(args.path)
    if not is_ours and trainers.is_checkpoint(args.path):
        return _verify_trainers(args)
    if not is_ours and not trainers.has_checkpoints(args.path):
        if not args.finite:
            return _verify_checkpoint(args)
        return finite.of_series(args) if numbered.report(args.path) else finite.of_checkpoint(args)
    has_own_weights = not is_ours and any(name.endswith(".safetensors") for name in os.listdir(args.path))
    if args.finite:
        return finite.of_series(args, has_own_weights=has_own_weights)
    if has_own_weights:  # from a Trainer's save_model
        with ws.open(args.path) as weights:
            runs.verify(weights, "verifying")
    return listing.show(listing.report(args.path, quick=False), args.json)


def _verify_checkpoint(args: argparse.Namespace) -> int:
    with ws.open(output.source(args.path)) as checkpoint:
        runs.verify(checkpoint, "verifying")
    if args.json:
        output.emit({"ok": True, "format": checkpoint.format, "checksummed": checkpoint.checksummed})
    elif checkpoint.checksummed:
        output.say(f"{output.shown(args.path)}: ok, {len(checkpoint.tensors):,} tensors match their checksums")
    else:
        output.say(
            f"{output.shown(args.path)}: whole and readable, but this {checkpoint.format} checkpoint has no checksums "
            "to check, so changed values would go unnoticed"
        )
    return 0


def _verify_trainers(args: argparse.Namespace) -> int:
    count, is_checksummed = trainers.verify(args.path)
    if args.finite:
        return finite.of_checkpoint(args)
    if args.json:
        output.emit({"ok": True, "format": "trainer", "checksummed": is_checksummed, "files": count})
    elif is_checksummed:
        output.say(f"{args.path}: ok, {count} files match their checksums")
    else:
        output.say(
            f"{args.path}: {count} files are whole and readable, but a stock trainer's weights have no checksums"
        )
    return 0


def _options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", help=options.SOURCE)
    parser.add_argument("--finite", action="store_true", help="also name the tensors that hold NaN or infinity")
    options.add_narrowing(parser)


COMMAND = options.Command(
    "verify", _run, _options, ["model.safetensors", "runs/demo --finite", "model.pt --finite --exclude '*.mask'"]
)
