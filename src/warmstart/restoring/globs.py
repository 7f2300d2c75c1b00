"""Finds a few globs that cover some names and spare the rest."""

from __future__ import annotations

import glob
from collections.abc import Collection, Iterable

from warmstart.core.patterns import Patterns, parents

_MOST_TRIED = 40  # each wildcard is tried against every other name


def globs_for(names: Iterable[str], others: Collection[str]) -> list[str]:
    """Whole branches become `head.*`, and numbered layers become `h.*.attn.bias`."""
    wanted = list(dict.fromkeys(names))
    if len(wanted) == 1:
        return [glob.escape(wanted[0])]
    shared = {*others, *(parent for name in others for parent in parents(name))}
    branches: dict[str, list[str]] = {}
    for name in wanted:
        outermost = next((parent for parent in parents(name) if parent not in shared), name)
        branches.setdefault(outermost, []).append(name)
    families: dict[str, list[str]] = {}
    for members in branches.values():
        pattern = glob.escape(members[0]) if len(members) == 1 else _around(members)
        families.setdefault(_without_numbers(pattern), []).append(pattern)
    found: list[str] = []
    tried = 0
    for family, patterns in families.items():
        if len(patterns) > 1:
            tried += 1
            if tried <= _MOST_TRIED and not any(map(Patterns(family).cover, others)):
                found.append(family)
                continue
        found += patterns
    return found


def _around(names: list[str]) -> str:
    """Give the narrowest glob for names that are all there is in some branch."""
    if len(families := {_without_numbers(glob.escape(name)) for name in names}) == 1:
        return families.pop()
    innermost = next(
        parent for parent in reversed([*parents(names[0]), names[0]]) if all(_is_in(name, parent) for name in names)
    )
    return f"{glob.escape(innermost)}.*"


def _is_in(name: str, branch: str) -> bool:
    return name == branch or name.startswith(branch + ".")


def _without_numbers(pattern: str) -> str:
    """A glob of wildcards alone would say nothing to its reader."""
    general = ".".join("*" if part.isdecimal() else part for part in pattern.split("."))
    return general if general.strip("*.") else pattern
