"""Fits lines and tables to a terminal's width, and never breaks a number. Without a width, nothing is broken."""

from __future__ import annotations

import itertools
import re
import textwrap
from collections.abc import Collection, Iterator, Sequence

_GAP = "  "
_RUN_ON_INDENT = 8
_WIDEST_PADDED = 70  # one long name must not push every other row aside
_LEAST_NAME_WIDTH, _LEAST_REST_WIDTH = 16, 20
_GLUE = "\N{NO-BREAK SPACE}"  # which `printable` has escaped wherever a name had one
# The spaces inside a size, a shape and a time, and those after a figure's label.
_INNER_SPACE = re.compile(
    r"(?<=\d) (?=[kMGT]?B\b)|(?<=\d,) (?=\d)|(?<=\d) (?=\d\d:)|(?<=min|max|ean|abs|rel|nan|inf) (?=[-\d])"
)
_NUMBER = re.compile(r"-?\d(?:[\d,.]*\d)?(?:e[+-]?\d+)?")


def wrapped(line: str, width: int | None, indent: int | None = None) -> list[str]:
    """Break at spaces. Further lines get an `indent`, or by default a little more than the first has."""
    if width is None or len(line) <= width:
        return [line]
    margin = " " * min(len(line) - len(line.lstrip()) + len(_GAP) if indent is None else indent, width // 2)
    glued = _INNER_SPACE.sub(_GLUE, line)
    lines = textwrap.wrap(glued, width, subsequent_indent=margin, break_long_words=False, break_on_hyphens=False)
    return [part.replace(_GLUE, " ") for each in lines for part in _chopped(each, width)]


def _chopped(line: str, width: int) -> Iterator[str]:
    """Cut a word that is longer than a line."""
    while len(line) > width:
        numbers = (number.span() for number in _NUMBER.finditer(line))
        cut = next((start for start, stop in numbers if 0 < start < width < stop), width)
        yield line[:cut]
        line = line[cut:]
    yield line


def table(rows: Sequence[Sequence[str]], width: int | None, right: Collection[int] = ()) -> Iterator[str]:
    """Align cells in columns, those numbered in `right` to the right.

    Where the width is short, a long first cell gets a line of its own, and the last cell runs on below itself.
    """
    columns = itertools.zip_longest(*rows, fillvalue="")
    widths = [min(max(map(len, column)), _WIDEST_PADDED) for column in columns]
    if width is not None and len(widths) > 1:
        lasts = sorted(len(row[-1]) if len(row) == len(widths) else 0 for row in rows)
        usual_last = min(lasts[len(lasts) // 2], _LEAST_REST_WIDTH)
        room = width - sum(widths[1:-1]) - usual_last - len(_GAP) * (len(widths) - 1)
        widths[0] = min(widths[0], max(room, _LEAST_NAME_WIDTH))
    last_start = sum(widths[:-1]) + len(_GAP) * (len(widths) - 1)
    for row in rows:
        cells = list(row)
        if width is not None and len(cells) > 1 and len(cells[0]) > widths[0]:
            yield from wrapped(cells[0], width)
            cells[0] = ""
        padded = [cell.rjust(widths[at]) if at in right else cell.ljust(widths[at]) for at, cell in enumerate(cells)]
        line = _GAP.join(padded).rstrip()
        if width is None or len(line) <= width:
            yield line
        elif len(cells) < len(widths) or len(cells) == 1 or last_start > width:
            yield from wrapped(line, width)
        else:
            yield from _with_long_end(line[:last_start], cells[-1], width)


def _with_long_end(start: str, end: str, width: int) -> Iterator[str]:
    longest_word = max(map(len, end.split()), default=0)
    if width - len(start) >= max(_LEAST_REST_WIDTH, longest_word):
        for number, part in enumerate(wrapped(end, width - len(start), 0)):
            yield (" " * len(start) if number else start) + part
        return
    if start.strip():
        yield start.rstrip()
    yield from wrapped(" " * _RUN_ON_INDENT + end, width, _RUN_ON_INDENT)
