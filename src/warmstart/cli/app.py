"""The list of commands. On argparse, because richer libraries take as long to start as `inspect` to run."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

import warmstart as ws
from warmstart.cli import check, diff, editing, history, housekeeping, inspect, listing, output, status, verify
from warmstart.memory import core

_COMMANDS = [
    inspect.COMMAND,
    verify.COMMAND,
    diff.COMMAND,
    history.COMMAND,
    listing.COMMAND,
    status.COMMAND,
    editing.EXPORT,
    editing.CONVERT,
    editing.AVERAGE,
    housekeeping.PRUNE,
    housekeeping.CP,
    check.COMMAND,
]
_KILLED_BY_SIGINT, _KILLED_BY_SIGPIPE = 130, 141  # as a shell reports them


class _Formatter(argparse.HelpFormatter):
    """Wraps each line of a description by itself, and keeps its indent."""

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        fill = super()._fill_text
        return "\n".join(fill(line, width, indent + "  " * line.startswith(" ")) for line in text.splitlines())


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "warmstart",
        description="Look into, verify, compare, export, edit, copy and prune checkpoints, without running their code. "
        "Check that a training script resumes exactly.",
        epilog="For a command's options and examples, run: warmstart COMMAND --help\n"
        "Exit status: 0 for success, 1 for damaged, different or not finite, 2 for usage, unreadable input, or a "
        "check that cannot tell.",
        formatter_class=_Formatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"warmstart {ws.__version__} ({core.description()})")
    parser.set_defaults(command=None)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for command in _COMMANDS:
        about = " ".join((command.run.__doc__ or "").split())
        examples = "".join(f"\n  warmstart {command.name} {example}" for example in command.examples)
        own = commands.add_parser(
            command.name,
            help=about.partition(". ")[0].rstrip(".") + ".",
            description=about,
            epilog=f"examples:{examples}",
            formatter_class=_Formatter,
            allow_abbrev=False,
        )
        own.set_defaults(command=command)
        command.add_options(own)
        own.add_argument("--json", action="store_true", help="print JSON")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    if args.command is None:
        parser.print_help()
        sys.exit(0)
    try:
        with output.reporting(args.json) as args.warnings:
            code = args.command.run(args)
            sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = _KILLED_BY_SIGPIPE
    except KeyboardInterrupt:
        code = _KILLED_BY_SIGINT
    sys.exit(code)
