"""`warmstart prune` and `warmstart cp`."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import operator
import re
from datetime import timedelta

import warmstart as ws
from warmstart import log
from warmstart.cli import options, output, sources
from warmstart.cli.options import Command

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def _age(text: str) -> timedelta:
    match = re.fullmatch(r"(\d{1,8}(?:\.\d+)?) ?([smhdw])", text)
    if match is None:
        raise argparse.ArgumentTypeError(f"write an age such as 90m, 12h or 7d, not {text!r}")
    return timedelta(**{_UNITS[match[2]]: float(match[1])})


def _prune_options(parser: argparse.ArgumentParser) -> None:
    option = parser.add_argument
    option("path", help=options.SERIES)
    option("--last", "--keep-last", type=int, metavar="N", help="keep the newest N steps")
    option("--every", "--keep-every", type=int, action="append", metavar="N", help="keep the multiples of N")
    option("--within", "--keep-within", type=_age, metavar="AGE", help="keep the steps of the last 90m, 12h or 7d")
    option("--best", "--keep-best", metavar="METRIC", help="keep the step with the best value of this metric")
    sources.add_mode(parser)
    option("--top", type=int, metavar="N", help="with --best, keep this many steps")
    option("--dry-run", action="store_true", help="say what would go and why the rest stays, and remove nothing")


def _policy(args: argparse.Namespace, *, has_snapshots: bool) -> ws.keep.Policy:
    policies = [] if args.last is None else [ws.keep.last(args.last)]
    policies += [ws.keep.every(period) for period in args.every or ()]
    if args.within is not None:
        policies.append(ws.keep.within(args.within))
    if args.best is not None:
        policies.append(
            ws.keep.best(
                args.best, 1 if args.top is None else args.top, sources.mode_of(args, sources.series_at(args.path))
            )
        )
    elif args.mode is not None or args.top is not None:
        raise ValueError("--mode and --top go with --best. Nothing was removed.")
    if not policies and has_snapshots:
        return ws.keep.every(1)
    if not policies:
        raise ValueError("say which steps to keep, with --last, --every, --within or --best. Nothing was removed.")
    return functools.reduce(operator.or_, policies)


def _prune(args: argparse.Namespace) -> int:
    """Remove the steps of a run or any other series, except those that any of the policies keeps. The newest stays,
    as does what the folder's own tool records as its best or latest. A run's snapshots in this machine's memory are
    freed, and without a policy nothing else is."""
    from warmstart.series import memory_listing, pruning_outside

    in_memory = sources.run_in_memory(args.path)
    policy = _policy(args, has_snapshots=in_memory is not None)
    series = in_memory or sources.series_at(args.path)
    unsaved = in_memory and memory_listing.newest_unsaved(in_memory)
    pruned = pruning_outside.prune(series, policy, dry_run=args.dry_run)
    status = output.UNREADABLE if pruned.stuck else 0
    if args.json:
        steps = {
            "removed": sorted({each.step for each in pruned.removed}),
            "kept": sorted({each.step for each in pruned.kept}),
        }
        reasons = {entry.name: each for entry, each in pruned.kept.items()}
        report = {**steps, "reasons": reasons, "nbytes": sum(pruned.removed.values()), "warnings": args.warnings}
        output.emit({"ok": not pruned.stuck, "dry_run": args.dry_run, "memory_bytes": pruned.memory_bytes, **report})
        return status
    verb = "would remove" if args.dry_run else "removed"
    lines = {entry: f"{verb} {entry.name}" for entry in pruned.removed}
    if args.dry_run:
        lines |= {entry: f"would keep {entry.name}: {', '.join(each)}" for entry, each in pruned.kept.items()}
    for entry in sorted(lines):
        output.say(lines[entry])
    if pruned.memory_bytes:
        lost = f", with the only copy of step {unsaved}" if unsaved else ""
        output.say(f"{verb} {log.size(pruned.memory_bytes)} of snapshots from memory{lost}")
    count = len(pruned.removed)
    output.say(f"{output.shown(args.path)}: {verb} {count} of {count + len(pruned.kept)} steps")
    return status


def _cp_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="a file, a folder, a run or a URL")
    parser.add_argument("target", help="the copy's path or URL")
    sources.add_choice(parser)


def _cp(args: argparse.Namespace) -> int:
    """Copy a checkpoint or a whole run as it is, and verify the copy. Run it again to go on where it stopped."""
    from warmstart.series import copying

    source = sources.chosen(args.source, args) if sources.is_choosing(args) or args.mode else args.source
    counts: list[int] = []
    with output.progress("copying") as show:

        def advance(nbytes: int) -> None:
            counts.append(nbytes)
            if show is not None:
                show(sum(counts), None)

        copied = copying.copy(source, args.target, advance)
    if args.json:
        report = {"source": output.shown(source), **dataclasses.asdict(copied)}
        output.emit({"ok": True, **report, "warnings": args.warnings})
        return 0
    for path in copied.left_out:
        output.say(f"left out {path}, which is unfinished, of another history, or no file")
    steps = f"{len(copied.steps)} steps, " if copied.steps else ""
    sizes = f"{log.size(copied.sent_bytes)} sent, {log.size(copied.reused_bytes)} there already"
    output.say(f"copied {output.shown(source)} to {copied.target}: {steps}{sizes}")
    return 0


PRUNE = Command("prune", _prune, _prune_options, ["runs/demo --last 3 --dry-run", "runs/demo --every 1000 --best loss"])
CP = Command("cp", _cp, _cp_options, ["runs/demo s3://team/demo", "runs/demo/step-000500 keep/step-000500"])
