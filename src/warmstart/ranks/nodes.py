"""Ranks whose folder is local to their node: which of them share one."""

from __future__ import annotations

import contextlib
import os
import secrets

from warmstart.ranks.coordinator import Coordinator
from warmstart.stores.local import LocalPath
from warmstart.stores.paths import StorePath

_PROBE = ".probe-"
_TOKEN_BYTES = 8  # follow that in a probe's name, as two hex digits each


def find_leaders(folder: StorePath, ranks: Coordinator) -> list[int]:
    """Give for each rank the lowest rank that has the same folder. Call this within `together`.

    Paths prove nothing: one path is another folder on each node, and two may lead to one. So the ranks race to make
    a file, and those that find it made share its maker's folder.
    """
    if ranks.size == 1:
        return [0]
    if not isinstance(folder, LocalPath):
        return _lowest_of_equals(folder.identity(), ranks)
    probe = folder.child(_PROBE + ranks.broadcast(lambda: secrets.token_hex(_TOKEN_BYTES), str))
    try:
        with ranks.stage():
            _make_first(probe, ranks.rank)
        return _lowest_of_equals(_maker_of(probe), ranks)
    finally:
        with contextlib.suppress(OSError):
            probe.remove()


def _make_first(probe: LocalPath, rank: int) -> None:
    probe.parent().make_folder()
    with contextlib.suppress(FileExistsError), open(probe.path, "x") as file:
        file.write(str(rank))


def _maker_of(probe: LocalPath) -> str:
    with open(probe.path) as file:
        return file.read()


def _lowest_of_equals(mark: str, ranks: Coordinator) -> list[int]:
    lowest: dict[str, int] = {}
    leaders = [lowest.setdefault(each, rank) for rank, each in enumerate(ranks.gather(mark, str))]
    return ranks.broadcast(lambda: leaders, list[int])


def clear_probes(folder: StorePath) -> None:
    """Remove those of jobs that were killed as they started. The caller holds the folder's lock."""
    for name in folder.entries():
        is_probe = name.startswith(_PROBE) and len(name) == len(_PROBE) + 2 * _TOKEN_BYTES
        if is_probe and isinstance(folder, LocalPath):
            with contextlib.suppress(OSError):
                os.unlink(folder.child(name).path)
