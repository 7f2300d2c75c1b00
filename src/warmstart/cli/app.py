"""The commands and their options. On argparse, because richer libraries take as long to start as `inspect` to run."""

from __future__ import annotations

import argparse
import os
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

import warmstart as ws
from warmstart.cli import diff, feeds, housekeeping, inspect, output, runs, trainers
from warmstart.cli.view import match_wrappers, views
from warmstart.errors import warn
from warmstart.memory import core

_SOURCE = "a file, a folder, a run, a feed, a URL such as s3://bucket/key or hf://org/model, or - for stdin"


def _inspect(args: argparse.Namespace) -> int:
    """Show a checkpoint's tensors, ties and totals. For a run, show its newest step."""
    path = runs.newest(args.path)
    with ws.open(output.source(path)) as checkpoint:
        found = inspect.report(views([checkpoint], args.at, args.select)[0], args.stats)
    output.emit(found) if args.json else inspect.show(output.shown(path), found)
    return 0


def _verify(args: argparse.Namespace) -> int:
    """Read every byte against its checksum. For a run or a feed, check every step or version."""
    if runs.folders(args.path) or feeds.is_feed(args.path):
        return _ls(args)
    if trainers.is_checkpoint(args.path):
        return _verify_trainers(args)
    if trainers.has_checkpoints(args.path):
        if any(name.endswith(".safetensors") for name in os.listdir(args.path)):  # from save_model
            with ws.open(args.path) as weights:
                runs.verify(weights, "verifying")
        return _ls(args)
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
    if args.json:
        output.emit({"ok": True, "format": "trainer", "checksummed": is_checksummed, "files": count})
    elif is_checksummed:
        output.say(f"{args.path}: ok, {count} files match their checksums")
    else:
        output.say(
            f"{args.path}: {count} files are whole and readable, but a stock trainer's weights have no checksums"
        )
    return 0


def _diff(args: argparse.Namespace) -> int:
    """Compare two checkpoints of any formats: names, shapes, dtypes and values. For a run, take its newest step."""
    if not (args.atol >= 0 and args.rtol >= 0):
        raise ValueError("--atol and --rtol are numbers from 0 up")
    paths = runs.newest(args.first), runs.newest(args.second)
    with ws.open(output.source(paths[0])) as one, ws.open(output.source(paths[1])) as other:
        first, second = views([one, other], args.at, args.select)
        if args.at:
            match_wrappers(first, second)
        found = diff.report(first, second, args.atol, args.rtol)
    names = [output.shown(path) for path in paths]
    if args.json:
        output.emit({"paths": names, **found})
    else:
        if paths != (args.first, args.second):
            output.say(" against ".join(names))
        diff.show(names[0], names[1], found)
    return 0 if found["same"] else output.DIFFERENT


def _convert(args: argparse.Namespace) -> int:
    """Stream a checkpoint into another format. For a run, take its newest step."""
    options = {
        name: getattr(args, name)
        for name in ("format", "at", "select", "dtype", "keep_wrappers", "compress", "shard_bytes")
    }
    source, target = runs.newest(args.source), sys.stdout.buffer if args.target == "-" else args.target
    with output.progress("converting") as advance:
        ws.convert(output.source(source), target, progress=advance, **options)
    if args.target != "-":
        source = output.shown(source)
        report = {"ok": True, "source": source, "target": target, "warnings": args.warnings}
        output.emit(report) if args.json else output.say(f"wrote {target} from {source}")
    return 0


def _ls(args: argparse.Namespace) -> int:
    """List a run's steps, or a feed's versions, with time, size, new bytes, health and metrics."""
    mirror, quick = getattr(args, "mirror", None), getattr(args, "quick", False)
    if feeds.is_feed(args.path):
        return _show(feeds.report(args.path, quick=quick), args.json)
    if not runs.folders(args.path) and trainers.has_checkpoints(args.path):
        return _show(trainers.report(args.path, quick=quick), args.json)
    if not runs.folders(args.path) and not (mirror and runs.folders(mirror)):
        if "://" not in args.path:
            os.stat(args.path)
        raise ws.FormatError(
            f"{output.shown(args.path)} is not a run of warmstart's: it has no step folders. Use inspect."
        )
    if mirror is not None and not runs.folders(mirror):
        warn(f"the mirror {output.shown(mirror)} has no steps, or is not there.")
    rows = runs.report(args.path, quick=quick) if mirror is None else runs.report_both(args.path, mirror, quick=quick)
    return _show(rows, args.json)


def _show(rows: list[dict[str, Any]], as_json: bool) -> int:
    output.emit({"ok": not runs.exit_code(rows), "steps": rows}) if as_json else runs.show(rows)
    return runs.exit_code(rows)


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", text.lower())
    if match is None:
        raise argparse.ArgumentTypeError(f"write a size such as 5GB, 500MiB or 1000000, not {text!r}")
    return round(float(match[1]) * int((1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ")))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "warmstart",
        description="Look into, check, compare, convert, copy and prune checkpoints, without running their code.",
        epilog="Exit status: 0 for success, 1 for damaged or different, 2 for usage or unreadable input.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"warmstart {ws.__version__} ({core.description()})")
    commands = parser.add_subparsers(required=True)

    def command(action: Callable[[argparse.Namespace], int], **operands: str) -> Callable[..., object]:
        about = action.__doc__
        sub = commands.add_parser(action.__name__.lstrip("_"), help=about, description=about, allow_abbrev=False)
        sub.set_defaults(action=action)
        for name, meaning in operands.items():
            sub.add_argument(name, help=meaning)
        sub.add_argument("--json", action="store_true", help="print JSON")
        return sub.add_argument

    def narrow(option: Callable[..., object]) -> None:
        option("--at", help="take only this branch, such as model")
        option("--select", action="append", help="keep the names that match this glob; repeatable")

    narrow(option := command(_inspect, path=_SOURCE))
    option("--stats", action="store_true", help="read the data: min, max, mean, NaNs and infinities")
    command(_verify, path=_SOURCE)
    narrow(option := command(_diff, first=_SOURCE, second=_SOURCE))
    option("--atol", type=float, default=0.0, help="absolute tolerance")
    option("--rtol", type=float, default=0.0, help="tolerance relative to the second's values")
    narrow(option := command(_convert, source=_SOURCE, target="a file, a folder/ or - for stdout"))
    option("--format", help="warmstart, safetensors, torch or npz; by default the suffix chooses")
    option("--dtype", help="round floating tensors to this, such as bfloat16")
    option("--keep-wrappers", action="store_true", help="with --at, keep names such as _orig_mod. and DDP's module.")
    option("--compress", action="store_true", help="compress losslessly")
    option("--shard-bytes", type=_size, help="write a folder of shards of this size, such as 5GB")
    option = command(_ls, path="a run's folder or URL")
    option("--quick", action="store_true", help="read the indexes alone, and not the data")
    option("--mirror", help="also list the run's mirror, a folder or URL")
    housekeeping.add_prune_options(command(housekeeping.prune, path="a run's folder or URL"))
    command(housekeeping.cp, source="a file, a folder, a run or a URL", target="the copy's path or URL")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    try:
        with output.reporting(args.json) as args.warnings:
            status = args.action(args)
            sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`: end as a program that SIGPIPE killed would
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 141
    except KeyboardInterrupt:
        status = 130
    sys.exit(status)
