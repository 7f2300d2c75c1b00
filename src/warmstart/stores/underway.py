"""The paths that this process is writing in the background, so that its reads can wait for them."""

from __future__ import annotations

import threading
from typing import Protocol

from warmstart.errors import warn
from warmstart.runtime.forking import on_fork
from warmstart.stores.paths import ReadablePath


class Write(Protocol):
    names: frozenset[str]  # of what it writes, from `names_of`
    thread: int | None  # that carries it out

    def wait_until_written(self) -> None: ...


writes: list[Write] = []
unseen_failures: dict[str, str] = {}  # by name, for as long as that failed save is the latest to the path

on_fork(after_in_child=writes.clear)
on_fork(after_in_child=unseen_failures.clear)


def is_in_background() -> bool:
    me = threading.get_ident()
    return any(write.thread == me for write in list(writes))


def names_of(path: ReadablePath) -> frozenset[str]:
    """Name what a path leads to, and its own entry in its folder. A save may replace a link, and not follow it."""
    entry = f"{path.parent().identity()}/{path.base_name}"
    return frozenset([path.identity(), entry])


def bears_on(written: str, read: str) -> bool:
    """Tell whether a path is the one written, lies in it, or is the folder that directly holds it."""
    return read in (written, written.rpartition("/")[0]) or read.startswith(f"{written}/")


def settle(path: ReadablePath | None) -> None:
    """Wait for the background saves that would change what is at a path."""
    if writes and path is not None:
        names = names_of(path)
        for write in list(writes):
            if any(bears_on(written, read) for written in write.names for read in names):
                write.wait_until_written()


def forget_failures(names: frozenset[str]) -> None:
    for name in names:
        unseen_failures.pop(name, None)


def before_reading(path: ReadablePath) -> None:
    settle(path)
    names = names_of(path) if unseen_failures else ()
    failures = [why for written, why in list(unseen_failures.items()) for read in names if bears_on(written, read)]
    for failure in dict.fromkeys(failures):
        warn(f"this reads what was in {path.name} before the last background save, which failed: {failure}")
