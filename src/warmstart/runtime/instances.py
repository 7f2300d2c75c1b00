"""Finds the instances of another library's class, to which nothing that we are given refers."""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any


def with_subclasses(kind: type) -> Iterator[type]:
    yield kind
    subclasses: list[type] = kind.__subclasses__()
    for subclass in subclasses:
        yield from with_subclasses(subclass)


_ALWAYS_FROZEN = 10_000  # some releases of Python freeze a few hundred objects of their own


class _Freezes:
    """Counts the program's calls of `gc.freeze`, which hides all objects so far from a search. litdata makes some."""

    def __init__(self) -> None:
        self._count = self._objects = 0

    def count(self) -> int:
        objects = gc.get_freeze_count()
        self._count += objects > max(self._objects, _ALWAYS_FROZEN)
        self._objects = objects
        return self._count if objects > _ALWAYS_FROZEN else 0

    def referrers(self, kinds: list[type]) -> list[Any]:
        gc.collect()  # or this garbage would be frozen too
        gc.unfreeze()
        try:
            return gc.get_referrers(*kinds)
        finally:
            gc.freeze()
            self._objects = gc.get_freeze_count()


_freezes = _Freezes()


class Instances:
    def __init__(self, kind: Callable[[], type]) -> None:
        self._kind, self._found = kind, weakref.WeakSet[Any]()
        self._searched_at: object = None
        self._freezes = 0  # those whose objects have been searched

    def all(self) -> list[Any]:
        """List those of the process.

        A search of the heap takes tens of milliseconds. Each instance refers to its class, so it is repeated only when
        the references to the classes have changed in number, or an instance has gone.
        """
        kinds = list(with_subclasses(self._kind()))
        references = [sys.getrefcount(kind) for kind in kinds]
        if self._searched_at != (references, len(self._found)):
            self._found.update(each for each in self._referrers(kinds) if type(each) in kinds)
            self._searched_at = (references, len(self._found))
        return list(self._found)

    def _referrers(self, kinds: list[type]) -> list[Any]:
        if (freezes := _freezes.count()) > self._freezes:
            self._freezes = freezes
            return _freezes.referrers(kinds)
        return gc.get_referrers(*kinds)
