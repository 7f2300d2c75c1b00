"""`warmstart check`."""

from __future__ import annotations

import argparse
import itertools
import sys
from typing import TYPE_CHECKING

from warmstart.cli import options, output
from warmstart.errors import listing

if TYPE_CHECKING:
    from warmstart.checking.verdicts import Verdict

_WORDS = {True: "exact", False: "not exact", None: "cannot tell"}
_STATUSES = {True: 0, False: output.DIFFERENT, None: output.UNREADABLE}


def _run(args: argparse.Namespace) -> int:
    """Tell whether a training script resumes exactly. It runs a few steps twice unbroken and once resumed, and is
    ended there each time. Its Runs and trainers write to a scratch folder."""
    from warmstart.checking.check import check  # which the other commands need not wait for

    command = args.words[1:] if args.words[:1] == ["--"] else args.words
    if not command:
        raise ValueError("give the command that starts the script, as in: warmstart check -- python train.py")
    if args.steps == 1:
        raise ValueError("--steps is 2 or more, since a save comes between two steps")
    numbers = itertools.count(1)
    verdict = check(command, args.steps, lambda title: print(f"start {next(numbers)}: {title}", file=sys.stderr))
    _emit(verdict) if args.json else _show(verdict)
    return _STATUSES[verdict.is_exact]


def _emit(verdict: Verdict) -> None:
    fields = ("summary", "saved_at", "step", "ranks", "names", "causes", "notes", "output", "durations_s")
    output.emit({"exact": verdict.is_exact, **{name: getattr(verdict, name) for name in fields}})


def _show(verdict: Verdict) -> None:
    output.say(f"{_WORDS[verdict.is_exact]}: {verdict.summary}")
    for line in verdict.output.splitlines():
        output.say(f"  {line}")
    if verdict.names:
        output.say(f"differs: {listing(verdict.names)}")
    for cause in verdict.causes:
        output.say(f"likely cause: {cause}")
    for note in verdict.notes:
        output.say(f"note: {note}")


def _options(parser: argparse.ArgumentParser) -> None:
    parser.usage = "warmstart check [-h] [--steps N] [--json] -- COMMAND"
    parser.add_argument(
        "--steps",
        type=options.count,
        metavar="N",
        help="take this many steps, with the save near their middle; by default, a few once the weights change",
    )
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="COMMAND", help="what starts the script")


COMMAND = options.Command(
    "check", _run, _options, ["-- python train.py", "--steps 200 -- torchrun --nproc-per-node 2 train.py"]
)
