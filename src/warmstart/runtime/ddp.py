"""Finds the DistributedDataParallel around a module, which has no reference to its wrapper."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

from warmstart.runtime import patches
from warmstart.runtime.instances import Instances

_listeners: dict[object, Callable[[Any], bool]] = {}


def _wrapper_class() -> Any:
    return sys.modules["torch"].nn.parallel.DistributedDataParallel


_wrappers = Instances(_wrapper_class)


def all_wrappers() -> list[Any]:
    return [each for each in _wrappers.all() if "reducer" in vars(each)]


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
