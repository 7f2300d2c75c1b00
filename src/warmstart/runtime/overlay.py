"""Lays a scratch folder over a real one, for a script that names its checkpoints and looks for them by itself.

It acts on Python's own file functions and on `torch.save`. What compiled code or another program does is not seen.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import io
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from warmstart.runtime import patches
from warmstart.runtime.imports import after_import

Function = Callable[..., Any]

_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_stock_lstat = os.lstat


@dataclass(frozen=True, slots=True)
class _Overlay:
    real: str
    scratch: str
    names: set[str]  # of the checkpoints in it, without their numbers. The real ones are hidden
    takes_all_writes: bool

    def hides(self, name: str) -> bool:
        return _without_numbers(name) in self.names


_overlays: dict[str, _Overlay] = {}


def cover(checkpoint: str, scratch: str) -> None:
    """From now on, `checkpoint` and its numbered like lie in `scratch`, which stands for the folder that holds them."""
    real, name = os.path.split(checkpoint)
    holds_the_script = (os.getcwd() + os.sep).startswith(os.path.join(real, ""))
    _overlays.setdefault(real, _Overlay(real, scratch, set(), not holds_the_script)).names.add(_without_numbers(name))
    if len(_overlays) == 1:
        _patch()


def is_covered(checkpoint: str) -> bool:
    real, name = os.path.split(checkpoint)
    return real in _overlays and _overlays[real].hides(name)


@contextlib.contextmanager
def lifted() -> Iterator[None]:
    laid = dict(_overlays)
    _overlays.clear()
    try:
        yield
    finally:
        _overlays.update(laid)


def _without_numbers(name: str) -> str:
    return re.sub(r"\d+(\.\d+)?", "0", name)


def _exists(path: str) -> bool:
    with contextlib.suppress(OSError):
        return bool(_stock_lstat(path))
    return False


def resolved(path: Any, *, writes: bool = False) -> Any:
    if not isinstance(path, (str, os.PathLike)) or not isinstance(text := os.fspath(path), str):
        return path
    whole = os.path.abspath(text)
    for overlay in sorted(_overlays.values(), key=lambda each: -len(each.real)):
        if whole != overlay.real and not whole.startswith(os.path.join(overlay.real, "")):
            continue
        rest = whole[len(overlay.real) :].strip(os.sep)
        place = os.path.join(overlay.scratch, rest)
        if writes and (overlay.takes_all_writes or overlay.hides(rest.partition(os.sep)[0])):
            if not rest or _exists(os.path.dirname(whole)) or os.sep not in rest:
                os.makedirs(os.path.dirname(place.rstrip(os.sep)), exist_ok=True)
            return place
        if overlay.hides(rest.partition(os.sep)[0]) or (_exists(place) and (rest or not _exists(whole))):
            return place
    return path


def _patch() -> None:
    for name in ("stat", "lstat", "access", "readlink"):
        patches.apply(__name__, os, name, _redirecting(lambda *_, **__: False))
    for name in ("mkdir", "rmdir", "remove", "unlink", "utime", "chmod"):
        patches.apply(__name__, os, name, _redirecting(lambda *_, **__: True))
    for name in ("rename", "replace", "link", "symlink"):
        patches.apply(__name__, os, name, functools.partial(_redirecting_two, moves=name in ("rename", "replace")))
    for owner in (builtins, io):
        patches.apply(__name__, owner, "open", _redirecting(lambda mode="r", *_, **__: bool({*mode} & {*"wax+"})))
    patches.apply(__name__, os, "open", _redirecting(lambda flags, *_, **__: bool(flags & _WRITING_FLAGS)))
    patches.apply(__name__, os, "listdir", functools.partial(_merging, name_of=str, gather=list))
    patches.apply(__name__, os, "scandir", functools.partial(_merging, name_of=lambda e: e.name, gather=_Entries))
    after_import("torch", lambda torch: patches.apply(__name__, torch, "save", _redirecting_a_save))


def _redirecting(writes: Callable[..., bool]) -> Callable[[Function], Function]:
    def wrap(stock: Function) -> Function:
        @functools.wraps(stock)
        def function(*args: Any, **options: Any) -> Any:
            if not args or options.get("dir_fd") is not None:
                return stock(*args, **options)
            return stock(resolved(args[0], writes=writes(*args[1:], **options)), *args[1:], **options)

        return function

    return wrap


def _redirecting_two(stock: Function, *, moves: bool) -> Function:
    @functools.wraps(stock)
    def function(src: Any, dst: Any, *args: Any, **options: Any) -> Any:
        if any(value is not None for name, value in options.items() if name.endswith("dir_fd")):
            return stock(src, dst, *args, **options)
        return stock(resolved(src, writes=moves), resolved(dst, writes=True), *args, **options)

    return function


def _redirecting_a_save(stock: Function) -> Function:
    @functools.wraps(stock)
    def save(obj: Any, f: Any, *args: Any, **options: Any) -> Any:
        return stock(obj, resolved(f, writes=True), *args, **options)

    return save


def _merging(stock: Function, *, name_of: Callable[[Any], str], gather: Function) -> Function:
    @functools.wraps(stock)
    def function(path: Any = ".") -> Any:
        overlay = _overlays.get(os.path.abspath(path)) if isinstance(path, (str, os.PathLike)) else None
        if overlay is None:
            return stock(resolved(path))
        has_ours = _exists(overlay.scratch)
        ours = list(stock(overlay.scratch)) if has_ours else []
        real = list(stock(path)) if _exists(overlay.real) or not has_ours else []
        entries = [*(entry for entry in real if not overlay.hides(name_of(entry))), *ours]
        return gather({name_of(entry): entry for entry in entries}.values())

    return function


class _Entries(Iterator[Any], contextlib.AbstractContextManager[Any]):
    """What `os.scandir` returns."""

    def __init__(self, entries: Any) -> None:
        self._entries = iter(entries)

    def __next__(self) -> Any:
        return next(self._entries)

    def close(self) -> None:
        return None

    def __exit__(self, *details: object) -> None:
        return None
