"""The commands and their options. On argparse, because richer libraries take as long to start as `inspect` to run."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable, Sequence

import warmstart as ws
from warmstart.cli import diff, inspect, output, runs

_SOURCE = "a file, a folder, a URL such as s3://bucket/key, or - for stdin"


def _inspect(args: argparse.Namespace) -> int:
    """Show a checkpoint's tensors, ties and totals. For a run, show its newest step."""
    path = args.path
    if runs.folders(path) and (steps := ws.Run(path).steps()):
        path = ws.Run(path).path(steps[-1])
    with ws.open(output.source(path)) as checkpoint:
        found = inspect.report(checkpoint, args.stats)
    output.emit(found) if args.json else inspect.show(path, found)
    return 0


def _verify(args: argparse.Namespace) -> int:
    """Read every byte against its checksum. For a run, check every step."""
    if runs.folders(args.path):
        return _ls(args)
    with ws.open(output.source(args.path)) as checkpoint:
        runs.verify(checkpoint, "verifying")
    if args.json:
        output.emit({"ok": True, "format": checkpoint.format, "checksummed": checkpoint.checksummed})
    elif checkpoint.checksummed:
        output.say(f"{args.path}: ok, {len(checkpoint.tensors):,} tensors match their checksums")
    else:
        output.say(
            f"{args.path}: whole and readable, but this {checkpoint.format} checkpoint has no checksums to check, "
            "so changed values would go unnoticed"
        )
    return 0


def _diff(args: argparse.Namespace) -> int:
    """Compare two checkpoints of any formats: names, shapes, dtypes and values."""
    if not (args.atol >= 0 and args.rtol >= 0):
        raise ValueError("--atol and --rtol are numbers from 0 up")
    with ws.open(output.source(args.first)) as first, ws.open(output.source(args.second)) as second:
        found = diff.report(first, second, args.atol, args.rtol)
    output.emit(found) if args.json else diff.show(args.first, args.second, found)
    return 0 if found["same"] else output.DIFFERENT


def _convert(args: argparse.Namespace) -> int:
    """Stream a checkpoint into another format."""
    options = {name: getattr(args, name) for name in ("format", "at", "select", "dtype", "compress", "shard_bytes")}
    target = sys.stdout.buffer if args.target == "-" else args.target
    with output.progress("converting") as advance:
        ws.convert(output.source(args.source), target, progress=advance, **options)
    if args.target != "-":
        report = {"ok": True, "target": target, "warnings": args.warnings}
        output.emit(report) if args.json else output.say(f"wrote {target}")
    return 0


def _ls(args: argparse.Namespace) -> int:
    """List a run's steps with time, size, new bytes, health and metrics."""
    if not runs.folders(args.path):
        raise ws.FormatError(f"{args.path} is not a run: it has no step folders. For one checkpoint, use inspect.")
    rows = runs.report(args.path, quick=getattr(args, "quick", False))
    output.emit({"ok": not runs.exit_code(rows), "steps": rows}) if args.json else runs.show(rows)
    return runs.exit_code(rows)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "warmstart",
        description="Look into, check, compare and convert checkpoints, without running their code.",
        epilog="Exit status: 0 for success, 1 for damaged or different, 2 for usage or unreadable input.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"warmstart {ws.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(action: Callable[[argparse.Namespace], int], **operands: str) -> Callable[..., object]:
        about = action.__doc__
        sub = commands.add_parser(action.__name__[1:], help=about, description=about, allow_abbrev=False)
        sub.set_defaults(action=action)
        for name, meaning in operands.items():
            sub.add_argument(name, help=meaning)
        sub.add_argument("--json", action="store_true", help="print JSON")
        return sub.add_argument

    option = command(_inspect, path=_SOURCE)
    option("--stats", action="store_true", help="read the data: min, max, mean, NaNs and infinities")
    command(_verify, path=_SOURCE)
    option = command(_diff, first=_SOURCE, second=_SOURCE)
    option("--atol", type=float, default=0.0, help="absolute tolerance")
    option("--rtol", type=float, default=0.0, help="tolerance relative to the second's values")
    option = command(_convert, source=_SOURCE, target="where to write, or - for stdout")
    option("--format", help="warmstart, safetensors, torch or npz; by default the suffix chooses")
    option("--at", help="take only this branch, such as model")
    option("--select", action="append", help="keep the names that match this glob; repeatable")
    option("--dtype", help="round floating tensors to this, such as bfloat16")
    option("--compress", action="store_true", help="compress losslessly")
    option("--shard-bytes", type=int, help="write a folder of shards of this size")
    option = command(_ls, path="a run's folder or URL")
    option("--quick", action="store_true", help="read the indexes alone, and not the data")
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
