"""Hooks that keep a forked child from acting on its parent's saves, locks and threads."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable


def on_fork(**hooks: Callable[[], object]) -> None:
    """As `os.register_at_fork`, where there is one. Python keeps a hook for good, so an idle one must do nothing."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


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
