"""Decides whether kernels may become live. Whoever can write their file could run code in this process."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import os
import pathlib
import stat
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from warmstart.errors import printable, warn

_MARK = "writable_by_others"  # in a state of kernels that has been read, the place that made it so
_MOST_LINKS = 40


def others_may_write(path: str, status: os.stat_result) -> bool:
    """Tell whether anyone but this user and root can change one file or folder."""
    if not hasattr(os, "geteuid"):
        return False
    if _is_of_another_user(status) or status.st_mode & stat.S_IWOTH:
        return True
    return bool(status.st_mode & stat.S_IWGRP) and not _has_private_group(path, status)


def _is_of_another_user(status: os.stat_result) -> bool:
    return status.st_uid not in (0, os.geteuid())


def _has_private_group(path: str, status: os.stat_result) -> bool:
    """Many systems give each user a group of one, and a umask that lets it write. Containers share root's group."""
    import grp
    import pwd

    try:
        user, group = pwd.getpwuid(os.geteuid()), grp.getgrgid(status.st_gid)
        is_own = (group.gr_gid, group.gr_name) == (user.pw_gid, user.pw_name) and {*group.gr_mem} <= {user.pw_name}
        # With an access list, the group's bits stand for everyone on that list.
        return is_own and group.gr_gid != 0 and "system.posix_acl_access" not in os.listxattr(path)
    except (KeyError, OSError, AttributeError):
        return False


def writable_place(name: str) -> str | None:
    """Give the first folder, link or file on the way to a file by which others could have changed it.

    A URL or a stream without a path has none, since nothing here tells who can write it.
    """
    if "://" in name or name.startswith("<") or not hasattr(os, "geteuid"):
        return None
    ahead, folder, links = list(pathlib.Path(name).absolute().parts), "", 0
    is_shared = False  # anyone may add to the folder, but its sticky bit lets only an entry's owner replace that
    while ahead:
        path = os.path.normpath(os.path.join(folder, ahead.pop(0)))
        try:
            status = os.lstat(path)
            target = os.readlink(path) if stat.S_ISLNK(status.st_mode) else None
        except OSError:  # it has been removed since it was opened
            return folder if is_shared else None
        if _is_of_another_user(status) or links > _MOST_LINKS:
            return path
        if target is not None:
            ahead, links = [*pathlib.Path(target).parts, *ahead], links + 1
            continue
        folder, is_shared = path, others_may_write(path, status)
        if is_shared and not (stat.S_ISDIR(status.st_mode) and status.st_mode & stat.S_ISVTX):
            return path
    return None


class _Reading:
    def __init__(self, files: Collection[str]) -> None:
        self._files, self.has_warned = files, False

    @functools.cached_property
    def place(self) -> str | None:
        return next(filter(None, map(writable_place, list(self._files))), None)


_reading: contextvars.ContextVar[_Reading | None] = contextvars.ContextVar("reading", default=None)


@contextlib.contextmanager
def reading(files: Collection[str]) -> Iterator[None]:
    """Within the block, kernels come from these files, even those that a user's own loader passes on."""
    token = _reading.set(_Reading(files))
    try:
        yield
    finally:
        _reading.reset(token)


def mark(state: dict[Any, Any]) -> None:
    """If a mapping that has just been read is a state of kernels, note in it what `load_state_dict` must know."""
    if ("opencl" in state or "libraries" in state) and _has_kernels(state) and (now := _reading.get()) and now.place:
        state[_MARK] = now.place


def _has_kernels(state: Mapping[Any, Any]) -> bool:
    programs = state.get("opencl")
    entries = programs.values() if isinstance(programs, Mapping) else ()
    of_torch = state.keys() >= {"environment", "artifacts", "libraries", "probes"} and state["environment"]
    return bool(of_torch) or any(isinstance(each, Mapping) and "binary" in each for each in entries)


def refuses(state: Mapping[str, Any]) -> bool:
    """Tell whether a state's kernels must be skipped. One restore warns of that once."""
    now = _reading.get() or _Reading(())
    if (place := now.place or state.get(_MARK)) is None:
        return False
    if not now.has_warned:
        now.has_warned = True
        warn_of(place)
    return True


def warn_of(place: str) -> None:
    warn(
        f"skipped the saved kernels, which will compile anew, because {printable(place)} belongs to another user, or "
        "others may write to it. Kernels are code, so they are taken only from where nobody else can write."
    )
