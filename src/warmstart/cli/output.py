"""What every command shares: safe text, JSON, progress and exit codes."""

from __future__ import annotations

import contextlib
import json
import math
import re
import shutil
import sys
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TextIO

import warmstart as ws
from warmstart.cli import layout
from warmstart.errors import printable

DIFFERENT, UNREADABLE = 1, 2
_LONGEST_LINE = 4000


def width_of(stream: TextIO) -> int | None:
    """Give a terminal's width. Anything else has none, so that a line stays whole for grep."""
    return shutil.get_terminal_size().columns if stream.isatty() else None


def can_show(text: str) -> bool:
    return _encodable(text) == text


def _encodable(text: str) -> str:
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def say(line: str = "") -> None:
    """Print one line. Names come from files, so nothing in it may act on the terminal."""
    for part in layout.wrapped(_encodable(printable(line, _LONGEST_LINE)), width_of(sys.stdout)):
        print(part)


def table(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> None:
    cells = [[_encodable(printable(cell, _LONGEST_LINE)) for cell in row] for row in rows]
    for line in layout.table(cells, width_of(sys.stdout), right):
        print(line)


def figure(number: float, digits: int = 4) -> str:
    return "NaN" if math.isnan(number) else f"{number:.{digits}g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def _jsonable(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _jsonable(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_jsonable(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def emit(report: Any) -> None:
    print(json.dumps(_jsonable(report), indent=2, default=repr))


def shown(path: str) -> str:
    """Leave out a URL's password, and a web address's query, which is often a signature."""
    path = re.sub(r"(?<=://)[^/]*:[^/]*@", "", path)
    return re.sub(r"(?<=://)[^/]*@|\?.*", "", path) if path.lower().startswith(("http://", "https://")) else path


def source(path: str) -> ws.Location:
    return sys.stdin.buffer if path == "-" else path


@contextlib.contextmanager
def progress(label: str) -> Iterator[Callable[[int, int | None], None] | None]:
    """Show a bar on a terminal, and nothing anywhere else."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TransferSpeedColumn

    columns = (TextColumn("{task.description}", markup=False), BarColumn(), DownloadColumn(), TransferSpeedColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(printable(label), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def _complain(text: object) -> None:
    for line in str(text).split("\n"):
        for part in layout.wrapped(printable(line, _LONGEST_LINE), width_of(sys.stderr)):
            print(part, file=sys.stderr)


@contextlib.contextmanager
def reporting(as_json: bool) -> Iterator[list[str]]:
    """Turn errors into one message and an exit code. Gives the list of the warnings so far."""
    seen: list[str] = []

    def show(message: object, *details: Any) -> None:
        seen.append(str(message).removeprefix("warmstart: "))
        _complain(f"warning: {seen[-1]}")

    with warnings.catch_warnings():
        warnings.showwarning = show  # type: ignore[assignment]
        try:
            yield seen
        except BrokenPipeError:
            raise
        except (ws.Error, OSError, ValueError) as error:
            if as_json:
                emit({"ok": False, "error": type(error).__name__, "message": str(error)})
            _complain(f"error: {error}")
            raise SystemExit(DIFFERENT if isinstance(error, ws.CorruptError) else UNREADABLE) from None
