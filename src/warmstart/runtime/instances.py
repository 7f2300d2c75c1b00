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


class Instances:
    def __init__(self, kind: Callable[[], type]) -> None:
        self._kind, self._found = kind, weakref.WeakSet[Any]()
        self._searched_at: object = None

    def all(self) -> list[Any]:
        """List those of the process.

        A search of the heap takes tens of milliseconds. Each instance refers to its class, so it is repeated only when
        the references to the classes have changed in number, or an instance has gone.
        """
        kinds = list(with_subclasses(self._kind()))
        references = [sys.getrefcount(kind) for kind in kinds]
        if self._searched_at != (references, len(self._found)):
            self._found.update(each for each in gc.get_referrers(*kinds) if type(each) in kinds)
            self._searched_at = (references, len(self._found))
        return list(self._found)
