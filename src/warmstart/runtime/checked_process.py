"""What `warmstart check` does to the processes of the command that it tries. No other process imports this."""

from __future__ import annotations

import functools
import os
import sys
import time
from collections.abc import Callable
from typing import Any, NoReturn

from warmstart.runtime.imports import after_import
from warmstart.runtime.patches import Method

_POLL_S = 0.1


def seed_generators(seed: int) -> None:
    """Seed each global generator as its library is imported, so that a seed of the script's own wins."""
    after_import("random", lambda random: random.seed(seed))
    after_import("numpy.random", lambda random: random.seed(seed))
    after_import("torch", lambda torch: torch.manual_seed(seed))


def around(owner: object, name: str, ours: Method) -> None:
    """Wrap a method for good. `ours` is given the stock method, bound, and then the method's object and arguments.

    It is not one of `patches`, which has one wrapper for each method: the trainers have their own of the same ones.
    """
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def method(self: Any, /, *args: Any, **options: Any) -> Any:
        return ours(functools.partial(stock, self), self, *args, **options)

    setattr(owner, name, method)


def on_uncaught(hear: Callable[[BaseException], object]) -> None:
    sys.excepthook = lambda kind, error, traceback: hear(error)


def wait_to_be_killed(is_awaited: Callable[[], bool]) -> NoReturn:
    """An exit would run the program's own cleaning up, break its other ranks, and let a shell go on to its next line.

    So the check kills them all. Only a process that it cannot reach, as on another machine, ends by itself.
    """
    try:
        while is_awaited():
            time.sleep(_POLL_S)
    finally:
        os._exit(1)
