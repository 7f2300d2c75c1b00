"""Tells an adapter's tensors by their names. What they add to a weight is not linear in all of them at once."""

from __future__ import annotations

import re
from collections.abc import Iterable

_FACTOR = re.compile(r"(^|[._])(lora|vblora|randlora|hada|lokr|vera_lambda)[._]")
_ROTATION = re.compile(r"(^|[._])(oft|boft|hra)_")


def may_be_an_adapters(name: str) -> bool:
    return bool(_FACTOR.search(name) or _ROTATION.search(name))


def without_a_mean(differing: Iterable[str]) -> list[str]:
    """Of tensors that differ among adapters, name those whose means would not make the mean of the changes.

    A product is linear in each factor, so a layer may have one factor that differs.
    """
    found = []
    factors: dict[str, list[str]] = {}
    for name in differing:
        if marks := list(_FACTOR.finditer(name)):
            factors.setdefault(name[: marks[-1].start()], []).append(name)
        elif _ROTATION.search(name):
            found.append(name)
    return found + [name for names in factors.values() if len(names) > 1 for name in names]
