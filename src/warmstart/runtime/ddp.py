"""Finds the DistributedDataParallel around a module, which has no reference to its wrapper."""

from __future__ import annotations

import functools
import gc
import sys
import weakref
from collections.abc import Callable
from typing import Any

from warmstart.runtime import patches

_wrappers: weakref.WeakSet[Any] = weakref.WeakSet()
_searched_at: object = None
_listeners: dict[object, Callable[[Any], bool]] = {}


def _wrapper_class() -> Any:
    return sys.modules["torch"].nn.parallel.DistributedDataParallel


def _with_subclasses(kind: type) -> list[type]:
    children: list[type] = kind.__subclasses__()
    return [kind, *(each for child in children for each in _with_subclasses(child))]


def all_wrappers() -> list[Any]:
    """List those of the process.

    A search of the heap takes tens of milliseconds. Each instance refers to its class, so it is repeated only when
    the references to the classes have changed in number, or a wrapper has gone.
    """
    global _searched_at
    kinds = _with_subclasses(_wrapper_class())
    references = [sys.getrefcount(kind) for kind in kinds]
    if _searched_at != (references, len(_wrappers)):
        _wrappers.update(each for each in gc.get_referrers(*kinds) if type(each) in kinds)
        _searched_at = (references, len(_wrappers))
    return [each for each in _wrappers if "reducer" in vars(each)]


def when_wrapped(holder: object, listener: Callable[[Any], bool]) -> None:
    """Show `listener` each wrapper that is made from now on, until it returns True or `holder` is collected."""
    user = patches.user_for(holder)
    _listeners[user] = listener
    weakref.finalize(holder, _listeners.pop, user, None)
    patches.apply(user, _wrapper_class(), "__init__", _telling_the_listeners)


def _telling_the_listeners(stock: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(stock)
    def init(wrapper: Any, *args: Any, **kwargs: Any) -> None:
        stock(wrapper, *args, **kwargs)
        for user, listener in list(_listeners.items()):
            if listener(wrapper):
                del _listeners[user]
                patches.undo(user)

    return init
