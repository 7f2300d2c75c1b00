"""Hooks that keep a forked child from acting on its parent's saves, locks and threads."""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Callable


def on_fork(**hooks: Callable[[], object]) -> None:
    """As `os.register_at_fork`, where there is one. Python keeps a hook for good, so an idle one must do nothing."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


def drop_handlers_on_fork(handled: Callable[[], set[int]], drop: Callable[[], None]) -> None:
    """Have a child call `drop`. Python would forget a signal that reached it before that, so those are held back."""
    forking = threading.local()

    def hold_back() -> None:
        numbers = handled()
        forking.held = numbers - signal.pthread_sigmask(signal.SIG_BLOCK, numbers) if numbers else ()

    def let_through() -> None:
        if held := getattr(forking, "held", ()):
            signal.pthread_sigmask(signal.SIG_UNBLOCK, held)

    def in_child() -> None:
        drop()
        let_through()

    on_fork(before=hold_back, after_in_parent=let_through, after_in_child=in_child)


# torch's default process groups and JAX's clients of this process's ancestors, whose sockets it shares
inherited_jobs: list[object] = []


def _note_inherited_job() -> None:
    world = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)
    if world is not None and world.default_pg is not None:
        inherited_jobs.append(world.default_pg)
    hosts = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    if hosts is not None and hosts.client is not None:
        inherited_jobs.append(hosts.client)


on_fork(after_in_child=_note_inherited_job)
