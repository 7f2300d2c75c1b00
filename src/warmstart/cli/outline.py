"""Draws dotted names as an indented tree."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

MOST_LEVELS = 32


@dataclass(slots=True)
class _Twig:
    cells: list[str] = field(default_factory=list)
    below: dict[str, _Twig] = field(default_factory=dict)


def rows_of(cells: Mapping[str, list[str]], *, folds: bool) -> list[list[str]]:
    """Give a row for each part of a name. With `folds`, numbered parts that show the same share their rows."""
    root = _Twig()
    for name, row in cells.items():
        twig = root
        for part in name.split(".", MOST_LEVELS):
            twig = twig.below.setdefault(part, _Twig())
        twig.cells = row
    return list(_rows(_folded(root) if folds else root, ""))


def _rows(twig: _Twig, indent: str) -> Iterator[list[str]]:
    for label, child in twig.below.items():
        while len(child.below) == 1 and not child.cells:  # a chain of only children is one row
            ((more, child),) = child.below.items()
            label = f"{label}.{more}"
        yield [indent + label, *child.cells]
        yield from _rows(child, indent + "  ")


def _folded(twig: _Twig) -> _Twig:
    below = {part: _folded(child) for part, child in twig.below.items()}
    alike: dict[str, list[str]] = {}
    for part, child in below.items():
        alike.setdefault(repr(child) if _is_number(part) else f"named {part}", []).append(part)
    return _Twig(twig.cells, {_label_of(parts): below[parts[0]] for parts in alike.values()})


def _is_number(part: str) -> bool:
    return part.isdecimal() and len(part) < 10 and str(int(part)) == part


def _label_of(parts: list[str]) -> str:
    """Write a set of numbers as in {0..3,7}."""
    if len(parts) == 1:
        return parts[0]
    spans = []
    for _, pairs in itertools.groupby(enumerate(sorted(map(int, parts))), lambda pair: pair[1] - pair[0]):
        numbers = [number for _, number in pairs]
        spans.append(f"{numbers[0]}..{numbers[-1]}" if len(numbers) > 1 else str(numbers[0]))
    return "{" + ",".join(spans) + "}"
