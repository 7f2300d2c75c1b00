"""Pauses the cycle collector while many objects without cycles are made. It would scan the whole heap."""

from __future__ import annotations

import _thread
import functools
import gc
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from warmstart.runtime.forking import on_fork

P = ParamSpec("P")
T = TypeVar("T")

_paused = False


def without_collections(function: Callable[P, T]) -> Callable[P, T]:
    """The switch is the whole process's, so it is touched only while no other thread could notice."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        global _paused
        # `threading` does not know of our own threads, and sys._current_frames can deadlock with a finalizer.
        if _paused or not gc.isenabled() or _thread._count():
            return function(*args, **kwargs)
        try:
            try:
                _paused = True
                gc.disable()
                return function(*args, **kwargs)
            finally:
                _resume()
        finally:
            _resume()  # again, in case Ctrl-C came in the first

    return call


def _resume() -> None:
    global _paused
    if _paused:
        gc.enable()
        _paused = False


on_fork(after_in_child=_resume)  # asking a data loader for its state can start its workers
