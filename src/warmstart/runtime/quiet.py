"""Silences one thread's warnings. Two `catch_warnings` that overlap can leave all threads' silenced for good."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Iterator
from typing import Any


class _ThisThread:
    """Stands where a filter has the pattern of its messages."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def match(self, message: str) -> bool:
        return threading.get_ident() == self._thread


@contextlib.contextmanager
def without_warnings() -> Iterator[None]:
    filters: Any = warnings.filters
    ours = ("ignore", _ThisThread(), Warning, None, 0)
    try:
        filters.insert(0, ours)
        yield
    finally:
        with contextlib.suppress(ValueError):  # the program has reset its filters
            filters.remove(ours)
