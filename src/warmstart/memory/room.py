"""Tells how much more memory this process can take."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

MEMBERSHIP, GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


@dataclass(frozen=True, slots=True)
class _Names:
    """What a version of Linux's control groups calls things."""

    limit: str
    usage: str
    cache: tuple[str, str]  # in memory.stat


_VERSION_1 = _Names("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file"))
_VERSION_2 = _Names("memory.max", "memory.current", ("active_file", "inactive_file"))


def available_bytes() -> int:
    """Count the page cache as free. A container or a Slurm job may have far less than its machine."""
    import psutil

    return int(min([psutil.virtual_memory().available, *_room_in_groups()]))


def _room_in_groups() -> Iterator[int]:
    lines = MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controllers and "memory" not in controllers.split(","):
            continue
        names, own = _VERSION_1 if controllers else _VERSION_2, Path(path.lstrip("/"))
        for group in (own, *own.parents):  # each of them may have a limit
            with contextlib.suppress(OSError, ValueError):  # hidden from a container, or without a limit
                yield _room_in(GROUPS / controllers / group, names)


def _room_in(group: Path, names: _Names) -> int:
    limit_bytes = int((group / names.limit).read_text())
    used_bytes = int((group / names.usage).read_text())
    counters = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    return limit_bytes - used_bytes + sum(int(counters.get(name, 0)) for name in names.cache)
