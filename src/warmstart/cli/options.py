"""What a command is, and the options that several of them share."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable
from dataclasses import dataclass

SOURCE = "a file, a folder, a run, a feed, a URL such as s3://bucket/key or hf://org/model, or - for stdin"
SERIES = "the folder or URL of a run, a feed, or another tool's numbered checkpoints"


@dataclass(frozen=True, slots=True)
class Command:
    """The docstring of `run`, which returns the exit status, is the command's help."""

    name: str
    run: Callable[[argparse.Namespace], int]
    add_options: Callable[[argparse.ArgumentParser], None]
    examples: list[str]


def add_narrowing(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--at", metavar="BRANCH", help="take only this branch, such as model")
    parser.add_argument("--select", action="append", metavar="GLOB", help="keep the names that match; repeatable")
    parser.add_argument("--exclude", action="append", metavar="GLOB", help="drop the names and branches that match")


def count(text: str) -> int:
    if not re.fullmatch(r"0*[1-9][0-9]{0,17}", text):
        raise argparse.ArgumentTypeError(f"write a whole number from 1 up, not {text!r}")
    return int(text)


def size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", text.lower())
    if match is None:
        raise argparse.ArgumentTypeError(f"write a size such as 5GB, 500MiB or 1000000, not {text!r}")
    number, prefix, is_binary = match.groups()
    power = " kmgt".index(prefix or " ")
    return round(float(number) * int((1024 if is_binary else 1000) ** power))


def pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"write two parts with = between them, not {text!r}")
    return key, value


def mapping(pairs: list[tuple[str, str]] | None, option: str) -> dict[str, str] | None:
    found: dict[str, str] = {}
    for key, value in pairs or ():
        if found.setdefault(key, value) != value:
            raise ValueError(f"{option} has {key!r} twice. Give it once.")
    return found or None
