"""What `warmstart check` does to the processes of the command that it tries. No other process imports this."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable
from typing import NoReturn

from warmstart.runtime import patches
from warmstart.runtime.imports import after_import

_POLL_S = 0.1


def seed_generators(seed: int) -> None:
    """Seed each global generator as its library is imported, so that a seed of the script's own wins."""
    after_import("random", lambda random: random.seed(seed))
    after_import("numpy.random", lambda random: random.seed(seed))
    after_import("torch", lambda torch: torch.manual_seed(seed))


def on_uncaught(hear: Callable[[BaseException], object]) -> None:
    def wrap(stock: Callable[..., object]) -> Callable[..., object]:
        def excepthook(kind: type[BaseException], error: BaseException, traceback: object) -> object:
            hear(error)
            return stock(kind, error, traceback)

        return excepthook

    patches.apply(__name__, sys, "excepthook", wrap)


def wait_to_be_killed(is_awaited: Callable[[], bool]) -> NoReturn:
    """An exit would run the program's own cleaning up, break its other ranks, and let a shell go on to its next line.

    So the check kills them all. Only a process that it cannot reach, as on another machine, ends by itself.
    """
    try:
        while is_awaited():
            time.sleep(_POLL_S)
    finally:
        os._exit(1)
